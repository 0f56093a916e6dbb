"""The window shuffle: long reads from all over a table, mixed in bounded memory.

An epoch lays the table's blocks out in random order and gives each rank one shard of that. A
shard is cut into up to 16 interleaved streams. Each window takes the next stretch of every
stream, and its rows are shuffled uniformly.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tabload import kernels
from tabload.hashing import digest
from tabload.indices import Rows, Selection
from tabload.once import once
from tabload.permutation import Permutation
from tabload.sampling.orders import Order, RowSchedule, Schedule, join
from tabload.sampling.shards import Segment, Span, Spans, shard_span

# These decide the order for a given seed.
WINDOW_BYTES = 512 << 20
_WINDOW_ROWS = 1 << 20
_SMALL_GROUP_BYTES = 4 << 20  # a row group up to this size is cheap to keep open
_STREAMS = 16
BLOCKS_IN_A_WINDOW = 64  # at most: smaller groups are read together


class Places(Protocol):
    def rows(self, start: int, stop: int) -> Rows:
        """Which of a window's loaded rows come at these positions of it."""


@dataclass
class Window:
    """Rows to load, as streams of ranges, and which of them to serve in what order."""

    streams: list[list[Span]]
    shuffle: Places
    start: int
    stop: int

    @once
    def _spans(self) -> tuple[Rows, Rows]:
        """Each range's first row in the table, and its offset among the loaded rows."""
        starts, stops = np.array([span for stream in self.streams for span in stream]).T
        return starts, np.append(0, np.cumsum(stops - starts))

    @property
    def size(self) -> int:
        return int(self._spans[1][-1])

    def places(self, start: int, stop: int) -> Rows:
        """Where, among the loaded rows, the `start`-th to `stop`-th rows to be served are."""
        return self.shuffle.rows(self.start + start, self.start + stop)

    def rows_at(self, places: Rows) -> Rows:
        starts, offsets = self._spans
        if len(places) > self.size // 8:
            return kernels.span_positions(starts, offsets)[places]
        rows: Rows = places + (starts - offsets[:-1])[offsets.searchsorted(places, "right") - 1]
        return rows


def windowed(groups: Rows, seekable: bool, row_bytes: float, window_rows: int | None) -> Order:
    size = window_rows or default_window_rows(row_bytes)
    blocks, streams = block_layout(groups, seekable, row_bytes, size)

    def schedule(seed: int, epoch: int, segments: Sequence[Segment], rank: int) -> Schedule:
        return _TableWindows(blocks, streams, size, (seed, epoch), segments, rank)

    layout = digest(blocks.astype("<i8").tobytes(), streams, size=4).hex()
    return Order(schedule, lambda: f'shuffle="window", window_rows={size}, blocks {layout}')


def default_window_rows(row_bytes: float) -> int:
    return min(_rows_in(WINDOW_BYTES, row_bytes), _WINDOW_ROWS)


def block_layout(
    groups: Rows, seekable: bool, row_bytes: float, size: int, least_rows: int = 1
) -> tuple[Rows, int]:
    """For windows of `size` rows: the offsets of the blocks, and how many streams read them."""
    rows, step = int(groups[-1]), max(size // BLOCKS_IN_A_WINDOW, 1)
    grid = np.append(np.arange(0, rows, max(step, least_rows)), rows)
    blocks = grid if seekable else np.unique(groups[np.searchsorted(groups, grid)])
    # Each stream keeps a row group open, so groups larger than the window get fewer streams.
    largest = step if seekable else int(np.diff(groups).max(initial=1))
    affordable = _STREAMS * max(size, _rows_in(_SMALL_GROUP_BYTES, row_bytes)) // largest
    return blocks, max(min(_STREAMS, affordable, size), 1)


def shuffled_blocks(blocks: Rows, *key: int | str) -> Spans:
    count = len(blocks) - 1
    shuffled = Permutation(count, "blocks", *key).rows(0, count)
    ends = blocks[shuffled].tolist(), blocks[shuffled + 1].tolist()
    return Spans(list(zip(*ends, strict=True)))


def _rows_in(size: int, row_bytes: float) -> int:
    """A power of two, so that it does not move with the last digits of an estimate."""
    return 1 << ((int(size / max(row_bytes, 1)) or 1).bit_length() - 1)


class WindowSchedule(RowSchedule, ABC):
    """A schedule whose rows can be streamed, a window at a time."""

    def __init__(
        self,
        total: int,
        segments: Sequence[Segment],
        rank: int,
        rows: Callable[[int, int], Selection] | None = None,
    ) -> None:
        super().__init__(total, segments, rank, rows or self._rows_at)
        # The ranks that began the epoch fix its windows, whoever finishes it.
        world = segments[0].world
        self._shards = [shard_span(total, world, r)[0] for r in range(world)] + [total]

    def _shard_at(self, position: int) -> Span:
        after = bisect_right(self._shards, position)
        return self._shards[after - 1], self._shards[after]

    @property
    @abstractmethod
    def window_rows(self) -> int: ...

    @abstractmethod
    def _window(self, start: int, stop: int) -> Window:
        """The window that holds position `start`."""

    def windows(self, positions: Iterable[Span]) -> Iterator[Window]:
        for start, stop in positions:
            while start < stop:
                window = self._window(start, stop)
                start += window.stop - window.start
                yield window

    def _rows_at(self, start: int, stop: int) -> Selection:
        windows = self.windows([(start, stop)])
        return join([one.rows_at(one.places(0, one.stop - one.start)) for one in windows])


class _TableWindows(WindowSchedule):
    def __init__(
        self,
        blocks: Rows,
        streams: int,
        window_rows: int,
        key: tuple[int, int],
        segments: Sequence[Segment],
        rank: int,
    ) -> None:
        super().__init__(int(blocks[-1]), segments, rank)
        self._streams, self._window_rows, self._key = streams, window_rows, key
        self._sequence = shuffled_blocks(blocks, *key)

    @property
    def window_rows(self) -> int:
        return self._window_rows

    def _window(self, start: int, stop: int) -> Window:
        base, end = self._shard_at(start)
        length, count = end - base, self._streams
        streams = [shard_span(length, count, stream) for stream in range(count)]
        windows = -(-streams[0][1] // (self.window_rows // count))

        def reach(window: int) -> list[int]:
            return [(high - low) * window // windows for low, high in streams]

        window = bisect_right(range(windows), start - base, key=lambda w: sum(reach(w))) - 1
        before, after = reach(window), reach(window + 1)
        first, size = base + sum(before), sum(after) - sum(before)
        ranges = [
            list(self._sequence.between(base + low + a, base + low + b))
            for (low, _), a, b in zip(streams, before, after, strict=True)
        ]
        shuffle = Permutation(size, "window", first, *self._key)
        return Window(ranges, shuffle, start - first, min(stop - first, size))
