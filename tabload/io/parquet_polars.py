"""Decoding Parquet with polars: plain columns for speed, and those that pyarrow cannot decode."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import polars as pl

from tabload.io.file import File, LocalFile
from tabload.io.parquet_footer import ParquetFooter
from tabload.io.remote.ranges import joined
from tabload.io.remote.spill import SpillFile
from tabload.io.threads import LruCache
from tabload.table import CHUNK_BYTES

# polars reads whole column chunks for any slice of a row group, so larger ones are left to pyarrow.
POLARS_GROUP_BYTES = 6 * CHUNK_BYTES


def read_with_polars(
    footer: ParquetFooter, start: int, stop: int, columns: list[str], scans: LruCache[pl.LazyFrame]
) -> pl.DataFrame | None:
    """Some rows and columns, or None if polars fails or cannot be trusted with them."""
    groups = range(footer.group_of(start), footer.group_of(stop - 1) + 1)
    if footer.int96 and footer.int96.intersection(footer.leaves(columns)):
        return None  # polars would wrap far dates
    with ExitStack() as stack:
        try:
            local = stack.enter_context(_local_file(footer, groups, columns))
        except OSError:  # there is no room for a copy
            return None
        try:
            if (scan := scans.get(local)) is None:
                scan = pl.scan_parquet(local.path, glob=False, hive_partitioning=False)
                scan.collect_schema()  # makes it keep the parsed footer for later reads
                scans.put(local, scan)
            chosen = scan.select(pl.nth([footer.columns[name].position for name in columns]))
            frame = chosen.slice(start, stop - start).collect()
        except (Exception, pl.exceptions.PanicException):
            return None
    return frame if frame.height == stop - start else None


def polars_can_open(file: File) -> bool:
    """Whether it can without a copy for each read. A remote file is downloaded in any case."""
    # Python holds the bytes of a path that are not UTF-8 as surrogates.
    return not file.storage.local or file.path.encode(errors="replace").decode() == file.path


@contextmanager
def _local_file(footer: ParquetFooter, groups: range, columns: list[str]) -> Iterator[LocalFile]:
    """The file, or a sparse copy that has only its footer and these column chunks."""
    file, size = footer.file, footer.file.version.size
    if file.storage.local and polars_can_open(file):
        yield LocalFile(file.path)
        return
    ranges = footer.joined_ranges(groups, footer.leaves(columns))
    held = file.hold(ranges)
    try:
        if (local := held.local_file()) is not None:
            yield local
            return
        copy = SpillFile(size, file.read(size - footer.size, size))
        for start, stop in joined(ranges):
            copy.write(start, [file.read(start, stop)])
        yield LocalFile(copy.path, copy.number)
    finally:
        held.release()
