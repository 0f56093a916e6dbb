"""Finding the segments that a cache directory has: in its entries, and beside them."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import defaultdict
from pathlib import Path

from tabload.cache.behaviour import BehaviourCheck
from tabload.cache.branches import Branch
from tabload.cache.checking import check_if_unflushed, check_whole
from tabload.cache.contents import Contents, steps_among
from tabload.cache.manifest import MANIFEST, SEGMENT, SEGMENT_NAME, Manifest
from tabload.cache.samples import read_samples
from tabload.cache.segments import HEAD_DIGITS, Segment
from tabload.cache.unfinished import NAME, UNFINISHED, has_live_owner
from tabload.errors import CacheError


class SegmentIndex:
    def __init__(self, directory: Path, contents: Contents) -> None:
        self._directory, self._contents = directory, contents
        self._checks: dict[Branch, BehaviourCheck] = {}
        self._by_head: dict[str, list[Path]] = defaultdict(list)
        self._listed: set[str] = set()
        self._unfinished: list[str] = []
        self._lock = threading.Lock()
        #: Where each segment that can be used is, by its key.
        self.found: dict[str, Path] = {}
        self.rejected: dict[str, list[Path]] = defaultdict(list)
        self._changed_at = -1  # the newest time at which a changed function was still as before

    @property
    def has_changes(self) -> bool:
        """Whether a function has changed where its fingerprint cannot see."""
        return self._changed_at >= 0

    def refresh(self) -> None:
        names = os.listdir(self._directory)
        with self._lock:
            self._unfinished = [name for name in names if name.endswith(UNFINISHED)]
            new = set(names).difference(self._listed, self._unfinished)
            self._listed = set(names)
            for name in sorted(new):
                folder, inside = self._directory, [name]
                if NAME.fullmatch(name):
                    with contextlib.suppress(OSError):  # just deleted, or another user's
                        folder, inside = folder / name, os.listdir(folder / name)
                for segment in filter(SEGMENT_NAME.fullmatch, inside):
                    self._by_head[segment[:HEAD_DIGITS]].append(folder / segment)

    def lengths(self, head: str) -> list[int]:
        return [int(path.stem.split("-")[1]) for path in self._by_head.get(head, ())]

    def is_being_built(self, segment: Segment) -> bool:
        own = (name for name in self._unfinished if name.startswith(segment.key))
        return any(has_live_owner(self._directory / name) for name in own)

    def has(self, segment: Segment) -> bool:
        """Whether there is a copy that is whole, and holds what the functions give now."""
        if segment.key in self.found:
            return True
        copies = self._by_head[segment.key[:HEAD_DIGITS]]
        while own := [path for path in copies if path.name.startswith(segment.key)]:
            path = max(own, key=_written)
            is_stale = self._is_checked(segment.branch) and _written(path) <= self._changed_at
            if not is_stale and _is_whole(path) and self._agrees(path, segment.branch):
                self.found[segment.key] = path
                return True
            copies.remove(path)
            self.rejected[segment.key].append(path)
            if not path.exists():  # it may just have moved into an entry
                self.refresh()
        return False

    def notice_changes(self, segment: Segment) -> bool:
        """For choosing segments: like `has`, but it first tries the functions on every copy.

        One that has changed shows it on only some samples. The segments on which it does not are
        stale too, so none is used that is as old as an entry on which it does.
        """
        copies = (
            self._by_head[segment.key[:HEAD_DIGITS]] if self._is_checked(segment.branch) else ()
        )
        for path in (path for path in copies if path.name.startswith(segment.key)):
            if self._agrees(path, segment.branch) is False:
                is_loose = path.parent == self._directory
                holders = self._directory.glob(f"*{SEGMENT}") if is_loose else [path.parent]
                if (written := max(map(_written, holders), default=0)) > self._changed_at:
                    self._changed_at = written
                    self.found.clear()
        return self.has(segment)

    def _check(self, branch: Branch) -> BehaviourCheck:
        if branch not in self._checks:
            steps = steps_among(self._contents.nodes[at] for at in branch.nodes)
            self._checks[branch] = self._contents.check.of_part(steps)
        return self._checks[branch]

    def _is_checked(self, branch: Branch) -> bool:
        return bool(self._check(branch).names)

    def _agrees(self, path: Path, branch: Branch) -> bool | None:
        """Whether the functions still give what they gave for its samples. None if it has none."""
        if not self._is_checked(branch):
            return True
        try:
            samples = read_samples(path)
        except CacheError:
            return None
        with self._lock:
            return self._check(branch).choose([samples]) is not None


def _is_whole(path: Path) -> bool:
    try:
        manifest = Manifest.read(path)
        check_whole(path, manifest)
        check_if_unflushed(path, manifest)
    except CacheError:
        return False
    return manifest.key == path.name


def _written(folder: Path) -> int:
    try:
        return (folder / MANIFEST).stat().st_mtime_ns
    except OSError:
        return 0
