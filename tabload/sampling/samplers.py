"""Batch samplers that shard and resume exactly, with no Python work per row."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch.utils.data import Sampler

from tabload import kernels
from tabload.hashing import derive_key, digest, hash_integers, unit_interval
from tabload.indices import Rows, Selection, as_rows, positive
from tabload.internals.torch import never_compiled
from tabload.once import once
from tabload.permutation import Permutation
from tabload.sampling.orders import Order, RowSchedule, Schedule
from tabload.sampling.shards import Segment


class OrderedBatchSampler(Sampler[list[int]], ABC):
    """Under `tl.DataLoader`, the loader's seed, epoch and shard apply. Elsewhere, each `iter` is
    the next epoch of `seed`, or of a seed drawn from torch."""

    @never_compiled
    def __init__(self, rows: int, size: int, drop_last: bool, seed: int | None) -> None:
        self._rows, self._size, self._drop_last = rows, size, drop_last
        self._seed = None if seed is None else operator.index(seed)
        self._drawn_seed: int | None = None
        self._epoch = 0

    @abstractmethod
    def _schedule(
        self, seed: int, epoch: int, segments: Sequence[Segment], rank: int
    ) -> Schedule: ...

    @abstractmethod
    def _identity(self) -> str: ...

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next iteration gives.

        Args:
            epoch: The epoch's number, from 0.

        Examples:
            >>> sampler = tl.GroupBatchSampler(range(100), groups_per_batch=10, seed=0)
            >>> first = list(sampler)
            >>> sampler.set_epoch(0)
            >>> list(sampler) == first
            True
        """
        self._epoch = self._asked_epoch = operator.index(epoch)  # which the loader takes over

    def _order(self, rows: int) -> Order:
        if self._rows != rows:
            raise ValueError(
                f"the {type(self).__name__} was made for {self._rows:,} rows, but the dataset has "
                f"{rows:,}. Give it one value for each row."
            )
        return Order(self._schedule, lambda: self._known_identity)

    @once
    def _known_identity(self) -> str:
        """Kept, since it reads a value for each row, and state may be saved at every step."""
        return self._identity()

    def _segment(self, world: int, even: bool) -> Segment:
        return Segment(world, self._size, self._drop_last, even)

    @never_compiled
    def __len__(self) -> int:
        return self._whole(0, 0).steps

    @never_compiled
    def __iter__(self) -> Iterator[list[int]]:
        if self._drawn_seed is None:
            self._drawn_seed = draw_seed(None) if self._seed is None else self._seed
        epoch, self._epoch = self._epoch, self._epoch + 1
        schedule = self._whole(self._drawn_seed, epoch)
        for step in range(schedule.steps):
            yield as_rows(schedule.batches(step, step + 1)[0]).tolist()

    def _whole(self, seed: int, epoch: int) -> Schedule:
        return self._schedule(seed, epoch, [self._segment(1, True)], 0)


class WeightedBatchSampler(OrderedBatchSampler):
    """A `batch_sampler=` that draws rows at random, in proportion to their weights.

    Unlike torch's `WeightedRandomSampler`, it has no limit of 2^24 rows. For the same proportion
    of each class in every batch, use `tl.mix`.

    Args:
        weights: A number for each row, none of them negative, as a list, array, tensor, Series or
            table of one column.
        batch_size: The rows in a batch.
        num_samples: The rows to draw in an epoch. By default, as many as there are, or without
            replacement as many as weigh more than 0.
        replacement: Whether an epoch may draw a row twice. If not, heavy rows tend to come first,
            so the batches are not balanced.
        drop_last: Whether to leave out a short last batch.
        seed: Fixes the order, unless the loader has a `seed`. By default, one is drawn from torch.

    Examples:
        >>> table = tl.from_polars(pl.DataFrame({"id": [0, 1, 2], "weight": [0.0, 1.0, 0.0]}))
        >>> sampler = tl.WeightedBatchSampler(table.select("weight"), 2, num_samples=4)
        >>> [batch["id"].tolist() for batch in tl.DataLoader(table, batch_sampler=sampler)]
        [[1, 1], [1, 1]]
    """

    @never_compiled
    def __init__(
        self,
        weights: Any,
        batch_size: int,
        *,
        num_samples: int | None = None,
        replacement: bool = True,
        drop_last: bool = False,
        seed: int | None = None,
    ) -> None:
        values = _column(weights, "weights").cast(pl.Float64).to_numpy()
        if not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
            raise ValueError("weights must be finite and not negative, and one must be above 0")
        super().__init__(len(values), positive(batch_size, "batch_size"), drop_last, seed)
        self._candidates = np.flatnonzero(values)
        self._weights = values[self._candidates] / values.max()
        self._cumulative = self._weights.cumsum()
        self._replacement = replacement
        default = len(values) if replacement else len(self._candidates)
        self._draws = default if num_samples is None else positive(num_samples, "num_samples")
        if not replacement and self._draws > default:
            raise ValueError(
                f"cannot draw {self._draws:,} rows without replacement from the {default:,} "
                "whose weight is above 0"
            )

    @classmethod
    @never_compiled
    def balanced(cls, labels: Any, batch_size: int, **options: Any) -> WeightedBatchSampler:
        """Make a sampler that draws each distinct label equally often, on average.

        Args:
            labels: A label for each row, as a list, array, tensor, Series or table of one column.
            batch_size: The rows in a batch.
            **options: `num_samples`, `replacement`, `drop_last` or `seed`, as for the class.

        Examples:
            >>> labels = np.array([1] * 10 + [0] * 990)
            >>> [rows] = tl.WeightedBatchSampler.balanced(labels, 1000, seed=0)
            >>> print(labels[rows].mean().round(1))
            0.5
        """
        counts = _column(labels, "labels").to_frame("key").select(pl.len().over("key"))
        return cls(1 / counts.to_series(), batch_size, **options)

    def _schedule(self, seed: int, epoch: int, segments: Sequence[Segment], rank: int) -> Schedule:
        def uniform(start: int, stop: int) -> NDArray[np.float64]:
            key = derive_key("weighted", seed, epoch)
            return unit_interval(hash_integers(np.arange(start, stop), key))

        def draw(start: int, stop: int) -> Rows:
            targets = uniform(start, stop) * self._cumulative[-1]
            places: Rows = np.searchsorted(self._cumulative[:-1], targets, "right")
            return self._candidates[places]

        @cache  # put off, because `len()` makes a schedule without asking for its rows
        def race() -> Rows:
            """Each row waits an exponential time at its weight's rate; the earliest win."""
            times = -np.log1p(-uniform(0, len(self._weights))) / self._weights
            return self._candidates[np.argsort(times, kind="stable")]

        rows = draw if self._replacement else lambda start, stop: race()[start:stop].copy()
        return RowSchedule(self._draws, segments, rank, rows)

    def _identity(self) -> str:
        content = _digest(self._candidates, self._weights)
        return f"weights {content}, {self._draws} draws, replacement={self._replacement}"


