"""The kernels in NumPy: the definition of what the C ones compute, and their stand-in.

Arrays are contiguous. Indices, starts and offsets are int64.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Fields = tuple[tuple[int, int, Array], ...]  # offset in a record, width in bytes, column

ROUNDS = 6


class Concat(NamedTuple):
    parts: list[Array]  # each with a row for a record
    stride: int
    starts: Array  # the number of each part's first record, then the total


def concat(buffers: tuple[Array, ...], stride: int) -> Concat:
    """Number the buffers' records end to end. The gathers take this in place of one buffer."""
    if stride < 1:
        raise ValueError("the stride must be positive")
    parts = [_table(buffer, stride, 0, ()) for buffer in buffers]
    return Concat(parts, stride, np.cumsum([0, *map(len, parts)]))


def shift(records: Concat, indices: Array, shifts: Array, values: Array) -> None:
    """Add to `values[i]` the shift of the part that holds record `indices[i]`."""
    if len(values) != len(indices) or len(shifts) != len(records.parts):
        raise ValueError("each index needs one value, and each part one shift")
    values += shifts[_part_of(records, indices)]


def gather(records: Array | Concat, stride: int, indices: Array, fields: Fields) -> None:
    """Copy each field of the chosen records into its column."""
    whole = _as_concat(records, stride)
    _table(np.empty(0), stride, len(indices), fields)
    rows = _take(whole, indices)
    for offset, width, column in fields:
        _bytes(column).reshape(len(rows), width)[:] = rows[:, offset : offset + width]


def gather_runs(
    records: Array | Concat, stride: int, starts: Array, counts: Array, length: int, fields: Fields
) -> None:
    """Give each run `length` values in each column: zeros, then its `counts[i]` records' fields."""
    if len(counts) != len(starts) or length < 1:
        raise ValueError("each run needs a start, a count and a positive length")
    whole = _as_concat(records, stride)
    _table(np.empty(0), stride, len(starts) * length, fields)
    if (
        (counts < 0) | (counts > length) | (starts < 0) | (starts > whole.starts[-1] - counts)
    ).any():
        raise IndexError("a run is out of range")
    rows = np.zeros((len(starts), length, stride), np.uint8)
    positions = span_positions(starts, np.append(0, counts.cumsum()))
    rows[np.arange(length)[::-1] < counts[:, None]] = _take(whole, positions)
    for offset, width, column in fields:
        _bytes(column).reshape(*rows.shape[:2], width)[:] = rows[..., offset : offset + width]


