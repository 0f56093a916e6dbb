"""The local CSV and JSON files that a polars query reads, so that a cache can go by them."""

from __future__ import annotations

import hashlib
import os
import stat

import polars as pl

from tabload.internals.polars import file_scans
from tabload.io.digest import json_digest
from tabload.io.frame import describe_schema
from tabload.io.storage import LocalStorage

# Each end of a file is hashed too, since some file systems keep times only to the second.
_END_BYTES = 4096


def files_digest(query: pl.LazyFrame) -> str | None:
    """A digest of the files as they are now. None if there are none, or it reads anything else.

    polars expands a glob and infers a schema once for each LazyFrame, and keeps both. So both are
    asked of polars: a file that has been added since is not among the rows.
    """
    scans, disk, parts = file_scans(query), LocalStorage(), list[object]()
    for kind, paths, schema in scans or ():
        if kind not in ("csv", "ndjson"):
            return None
        parts.append(describe_schema(schema))
        for path in paths:
            if (version := _version(disk, path.removeprefix("file://"))) is None:
                return None
            parts.append(version)
    return json_digest(*parts) if parts else None


def _version(disk: LocalStorage, path: str) -> list[object] | None:
    # The kernel's own files have no lasting times.
    if "://" in path or os.path.realpath(path).startswith(("/proc/", "/sys/")):
        return None
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return None
        version = disk.version(path)
        starts = 0, max(version.size - _END_BYTES, 0)
        ends = b"".join(disk.read(path, start, start + _END_BYTES) for start in starts)
    except OSError:
        return []  # the query will fail, and say why
    return [os.path.abspath(path), repr(version), hashlib.sha256(ends).hexdigest()]
