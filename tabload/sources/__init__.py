"""Where rows come from: files, frames and queries, each behind the `Source` interface."""

from tabload.sources.convert import frame_from_arrow
from tabload.sources.frame import FrameSource, arrow_source
from tabload.sources.ipc import IpcSource
from tabload.sources.lazy import LazySource
from tabload.sources.parquet import ParquetSource
from tabload.sources.paths import Paths
from tabload.sources.table import PIECE_BYTES, Bounds, Rows, Source, Table

__all__ = [
    "PIECE_BYTES",
    "Bounds",
    "FrameSource",
    "IpcSource",
    "LazySource",
    "ParquetSource",
    "Paths",
    "Rows",
    "Source",
    "Table",
    "arrow_source",
    "frame_from_arrow",
]
