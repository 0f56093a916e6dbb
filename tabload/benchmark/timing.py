"""Timing one epoch of a loader, or estimating it from the start of one."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Timing:
    rows_per_second: float
    first_batch_seconds: float
    whole: bool  # the epoch ran to its end


def time_epoch(
    epoch: Callable[[], Iterable[Any]],
    rows: int | None,
    batch_size: int,
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
) -> Timing:
    """Stops `seconds` after the first batch, unless half of the epoch is done by then.

    A stopped epoch is taken to go on at the same pace. The wait for its first batch counts once,
    as it would in a whole epoch, so a loader that is slow to start is not charged for it again.
    """
    start = clock()
    batches = iter(epoch())
    try:
        try:
            next(batches)
        except StopIteration:
            raise ValueError("the dataset has no rows, so there is nothing to measure") from None
        first = clock()
        count, deadline = 0, first + seconds
        for _ in batches:
            count += 1
            # Two workers deliver in pairs, so an odd count would flatter them.
            if count & 1 or clock() < deadline:
                continue
            if rows is None or 2 * count * batch_size < rows:
                pace = count * batch_size / (clock() - first)
                rate = pace if rows is None else rows / (first - start + (rows - batch_size) / pace)
                return Timing(rate, first - start, whole=False)
        return Timing((rows or (count + 1) * batch_size) / (clock() - start), first - start, True)
    finally:
        getattr(batches, "close", lambda: None)()  # or its workers would slow the next timing
