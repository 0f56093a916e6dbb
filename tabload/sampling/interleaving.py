"""Which source has each position of a mix. Saved state relies on its exact output.

Sources are merged two at a time, each pair as evenly as whole rows allow, so any range of
positions is found by arithmetic alone. In any range, each of up to four sources is within two rows
of its share. With more, some weights allow no such merging. The worst that a search found have a
bound of 2.32, which is still within two of the share rounded to whole rows.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tabload import kernels
from tabload.indices import Rows

#: Given a source's number and one of its draws, fills an array with the rows from that draw on.
Draw = Callable[[int, int, Rows], None]

# Fresh pages cost several times the merge, so each thread keeps its working array.
_kept = threading.local()
_MOST_KEPT_ROWS = 1 << 18


def apportion(lengths: Sequence[int], weights: Sequence[float], total: int | None) -> list[int]:
    """Each source's rows in an epoch of `total`, or in the longest that has no row twice."""
    exact = [Fraction(weight) for weight in weights]
    if total is None:
        scale = min(length / w for length, w in zip(lengths, exact, strict=True) if w)
        # Weights such as 0.1 are a hair off, which must not cost a row.
        total = math.floor(scale * sum(exact) + Fraction(1, 10_000))
    else:
        scale = Fraction(total) / sum(exact)
    counts = [math.floor(scale * weight) for weight in exact]
    by_remainder = sorted(range(len(counts)), key=lambda i: counts[i] - scale * exact[i])
    for source in by_remainder[: total - sum(counts)]:
        counts[source] += 1
    return counts


class _Pair(NamedTuple):
    first: _Pair | int  # a number is a source
    second: _Pair | int
    share: int  # the first's rows
    total: int

    def before(self, position: int) -> tuple[int, int]:
        """How many earlier positions are the first's, and the remainder of that division."""
        return divmod(position * self.share + self.total // 2, self.total)


class Interleaving:
    def __init__(self, counts: Sequence[int]) -> None:
        self.counts, self.total = list(counts), sum(counts)
        self._root = _tree(self.counts)

    def draws(self, start: int, stop: int) -> dict[int, tuple[int, int]]:
        """For each source that has any rows: the range of its draws at these positions."""

        def walk(node: _Pair | int, start: int, stop: int) -> Iterator[tuple[int, tuple[int, int]]]:
            if isinstance(node, int):
                yield node, (start, stop)
            else:
                low, high = node.before(start)[0], node.before(stop)[0]
                yield from walk(node.first, low, high)
                yield from walk(node.second, start - low, stop - high)

        return dict(walk(self._root, start, stop))

    def rows(self, draw: Draw, start: int, stop: int) -> Rows:
        """The rows at these positions."""
        rows, spare = np.empty(stop - start, np.int64), getattr(_kept, "spare", None)
        if spare is None or len(spare) < len(rows):
            spare = np.empty_like(rows)
            if len(spare) <= _MOST_KEPT_ROWS:
                _kept.spare = spare
        _merge(self._root, draw, start, rows, spare[: len(rows)])
        return rows


def _merge(node: _Pair | int, draw: Draw, start: int, out: Rows, spare: Rows) -> None:
    if not len(out):
        return
    if isinstance(node, int):
        draw(node, start, out)
        return
    low, phase = node.before(start)
    cut = node.before(start + len(out))[0] - low
    _merge(node.first, draw, low, spare[:cut], out[:cut])
    _merge(node.second, draw, start - low, spare[cut:], out[cut:])
    kernels.weave(spare[:cut], spare[cut:], node.share, node.total, phase, out)


def _tree(counts: list[int]) -> _Pair | int:
    sources = sorted((i for i, count in enumerate(counts) if count), key=counts.__getitem__)
    ends = [0, *itertools.accumulate(counts[i] for i in sources)]
    tries = (_cuts(np.array(ends), tenths / 10) for tenths in itertools.count(20))
    cuts = next(cuts for cuts in tries if cuts is not None)

    def node(start: int, stop: int) -> _Pair | int:
        if stop - start == 1:
            return sources[start]
        cut = start + int(cuts[start, stop - start])
        share, total = ends[cut] - ends[start], ends[stop] - ends[start]
        return _Pair(node(start, cut), node(cut, stop), share, total)

    return node(0, len(sources))


def _cuts(ends: Rows, bound: float) -> Rows | None:
    """Where to divide each run of sources, by its start and length, to keep within `bound` rows.

    A merge puts each side off by up to one row, which that side's sources bear in proportion. So a
    source of n rows can afford `bound / n`, and each group of m rows that it is in costs `1 / m`.
    """
    count = len(ends) - 1
    by_start, by_stop = np.zeros((2, count + 1, count + 1))  # the most that a run has left
    cuts = np.zeros((count + 1, count + 1), np.int64)
    by_start[:-1, 1] = by_stop[1:, 1] = (bound - 1) / np.diff(ends)
    for length in range(2, count + 1):
        left = np.minimum(by_start[:-length, 1:length], by_stop[length:, length - 1 : 0 : -1])
        cost = 1 / (ends[length:] - ends[:-length]) if length < count else 0
        cuts[:-length, length] = left.argmax(axis=1) + 1
        by_start[:-length, length] = by_stop[length:, length] = left.max(axis=1) - cost
    return cuts if by_start[0, count] >= 0 else None
