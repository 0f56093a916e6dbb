"""Waiting that Ctrl-C can end. polars' signal handler makes an untimed wait resume instead."""

import contextlib
import threading
import time
from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from typing import Any

_SLICE_SECONDS = 1.0
_STOP_SECONDS = 0.1

_thread = threading.local()


def stop_when(stopped: threading.Event) -> None:
    """Tie this thread's long tasks to an event."""
    _thread.stopped = stopped


def raise_if_stopped() -> None:
    """End a long task early, if nobody wants its result any more."""
    if (stopped := getattr(_thread, "stopped", None)) is not None and stopped.is_set():
        raise CancelledError


def wait_for(futures: Collection[Future[Any]], timeout: float = 0) -> None:
    """Wait until one of the futures is done. A `timeout` of 0 means none."""
    deadline = time.monotonic() + (timeout or float("inf"))
    while (left := min(deadline - time.monotonic(), _SLICE_SECONDS)) > 0:
        if len(futures) == 1:  # the common case, and a much cheaper wait
            with contextlib.suppress(TimeoutError):
                next(iter(futures)).exception(left)
                return
        elif wait(futures, left, FIRST_COMPLETED).done:
            return


def wait_or_stop(futures: Collection[Future[Any]], timeout: float = float("inf")) -> None:
    """Like `wait_for`, but it raises once this thread is stopped."""
    deadline = time.monotonic() + timeout
    while not any(future.done() for future in futures):
        raise_if_stopped()
        if (left := deadline - time.monotonic()) <= 0:
            return
        wait_for(futures, min(left, _STOP_SECONDS))


def pause(seconds: float) -> None:
    wait_or_stop([Future()], seconds)


class Waits:
    """A clock that runs while any thread is inside it."""

    def __init__(self) -> None:
        self._inside, self._since, self._total = 0, 0.0, 0.0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Waits, ()

    @property
    def seconds(self) -> float:
        with self._lock:
            return self._total + (time.monotonic() - self._since if self._inside else 0)

    def __enter__(self) -> None:
        with self._lock:
            self._since = self._since if self._inside else time.monotonic()
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            self._total += 0 if self._inside else time.monotonic() - self._since
