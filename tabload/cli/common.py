"""What the commands share: their options, opening a table, and the outcome that they return."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from tabload.dataset import TableDataset

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

_IPC_SUFFIXES = (".arrow", ".feather", ".ipc")


@dataclass
class Outcome:
    data: dict[str, Any]  # for --json
    lines: list[str]  # `main` escapes them, so they may hold users' text as it is
    problems: list[str] = field(default_factory=list)  # any makes the exit status 1


def add_command(
    commands: Commands, name: str, summary: str, run: Callable[[argparse.Namespace], Outcome]
) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.set_defaults(run=run)
    return parser


def add_table_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, folder, glob or URL")
    parser.add_argument(
        "--columns",
        type=lambda text: text.split(","),
        metavar="A,B",
        help="only these columns; ^...$ is a regular expression",
    )
    parser.add_argument(
        "--format",
        choices=("parquet", "ipc"),
        help=f"default: ipc for {', '.join(_IPC_SUFFIXES)}, else parquet",
    )
    parser.add_argument(
        "--missing-columns",
        choices=("raise", "insert"),
        default="raise",
        help="insert: a column that some files lack is null there",
    )


def open_table(options: argparse.Namespace) -> tuple[TableDataset, TableDataset]:
    """The files' table, and the columns of it that were asked for."""
    from tabload.dataset import scan_ipc, scan_parquet

    ipc = PurePosixPath(options.paths[0]).suffix.lower() in _IPC_SUFFIXES
    scan = scan_ipc if (options.format == "ipc" if options.format else ipc) else scan_parquet
    whole = scan(options.paths, missing_columns=options.missing_columns)
    chosen = whole.select(options.columns) if options.columns else whole
    if not chosen.schema:
        raise ValueError(f"no column is chosen. The table has {whole.schema.names()}.")
    return whole, chosen


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