class GroupBatchSampler(OrderedBatchSampler):
    """A `batch_sampler=` whose batches are whole groups, such as all the results of a query.

    A group's rows are next to each other in the batch, in the table's order.

    Args:
        keys: A key for each row, as a list, array, tensor, Series or table of one column. Rows
            with the same key are a group, wherever they are in the table.
        groups_per_batch: The groups in a batch.
        shuffle: Whether to shuffle the groups. If not, they come in order of their first rows.
        drop_last: Whether to leave out a last batch that has fewer groups.
        seed: Fixes the order, unless the loader has a `seed`. By default, one is drawn from torch.

    Examples:
        >>> table = tl.from_polars(pl.DataFrame({"query": [7, 8, 7, 9]}))
        >>> sampler = tl.GroupBatchSampler(table.select("query"), 2, shuffle=False)
        >>> [batch["query"].tolist() for batch in tl.DataLoader(table, batch_sampler=sampler)]
        [[7, 7, 8], [9]]
    """

    @never_compiled
    def __init__(
        self,
        keys: Any,
        groups_per_batch: int,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int | None = None,
    ) -> None:
        frame = _column(keys, "keys").to_frame("key").with_row_index("row")
        super().__init__(
            len(frame), positive(groups_per_batch, "groups_per_batch"), drop_last, seed
        )
        firsts = frame.select(pl.col("row").min().over("key")).to_series().to_numpy()
        self._members = np.argsort(firsts, kind="stable")
        self._offsets = _offsets(np.unique(firsts, return_counts=True)[1])
        self._shuffle = shuffle

    def _schedule(self, seed: int, epoch: int, segments: Sequence[Segment], rank: int) -> Schedule:
        count = len(self._offsets) - 1
        groups = Permutation(count, "groups", seed, epoch).rows if self._shuffle else slice
        return _Members(RowSchedule(count, segments, rank, groups), self._members, self._offsets)

    def _identity(self) -> str:
        return f"groups {_digest(self._members, self._offsets)}, shuffle={self._shuffle}"


