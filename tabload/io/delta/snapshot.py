"""Reading a log with deltalake. None of its objects is kept, since they do not survive a fork."""

from __future__ import annotations

import importlib
import json
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from tabload.errors import SourceError, SourceNotFoundError, TabloadError
from tabload.io.delta.location import Location
from tabload.io.delta.protocol import check_readable
from tabload.io.delta.versions import Version
from tabload.io.remote.faults import redact
from tabload.io.threads import in_background
from tabload.waiting import wait_or_stop

if TYPE_CHECKING:
    from deltalake import DeltaTable


class Snapshot(NamedTuple):
    schema: pa.Schema
    #: The live files as the log spells them, in the table's order.
    paths: list[str]
    #: Their partition values, with a row for each file.
    partitions: pa.Table


def read_snapshot(location: Location, version: Version) -> Snapshot:
    try:
        importlib.import_module("deltalake")
    except ImportError as error:
        raise ImportError(
            "tl.scan_delta needs the deltalake package: pip install 'tabload[delta]'"
        ) from error
    location.check_access()
    # On a thread, so that Ctrl-C can end the wait.
    wait_or_stop([reading := in_background(lambda: _read_or_explain(location, version))])
    if isinstance(result := reading.result(), TabloadError):
        raise result
    return result


def _read_or_explain(location: Location, version: Version) -> Snapshot | TabloadError:
    """Returns a new error, since the first holds deltalake's objects and may quote a secret."""
    from deltalake.exceptions import TableNotFoundError

    try:
        return _read(location, version)
    except TabloadError as error:
        return type(error)(str(error))
    except TableNotFoundError:
        if isinstance(version, int) and location.storage.is_folder(f"{location.root}/_delta_log"):
            return SourceError(
                f"the log of the Delta table {location.shown} no longer goes back to version "
                f"{version}. Scan a later one."
            )
        return SourceNotFoundError(
            f"there is no Delta table at {location.shown}. Pass the folder that holds _delta_log, "
            "or use tl.scan_parquet for plain files."
        )
    except Exception as error:
        # A store's answer, which is XML, can quote the request.
        said = " ".join(redact(str(error).partition("<")[0], location.secrets).split())
        what, remedy = "", "Check the log, and any storage_options."
        if "Unsupported" in said:
            remedy = "Read it with an engine that supports this, and pass that to tl.from_arrow."
        elif version is not None:
            what = f" at version {version}"
            remedy = "Check that it has this version: see deltalake.DeltaTable(...).history()."
        return SourceError(
            f"cannot read the Delta table {location.shown}{what}: {said[:400].rstrip('.:')}. "
            + remedy
        )


def _read(location: Location, version: Version) -> Snapshot:
    from deltalake import DeltaTable

    number = version if isinstance(version, int) else None
    table = DeltaTable(location.url, number, location.options)
    if isinstance(version, datetime):
        table.load_as_version(version)
        _check_existed(table, location, version)
    actions = pa.table(table.get_add_actions(flatten=False))
    check_readable(table, actions, location.shown)
    # Oldest first: a commit's files then go last, and leave the runs that a cache has built whole.
    order = [("modification_time", "ascending"), ("path", "ascending")]
    keys = table.metadata().partition_columns
    files = actions.select(["modification_time", "path", *["partition"] * bool(keys)])
    files = files.sort_by(order)
    values = pa.Table.from_struct_array(files["partition"]).select(keys) if keys else pa.table({})
    return Snapshot(pa.schema(table.schema().to_arrow()), files["path"].to_pylist(), values)


def _check_existed(table: DeltaTable, location: Location, instant: datetime) -> None:
    """For a time before the first commit, deltalake gives that commit: rows from the future."""
    written = _commit_time(table, location)
    if written is not None and written > instant:
        raise SourceError(
            f"the Delta table {location.shown} has no version as old as {instant}. The oldest in "
            f"its log, {table.version()}, was written at {written}. Pass a later time, or a number."
        )


def _commit_time(table: DeltaTable, location: Location) -> datetime | None:
    """The time that deltalake gives the loaded version, in whole milliseconds."""
    from deltalake.fs import DeltaStorageHandler

    commit = f"_delta_log/{table.version():020}.json"
    if table.metadata().configuration.get("delta.enableInCommitTimestamps") == "true":
        first = location.storage.read(f"{location.root}/{commit}").partition(b"\n")[0]
        milliseconds = json.loads(first)["commitInfo"]["inCommitTimestamp"]
    else:
        [info] = DeltaStorageHandler(location.url, location.options).get_file_info([commit])
        if info.mtime_ns is None:
            return None
        milliseconds = info.mtime_ns // 10**6
    return datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=milliseconds)
