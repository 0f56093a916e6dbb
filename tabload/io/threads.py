"""Threads that never keep the process alive, and a cache of open readers that threads share."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from tabload.waiting import raise_if_stopped, stop_when, wait_or_stop

T = TypeVar("T")
R = TypeVar("R")


def in_background(function: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="tabload-source", daemon=True).start()
    return future


def parallel_map(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """`function` of each item, in order. The first item that fails stops the rest."""
    if min(threads, len(items)) <= 1:
        return [function(item) for item in items]
    # A future costs as much as a small file's footer, so each takes several items.
    step = min(max(len(items) // (8 * threads), 1), 32)
    runs = [(items[i : i + step], Future[list[R]]()) for i in range(0, len(items), step)]
    waiting, stopped = iter(runs), threading.Event()

    def work() -> None:
        stop_when(stopped)
        for run, future in waiting:
            raise_if_stopped()
            try:
                future.set_result([function(item) for item in run])
            except BaseException as error:
                future.set_exception(error)

    workers, results = [], []
    try:
        for _ in runs[:threads]:
            workers.append(in_background(work))
        for _, future in runs:
            wait_or_stop([future])
            results += future.result()
        return results
    finally:
        stopped.set()
        for worker in workers:  # one that is inside native code at exit can abort the process
            worker.exception()


class LruCache(Generic[T]):
    """The most recently stored items. A thread removes the one that it uses. Pickles as empty."""

    # A streamed epoch reads 16 places at once, and each needs an item.
    def __init__(self, size: int = 20) -> None:
        self._items: deque[tuple[Hashable, T]] = deque(maxlen=size)
        self._lock = threading.Lock()

    def put(self, key: Hashable, item: T) -> None:
        with self._lock:
            self._items.append((key, item))

    def get(self, key: Hashable) -> T | None:
        """An item that threads can use at the same time."""
        with self._lock:
            found = next((entry for entry in self._items if entry[0] == key), None)
            if found is not None:
                self._items = deque((e for e in self._items if e is not found), self._items.maxlen)
                self._items.append(found)
        return found and found[1]

    def take(self, key: Hashable, cost: Callable[[T], int] = lambda _: 0) -> T | None:
        """Remove and return the cheapest item under `key`. A negative cost rules an item out."""
        with self._lock:
            costs = [(cost(item), i) for i, (at, item) in enumerate(self._items) if at == key]
            usable = [(price, i) for price, i in costs if price >= 0]
            if not usable:
                return None
            _, place = min(usable)
            _, item = self._items[place]
            del self._items[place]
            return item

    def __reduce__(self) -> tuple[Any, ...]:
        return LruCache, (self._items.maxlen,)
