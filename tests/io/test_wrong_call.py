"""Something given to the wrong function is told which is the right one."""

import re

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import tabload as tl

COLUMNS = {"a": [1]}
RIGHT = {
    "tl.from_pandas(": pd.DataFrame(COLUMNS),
    "tl.from_polars(frame": pl.LazyFrame(COLUMNS),
    "tl.from_polars(": pl.DataFrame(COLUMNS),
    "tl.from_arrow(": pa.table(COLUMNS),
    "tl.from_dict(": COLUMNS,
    "tl.scan_parquet(": "a.parquet",
}
# Each function, and the things above that it takes.
TAKES = [
    (tl.from_pandas, pd.DataFrame),
    (tl.from_polars, pl.DataFrame | pl.LazyFrame),
    (tl.from_arrow, pd.DataFrame | pl.DataFrame | pa.Table),
    (tl.from_dict, dict),
    (tl.scan_parquet, str),
    (tl.scan_ipc, str),
    (tl.scan_delta, str),
    (tl.concat, ()),
    (lambda part: tl.concat([tl.from_dict(COLUMNS), part]), ()),
]


@pytest.mark.parametrize(("function", "takes"), TAKES)
def test_the_error_names_the_right_call(function, takes):
    for call, given in RIGHT.items():
        if not isinstance(given, takes):
            with pytest.raises(TypeError, match=re.escape(call)):
                function(given)
