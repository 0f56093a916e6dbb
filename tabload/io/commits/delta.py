"""Which files a Delta table has now: its last checkpoint, and the commits after it."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow.parquet as pq

from tabload.io.commits.finding import Finding
from tabload.io.folders import Folders, partition_parents

_FOLDER = "_delta_log"
_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(
    r"(?P<version>\d{20})\.checkpoint(\.\d{10}\.(?P<parts>\d{10})|(?P<id>\.[\w-]+))?\.(parquet|json)"
)
_CHECKPOINT_COLUMNS = ["add.path", "add.deletionVector", "sidecar.path"]

_NOT_LIVE = Finding("was deleted from its Delta table, or never committed", leave_out=False)
_DELETED_ROWS = Finding("has rows that a Delta deletion vector deletes", leave_out=False)

Action = dict[str, Any]


def find(folders: Folders, paths: Sequence[str]) -> dict[str, list[str]]:
    def roots(folder: str) -> list[str]:
        # Files may lie under a random prefix. A folder such as _change_data is not table data.
        parents = partition_parents(folder)
        above, name = posixpath.split(parents[-1])
        return parents if name.startswith("_") or not above else [*parents, above]

    return folders.tables(paths, _FOLDER, roots)


def check(folders: Folders, root: str, paths: Sequence[str]) -> dict[str, Finding]:
    log = posixpath.join(root, _FOLDER)
    names = sorted(folders.children(log))
    version, checkpoint = _last_checkpoint(names)
    commits = [n for n in names if (match := _COMMIT.fullmatch(n)) and int(match[1]) > version]
    if not checkpoint and not commits:
        return {}

    def relative(logged: str) -> str:
        path = unquote(logged)
        is_absolute = path.startswith("/") or re.match(r"\w+:/", path)
        return path.partition(root.rstrip("/") + "/")[2] if is_absolute else path

    has_deleted_rows: dict[str, bool] = {}  # for each live file
    states = [list(_read_checkpoint(folders, log, name)) for name in checkpoint]
    for actions in [*states, *map(_parse, folders.read(log, commits))]:
        # To change a deletion vector, a commit removes and adds one path, in either order.
        for removed in _of_kind(actions, "remove"):
            has_deleted_rows.pop(relative(removed["path"]), None)
        for added in _of_kind(actions, "add"):
            vector = added.get("deletionVector") or {}
            deletes = bool(vector.get("storageType")) and vector.get("cardinality") != 0
            has_deleted_rows[relative(added["path"])] = deletes

    findings = {}
    for path in paths:
        name = path[len(root) :].lstrip("/")
        if name not in has_deleted_rows:
            findings[path] = _NOT_LIVE
        elif has_deleted_rows[name]:
            findings[path] = _DELETED_ROWS
    return findings


def _last_checkpoint(names: Iterable[str]) -> tuple[int, list[str]]:
    """The version and files of the newest checkpoint that has all of its parts."""
    found = defaultdict(list)
    for match in filter(None, map(_CHECKPOINT.fullmatch, names)):
        found[int(match["version"]), int(match["parts"] or 1), match["id"]].append(match[0])
    whole = [
        (version, files) for (version, parts, _), files in found.items() if len(files) == parts
    ]
    return max(whole, default=(-1, []))


def _read_checkpoint(folders: Folders, log: str, name: str) -> Iterator[Action]:
    storage, path = folders.storage, posixpath.join(log, name)
    if name.endswith(".json"):
        actions = _parse(storage.read(path))
    else:
        reader = pq.ParquetFile(storage.open(path).as_arrow(), pre_buffer=False)
        actions = reader.read(_CHECKPOINT_COLUMNS, use_threads=False).to_pylist()
    # Its removals are only reminders for VACUUM.
    yield from ({"add": added} for added in _of_kind(actions, "add"))
    for sidecar in _of_kind(actions, "sidecar"):
        part = posixpath.basename(unquote(sidecar["path"]))
        yield from _read_checkpoint(folders, log, f"_sidecars/{part}")


def _parse(content: bytes) -> list[Action]:
    return [json.loads(line) for line in content.splitlines() if line.strip()]


def _of_kind(actions: Iterable[Action], kind: str) -> Iterator[Action]:
    return (action[kind] for action in actions if (action.get(kind) or {}).get("path"))
