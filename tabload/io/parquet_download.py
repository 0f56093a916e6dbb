"""Which bytes of a remote Parquet file to download at once, ahead of decoding some rows."""

from collections.abc import Iterator
from contextlib import contextmanager

from tabload.io.file import HeldBytes
from tabload.io.parquet_footer import ParquetFooter
from tabload.io.parquet_polars import POLARS_GROUP_BYTES
from tabload.io.threads import LruCache
from tabload.table import CHUNK_BYTES

_PEEK_ROWS = 4096
_PAGE_BYTES = 5 << 18  # a little over what writers aim for


def is_peek(footer: ParquetFooter, stop: int, columns: list[str]) -> bool:
    """Whether a read ends in the first pages of a large remote row group, as `head` does."""
    group = footer.group_of(stop - 1)
    return (
        not footer.file.storage.local
        and stop - footer.offsets[group] <= _PEEK_ROWS < footer.group_rows(group)
        and footer.group_bytes(group, columns) > CHUNK_BYTES
    )


def wanted_ranges(
    footer: ParquetFooter, start: int, stop: int, columns: list[str]
) -> list[tuple[int, int]]:
    """Whole column chunks, as polars reads them, or their first pages where pyarrow will decode."""
    first, last, leaves = footer.group_of(start), footer.group_of(stop - 1), footer.leaves(columns)
    if (
        not is_peek(footer, stop, columns)
        and footer.group_bytes(last, columns) <= POLARS_GROUP_BYTES
    ):
        return footer.joined_ranges(range(first, last + 1), leaves)
    ends = footer.byte_ranges([last], leaves)
    share = (stop - footer.offsets[last]) / footer.group_rows(last)
    ends = [(a, min(a + int((b - a) * share) + _PAGE_BYTES, b)) for a, b in ends]
    return [*footer.joined_ranges(range(first, last), leaves), *ends]


@contextmanager
def downloaded(
    footer: ParquetFooter, start: int, stop: int, columns: list[str], recent: LruCache[HeldBytes]
) -> Iterator[None]:
    """Hold the bytes of these rows, which are in one row group or in a few small ones.

    If nothing had read them ahead, and the next read may go on in the group, `recent` keeps them.
    """
    group = footer.group_of(stop - 1)
    size = 0 if footer.file.storage.local else footer.group_bytes(group, columns)
    # The pages before a row deep inside a huge group would be downloaded again for each read.
    if not size or (size > POLARS_GROUP_BYTES and not is_peek(footer, stop, columns)):
        yield
        return
    held = footer.file.hold(wanted_ranges(footer, start, stop, columns))
    is_kept = held.nbytes and (stop < footer.offsets[group + 1] or size > CHUNK_BYTES)
    try:
        yield
    except (Exception, KeyboardInterrupt):
        is_kept = False  # or the next read would get this one's failure
        raise
    finally:
        if is_kept:
            recent.put(None, held)
        else:
            held.release()
