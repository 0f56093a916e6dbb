"""`folds`, and a stratified `split`. What falls on which side is as fixed as a stored format."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from tabload.indices import Rows
from tabload.once import once
from tabload.permutation import Permutation
from tabload.plan.chunks import Chunk
from tabload.plan.masked import Mask, Masked, Rule
from tabload.plan.scanner import collect
from tabload.plan.split import check_keys, hash_keys
from tabload.plan.step import Step
from tabload.table import ColumnMetadata


@dataclass(eq=False, repr=False)
class Deck(Step):
    """It passes its rows on, and gives each a place in a shuffled order to deal them out from.

    All the sides share one, so that the order is worked out once.
    """

    keys: tuple[str, ...]
    seed: int

    tag = "deck"

    def resolve(self) -> tuple[pl.Schema, Mapping[str, ColumnMetadata]]:
        check_keys(self.parent.schema, self.keys)
        return super().resolve()

    def size(self) -> int:
        """How many places there are."""
        return len(self.parent)

    def places(self, rows: slice) -> Rows:
        return Permutation(len(self.parent), "deck", self.seed).rows(rows.start, rows.stop)


@dataclass(eq=False, repr=False)
class GroupDeck(Deck):
    """Rows with the same keys share a place."""

    tag = "group deck"

    def size(self) -> int:
        return self._dealt[0]

    def places(self, rows: slice) -> Rows:
        return self._dealt[1][rows]

    @once
    def _dealt(self) -> tuple[int, Rows]:
        keys = collect(self.parent, list(dict.fromkeys(self.keys)), "dividing rows by a column")
        distinct, ranks = np.unique(hash_keys(keys, self.keys, self.seed), return_inverse=True)
        return self._arranged(len(distinct), ranks)

    def _arranged(self, count: int, ranks: Rows) -> tuple[int, Rows]:
        return count, ranks


@dataclass(eq=False, repr=False)
class ClassDeck(GroupDeck):
    """Each class's rows have consecutive places, so dealing evenly divides each class evenly."""

    tag = "class deck"

    def _arranged(self, count: int, ranks: Rows) -> tuple[int, Rows]:
        rows = len(ranks)
        shuffled = Permutation(rows, "deck", self.seed).rows(0, rows)
        classes = ranks.astype(np.min_scalar_type(count))  # NumPy radix-sorts narrow integers
        places = np.empty(rows, np.int64)
        places[shuffled[np.argsort(classes[shuffled], kind="stable")]] = np.arange(rows)
        return rows, places


@dataclass(eq=False, repr=False)
class Fold(Masked):
    """Every `count`-th place is held out."""

    parent: Deck
    count: int
    number: int
    held_out: bool

    tag = "fold"

    def rule(self) -> Rule:
        if (size := self.parent.size()) < self.count:
            what = "keys" if type(self.parent) is GroupDeck else "rows"
            raise ValueError(f"{size} {what} cannot fill {self.count} folds. Ask for fewer folds.")
        return Rule([], self._keeps)

    def _keeps(self, chunk: Chunk) -> Mask:
        in_fold: Mask = self.parent.places(chunk.rows) % self.count == self.number
        return in_fold if self.held_out else ~in_fold


@dataclass(eq=False, repr=False)
class Share(Masked):
    """Of any run of places, `fraction` is held out, to within one."""

    parent: Deck
    fraction: float
    held_out: bool

    tag = "share"

    def rule(self) -> Rule:
        self.parent.size()  # deals now, and not on a scanning thread
        return Rule([], self._keeps)

    def _keeps(self, chunk: Chunk) -> Mask:
        places = self.parent.places(chunk.rows)
        before, after = (np.floor(at * self.fraction + 0.5) for at in (places, places + 1))
        return np.equal(after > before, self.held_out)
