"""Tables as datasets: sources, steps and stores behind one class."""

from tabload.dataset.dataset import TableDataset
from tabload.dataset.opening import (
    concat,
    from_arrow,
    from_dict,
    from_pandas,
    from_polars,
    open_cache,
    scan_delta,
    scan_ipc,
    scan_parquet,
)

__all__ = [
    "TableDataset",
    "concat",
    "from_arrow",
    "from_dict",
    "from_pandas",
    "from_polars",
    "open_cache",
    "scan_delta",
    "scan_ipc",
    "scan_parquet",
]
