"""Hashes that never change: splits, hash buckets, orders and saved state all rest on them."""

import hashlib
from collections.abc import Sequence

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from tabload import kernels
from tabload.errors import SchemaError
from tabload.kernels.keys import key_chunks

Hashes = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_NULL = np.uint64(0x6E756C6C6E756C6C)


def digest(*parts: int | str | bytes, size: int = 16) -> bytes:
    """A digest of a sequence of values, in which each value's position counts."""
    state = hashlib.shake_128()
    for part in parts:
        data = part if isinstance(part, bytes) else str(part).encode(errors="surrogatepass")
        state.update(len(data).to_bytes(8, "little") + data)
    return state.digest(size)


def derive_key(*parts: int | str | bytes) -> int:
    """64 bits that depend on every part: (1, 2) and (2, 1) are unrelated."""
    return int.from_bytes(digest(*parts, size=8), "little")


def derive_identity(parent: str, *parts: int | str | bytes) -> str:
    """The identity of rows that are chosen from `parent` in the way that `parts` describe."""
    rows, reordering = split_identity(parent)
    return digest(rows, *parts).hex() + (f"+{reordering}" if reordering else "")


def with_reordering(identity: str, digests: Sequence[str]) -> str:
    """Add the digests of reordered columns. They stay apart, since older states lack them."""
    rows, earlier = split_identity(identity)
    return f"{rows}+{digest(earlier, *digests, size=8).hex()}" if digests else identity


def split_identity(identity: str) -> tuple[str, str]:
    rows, _, reordering = identity.partition("+")
    return rows, reordering


def hash_integers(values: NDArray[np.integer], key: int) -> Hashes:
    """SplitMix64's output at these positions of the stream that `key` starts."""
    return kernels.splitmix(values.astype(np.uint64) * _GOLDEN + np.uint64(key))


def unit_interval(hashes: Hashes) -> NDArray[np.float64]:
    """Hashes as evenly spread floats in [0, 1)."""
    return (hashes >> np.uint64(11)).astype(np.float64) * 2.0**-53


def stable_hash(values: pl.Series, seed: int) -> Hashes:
    """Hash by value: the same for every integer width, and for every way of holding text."""
    key, hashes = derive_key("values", seed), np.empty(len(values), np.uint64)
    null = int(kernels.splitmix(np.array([key], np.uint64) ^ _NULL)[0])
    for rows, keys in key_chunks(_as_keys(values)):
        kernels.hash_keys(keys, key, null, 0, 0, hashes[rows])
    return hashes


def hash_buckets(
    values: pl.Series, seed: int, buckets: range, null: int, out: NDArray[np.int64]
) -> None:
    """Write the bucket that each value's `stable_hash` chooses, or `null` for a null."""
    key = derive_key("values", seed)
    for rows, keys in key_chunks(_as_keys(values)):
        kernels.hash_keys(keys, key, null, buckets.stop - buckets.start, buckets.start, out[rows])


def _as_keys(values: pl.Series) -> pl.Series:
    dtype = values.dtype
    if dtype in (pl.String, pl.Binary, pl.Int64, pl.UInt64):
        return values
    name, values = values.name, values.alias("")  # polars takes "^a$" for a pattern
    if isinstance(dtype, pl.Categorical | pl.Enum | pl.Decimal):
        return values.cast(pl.String)
    if dtype.is_float():
        floats = values.cast(pl.Float64).to_numpy()
        one_zero_one_nan = np.where(np.isnan(floats), np.nan, floats + 0.0)
        return pl.Series(pa.array(one_zero_one_nan.view("u8"), mask=values.is_null().to_numpy()))
    if dtype.is_integer() or dtype.is_temporal() or dtype in (pl.Boolean, pl.Null):
        return values.to_physical().cast(pl.Int64)
    raise SchemaError(
        f"column {name!r} ({dtype}) cannot be hashed. Use a column of numbers, times or strings."
    )
