"""Turn columns of strings or integers, and lists of them, into int64 codes."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import cast

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from tabload.errors import SchemaError
from tabload.features.dtypes import is_text
from tabload.features.elements import replace_elements, with_elements
from tabload.features.encoder import Encoder, Json
from tabload.hashing import hash_buckets
from tabload.kernels.key_table import KeyTable
from tabload.once import once
from tabload.plan.tensors import innermost

NULL, UNSEEN = 1, 2  # and 0 is left for padding


def key_type(name: str, dtype: pl.DataType) -> type[pl.DataType]:
    """The type in which the values of this column, or of its lists, are compared."""
    inner = innermost(dtype)
    if is_text(inner):
        return pl.String
    if inner in (pl.Null, pl.UInt64, pl.Int128, pl.UInt128):
        return inner.base_type()
    if inner.is_integer() or inner == pl.Boolean:
        return pl.Int64
    # pandas stores integers as floats once one is missing.
    how = " (to pl.Int64, if these are ids or codes)" if inner.is_float() else ""
    raise SchemaError(
        f"column {name!r} ({dtype}) holds neither strings nor integers. Cast it{how}, or use "
        "QuantileBuckets for measurements."
    )


def integer_type(lowest: int, highest: int) -> type[pl.DataType]:
    """Decided by the values, so that a vocabulary is the same after saving and loading."""
    if lowest >= -(2**63) and highest < 2**63:
        return pl.Int64
    if lowest >= 0 and highest < 2**64:
        return pl.UInt64
    if lowest >= -(2**127) and highest < 2**127:
        return pl.Int128
    if lowest >= 0 and highest < 2**128:
        return pl.UInt128
    raise OverflowError(f"no integer type holds both {lowest} and {highest}. Use strings.")


def joined(*parts: pl.Series) -> pl.Series:
    """Strings, or integers of any widths, as one Series of the type that a vocabulary holds."""
    filled = [part.alias("") for part in parts if len(part)]
    dtype: type[pl.DataType] = pl.String
    if filled and filled[0].dtype.is_integer():
        ends = [cast(int, end) for part in filled for end in (part.min(), part.max())]
        dtype = integer_type(min(ends), max(ends))
    return pl.concat([pl.Series(dtype=dtype), *(part.cast(dtype) for part in filled)], rechunk=True)


class _Coder(Encoder):
    """Codes the values of a column, keeping the shape of its lists."""

    def expr(self, source: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        key_type(source.meta.output_name(), dtype)
        return source.map_batches(self, with_elements(dtype, pl.Int64), is_elementwise=True)

    @abstractmethod
    def _write(self, keys: pl.Series, out: NDArray[np.int64]) -> None:
        """Write the codes of a flat column."""

    def __call__(self, values: pl.Series) -> pl.Series:
        return replace_elements(self._codes, values)

    def _codes(self, keys: pl.Series) -> pl.Series:
        # polars takes this memory over, and a loose stack holds it, both without a copy.
        codes = pa.allocate_buffer(8 * len(keys))
        self._write(keys, np.frombuffer(codes, np.int64))
        return pl.Series(pa.Array.from_buffers(pa.int64(), len(keys), [None, codes]))


@dataclass(frozen=True)
class Hash(_Coder):
    """Codes by hashing. With nothing to learn, it is also its own `Learner`."""

    cardinality: int
    seed: int

    def _write(self, keys: pl.Series, out: NDArray[np.int64]) -> None:
        hash_buckets(keys, self.seed, range(NULL + 1, self.cardinality), NULL, out)

    def scan(self, values: pl.Series) -> None: ...

    def update(self, scanned: None) -> None: ...

    def finish(self) -> Encoder:
        return self


class Lookup(_Coder):
    """Codes by position in a vocabulary."""

    def __init__(self, values: pl.Series) -> None:
        self.values = values

    @once
    def _table(self) -> KeyTable:
        table = KeyTable(self.values.dtype)
        table.add(self.values, UNSEEN + 1 + np.arange(len(self.values)))
        return table

    def __reduce__(self) -> tuple[object, ...]:
        return Lookup, (self.values,)  # each process builds its own table, at first use

    def check(self, name: str, dtype: pl.DataType, keys: type[pl.DataType] | None = None) -> None:
        """Raise unless a column of this type, compared as `keys`, can hold these values."""
        given, holds_text = keys or key_type(name, dtype), self.values.dtype == pl.String
        if len(self.values) and innermost(dtype) != pl.Null and holds_text != (given == pl.String):
            raise SchemaError(
                f"column {name!r} is {dtype}, but its vocabulary holds "
                f"{'strings' if holds_text else 'integers'}. Cast it to that type."
            )

    def positions(self, keys: pl.Series) -> NDArray[np.int64]:
        """Where each key is in `values`, or a negative number."""
        codes = np.empty(len(keys), np.int64)
        self._write(keys, codes)
        return codes - (UNSEEN + 1)

    def expr(self, source: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        self.check(source.meta.output_name(), dtype)
        return super().expr(source, dtype)

    def state(self) -> Json:
        return {"values": self.values.to_list()}

    def _write(self, keys: pl.Series, out: NDArray[np.int64]) -> None:
        self._table.find(keys, out, null=NULL, absent=UNSEEN)
