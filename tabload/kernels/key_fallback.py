"""The kernels over `Keys` in NumPy and polars: what the C ones compute, and their stand-in."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from tabload.kernels.fallback import Array, splitmix
from tabload.kernels.keys import VIEW_BYTES, Keys

_LEAST_MERGE_ROWS = 1 << 18


def hash_keys(keys: Keys, seed: int, null: int, buckets: int, first: int, out: Array) -> None:
    """Each key's hash, or with `buckets`, its remainder plus `first`. A null gives `null`."""
    array = _array(keys, out)
    if keys.width == VIEW_BYTES:
        hashes = _hash_strings(array, seed)
    else:
        integers = array.fill_null(0).to_numpy()
        hashes = splitmix(integers * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed))
    if buckets:
        hashes = hashes % np.uint64(buckets) + np.uint64(first)
    hashes[array.is_null().to_numpy(zero_copy_only=False)] = null
    out.view(np.uint64)[:] = hashes


@dataclass
class _Table:
    width: int
    items: pl.DataFrame  # sorted by key
    pending: list[pl.DataFrame] = field(default_factory=list)

    def merged(self) -> pl.DataFrame:
        if pending := self.pending:
            self.items = pl.concat([self.items, *pending]).group_by("key").sum().sort("key")
            self.pending = []
        return self.items


def table_new(width: int, secret: bytes) -> _Table:
    """An empty table from keys of this width to positive numbers."""
    if width not in (8, VIEW_BYTES) or len(secret) != 32:
        raise ValueError("a table needs a width of 8 or 16, and 32 secret bytes")
    dtype = pl.Binary if width == VIEW_BYTES else pl.UInt64
    return _Table(width, pl.DataFrame(schema={"key": dtype, "number": pl.Int64}))


def table_add(table: _Table, keys: Keys, amounts: Array | None) -> None:
    """Add its amount, or 1, to each key's number. Nulls are left out."""
    values = pl.Series(_array(keys, amounts, table.width))
    numbers = np.ones(len(values), np.int64) if amounts is None else amounts
    added = pl.DataFrame({"key": values, "number": numbers}).drop_nulls()
    if (added["number"] < 1).any():
        raise ValueError("a number must be positive")
    table.pending.append(added.group_by("key").sum())
    if amounts is not None or sum(map(len, table.pending)) > max(
        _LEAST_MERGE_ROWS, len(table.items)
    ):
        table.merged()


def table_find(table: _Table, keys: Keys, null: int, absent: int, out: Array) -> None:
    """Each key's number, `absent` if it has none, or `null`, which is positive."""
    values, items = pl.Series(_array(keys, out, table.width)), table.merged()
    if not null:
        raise ValueError("a null's number is 0")
    out[:] = absent
    if len(items) and len(values):
        near = items[items["key"].search_sorted(values).clip(0, len(items) - 1)]
        np.copyto(out, near["number"], where=near["key"].eq_missing(values).to_numpy())
    out[values.is_null().to_numpy()] = null


def table_items(table: _Table) -> tuple[Any, Any, Any]:
    """The keys' bytes end to end, their int64 offsets, and their numbers, in any order."""
    keys, numbers = table.merged().rechunk()
    if table.width == VIEW_BYTES:
        data, offsets = _spans(keys.to_arrow())
    else:
        data, offsets = keys.to_numpy(), 8 * np.arange(len(keys) + 1)
    return data, offsets, numbers.to_numpy()


def _array(keys: Keys, beside: Array | None, width: int | None = None) -> pa.Array:
    """The keys as Arrow, once they are known to suit a table's `width` and an array of int64."""
    size, bits = memoryview(keys.values).nbytes, keys.validity
    if keys.width not in ((8, VIEW_BYTES) if width is None else (width,)) or size % keys.width:
        raise ValueError("the keys do not suit their width or the table")
    rows, valid = size // keys.width, None
    if bits is not None:
        valid = np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")
        valid = valid[keys.first_bit :][:rows].view(bool)
    if keys.first_bit < 0 or (valid is not None and len(valid) < rows):
        raise ValueError("the keys do not suit their validity")
    if beside is not None and beside.nbytes != 8 * rows:
        raise ValueError("the output or the amounts do not suit the keys")
    nulls = np.zeros(rows, bool) if valid is None else ~valid
    if keys.width == 8:
        return pa.array(np.frombuffer(keys.values, np.uint64), mask=nulls)
    views = np.frombuffer(keys.values, np.uint32).reshape(rows, 4) * ~nulls[:, None]
    lengths, _, heaps, starts = views[views[:, 0] > 12].astype(np.int64).T
    sizes = np.array([*(memoryview(heap).nbytes for heap in keys.heaps), 0])
    if (starts + lengths > sizes[heaps.clip(max=len(keys.heaps))]).any():
        raise IndexError("a string is out of range")
    buffers = map(pa.py_buffer, (np.packbits(~nulls, bitorder="little"), views, *keys.heaps))
    return pa.Array.from_buffers(pa.binary_view(), rows, [*buffers]).cast(pa.large_binary())


def _spans(array: pa.Array) -> tuple[Array, Array]:
    _, offsets, data = array.buffers()
    return np.frombuffer(data or b"", np.uint8), np.frombuffer(offsets, np.int64, len(array) + 1)


def _hash_strings(array: pa.Array, seed: int) -> Array:
    """Mix each string's length, then its little-endian words one by one."""
    data, offsets = _spans(array)
    starts, lengths = offsets[:-1], np.diff(offsets)
    padded = np.concatenate([data, np.zeros(8, np.uint8)])
    hashes = splitmix(lengths.astype(np.uint64) + np.uint64(seed))
    active, done = np.flatnonzero(lengths), 0
    while len(active):
        places = done + np.arange(8)
        word = padded[starts[active, None] + places] * (places < lengths[active, None])
        hashes[active] = splitmix(hashes[active] ^ word.view("<u8")[:, 0])
        done += 8
        active = active[lengths[active] > done]
    return hashes
