"""Leaves out, or warns of, the files that a commit log does not count as live."""

import warnings
from collections.abc import Collection, Mapping, Sequence

from tabload.errors import SourceNotFoundError
from tabload.io.commits import databricks, delta, hudi, hugging_face, spark_sink
from tabload.io.commits.finding import Finding
from tabload.io.folders import Folders
from tabload.io.threads import parallel_map

# Each writer's module has two functions. `find` maps each folder that has such a log to the files
# that the log governs. `check` reads one folder's log, and returns its findings by path.
_LOGS = {
    "Databricks": databricks,
    "Spark streaming": spark_sink,
    "Delta": delta,
    "Hudi": hudi,
    "Hugging Face": hugging_face,
}
_SHOWN = 3


def check_commits(folders: Folders, paths: Sequence[str], named: Collection[str]) -> set[str]:
    """Return the paths to leave out.

    A file that the user `named` is always read, since they may want an older version of a table.
    """
    findings: dict[str, Finding] = {}
    # A web server has no folders to look into.
    stored = [path for path in paths if not path.startswith(("http://", "https://"))]
    for writer in _LOGS:
        findings |= _findings(writer, folders, stored)
    reasons = {path: f"{folders.storage.show(path)} {f.reason}" for path, f in findings.items()}
    left_out = {path for path in findings if findings[path].leave_out and path not in named}
    if left_out.issuperset(paths):
        raise SourceNotFoundError(
            f"no file here is a part of its table: {_listed(reasons, left_out)}. To read such "
            "files all the same, pass them as a list."
        )
    if left_out:
        warnings.warn(
            f"some files are left out, as their writer leaves them out: "
            f"{_listed(reasons, left_out)}. To read them all the same, pass them as a list.",
            stacklevel=2,
        )
    if doubtful := findings.keys() - left_out:
        warnings.warn(
            f"some rows that will be read are not in their table: {_listed(reasons, doubtful)}. "
            "Pass only the live files, or use the table's own reader, such as tl.scan_delta.",
            stacklevel=2,
        )
    return left_out


def _findings(writer: str, folders: Folders, paths: Sequence[str]) -> dict[str, Finding]:
    tables = _LOGS[writer].find(folders, paths)
    findings: dict[str, Finding] = {}

    def check(root: str) -> None:
        try:
            findings.update(_LOGS[writer].check(folders, root, tables[root]))
        except Exception as error:
            warnings.warn(
                f"cannot read the {writer} commit log in {folders.storage.show(root)} "
                f"({type(error).__name__}: {error}), so uncommitted or deleted rows may be read.",
                stacklevel=2,
            )

    parallel_map(check, list(tables), folders.threads)
    return findings


def _listed(reasons: Mapping[str, str], paths: Collection[str]) -> str:
    more = f"; and {len(paths) - _SHOWN:,} more" if len(paths) > _SHOWN else ""
    return "; ".join(reasons[path] for path in sorted(paths)[:_SHOWN]) + more
