"""Opening an entry, or else building it, together with any other process that needs it.

Each takes a segment that nobody holds the lock of, until all exist. A lock dies with its process,
so the others then take its segment over.
"""

from __future__ import annotations

import contextlib
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

from filelock import Timeout

from tabload import ranks
from tabload.batch.columns import Locate
from tabload.cache import directory as folders
from tabload.cache.assembly import assemble
from tabload.cache.branches import Branch, find_branches
from tabload.cache.contents import Contents, Leaf
from tabload.cache.entry import EntryStore, SegmentedStore
from tabload.cache.manifest import DamagedError
from tabload.cache.probes import runs_python
from tabload.cache.segment_index import SegmentIndex
from tabload.cache.segment_writer import OnePieceError, SegmentWriter, Share
from tabload.cache.segments import Piece, Segment, choose_segments, pieces_of
from tabload.errors import CacheError
from tabload.plan.scanner import Scanner, scan_threads
from tabload.progress import progress
from tabload.waiting import pause

_ATTEMPTS = 3
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 1.0


def open_or_build(directory: Path, contents: Contents) -> EntryStore:
    # A hit takes no lock, so a read-only directory works.
    if (store := folders.find(directory, contents)) is not None:
        return store
    branches = find_branches(contents)
    with folders.explained(directory):
        directory.mkdir(parents=True, exist_ok=True)
    for attempts_left in reversed(range(_ATTEMPTS if branches else 0)):
        try:
            return _SharedBuild(directory, contents, branches).finish()
        except OnePieceError:
            break
        except _SegmentGoneError as error:
            if not attempts_left:
                raise CacheError(
                    f"cannot finish a cache in {directory}: {error}. If another process deleted "
                    "its files, try again."
                ) from None
    return folders.find_or_build(directory, contents, contents.write)


class _SegmentGoneError(Exception):
    """A segment was deleted between being found and being linked."""


class _SharedBuild:
    def __init__(self, directory: Path, contents: Contents, branches: Sequence[Branch]) -> None:
        self._directory, self._contents = directory, contents
        self._index, self._writer = SegmentIndex(directory, contents), SegmentWriter(contents)
        pieces = {branch: self._pieces(branch) for branch in branches}
        with folders.explained(directory):
            self._index.refresh()
            lengths = self._index.lengths
            self._segments = choose_segments(pieces, lengths, self._index.notice_changes)
            for whole in (segment for segment in self._segments if not segment.pieces):
                self._index.notice_changes(whole)
            if self._index.has_changes:  # some that were chosen before that showed are stale
                self._segments = choose_segments(pieces, lengths, self._index.has)
        self._nbytes = sum(segment.nbytes for segment in self._segments)

    def finish(self) -> EntryStore:
        try:
            self._build_missing()
            store = self._open_or_assemble()
        except OnePieceError:
            self._remove_loose_segments()
            raise
        self._remove_loose_segments()
        if isinstance(store, SegmentedStore):
            self._contents.locate = self._locate(store)
        return store

    def _pieces(self, branch: Branch) -> list[Piece]:
        nodes = self._contents.nodes
        if not (branch.files and isinstance(leaf := nodes[branch.base[-1]], Leaf)):
            return []
        return pieces_of(
            leaf.table, branch.files, any(runs_python(nodes[at]) for at in branch.path)
        )

    def _build_missing(self) -> None:
        index, check = self._index, self._contents.check
        with folders.explained(self._directory):
            missing = list({s.key: s for s in self._segments if not index.has(s)}.values())
        is_only, seconds = len(missing) == 1, 0.0
        count = len(missing)
        with progress(
            "Building the cache", count, " segments", shown=count > 1, delay=0
        ) as advance:
            while missing:
                pause(seconds)
                waiting = deque(missing)
                # Checking a function sets the global generators. So segments are built one at a
                # time until it is known that no function draws from them.
                while waiting and check.names and not check.is_known_deterministic:
                    threads = None if is_only else scan_threads()
                    advance(self._attempt(threads, not seconds, waiting.popleft()))
                fair_share = -(-len(waiting) // ranks.rank_and_world(True)[1])
                with Scanner.for_runs(fair_share) as scanner:
                    threads = None if is_only else -(-scan_threads() // max(scanner.threads, 1))
                    for exists in scanner.map(
                        partial(self._attempt, threads, not seconds), waiting
                    ):
                        advance(exists)
                missing = [segment for segment in missing if segment.key not in index.found]
                seconds = min(max(1.2 * seconds, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)

    def _attempt(self, threads: int | None, is_first_pass: bool, segment: Segment) -> bool:
        """Build a segment unless another process has, or is doing so. Return whether it exists."""
        directory, index = self._directory, self._index
        with contextlib.ExitStack() as stack, folders.explained(directory):
            try:
                stack.enter_context(folders.locked(directory, segment.key, blocking=False))
            except Timeout:
                return False
            index.refresh()
            if index.has(segment):
                return True
            # Its builder may be on a machine whose locks this one cannot see. It may also be dead.
            if is_first_pass and index.is_being_built(segment):
                return False
            for path in index.rejected[segment.key]:
                if path.parent == directory:  # or it would be kept in place of the new one
                    folders.discard(path)
            share = Share(
                len(self._segments), segment.nbytes / self._nbytes if segment.nbytes else 1, threads
            )
            write = partial(self._writer.write, segment, share)
            index.found[segment.key] = folders.build(directory, segment.key, write)
        return True

    def _open_or_assemble(self) -> EntryStore:
        try:
            return folders.find_or_build(self._directory, self._contents, self._assemble)
        except DamagedError as error:
            raise _SegmentGoneError(error) from None

    def _assemble(self, folder: Path) -> str:
        places = [self._index.found[segment.key] for segment in self._segments]
        try:
            return assemble(self._contents, self._segments, places, folder)
        except FileNotFoundError as error:
            raise _SegmentGoneError(error) from None

    def _remove_loose_segments(self) -> None:
        for place in self._index.found.values():
            if place.parent == self._directory:
                with contextlib.suppress(OSError):
                    folders.discard(place)

    def _locate(self, store: SegmentedStore) -> Locate:
        starts = [0, *accumulate(segment.rows for segment in store.segments)]
        locators = [self._writer.locators.get(name) for name in store.manifest.segments]

        def locate(row: int) -> str | None:
            at = bisect_right(starts, row) - 1
            own = locators[at] if 0 <= at < len(locators) else None
            return own and own(row - starts[at])

        return locate
