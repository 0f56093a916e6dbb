"""Choosing an entry's segments: those that exist already, and runs of the other files.

Processes that start at different times choose alike. Where a new segment ends depends only on where
it starts, and those that one process has finished end where another's would.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tabload.cache.branches import Branch
from tabload.hashing import digest
from tabload.table import SourceFile, Table

# A larger file is cut up, so that processes share it and a killed build loses little.
_PIECE_BYTES = 128 << 20
# Python functions may be slow for any size of file.
_SLOW_PIECES, _SLOW_ROWS = 8, 1 << 15
# Smaller files share a segment of up to this size, as long as that leaves enough to share out.
_SHARED_BYTES = 32 << 20
_FEW_SEGMENTS, _MANY_SEGMENTS = 16, 1024
HEAD_DIGITS = 16


class Piece(NamedTuple):
    """A file, or some of a large file's row groups."""

    key: str
    start: int
    stop: int
    nbytes: int
    folder: str


@dataclass(eq=False)
class Segment:
    branch: Branch
    pieces: Sequence[Piece]  # none for a branch that cannot be divided

    def __post_init__(self) -> None:
        keys = [piece.key for piece in self.pieces]
        #: It begins with a digest of the first piece, by which another entry can look it up.
        self.key = (
            head(self.branch, keys[:1]) + digest(len(keys), self.branch.key, *keys, size=8).hex()
        )
        self.nbytes = sum(piece.nbytes for piece in self.pieces)


def head(branch: Branch, first_key: Sequence[str]) -> str:
    return digest(branch.key, *first_key, size=HEAD_DIGITS // 2).hex()


def pieces_of(source: Table, files: Sequence[SourceFile], is_slow: bool) -> list[Piece]:
    pieces, start, offsets = [], 0, source.offsets()
    for file in files:
        count = max(
            file.nbytes // _PIECE_BYTES, is_slow * min(file.rows // _SLOW_ROWS, _SLOW_PIECES)
        )
        cuts = [0, file.rows]
        if count > 1:
            even = start + np.arange(count + 1) * file.rows // count
            ends = even if source.seekable else offsets[offsets.searchsorted(even)]
            cuts = np.unique(ends - start).tolist()
        for low, high in pairwise(cuts):
            nbytes = file.nbytes * (high - low) // file.rows
            pieces.append(
                Piece(f"{file.key} {low} {high}", start + low, start + high, nbytes, file.folder)
            )
        start += file.rows
    return pieces


def choose_segments(
    pieces: dict[Branch, list[Piece]],
    lengths: Callable[[str], Sequence[int]],
    exists: Callable[[Segment], bool],
) -> list[Segment]:
    """`lengths` gives the number of pieces in each known segment that has a head."""
    total = sum(piece.nbytes for own in pieces.values() for piece in own)
    limit = max(min(total // _FEW_SEGMENTS, _SHARED_BYTES), total // _MANY_SEGMENTS)

    def choose(least_reused: int) -> Iterator[Segment]:
        def reused(branch: Branch, at: int) -> Segment | None:
            own = pieces[branch]
            counts = sorted(set(lengths(head(branch, [own[at].key]))), reverse=True)
            found = (Segment(branch, own[at : at + count]) for count in counts if count)
            return next((s for s in found if s.nbytes >= least_reused and exists(s)), None)

        for branch, own in pieces.items():
            yield from _runs(branch, own, limit, reused) if branch.files else [Segment(branch, ())]

    segments = list(choose(0))
    # Small files that came one at a time each have a segment. Now and then they are merged.
    return segments if len(segments) <= 2 * _MANY_SEGMENTS else list(choose(limit // 2))


def _runs(
    branch: Branch,
    pieces: Sequence[Piece],
    limit: int,
    reused: Callable[[Branch, int], Segment | None],
) -> Iterator[Segment]:
    """A folder is divided only if it is too large for a segment, and then shares with none."""
    folders = Counter[str]()
    for piece in pieces:
        folders[piece.folder] += piece.nbytes
    first = at = size = 0
    while at < len(pieces):
        piece, old = pieces[at], reused(branch, at)
        needed = piece.nbytes
        if at > first and (before := pieces[at - 1].folder) != piece.folder:
            needed = folders[piece.folder] if folders[before] <= limit else limit + 1
        if at > first and (old is not None or size + needed > limit):
            yield Segment(branch, pieces[first:at])
            first, size = at, 0
        if old is None:
            at, size = at + 1, size + piece.nbytes
        else:
            yield old
            first = at = at + len(old.pieces)
    if at > first:
        yield Segment(branch, pieces[first:])
