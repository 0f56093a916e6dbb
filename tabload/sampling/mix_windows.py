"""What one source of a mix loads for a window. Saved state relies on its exact output."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Protocol

from tabload.hashing import derive_key
from tabload.indices import Rows
from tabload.permutation import Permutation
from tabload.sampling.draws import Draws, count_from, parts, passes
from tabload.sampling.shards import Span, Spans, shard_span
from tabload.sampling.windows import shuffled_blocks

#: The blocks' offsets, and how many streams read them.
Blocks = tuple[Rows, int]
#: Streams of ranges of rows, and a function like `Draws.fill` that gives places among those rows.
Load = tuple[list[list[Span]], Callable[[int, Rows, int], None]]

_SAMPLE_RUNS = 16


class Loading(Protocol):
    def load(self, shard: Span, window: Span) -> Load:
        """From the draws of a shard and of one of its windows. Each has as many streams."""


@dataclass
class Whole:
    """All of a small source, so that its draws can be any of its rows."""

    draws: Draws

    def load(self, shard: Span, window: Span) -> Load:
        everything = self.draws.first, self.draws.first + self.draws.length
        return [[everything] if window[0] < window[1] else []], self.draws.fill


@dataclass
class InOrder:
    draws: Draws

    def load(self, shard: Span, window: Span) -> Load:
        first, before = self.draws.first, window[0]
        spans = [(first + a, first + b) for _, (a, b) in passes(self.draws.length, *window)]
        return [spans], lambda start, out, place: count_from(place + start - before, out)


class Scattered:
    """The window shuffle, for each pass by itself, so that no row comes again too early."""

    def __init__(self, draws: Draws, blocks: Blocks) -> None:
        self._draws, (offsets, self._streams) = draws, blocks
        self._key = draws.key or ()
        self._rows_of_pass = lru_cache(2)(partial(_rows_of_pass, draws, offsets))

    def load(self, shard: Span, window: Span) -> Load:
        length, count = self._draws.length, self._streams
        # A window may span two passes. Even and odd ones have streams of their own.
        sets = 1 + (self._draws.count > length)
        streams: list[list[Span]] = [[] for _ in range(sets * count)]
        pieces = dict(passes(length, *window))
        shuffles, loaded = {}, 0
        for number in sorted(pieces, key=lambda number: number % 2):
            start, stop = pieces[number]
            low, high = max(shard[0] - number * length, 0), min(shard[1] - number * length, length)
            for stream in range(count):
                at = low + shard_span(high - low, count, stream)[0]
                a, b = (len(range(stream, end - low, count)) for end in (start, stop))
                streams[number % 2 * count + stream] += self._rows_of_pass(number).between(
                    at + a, at + b
                )
            shuffle = Permutation(stop - start, "window", *self._key, number, start)
            shuffles[number] = shuffle, start, loaded
            loaded += stop - start

        def places(start: int, out: Rows, first: int) -> None:
            for number, low, part in parts(length, start, out):
                shuffle, entry, before = shuffles[number]
                shuffle.fill(low - entry, part, first + before)

        return streams, places


def _rows_of_pass(draws: Draws, blocks: Rows, number: int) -> Spans:
    """The blocks in random order. A pass that stops short takes runs from all along them."""
    key, length = (*(draws.key or ()), number), draws.length
    sequence = shuffled_blocks(blocks + draws.first, *key)
    wanted = draws.count - number * length
    if wanted >= length:
        return sequence
    # Turning the sequence gives every row the same chance, even in a table that is one block.
    turn, spans = derive_key("turn", *key) % length, list[Span]()
    for run in range(_SAMPLE_RUNS):
        low, high = shard_span(length, _SAMPLE_RUNS, run)
        size = len(range(run, wanted, _SAMPLE_RUNS))
        start = turn + low + derive_key("run", *key, run) % (high - low - size + 1)
        for _, span in passes(length, start, start + size):
            spans.extend(sequence.between(*span))
    return Spans(spans)
