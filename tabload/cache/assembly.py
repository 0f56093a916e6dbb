"""Making an entry out of finished segments, by linking their files into its folder."""

from __future__ import annotations

import errno
import os
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tabload.cache.behaviour import Record
from tabload.cache.checking import flush
from tabload.cache.contents import Contents, Leaf
from tabload.cache.manifest import MANIFEST, Manifest, is_own_file
from tabload.cache.samples import read_samples
from tabload.cache.segment_writer import OnePieceError
from tabload.cache.segments import Segment
from tabload.plan.concat import Concat
from tabload.plan.masked import Masked
from tabload.plan.step import Step


def assemble(
    contents: Contents, segments: Sequence[Segment], places: Sequence[Path], folder: Path
) -> str:
    """Return the entry's key."""
    names = [place.name for place in places]
    for place in dict.fromkeys(places):  # a file may be listed twice
        _link(place, folder / place.name)
    manifests = [Manifest.read(folder / name) for name in names]
    filled = [manifest for manifest in manifests if manifest.rows]
    if not filled or any(
        (other.schema, other.metadata) != (filled[0].schema, filled[0].metadata) for other in filled
    ):
        raise OnePieceError  # which finds the types, or says why there are none
    key = contents.write_samples(folder, _samples(contents, segments, names, folder))
    rows, identity = sum(one.rows for one in filled), _identity(contents, segments, manifests)
    whole = Manifest(key, rows, filled[0].schema, filled[0].metadata, identity, {}, None, names)
    (folder / MANIFEST).write_text(whole.to_json())
    return key


def _link(source: Path, target: Path) -> None:
    """Through one descriptor of the folder, so that two builds' files cannot be mixed."""
    target.mkdir()
    descriptor = os.open(source, os.O_RDONLY)

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags, dir_fd=descriptor)

    try:
        for name in filter(is_own_file, os.listdir(descriptor)):
            try:
                os.link(name, target / name, src_dir_fd=descriptor)
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ENOSPC, errno.EDQUOT):
                    raise
                # The file system has no hard links, or the file is another user's.
                with open(name, "rb", opener=opener) as old, open(target / name, "xb") as new:
                    shutil.copyfileobj(old, new)
                flush(target / name)
    finally:
        os.close(descriptor)


def _samples(
    contents: Contents, segments: Sequence[Segment], names: Sequence[str], folder: Path
) -> Record:
    """Those of every segment, with its steps numbered as the entry's."""
    steps = [at for at, node in enumerate(contents.nodes) if isinstance(node, Step)]
    numbers, record = {at: number for number, at in enumerate(steps)}, Record()
    for segment, name in zip(segments, names, strict=True):
        own = [numbers[at] for at in segment.branch.nodes if at in numbers]
        if contents.check.names.keys() & own:
            record += [item | {"step": own[item["step"]]} for item in read_samples(folder / name)]
    return record


def _identity(
    contents: Contents, segments: Sequence[Segment], manifests: Sequence[Manifest]
) -> list[Any]:
    """The program that `identity_of_segments` runs."""
    nodes, items = contents.nodes, dict[int, Any]()
    masks: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for number, (segment, manifest) in enumerate(zip(segments, manifests, strict=True)):
        branch = segment.branch
        base = nodes[branch.base[-1]]
        if branch.files and isinstance(base, Leaf):
            items[branch.base[-1]] = base.table.identity()
        else:
            items[branch.base[-1]] = manifest.identity
        filters = [at for at in branch.path if isinstance(nodes[at], Masked)]
        for at in branch.path:
            if isinstance(node := nodes[at], Concat):
                items[at] = {"concat": len(node.parents)}
            elif at in filters:
                items[at] = {"filter": masks[at]}
        for mask, at in enumerate(filters[: len(manifest.mask_rows)]):
            masks[at].append((number, mask))
    return [items[at] for at in sorted(items)]
