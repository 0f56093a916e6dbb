"""Randomness that belongs to a batch, not to the worker that happens to build it."""

import threading

import numpy as np

from tabload.hashing import digest


class _Current(threading.local):
    key: tuple[int, ...] | None = None
    generator: np.random.Generator | None = None


_current = _Current()


def batch_rng() -> np.random.Generator:
    """The generator of the batch being built, keyed by seed, epoch, rank and batch.

    Call it in a `transform` function or in `__getbatch__`. Its numbers are the same for any
    workers, and after a resume.

    Examples:
        >>> def negatives(batch):
        ...     return tl.batch_rng().integers(1000, size=(batch.num_rows, 5))
        >>> next(iter(tl.DataLoader(tl.from_dict({"a": [1, 2]}), 2, transform=negatives))).shape
        (2, 5)
    """
    if _current.key is None:
        raise RuntimeError(
            "tl.batch_rng() works only while a tl.DataLoader builds a batch: in a transform "
            "function, or in the dataset's own methods."
        )
    if _current.generator is None:
        entropy = int.from_bytes(digest("batch", *_current.key), "little")
        _current.generator = np.random.Generator(np.random.PCG64(entropy))
    return _current.generator


class building:
    """The context of one batch. It nests, since a dataset may run a loader of its own."""

    __slots__ = ("_key", "_outer")

    def __init__(self, key: tuple[int, ...]) -> None:
        self._key = key

    def __enter__(self) -> None:
        self._outer = _current.key, _current.generator
        _current.key, _current.generator = self._key, None

    def __exit__(self, *_: object) -> None:
        _current.key, _current.generator = self._outer
