"""Consecutive batches that were fetched as one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, repeat
from typing import Any

import numpy as np
import torch

from tabload.batch.allocation import Allocate, fresh
from tabload.batch.batch import Batch
from tabload.batch.columns import Array, Blank, Column, Lists
from tabload.batch.ragged import Ragged

# Makes a tensor of each run of an array's rows, given their offsets.
Cut = Callable[[Array, list[int]], Iterator[torch.Tensor]]


@dataclass
class CutLists:
    """A list column, laid out so that each batch's `Ragged` is two slices."""

    values: Array
    offsets: Array  # each batch's own B + 1, back to back
    cuts: list[int]  # where each batch begins in `values`


class BatchGroup:
    """Columns in memory of their own, which iteration cuts into batches of `sizes` rows.

    Every tensor is wrapped separately, so none shares a torch storage with another.
    """

    def __init__(
        self, columns: Mapping[str, Column], sizes: Sequence[int], allocate: Allocate = fresh
    ) -> None:
        self._offsets = [0, *accumulate(sizes)]
        self.nbytes = 0
        self.columns: dict[str, Any] = self._place(dict(columns), allocate)

    @classmethod
    def side_by_side(
        cls, groups: Sequence[BatchGroup], names: Sequence[str], sizes: Sequence[int]
    ) -> BatchGroup:
        """The columns of groups that have the same rows, in this order and not copied."""
        whole = cls({}, sizes)
        found = {name: column for group in groups for name, column in group.columns.items()}
        whole.columns = {name: found[name] for name in names}
        whole.nbytes = sum(group.nbytes for group in groups)
        return whole

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __iter__(self) -> Iterator[Batch]:
        return self.split(_wrap)

    def split(self, cut: Cut) -> Iterator[Batch]:
        """The batches, with `cut` called once for each array to make its tensors."""
        return self._split_dict(self.columns, self._offsets, cut, Batch)

    def _place(self, column: Column, allocate: Allocate) -> Column:
        """Copy a column's arrays into allocated memory, which for a `Blank` is left unfilled."""
        if isinstance(column, np.ndarray | Blank):
            memory = allocate(math.prod(column.shape) * column.dtype.itemsize)
            self.nbytes += len(memory)
            placed = memory.view(column.dtype).reshape(column.shape)
            if isinstance(column, np.ndarray):
                placed[...] = column
            return placed
        if isinstance(column, Lists):
            values = self._place(column.values, allocate)
            offsets = self._place(Blank((self._offsets[-1] + len(self),), np.dtype("i8")), allocate)
            cuts = column.offsets[self._offsets].tolist()
            for i, (start, stop) in enumerate(pairwise(self._offsets)):
                np.subtract(
                    column.offsets[start : stop + 1], cuts[i], out=offsets[start + i : stop + i + 1]
                )
            return CutLists(values, offsets, cuts)
        if isinstance(column, dict):
            return {name: self._place(child, allocate) for name, child in column.items()}
        self.nbytes += column.nbytes
        return column

    # This limits the speed of small batches, so it is all `map` and `zip`, with no Python frames.
    def _split(self, column: Column, offsets: list[int], cut: Cut) -> Iterator[Any]:
        if isinstance(column, np.ndarray):
            return cut(column, offsets)
        if isinstance(column, CutLists):
            own = [row + i for i, row in enumerate(self._offsets)]
            return map(Ragged, cut(column.values, column.cuts), cut(column.offsets, own))
        if isinstance(column, dict):
            return self._split_dict(column, offsets, cut, dict)
        return _runs(column, offsets)

    def _split_dict(
        self, columns: dict[str, Any], offsets: list[int], cut: Cut, kind: type
    ) -> Iterator[Any]:
        splits = [self._split(column, offsets, cut) for column in columns.values()]
        values = zip(*splits, strict=True) if splits else repeat((), len(self))
        return map(kind, map(zip, repeat(tuple(columns)), values))


def _wrap(array: Array, offsets: list[int]) -> Iterator[torch.Tensor]:
    return map(torch.from_numpy, _runs(array, offsets))


def _runs(array: Any, offsets: list[int]) -> Iterator[Any]:
    count, size = len(offsets) - 1, offsets[1] if len(offsets) > 2 else 0
    # NumPy makes a view in half the time when it iterates as when it slices.
    if size and isinstance(array, np.ndarray) and offsets == [*range(0, count * size + 1, size)]:
        return iter(array.reshape(count, size, *array.shape[1:]))
    return map(array.__getitem__, map(slice, offsets, offsets[1:]))
