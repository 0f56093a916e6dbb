"""A columnar, batch-native PyTorch data loader for tables."""

from tabload import startup

__version__ = "0.1.0"

startup.refuse_windows()

if not startup.only_prints_help():
    from tabload import errors, features
    from tabload.batch import Batch, Ragged
    from tabload.benchmark import bench
    from tabload.dataset import (
        TableDataset,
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
    from tabload.errors import TabloadError
    from tabload.loader import DataLoader, batch_rng, mix
    from tabload.plan.terms import arrow, stack, tensor
    from tabload.sampling.samplers import GroupBatchSampler, TokenBatchSampler, WeightedBatchSampler
    from tabload.workers.info import get_worker_info

__all__ = [
    "Batch",
    "DataLoader",
    "GroupBatchSampler",
    "Ragged",
    "TableDataset",
    "TabloadError",
    "TokenBatchSampler",
    "WeightedBatchSampler",
    "arrow",
    "batch_rng",
    "bench",
    "concat",
    "errors",
    "features",
    "from_arrow",
    "from_dict",
    "from_pandas",
    "from_polars",
    "get_worker_info",
    "mix",
    "open_cache",
    "scan_delta",
    "scan_ipc",
    "scan_parquet",
    "stack",
    "tensor",
]