class TokenBatchSampler(OrderedBatchSampler):
    """A `batch_sampler=` that puts rows of similar length together, to waste little on padding.

    Lengths within about 10% share a bucket. Rows are shuffled within buckets, and batches across
    them. Every epoch has the same number of batches.

    Args:
        lengths: An integer for each row, as a list, array, tensor, Series or table of one column.
        max_tokens: The most tokens in a batch, once its rows are padded to the longest. A row that
            is longer than this is an error.
        shuffle: Whether to shuffle. If not, the buckets come shortest first.
        seed: Fixes the order, unless the loader has a `seed`. By default, one is drawn from torch.

    Examples:
        >>> list(tl.TokenBatchSampler([2, 8, 2, 2, 8], max_tokens=8, shuffle=False))
        [[0, 2, 3], [1], [4]]
    """

    @never_compiled
    def __init__(
        self, lengths: Any, max_tokens: int, *, shuffle: bool = True, seed: int | None = None
    ) -> None:
        column = _column(lengths, "lengths")
        if len(column) and (not column.dtype.is_integer() or column.null_count()):
            raise ValueError(f"lengths must be integers without nulls, not {column.dtype}")
        values = column.cast(pl.Int64).to_numpy()
        super().__init__(len(values), positive(max_tokens, "max_tokens"), False, seed)
        if len(wrong := np.flatnonzero((values < 0) | (values > max_tokens))):
            raise ValueError(
                f"row {wrong[0]} has length {values[wrong[0]]}, which is not between 0 and "
                f"max_tokens={max_tokens}. Truncate or filter such rows, or raise max_tokens."
            )
        limits = [1]
        while limits[-1] < values.max(initial=0):
            limits.append(limits[-1] + 1 + limits[-1] // 10)
        self._buckets = np.searchsorted(limits, values).astype(np.int16)
        self._longest = np.ones(len(limits), np.int64)
        np.maximum.at(self._longest, self._buckets, values)
        self._shuffle = shuffle

    def _schedule(self, seed: int, epoch: int, segments: Sequence[Segment], rank: int) -> Schedule:
        rows = np.arange(self._rows)
        for number, segment in enumerate(segments):
            rows, offsets = self._pack(rows, segment, ("tokens", seed, epoch, number))
            if number < len(segments) - 1:
                rows = np.sort(
                    rows[offsets[min(segment.steps * segment.world, len(offsets) - 1)] :]
                )
        return _Members(_Dealt(len(offsets) - 1, segments[-1], rank), rows, offsets)

    def _pack(self, rows: Rows, segment: Segment, key: tuple[str | int, ...]) -> tuple[Rows, Rows]:
        """The rows batch by batch, and the offsets of the batches."""
        if self._shuffle:
            rows = rows[Permutation(len(rows), *key).rows(0, len(rows))]
        rows = rows[np.argsort(self._buckets[rows], kind="stable")]
        counts = np.bincount(self._buckets[rows], minlength=len(self._longest))
        batches = -(-counts // np.maximum(segment.size // self._longest, 1))
        for _ in range(-int(batches.sum()) % segment.world if segment.even else 0):
            # Another batch in the bucket with the fullest ones, so that ranks take equal steps.
            fullest = np.argmax(counts / np.maximum(batches, 1))
            batches[fullest] += batches[fullest] < counts[fullest]
        bucket = np.repeat(np.arange(len(batches)), batches)
        each, extra = np.divmod(counts[bucket], batches[bucket])
        sizes = each + (np.arange(len(bucket)) - _offsets(batches)[bucket] < extra)
        starts = _offsets(sizes)[:-1]
        if self._shuffle:
            order = Permutation(len(sizes), "batches", *key).rows(0, len(sizes))
            starts, sizes = starts[order], sizes[order]
        return rows[kernels.span_positions(starts, _offsets(sizes))], _offsets(sizes)

    def _identity(self) -> str:
        return f"lengths {_digest(self._buckets, self._longest)}, shuffle={self._shuffle}"


class _Dealt:
    """Numbered batches, dealt to the ranks in turn."""

    def __init__(self, count: int, segment: Segment, rank: int) -> None:
        self._count, self._world, self._rank = count, segment.world, rank
        self.steps = len(range(0 if segment.even else rank, count, segment.world))
        self.repeats = segment.even and count % segment.world > 0

    def batches(self, first: int, last: int) -> tuple[Selection, list[int]]:
        numbers = (np.arange(first, last) * self._world + self._rank) % self._count
        return numbers, [1] * len(numbers)


class _Members:
    """A schedule of units, each of which stands for a run of `members`."""

    def __init__(self, units: Schedule, members: Rows, offsets: Rows) -> None:
        self.units, self.members, self.offsets = units, members, offsets
        self.steps, self.repeats = units.steps, units.repeats

    def batches(self, first: int, last: int) -> tuple[Selection, list[int]]:
        selection, counts = self.units.batches(first, last)
        units = as_rows(selection)
        offsets = _offsets(self.offsets[units + 1] - self.offsets[units])
        rows = self.members[kernels.span_positions(self.offsets[units], offsets)]
        return rows, np.diff(offsets[_offsets(counts)]).tolist()


def draw_seed(generator: torch.Generator | None) -> int:
    """Below 2**53, so that any JSON reader keeps it exact."""
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**53, (), generator=generator, device=device))


def _column(values: Any, name: str) -> pl.Series:
    if isinstance(values, torch.Tensor):
        values = (values.double() if values.is_floating_point() else values).detach().cpu().numpy()
    if hasattr(values, "__getbatch__"):
        values = values.to_polars()
    if isinstance(values, pl.DataFrame) and values.width == 1:
        values = values.to_series()
    if isinstance(values, str | pl.DataFrame) or getattr(values, "ndim", 1) != 1:
        raise TypeError(
            f"{name} must hold one value for each row, such as dataset.select('column')"
        )
    return pl.Series(name, values, strict=False)


def _offsets(sizes: Any) -> Rows:
    return np.append(0, np.cumsum(sizes, dtype=np.int64))


def _digest(*arrays: NDArray[Any]) -> str:
    return digest(*(array.tobytes() for array in arrays), size=8).hex()
