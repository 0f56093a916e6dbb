"""The orders of a mix. Its rows are numbered through all its sources, end to end.

Each position belongs to one source (`interleaving.py`), and takes that source's next draw. A window
is a range of positions, and loads what each source draws there (`mix_windows.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate

from tabload.hashing import digest
from tabload.indices import Rows, Selection
from tabload.once import once
from tabload.sampling.draws import Draws
from tabload.sampling.interleaving import Draw, Interleaving
from tabload.sampling.mix_windows import Blocks, InOrder, Loading, Scattered, Whole
from tabload.sampling.orders import Order, RowSchedule, Schedule
from tabload.sampling.shards import Segment
from tabload.sampling.windows import Window, WindowSchedule, block_layout, default_window_rows

#: A source's row groups' offsets, whether they are seekable, and its row bytes.
Groups = tuple[Rows, bool, float]

_MOST_BLOCKS = 4096  # in a source, so that an epoch begins in constant time
_FEWEST_STREAMS = 4


@dataclass
class Mixture:
    lengths: Sequence[int]
    interleaving: Interleaving

    def sequential(self, groups: Callable[[], list[Groups]], window_rows: int | None) -> Order:
        def schedule(seed: int, epoch: int, segments: Sequence[Segment], rank: int) -> Schedule:
            draws = self._draws(None)

            def plan() -> _Plan:
                size = window_rows or _default_size(groups())
                return size, [Whole(d) if self._is_small(d, size) else InOrder(d) for d in draws]

            return _Windows(self.interleaving, plan, segments, rank, self._rows(draws))

        return Order(schedule, lambda: self._identity("shuffle=False"))

    def uniform(self) -> Order:
        def schedule(seed: int, epoch: int, segments: Sequence[Segment], rank: int) -> Schedule:
            rows = self._rows(self._draws((seed, epoch)))
            return RowSchedule(self.interleaving.total, segments, rank, rows)

        return Order(schedule, lambda: self._identity("shuffle=True"))

    def windowed(self, groups: list[Groups], window_rows: int | None) -> Order:
        size = window_rows or _default_size(groups)
        layouts = [
            None if self._is_small(draws, size) else self._blocks(draws, own, size)
            for draws, own in zip(self._draws(None), groups, strict=True)
        ]

        def schedule(seed: int, epoch: int, segments: Sequence[Segment], rank: int) -> Schedule:
            loadings = [
                Whole(draws) if blocks is None else Scattered(draws, blocks)
                for draws, blocks in zip(self._draws((seed, epoch)), layouts, strict=True)
            ]
            return _Windows(self.interleaving, lambda: (size, loadings), segments, rank, None)

        def identity() -> str:
            parts = (one[0].astype("<i8").tobytes() + bytes([one[1]]) for one in layouts if one)
            layout = digest(*parts, size=4).hex()
            return self._identity(f'shuffle="window", window_rows={size}, blocks {layout}')

        return Order(schedule, identity)

    def _draws(self, key: tuple[int, int] | None) -> list[Draws]:
        firsts = accumulate(self.lengths, initial=0)
        sources = zip(firsts, self.lengths, self.interleaving.counts, strict=False)
        return [Draws(*one, key and ("mix", i, *key)) for i, one in enumerate(sources)]

    def _rows(self, draws: list[Draws]) -> Callable[[int, int], Rows]:
        def draw(source: int, start: int, out: Rows) -> None:
            draws[source].fill(start, out, draws[source].first)

        return partial(self.interleaving.rows, draw)

    def _share(self, draws: Draws, size: int) -> int:
        """A source's rows in a window, give or take one for each source."""
        return -(-size * draws.count // self.interleaving.total)

    def _blocks(self, draws: Draws, groups: Groups, size: int) -> Blocks:
        """Each read has a fixed cost, so the sources divide one table's streams between them."""
        offsets, streams = block_layout(*groups, size, draws.length // _MOST_BLOCKS)
        return offsets, max(self._share(draws, streams), min(streams, _FEWEST_STREAMS))

    def _is_small(self, draws: Draws, size: int) -> bool:
        """Whether each window loads all of it. A window spans at most two passes over any other."""
        count = len(self.lengths)
        spare = size // (8 * count) + count
        return not draws.count or draws.length <= self._share(draws, size) + spare

    def _identity(self, shuffle: str) -> str:
        counts = self.interleaving.counts
        shown = " + ".join(map(str, counts[:4])) + " + ..." * (len(counts) > 4)
        return f"{shuffle}, mixing {shown} rows ({digest(*self.lengths, *counts, size=8).hex()})"


def _default_size(groups: list[Groups]) -> int:
    return default_window_rows(max(row_bytes for _, _, row_bytes in groups))


_Plan = tuple[int, Sequence[Loading]]  # a window's rows, and how each source is loaded


class _Windows(WindowSchedule):
    """`rows` is for an order that does not depend on the windows, which may then never be made."""

    def __init__(
        self,
        interleaving: Interleaving,
        plan: Callable[[], _Plan],
        segments: Sequence[Segment],
        rank: int,
        rows: Callable[[int, int], Selection] | None,
    ) -> None:
        super().__init__(interleaving.total, segments, rank, rows)
        self._interleaving, self._make_plan = interleaving, plan

    @once
    def _plan(self) -> _Plan:
        return self._make_plan()

    @property
    def window_rows(self) -> int:
        return self._plan[0]

    @once
    def _load(self) -> Callable[[int, int, int, int], Window]:
        """Remembered, since a dataset that is not streamed asks again for each fetch."""
        return lru_cache(2)(partial(_whole_window, self._interleaving, self._plan[1]))

    def _window(self, start: int, stop: int) -> Window:
        low, high = self._shard_at(start)
        # Windows of equal size, so that the last is as well mixed as the others.
        count = -(-(high - low) // self.window_rows)
        size = -(-(high - low) // count)
        first = start - (start - low) % size
        whole = self._load(low, high, first, min(first + size, high))
        return Window(whole.streams, whole.shuffle, start - first, min(stop - first, whole.stop))


@dataclass
class _Places:
    """The order in which a window serves its rows."""

    interleaving: Interleaving
    first: int  # the window's first position
    draw: Draw

    def rows(self, start: int, stop: int) -> Rows:
        return self.interleaving.rows(self.draw, self.first + start, self.first + stop)


def _whole_window(
    interleaving: Interleaving,
    loadings: Sequence[Loading],
    low: int,
    high: int,
    start: int,
    stop: int,
) -> Window:
    """The window of positions `start` to `stop`, in the shard from `low` to `high`."""
    shard, streams, loads, loaded = interleaving.draws(low, high), [], {}, 0
    for source, draws in interleaving.draws(start, stop).items():
        own, places = loadings[source].load(shard[source], draws)
        loads[source] = places, loaded
        loaded += sum(b - a for stream in own for a, b in stream)
        streams += own

    def draw(source: int, start: int, out: Rows) -> None:
        places, before = loads[source]
        places(start, out, before)

    return Window(streams, _Places(interleaving, start, draw), 0, stop - start)
