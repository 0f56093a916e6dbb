"""One side of a `split`. What falls on which side is as fixed as a stored format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tabload.errors import SchemaError
from tabload.hashing import hash_integers, stable_hash, unit_interval
from tabload.permutation import Permutation
from tabload.plan.chunks import Chunk
from tabload.plan.expressions import missing_column
from tabload.plan.masked import Mask, Masked, Rule
from tabload.table import ColumnMetadata


@dataclass(eq=False, repr=False)
class Split(Masked):
    fraction: float
    by: tuple[str, ...]
    seed: int
    held_out: bool

    tag = "split"

    @property
    def is_row_wise(self) -> bool:
        return bool(self.by)

    def resolve(self) -> tuple[pl.Schema, Mapping[str, ColumnMetadata]]:
        check_keys(self.parent.schema, self.by)
        return super().resolve()

    def rule(self) -> Rule:
        return Rule(list(dict.fromkeys(self.by)), self._by_key if self.by else self._by_position)

    def _by_position(self, chunk: Chunk) -> Mask:
        rows = len(self.parent)
        places = Permutation(rows, "split", self.seed).rows(chunk.rows.start, chunk.rows.stop)
        return np.equal(places < round(self.fraction * rows), self.held_out)

    def _by_key(self, chunk: Chunk) -> Mask:
        hashes = hash_keys(chunk.frame, self.by, self.seed)
        return np.equal(unit_interval(hashes) < self.fraction, self.held_out)


def check_keys(schema: pl.Schema, names: Sequence[str]) -> None:
    for name in names:
        if name not in schema:
            raise missing_column(f"there is no column {name!r} to split by", schema)
        try:
            stable_hash(pl.Series(dtype=schema[name]), 0)
        except SchemaError:
            raise SchemaError(
                f"column {name!r} ({schema[name]}) cannot be hashed. Split by a column of "
                "numbers, times or strings."
            ) from None


def hash_keys(frame: pl.DataFrame, names: Sequence[str], seed: int) -> NDArray[np.uint64]:
    hashes = np.zeros(frame.height, np.uint64)
    for name in names:
        keys = frame.get_column(name).alias("")  # polars takes "^a$" for a pattern
        # Hashed again, so that a split says nothing about a hash bucket.
        hashes = hash_integers(hashes ^ stable_hash(keys, seed), 1)
    return hashes
