"""`tabload inspect`."""

from __future__ import annotations

import argparse
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tabload.cli.common import (
    Commands,
    Outcome,
    add_command,
    add_table_options,
    counted,
    open_table,
)
from tabload.machine import available_bytes, format_bytes

# Whatever needs torch or polars is imported where it is used, to keep `--help` quick.
if TYPE_CHECKING:
    from tabload.cli.tensor_hints import TensorHints
    from tabload.dataset import TableDataset

_READ_BYTES = 1 << 30


@dataclass
class _Reading:
    rows: int = 0
    cache_bytes: int = 0
    nulls: Counter[str] = field(default_factory=Counter)
    blocked: set[str] = field(default_factory=set)


def register(commands: Commands) -> None:
    summary = "show a table's files, columns and nulls, and the size of its cache"
    parser = add_command(commands, "inspect", summary, _run)
    add_table_options(parser)
    parser.add_argument(
        "--all-rows",
        action="store_true",
        help="count nulls and bytes in every row, not only in the first gigabyte",
    )


def _run(options: argparse.Namespace) -> Outcome:
    from tabload.cli.tensor_hints import TensorHints
    from tabload.io.files import FileSource
    from tabload.io.partitioned import Partitioned

    whole, table = open_table(options)
    source = whole._table.opened if isinstance(whole._table, Partitioned) else whole._table
    assert isinstance(source, FileSource)
    hints = TensorHints(table)
    reading = _read(table, hints, math.inf if options.all_rows else _READ_BYTES)
    empty = table[0:0]
    files = [
        {
            "path": footer.file.shown,
            "bytes": footer.file.version.size,
            "rows": footer.rows,
            "row_groups": footer.groups,
        }
        for footer in source.footers
    ]
    data = {
        "rows": len(table),
        "rows_read": reading.rows,
        "cache_bytes": reading.cache_bytes * len(table) // max(reading.rows, 1),
        "free_bytes": available_bytes(),
        "columns": [
            {
                "name": name,
                "type": str(dtype),
                "nulls": reading.nulls[name],
                "becomes": _described(empty[name]),
                "needs_fill": name in reading.blocked,
                "suggestion": _suggestion(hints.hint(name)),
            }
            for name, dtype in table.schema.items()
        ],
        "files": files,
    }
    return Outcome(data, _lines(data))


def _read(table: TableDataset, hints: TensorHints, most_bytes: float) -> _Reading:
    """Footers may lack null counts, and understate strings by far, so this reads the rows."""
    from tabload.benchmark.sample import blocking_nulls
    from tabload.store.layout import Layout
    from tabload.store.memory import MemoryBuilder

    reading, layout = _Reading(), Layout(table.schema)
    for frame in table._frames():
        # Packing a chunk, as a cache would, is the one way to be sure of its size.
        builder = MemoryBuilder(layout, frame.height)
        builder.pack(0, frame)
        reading.rows += frame.height
        reading.cache_bytes += builder.finish().nbytes
        reading.nulls.update({column.name: column.null_count() for column in frame})
        reading.blocked |= blocking_nulls(frame, reading.blocked)
        hints.read(frame)
        if reading.cache_bytes >= most_bytes:
            break
    return reading


def _suggestion(hint: tuple[str, Any] | None) -> dict[str, str] | None:
    return None if hint is None else {"call": hint[0], "becomes": _described(hint[1])}


def _described(column: Any) -> str:
    import torch

    from tabload.batch import Ragged

    if isinstance(column, torch.Tensor):
        return f"{column.dtype} [{', '.join(['B', *map(str, column.shape[1:])])}]"
    if isinstance(column, Ragged):
        item = column.values.shape[1:]
        return f"Ragged of {column.values.dtype}" + (f" {list(item)}" if item else "")
    if isinstance(column, dict):
        return "{" + ", ".join(f"{name}: {_described(c)}" for name, c in column.items()) + "}"
    return f"Arrow {column.type}"


def _lines(data: dict[str, Any]) -> list[str]:
    from tabload.benchmark.text import table_lines

    files, columns, size = data["files"], data["columns"], data["cache_bytes"]
    groups = sum(file["row_groups"] for file in files)
    partial = data["rows_read"] < data["rows"]
    table = [["column", "type", "nulls", "becomes"]] + [
        [
            column["name"],
            _shortened(column["type"]),
            f"{column['nulls']:,}",
            _shortened(column["becomes"]) + (" (!)" if column["needs_fill"] else ""),
        ]
        for column in columns
    ]
    lines = [
        f"{counted(data['rows'], 'row')} and {counted(len(columns), 'column')} in "
        f"{counted(len(files), 'file')} ({format_bytes(sum(file['bytes'] for file in files))}, "
        f"{counted(groups, 'row group')})",
        "",
        *table_lines(table, [2]),
        "",
    ]
    if any(column["needs_fill"] for column in columns):
        lines.append(
            "(!) has nulls that its tensor cannot hold: use fill_null, filter or tl.arrow."
        )
    suggestions = filter(None, (column["suggestion"] for column in columns))
    lines += [f"Use {one['call']} to get {one['becomes']}." for one in suggestions]
    if partial:
        lines.append(
            f"Nulls and lengths are those in the first {data['rows_read']:,} rows; see --all-rows."
        )
    lines.append(
        f"A cache takes {'about ' if partial else ''}{format_bytes(size)}, in memory or on disk. "
        f"{format_bytes(data['free_bytes'])} of memory is free."
    )
    if size > data["free_bytes"]:
        lines.append('It will not fit there: select fewer columns, or use shuffle="window".')
    return lines


def _shortened(text: str, width: int = 48) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."
