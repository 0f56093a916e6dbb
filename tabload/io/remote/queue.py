"""The threads that download from one store. They come and go with the work."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from tabload.machine import descriptor_share, rank_cores

_MOST_REQUESTS = 128
# A connection to S3 carries about 50 MB/s, and a core decodes several times that.
_BYTES_FOR_A_CORE = 64 << 20
_MOST_BYTES = 256 << 20


class DownloadQueue:
    """Runs downloads in order, with a bound on the requests and bytes in flight."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[int, Callable[[], None]]] = deque()
        self._requests = min(_MOST_REQUESTS, descriptor_share())
        self._room = min(_BYTES_FOR_A_CORE * rank_cores(), _MOST_BYTES)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return DownloadQueue, ()

    def extend(self, downloads: Iterable[tuple[int, Callable[[], None]]]) -> None:
        """Each comes with its size, and must not raise."""
        self._waiting.extend(downloads)
        self._start_more()

    def _start_more(self) -> None:
        while (first := self._next()) is not None:
            thread = threading.Thread(target=self._run, args=first, name="tabload-download")
            thread.daemon = True
            thread.start()

    def _next(self, finished: int | None = None) -> tuple[int, Callable[[], None]] | None:
        with self._lock:
            if finished is not None:
                self._requests, self._room = self._requests + 1, self._room + finished
            if not (self._waiting and self._requests and self._room > 0):
                return None
            self._requests, self._room = self._requests - 1, self._room - self._waiting[0][0]
            return self._waiting.popleft()

    def _run(self, size: int, download: Callable[[], None]) -> None:
        while True:
            download()
            if (following := self._next(finished=size)) is None:
                return
            size, download = following
            self._start_more()  # if that one is smaller
