"""From a Delta table's path to the source that reads one snapshot of it."""

import os
from collections.abc import Mapping
from datetime import date
from typing import Any

from tabload.io.delta.listing import list_snapshot
from tabload.io.delta.location import Location
from tabload.io.delta.snapshot import read_snapshot
from tabload.io.delta.source import DeltaSource
from tabload.io.delta.versions import parse_version
from tabload.io.frame import arrow_source
from tabload.io.partitioned import open_listing
from tabload.table import Source


def open_delta(
    source: str | os.PathLike[str],
    version: int | date | str | None,
    storage_options: Mapping[str, Any] | None,
) -> Source:
    wanted = parse_version(version)
    location = Location(source, storage_options or {})
    snapshot = read_snapshot(location, wanted)
    if not snapshot.paths:
        return arrow_source(snapshot.schema.empty_table())
    listing = list_snapshot(location, snapshot, is_latest=wanted is None)
    return open_listing(DeltaSource, listing)
