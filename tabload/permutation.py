"""A uniform shuffle that is a function, not an array. Saved state relies on its exact output."""

import math

import numpy as np
from numpy.typing import NDArray

from tabload import kernels
from tabload.hashing import derive_key, digest, hash_integers

# A Feistel network over a tiny domain reaches some orders more often than others.
_SORTED_UP_TO = 4096


class Permutation:
    """A bijection of `range(size)` chosen by `key`, in constant memory, for sizes to 2**62."""

    def __init__(self, size: int, *key: int | str) -> None:
        self.size = size
        self._small: NDArray[np.int64] | None = None
        if size <= _SORTED_UP_TO:
            self._small = np.argsort(hash_integers(np.arange(size), derive_key(size, *key)))
        self._low = math.isqrt(max(size - 1, 0)) + 1
        self._high = -(-size // self._low)
        words = np.frombuffer(digest(size, *key, size=8 * kernels.ROUNDS), "<u4")
        self._keys = words.astype(np.uint32)

    def rows(self, start: int, stop: int) -> NDArray[np.int64]:
        """The rows at positions `start` to `stop`."""
        rows = np.empty(stop - start, np.int64)
        self.fill(start, rows)
        return rows

    def fill(self, start: int, out: NDArray[np.int64], first: int = 0) -> None:
        """Write the rows at the positions from `start` on, counting rows from `first`."""
        if self._small is not None:
            np.add(self._small[start : start + len(out)], first, out=out)
        else:
            kernels.permute(self.size, self._high, self._low, self._keys, start, first, out)
