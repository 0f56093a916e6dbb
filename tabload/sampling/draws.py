"""The rows that an epoch of a mix draws from one source. Saved state relies on its exact output.

Draws go through the source in passes, so a row comes again only after all the others have come.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from tabload.hashing import derive_key, hash_integers
from tabload.indices import Rows
from tabload.permutation import Permutation
from tabload.sampling.shards import Span

# Passes over a source this small are shuffled many at once, up to `_RUN_ROWS` at a time.
_SMALL_ROWS = 4096
_RUN_ROWS = 1 << 15


@dataclass
class Draws:
    first: int  # the source's first row, among those of all sources
    length: int
    count: int  # in the epoch
    key: tuple[int | str, ...] | None  # None for the source's own order

    def fill(self, start: int, out: Rows, first: int) -> None:
        """Write the rows of the draws from `start` on, counting the source's rows from `first`."""
        small = self.length <= _SMALL_ROWS
        passes_in_run = -(-min(self.count, _RUN_ROWS) // self.length) if small else 1
        for number, low, part in parts(passes_in_run * self.length, start, out):
            if small:
                run = _run_of_passes(self.length, passes_in_run, self.key, number)
                np.add(run[low : low + len(part)], first, out=part)
            elif self.key is None:
                count_from(first + low, part)
            else:
                Permutation(self.length, *self.key, number).fill(low, part, first)


@lru_cache(16)
def _run_of_passes(length: int, count: int, key: tuple[int | str, ...] | None, number: int) -> Rows:
    if key is None:
        return np.tile(np.arange(length), count)
    draws = np.arange(number * count * length, (number + 1) * count * length)
    return hash_integers(draws, derive_key(*key)).reshape(count, length).argsort(axis=1).ravel()


def passes(length: int, start: int, stop: int) -> Iterator[tuple[int, Span]]:
    """Each pass over `length` rows that these draws touch, and the part of it that they take."""
    while start < stop:
        number, low = divmod(start, length)
        high = min(low + stop - start, length)
        yield number, (low, high)
        start += high - low


def parts(length: int, start: int, out: Rows) -> Iterator[tuple[int, int, Rows]]:
    """For the draws from `start` on: each pass, where they enter it, and its part of `out`."""
    for number, (low, high) in passes(length, start, start + len(out)):
        yield number, low, out[: high - low]
        out = out[high - low :]


def count_from(start: int, out: Rows) -> None:
    """`np.arange`, without the fresh memory."""
    for _, _, part in parts(len(_counting()), 0, out):
        np.add(_counting()[: len(part)], start, out=part)
        start += len(part)


@cache
def _counting() -> Rows:
    """As long as a fetch, since each NumPy call must win the GIL back."""
    return np.arange(1 << 17)
