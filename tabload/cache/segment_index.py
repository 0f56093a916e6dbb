"""Finding the segments that a cache directory has: in its entries, and beside them."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import defaultdict
from pathlib import Path

from tabload.cache.behaviour import BehaviourCheck
from tabload.cache.branches import Branch
from tabload.cache.checking import check_if_unflushed, check_sizes
from tabload.cache.contents import Contents, steps_among
from tabload.cache.manifest import SEGMENT_NAME, Manifest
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
        while (
            path := next((p for p in copies if p.name.startswith(segment.key)), None)
        ) is not None:
            if self._is_usable(path, segment.branch):
                self.found[segment.key] = path
                return True
            copies.remove(path)
            if not path.exists():  # it may just have moved into an entry
                self.refresh()
        return False

    def _is_usable(self, path: Path, branch: Branch) -> bool:
        try:
            manifest = Manifest.read(path)
            check_sizes({path: manifest})
            check_if_unflushed(path, manifest)
            with self._lock:
                if branch not in self._checks:
                    steps = steps_among(self._contents.nodes[at] for at in branch.nodes)
                    self._checks[branch] = self._contents.check.of_part(steps)
                check = self._checks[branch]
                is_current = not check.names or check.choose([read_samples(path)]) is not None
        except CacheError:
            return False
        return is_current and manifest.key == path.name
