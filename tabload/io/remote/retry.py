"""Making a request until it succeeds, in a way that Ctrl-C can always end."""

from __future__ import annotations

import logging
import math
import random
import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import TypeVar

from tabload.io.remote.faults import Cause, Fault, StoreError, StoreUnavailableError, diagnose
from tabload.io.remote.options import Limits
from tabload.io.threads import in_background
from tabload.waiting import pause, wait_or_stop

T = TypeVar("T")

# A wrong endpoint, or a bug in a client, should not take minutes to report.
_FEW_RETRIES = 3
_REPORTED_AFTER_SECONDS = 15
# A request that takes this many times as long as any like it is sent once more, beside the first.
_HEDGE_FACTOR = 4
_HEDGE_SECONDS = 1.0
# With this many attempts still running past their timeout, each further one waits twice as long.
_MANY_LATE = 3

_log = logging.getLogger("tabload")
_jitter = random.SystemRandom()  # leaves the user's seeded generator alone


class Retrier:
    """Makes the requests to one store. Thread-safe."""

    def __init__(self, limits: Limits, secrets: Collection[str]) -> None:
        self._limits, self._secrets = limits, secrets
        self._recent: deque[tuple[int, float]] = deque(maxlen=64)  # bytes and seconds
        self._has_answered = False
        self._reported_at = -math.inf

    def __call__(self, request: Callable[[], T], what: str, nbytes: int | None = None) -> T:
        """`what` follows "cannot". Only a read, whose `nbytes` is given, may run twice at once.

        Raises `FileNotFoundError` or `StoreError`, without the client's own error: that may quote
        a signed URL.
        """
        limits, retries, since = self._limits, 0, math.inf
        backoff = limits.retry_init_backoff
        late: list[Future[T]] = []  # attempts that have timed out, but may yet answer
        while True:
            attempt = _late_answer(late) or self._attempt(request, nbytes, late)
            if (error := attempt.exception()) is None:
                self._has_answered = True
                return attempt.result()
            if not isinstance(error, Exception):
                raise error
            fault, since = diagnose(error, self._secrets), min(since, time.monotonic())
            waited = time.monotonic() - since
            if retries >= self._most_retries(fault.cause) or waited >= limits.retry_timeout:
                raise self._failure(what, fault, retries, waited) from None
            self._report(what, fault, waited)
            pause(min(backoff * _jitter.uniform(0.5, 1), limits.retry_timeout - waited))
            if len(late) >= _MANY_LATE:  # each holds a thread and a socket
                left = since + limits.retry_timeout - time.monotonic()
                wait_or_stop(late, min(limits.timeout * 2 ** len(late), left))
            backoff = min(backoff * limits.retry_base_multiplier, limits.retry_max_backoff)
            retries += 1

    def _attempt(
        self, request: Callable[[], T], nbytes: int | None, late: list[Future[T]]
    ) -> Future[T]:
        """A finished future. The request has its own thread, since no client can be interrupted."""
        started, running = time.monotonic(), [in_background(request)]
        may_hedge = nbytes is not None and self._limits.max_retries > 0
        while (spent := time.monotonic() - started) < self._limits.timeout:
            if may_hedge and spent >= _HEDGE_SECONDS and self._is_overdue(nbytes or 0, spent):
                may_hedge, running = False, [*running, in_background(request)]
            wait_or_stop([*running, *late], min(_HEDGE_SECONDS, self._limits.timeout - spent))
            if answer := _late_answer(late):
                return answer
            for done in [future for future in running if future.done()]:
                if done.exception() is None and len(running) == 1 and nbytes is not None:
                    self._recent.append((nbytes, time.monotonic() - started))
                if done.exception() is None or len(running) == 1:
                    return done
                running.remove(done)
        late += running
        failed: Future[T] = Future()
        failed.set_exception(TimeoutError(f"timed out after {self._limits.timeout:g} s"))
        return failed

    def _is_overdue(self, nbytes: int, spent: float) -> bool:
        alike = sorted(took for size, took in self._recent.copy() if 2 * size >= nbytes)
        return bool(alike) and spent > _HEDGE_FACTOR * alike[len(alike) * 3 // 4]

    def _most_retries(self, cause: Cause) -> float:
        if cause in (Cause.MISSING, Cause.DENIED, Cause.REFUSED):
            return 0
        is_doubtful = cause is Cause.UNKNOWN or (
            cause is Cause.UNREACHABLE and not self._has_answered
        )
        most = self._limits.max_retries
        return _FEW_RETRIES if is_doubtful and most == math.inf else most

    def _failure(self, what: str, fault: Fault, retries: int, waited: float) -> Exception:
        problem, remedy = fault.cause.value
        limit = "max_retries" if retries >= self._limits.max_retries else "retry_timeout"
        remedy = remedy.format(limit=f"{limit} in storage_options")
        tried = f" It was tried {retries + 1} times in {waited:.0f} s." if retries else ""
        message = f"cannot {what}: {problem} ({fault.detail}).{tried} {remedy}"
        if fault.cause is Cause.MISSING:
            return FileNotFoundError(message)
        is_outage = fault.cause in (Cause.UNREACHABLE, Cause.THROTTLED, Cause.PASSING)
        return (StoreUnavailableError if is_outage else StoreError)(message)

    def _report(self, what: str, fault: Fault, waited: float) -> None:
        """Through logging, since a warning that is made an error would end the run."""
        now = time.monotonic()
        if waited > _REPORTED_AFTER_SECONDS and now - self._reported_at > 60:
            self._reported_at = now
            _log.warning("tabload has been trying to %s for %.0f s: %s", what, waited, fault.detail)


def _late_answer(late: list[Future[T]]) -> Future[T] | None:
    """One that has succeeded after all. Those that have failed are removed."""
    for done in [future for future in late if future.done()]:
        if done.exception() is None:
            return done
        late.remove(done)
    return None
