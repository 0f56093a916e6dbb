"""The JSON file that describes a cache entry. docs/cache-format.md specifies it."""

from __future__ import annotations

import base64
import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from tabload.batch.columns import export
from tabload.errors import CacheError
from tabload.hashing import digest
from tabload.table import ColumnMetadata

FORMAT = "tabload-cache"
VERSION = 2
MANIFEST = "manifest.json"
SAMPLES = "samples.json"
FLUSHED = "flushed"
DATA_FILE = re.compile(r"(records|nulls|mask)-\d+\.bin")
SEGMENT = ".segment"
SEGMENT_NAME = re.compile(r"(?P<key>[0-9a-f]{32})-\d{1,9}(-[0-9a-f]{16})?\.segment")

Extent = tuple[int, int, int]  # offset, length, CRC-32


def is_own_file(name: str) -> bool:
    return name in (MANIFEST, FLUSHED, SAMPLES) or bool(DATA_FILE.fullmatch(name))


def mask_name(number: int) -> str:
    return f"mask-{number}.bin"


class DamagedError(CacheError):
    """An entry is not whole."""


@dataclass(frozen=True)
class Manifest:
    key: str
    rows: int
    schema: pl.Schema
    metadata: dict[str, ColumnMetadata]
    identity: str | list[Any]  # for an entry in segments, how to work it out
    extents: dict[str, list[Extent]]  # by file name; they cover the file
    unflushed_boot: str | None  # the boot in which the files were written, if not flushed then
    segments: Sequence[str] = ()  # an entry's, in order; it then has no data files of its own
    mask_rows: Sequence[int] = ()  # how many rows each of a segment's filters was given

    @property
    def sizes(self) -> dict[str, int]:
        return {name: sum(e[1] for e in extents) for name, extents in self.extents.items()}

    def to_json(self) -> str:
        arrow_schema = export(pl.DataFrame(schema=self.schema)).schema.serialize()
        # One piece stays at version 1, so that earlier releases can read it.
        is_one_piece = not (self.segments or SEGMENT_NAME.fullmatch(self.key))
        content: dict[str, Any] = {
            "format": FORMAT,
            "version": 1 if is_one_piece else VERSION,
            "key": self.key,
            "rows": self.rows,
            "columns": [
                {"name": name, "type": str(dtype), "arrow": column.arrow, "stacked": column.stacked}
                | ({"pandas_index": column.pandas_index} if column.pandas_index else {})
                | ({"tensor": True} if column.tensor else {})
                | ({} if column.shape is None else {"shape": column.shape})
                for name, dtype in self.schema.items()
                for column in [self.metadata.get(name, ColumnMetadata())]
            ],
            "arrow_schema": base64.b64encode(arrow_schema).decode(),
            "identity": self.identity,
            "unflushed_boot": self.unflushed_boot,
            "files": self.extents,
        }
        if not is_one_piece:
            content |= {"segments": list(self.segments), "mask_rows": list(self.mask_rows)}
        return json.dumps(content | {"checksum": json_checksum(content)})

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        with reading_json(folder / MANIFEST, "is not a valid manifest") as content:
            if content["format"] == FORMAT and content["version"] > VERSION:
                raise CacheError(
                    f"{folder} has cache format version {content['version']}, and this tabload "
                    f"reads up to {VERSION}. Upgrade tabload, or use another directory."
                )
            if content.pop("checksum") != json_checksum(content):
                raise ValueError("its checksum is wrong")
            segments = content.get("segments", ())
            if not all(map(DATA_FILE.fullmatch, content["files"])) or not all(
                map(SEGMENT_NAME.fullmatch, segments)
            ):
                raise ValueError("it names a file that is not a cache's")
            metadata = {column["name"]: _metadata(column) for column in content["columns"]}
            return cls(
                content["key"],
                content["rows"],
                _schema(content["arrow_schema"]),
                {name: column for name, column in metadata.items() if column != ColumnMetadata()},
                content["identity"],
                content["files"],
                content["unflushed_boot"],
                segments,
                content.get("mask_rows", ()),
            )


def _metadata(column: dict[str, Any]) -> ColumnMetadata:
    return ColumnMetadata(
        column["arrow"],
        tuple(column["stacked"]),
        column.get("pandas_index"),
        column.get("tensor", False),
        tuple(column["shape"]) if "shape" in column else None,
    )


@lru_cache(4)  # an entry's segments all have the same
def _schema(encoded: str) -> pl.Schema:
    return pl.Schema(pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded))))


@contextlib.contextmanager
def reading_json(path: Path, fault: str) -> Iterator[Any]:
    """The file's content. If it or the block fails, the entry is damaged and has this `fault`."""
    try:
        yield json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedError(f"{path} is missing") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedError(f"{path} {fault}: {error}") from error
    except OSError as error:
        raise CacheError(f"cannot read {path}: {error.strerror}") from error


def json_checksum(content: object) -> str:
    return digest(json.dumps(content, sort_keys=True)).hex()