def interleave(records: Array, stride: int, fields: Fields) -> None:
    """Copy each column into its field of every record."""
    table = _table(records, stride, records.nbytes // max(stride, 1), fields)
    for offset, width, column in fields:
        if width and len(table):
            item = f"V{width}"
            table[:, offset : offset + width].view(item)[:, 0] = _bytes(column).view(item)


def gather_spans(
    heap: Array | Concat, size: int, starts: Array, offsets: Array, out: Array
) -> None:
    """Fill `out[offsets[i]:offsets[i + 1]]` from `heap[starts[i]:]`, in items of `size` bytes."""
    if size < 1 or len(offsets) != len(starts) + 1 or offsets[0]:
        raise ValueError("the offsets do not cover the output")
    if int(offsets[-1]) * size != out.nbytes:
        raise ValueError("the offsets do not cover the output")
    items, lengths = _as_concat(heap, size), np.diff(offsets)
    # A span must end in the part in which it starts.
    ends = items.starts[items.starts[:-1].searchsorted(starts, "right")]
    if ((offsets[1:] < 0) | (lengths < 0) | (starts < 0) | (starts > ends - lengths)).any():
        raise IndexError("a span is out of range")
    _bytes(out).reshape(-1, size)[:] = _take(items, span_positions(starts, offsets))


def span_positions(starts: Array, offsets: Array) -> NDArray[np.int64]:
    """The position of every item of every span."""
    positions: NDArray[np.int64] = np.repeat(starts - offsets[:-1], np.diff(offsets))
    return positions + np.arange(len(positions))


def permute(
    size: int, high: int, low: int, keys: Array, start: int, first: int, out: Array
) -> None:
    """Map positions from `start` on to rows from `first` on, by a keyed bijection of `range(size)`.

    A position is two digits, in radices `high` and `low`. Each round of a Feistel network adds
    a hash of one digit to the other. A result past `size` goes through again (cycle walking).
    """
    radices_suit = 1 <= min(high, low) <= max(high, low) <= 2**31
    if not (radices_suit and (high - 1) * low < size <= high * low and keys.nbytes == 8 * ROUNDS):
        raise ValueError("the radices or keys do not suit the size")
    if not 0 <= start <= size - len(out):
        raise IndexError("a position is out of range")
    out[:] = np.arange(start, start + len(out))
    pending = np.arange(len(out))
    bits = 16 if max(high, low) <= 2**16 else 32  # products that fit 32 bits vectorise better
    while len(pending):
        one, other = np.divmod(out[pending], low)
        for key in keys.reshape(-1, 2, 2):
            one = (one + _round_hash(other, high, key[0], bits)) % high
            other = (other + _round_hash(one, low, key[1], bits)) % low
        out[pending] = one * low + other
        pending = pending[out[pending] >= size]
    out += first


def weave(first: Array, second: Array, share: int, total: int, phase: int, out: Array) -> None:
    """Merge two sequences of int64, of which `first` has `share` in every `total`.

    Each place adds `share` to `phase`, and is `first`'s if that passes a multiple of `total`.
    """
    suits = 0 < share < total <= 2**62 and 0 <= phase < total
    taken = (phase + len(out) * share) // total if suits else -1
    if (len(first), len(second)) != (taken, len(out) - taken):
        raise ValueError("the lengths do not suit the share")
    turns, step = np.empty(len(out), bool), 2**62 // share  # so that no product overflows
    for at in range(0, len(out), step):
        before = (phase + at * share) % total + np.arange(min(step, len(out) - at)) * share
        turns[at : at + step] = before % total >= total - share
    out[turns], out[~turns] = first, second


def splitmix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser: a bijection in which every bit affects every other."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _round_hash(digit: Array, radix: int, key: Array, bits: int) -> Array:
    x = (digit.astype(np.uint32) ^ key[0]) * np.uint32(0x9E3779B1)
    x = ((x ^ (x >> np.uint32(16))) + key[1]) * np.uint32(0x85EBCA6B)
    scaled: Array = ((x.astype(np.int64) >> (32 - bits)) * radix) >> bits
    return scaled


def _as_concat(records: Array | Concat, stride: int) -> Concat:
    whole = records if isinstance(records, Concat) else concat((records,), stride)
    if whole.stride != stride:
        raise ValueError("the stride must be the records' own")
    return whole


def _part_of(records: Concat, indices: Array) -> Array:
    if len(indices) and not 0 <= indices.min() <= indices.max() < records.starts[-1]:
        raise IndexError("a row is out of range")
    return records.starts[1:].searchsorted(indices, "right")


def _take(records: Concat, indices: Array) -> Array:
    parts = _part_of(records, indices)
    if len(records.parts) == 1:
        return records.parts[0].take(indices, axis=0)
    rows, order = np.empty((len(indices), records.stride), np.uint8), np.argsort(parts)
    for places in filter(len, np.split(order, np.flatnonzero(np.diff(parts[order])) + 1)):
        part = parts[places[0]]
        rows[places] = records.parts[part].take(indices[places] - records.starts[part], axis=0)
    return rows


def _bytes(array: Array) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def _table(records: Array, stride: int, rows: int, fields: Fields) -> NDArray[np.uint8]:
    if stride < 1:
        raise ValueError("the stride must be positive")
    for offset, width, column in fields:
        if not 0 <= offset <= offset + width <= stride or column.nbytes != rows * width:
            raise ValueError("a field does not fit its record or column")
    count = records.nbytes // stride
    return _bytes(records)[: count * stride].reshape(count, stride)
