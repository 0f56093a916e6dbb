"""Waiting that Ctrl-C can end. polars' signal handler makes an untimed wait resume instead."""

import contextlib
import time
from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

_SLICE_SECONDS = 1.0


def wait_for(
    futures: Collection[Future[Any]], until: str = FIRST_COMPLETED, timeout: float = 0
) -> None:
    """Like `concurrent.futures.wait`. A `timeout` of 0 means none."""
    deadline = time.monotonic() + (timeout or float("inf"))
    while (left := deadline - time.monotonic()) > 0:
        if len(futures) == 1:  # the common case, and a much cheaper wait
            with contextlib.suppress(TimeoutError):
                next(iter(futures)).exception(min(left, _SLICE_SECONDS))
                return
            continue
        done, pending = wait(futures, min(left, _SLICE_SECONDS), until)
        failed = any(future.cancelled() or future.exception() for future in done)
        if not pending or failed or (done and until == FIRST_COMPLETED):
            return
