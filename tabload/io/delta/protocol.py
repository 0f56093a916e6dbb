"""Refusing a Delta table whose rows are not simply those of its files."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import pyarrow as pa

from tabload.errors import SourceError

if TYPE_CHECKING:
    from deltalake import DeltaTable

# These ask nothing of whoever reads the files.
_HARMLESS = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}
# These matter only once they are used.
_CHECKED = {"columnMapping", "deletionVectors", "variantType", "variantType-preview"}
_VARIANT = re.compile(r'"(type|elementType|keyType|valueType)": ?"variant"')
_REMEDY = "Read it with tl.from_arrow(deltalake.DeltaTable(...).scan()), which holds it in memory."


def check_readable(table: DeltaTable, actions: pa.Table, shown: str) -> None:
    """`actions` has the add action of each live file."""

    def refusal(what: str, remedy: str = _REMEDY) -> SourceError:
        return SourceError(f"the Delta table {shown} {what}, which tabload cannot read. {remedy}")

    features = set(table.protocol().reader_features or ())
    if unknown := sorted(features - _HARMLESS - _CHECKED):
        raise refusal(f"needs the reader feature {' and '.join(unknown)}")
    mode = table.metadata().configuration.get("delta.columnMapping.mode", "none")
    if mode.lower() != "none":
        raise refusal(f"uses column mapping (columnMapping, in mode {mode!r})")
    if _VARIANT.search(table.schema().to_json()):
        raise refusal("has a variant column (variantType)")
    if len(actions) and (
        "deletionVectors" in features or "deletion_vector" in actions.schema.names
    ):
        vectors = pa.Table.from_struct_array(actions["deletion_vector"].drop_null())
        if count := sum(rows != 0 for rows in vectors["cardinality"].to_pylist()):
            raise refusal(
                f"has deletion vectors (deletionVectors) on {count:,} of its files",
                f"{_REMEDY} Or rewrite those files, with Spark's REORG TABLE ... APPLY (PURGE).",
            )
