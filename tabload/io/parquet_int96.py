"""INT96 timestamps have nanoseconds over a range that 64 bits lack. pyarrow wraps them silently."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from tabload.errors import SourceError
from tabload.io.parquet_cursor import open_pages
from tabload.io.parquet_footer import ParquetFooter
from tabload.io.threads import parallel_map

_PER_MILLISECOND = {"ms": 1, "us": 10**3, "ns": 10**6}
# Nanoseconds reach this many milliseconds either side of 1970: the years 1677 to 2262.
_NANOSECOND_RANGE = 2**63 // 10**6
# What opening a table may read of one column, to look for dates beyond that range.
_SAMPLED_ROWS = 1 << 24
_SAMPLED_LOCAL_GROUPS = 1024
_SAMPLED_REMOTE_GROUPS = 16


def has_far_dates(footers: Sequence[ParquetFooter], column: str) -> bool:
    """Whether a sample of the row groups has a date that nanoseconds cannot hold."""
    groups = [
        (footer, group, leaf)
        for footer in footers
        if column in footer.columns
        for leaf in sorted(footer.int96.intersection(footer.leaves([column])))
        for group in np.flatnonzero(np.diff(footer.offsets)).tolist()
    ]
    if not groups:
        return False
    storage = groups[0][0].file.storage
    rows = sum(footer.group_rows(group) for footer, group, _ in groups)
    most = _SAMPLED_LOCAL_GROUPS if storage.local else _SAMPLED_REMOTE_GROUPS
    count = min(len(groups), most, max(len(groups) * _SAMPLED_ROWS // rows, 2))

    def is_far(place: int) -> bool:
        try:
            batches = _instants(*groups[place], "ms")
            return any((np.abs(values) >= _NANOSECOND_RANGE).any() for values in batches)
        except (OSError, pa.ArrowException):
            return False  # reading the column reports this, if anyone reads it

    first, *rest = np.linspace(0, len(groups) - 1, count).round().astype(int).tolist()
    return is_far(first) or any(parallel_map(is_far, rest, storage.threads))


def in_microseconds(kind: pa.DataType) -> pa.DataType:
    """A flat type, with microseconds if it had nanosecond timestamps."""
    return pa.timestamp("us", kind.tz) if types.is_timestamp(kind) and kind.unit == "ns" else kind


def check_int96(footer: ParquetFooter, group: int, column: str, unit: str) -> None:
    """Raises if pyarrow would wrap or cut a timestamp when reading it in `unit`."""
    if not footer.group_rows(group) or (group, column, unit) in footer.sound_int96:
        return
    for leaf in footer.int96.intersection(footer.leaves([column])):
        units = list({"ms", unit, "ns"})
        for batches in zip(*(_instants(footer, group, leaf, u) for u in units), strict=True):
            read = dict(zip(units, batches, strict=True))
            # Milliseconds never wrap, and nanoseconds are right modulo 2**64.
            scale = _PER_MILLISECOND[unit]
            wrapped = read[unit] // scale != read["ms"]
            cut = read[unit] * (10**6 // scale) != read["ns"]
            # No type holds all of 9999-12-31 23:59:59.999999999, a common "end of time".
            if wrapped.any() or (cut & (np.abs(read["ms"]) < _NANOSECOND_RANGE)).any():
                raise SourceError(
                    f"column {column!r} of {footer.file.shown} has INT96 timestamps that 64 bits "
                    f"of {unit} cannot hold exactly. Choose a unit with tl.from_arrow("
                    "pq.read_table(path, coerce_int96_timestamp_unit=...)), or write the file "
                    "again with TIMESTAMP_MICROS."
                )
    footer.sound_int96.add((group, column, unit))


def _instants(
    footer: ParquetFooter, group: int, leaf: int, unit: str
) -> Iterator[NDArray[np.int64]]:
    reader = open_pages(footer, unit, whole=False)
    for batch in reader.iter_batches(1 << 16, [group], [leaf], use_threads=False):
        array = batch.column(0)
        while array.type.num_fields:
            array = array.flatten()[0] if types.is_struct(array.type) else array.flatten()
        yield array.drop_null().cast(pa.int64()).to_numpy()
