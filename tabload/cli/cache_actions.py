"""What `tabload cache list`, `verify` and `prune` do."""

from __future__ import annotations

import argparse
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tabload.benchmark.text import table_lines
from tabload.cache.directory import remove_entry
from tabload.cli.common import Outcome, counted
from tabload.cli.survey import EntryStatus, disk_bytes, survey
from tabload.machine import format_bytes


def list_entries(options: argparse.Namespace) -> Outcome:
    return _listing(survey(options.directory, every_byte=False), options.directory)


def verify(options: argparse.Namespace) -> Outcome:
    entries = survey(options.directory, every_byte=True)
    outcome = _listing(entries, options.directory)
    if failed := sum(entry.state in ("damaged", "unreadable") for entry in entries):
        outcome.problems.append(
            f"{_entries(failed)} failed. `tabload cache prune --verify` deletes damaged ones."
        )
    elif not any(entry.state == "ok" for entry in entries):
        outcome.problems.append(f"{options.directory} has no finished entry to verify")
    return outcome


def prune(options: argparse.Namespace) -> Outcome:
    entries = survey(options.directory, every_byte=options.verify)
    removed, problems = [], []
    for entry, reason in _to_delete(entries, options):
        try:
            if options.dry_run or remove_entry(entry.path):
                removed.append((entry, reason))
            else:
                problems.append(f"cannot delete {entry.path} while it is being built")
        except OSError as error:
            problems.append(f"cannot delete {entry.path}: {error.strerror}")
    gone = [entry for entry, _ in removed]
    kept = [entry for entry in entries if entry not in gone]
    verb = "Would delete" if options.dry_run else "Deleted"
    lines = [f"{verb} {e.path.name} ({format_bytes(e.bytes)}): {reason}" for e, reason in removed]
    freed = format_bytes(disk_bytes(entries) - disk_bytes(kept))
    lines.append(f"{verb} {_entries(len(gone))} ({freed}), leaving {_total(kept)}.")
    data = {
        "dry_run": options.dry_run,
        "deleted": [_plain(entry) | {"reason": reason} for entry, reason in removed],
        "kept": [_plain(entry) for entry in kept],
    }
    return Outcome(data, lines, problems)


def _to_delete(
    entries: list[EntryStatus], options: argparse.Namespace
) -> list[tuple[EntryStatus, str]]:
    # A link's target belongs to some other directory.
    own = [entry for entry in entries if not entry.path.is_symlink()]
    chosen: list[tuple[EntryStatus, str]] = [
        (entry, entry.state) for entry in own if entry.state in ("damaged", "unfinished")
    ]
    sound = [entry for entry in own if entry.state == "ok"]
    for at, entry in enumerate(sound):
        if options.all:
            reason = "--all"
        elif options.older_than is not None and time.time() - entry.written > options.older_than:
            reason = "--older-than"
        elif options.max_size is not None and disk_bytes(sound[at:]) > options.max_size:
            reason = "--max-size"
        else:
            continue
        chosen.append((entry, reason))
    return chosen


def _listing(entries: list[EntryStatus], directory: Path) -> Outcome:
    table = [["entry", "state", "size", "shared", "rows", "written", "columns"]] + [
        [
            entry.path.name,
            entry.state,
            format_bytes(entry.bytes),
            format_bytes(entry.shared_bytes) if entry.shared_bytes else "",
            "" if entry.rows is None else f"{entry.rows:,}",
            f"{datetime.fromtimestamp(entry.written):%Y-%m-%d %H:%M}" if entry.written else "",
            ", ".join(names[:3]) + (", ..." if len(names) > 3 else ""),
        ]
        for entry in entries
        for names in [entry.columns or []]
    ]
    lines = [*table_lines(table, [2, 3, 4]), ""] if entries else []
    lines += [entry.problem for entry in entries if entry.problem]
    lines.append(f"{_total(entries)} in {directory}")
    return Outcome(
        {"entries": [_plain(entry) for entry in entries], "bytes": disk_bytes(entries)}, lines
    )


def _plain(entry: EntryStatus) -> dict[str, Any]:
    written = datetime.fromtimestamp(entry.written, UTC).isoformat(timespec="seconds")
    fields = {name: value for name, value in vars(entry).items() if name != "files"}
    return fields | {"path": str(entry.path), "written": written if entry.written else None}


def _entries(count: int) -> str:
    return counted(count, "entry", "entries")


def _total(entries: list[EntryStatus]) -> str:
    return f"{_entries(len(entries))} ({format_bytes(disk_bytes(entries))})"
