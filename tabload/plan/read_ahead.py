"""Downloading what the coming scans will read, while earlier ones decode."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from tabload.table import Held, Table

#: Ranges of rows that are scanned together.
Read = Iterable[tuple[int, int]]

_MOST_HOLDS = 256  # ahead; each may have a file open


class ReadAhead:
    """Holds each read's bytes from some time before it begins until it ends.

    Reads are numbered in the order given, and may run side by side. Those that have not begun add
    about `max_bytes` at most. For a table that is local, it does nothing.
    """

    def __init__(
        self, table: Table, columns: Sequence[str], reads: Iterable[Read], max_bytes: float
    ) -> None:
        self._table, self._columns, self._max_bytes = table, columns, max_bytes
        self._coming = iter(reads if table.stores and not table.cached and columns else ())
        self._held: dict[int, list[Held]] = {}
        self._kept: list[Held] = []
        self._planned = self._begun = 0  # counts of reads
        self._closed = False
        self._planning = threading.Lock()

    @contextmanager
    def reading(self, number: int) -> Iterator[None]:
        try:
            self._plan(number + 1)
            yield
        finally:
            for held in self._held.pop(number, ()):
                held.release()

    def keep(self, read: Read) -> None:
        """Hold these rows' bytes until `close`, since a far later read needs them again."""
        self._kept += self._hold(read)

    def close(self) -> None:
        self._closed = True
        for number in list(self._held):
            self._kept += self._held.pop(number, ())
        kept, self._kept = self._kept, []
        for held in kept:
            held.release()

    def _plan(self, begun: int) -> None:
        with self._planning:
            self._begun = max(self._begun, begun)
            later = range(self._begun, self._planned)
            ahead = [held for number in later for held in self._held.get(number, ())]
            count, nbytes = len(ahead), sum(held.nbytes for held in ahead)
            # The next read is always planned, so that what it shares with this one is kept.
            while not self._closed and (
                self._planned <= self._begun or (nbytes < self._max_bytes and count < _MOST_HOLDS)
            ):
                if (read := next(self._coming, None)) is None:
                    break
                self._held[self._planned] = holds = self._hold(read)
                if self._planned >= self._begun:
                    count, nbytes = count + (len(holds) or 1), nbytes + sum(h.nbytes for h in holds)
                self._planned += 1
        if self._closed:  # meanwhile
            self.close()

    def _hold(self, read: Read) -> list[Held]:
        table = self._table
        is_remote = table.stores and not table.cached
        spans = read if is_remote else ()
        return [
            held for start, stop in spans for held in table.hold_rows(start, stop, self._columns)
        ]
