"""The columns that `tl.tensor` would deliver in a better form, for `tabload inspect`."""

from collections import defaultdict
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from tabload.dataset import TableDataset
from tabload.errors import SchemaError
from tabload.plan.expressions import column
from tabload.plan.reshaping import as_arrow
from tabload.plan.spark_vectors import is_vector
from tabload.plan.tensors import has_nested_items
from tabload.plan.terms import tensor
from tabload.table import ColumnMetadata


class TensorHints:
    def __init__(self, table: TableDataset) -> None:
        self._table = table
        #: For each list column and each depth in it, the least and greatest lengths seen.
        self._lengths: dict[str, dict[int, set[int]]] = {
            name: defaultdict(set) for name, t in table.schema.items() if isinstance(t, pl.List)
        }
        self._has_null_lists: set[str] = set()

    def read(self, frame: pl.DataFrame) -> None:
        for name, lengths in self._lengths.items():
            array, depth = as_arrow(frame.get_column(name)), 0
            while pa.types.is_large_list(array.type) or pa.types.is_fixed_size_list(array.type):
                lengths[depth] |= {*pc.min_max(pc.list_value_length(array)).as_py().values()}
                lengths[depth] -= {None}
                if array.null_count:
                    self._has_null_lists.add(name)
                array, depth = array.flatten(), depth + 1

    def hint(self, name: str) -> tuple[str, Any] | None:
        """The call to write, and the column of an empty batch that it gives."""
        dtype, seen = self._table.schema[name], self._lengths.get(name, {}).values()
        recorded = self._table._table.metadata.get(name, ColumnMetadata()).shape
        shapes: list[tuple[int, ...] | None] = []
        if recorded is None and seen and all(len(some) == 1 and 0 not in some for some in seen):
            shapes.append(tuple(min(some) for some in seen))
        if recorded is not None or is_vector(dtype) or has_nested_items(dtype):
            shapes.append(None)
        for shape in shapes:
            try:
                empty = self._table.select(tensor(column(name), shape))[0:0][name]
            except SchemaError:  # it holds more than numbers
                continue
            # With a shape, a null list is no longer an empty one, and only floats can hold it.
            if shape and name in self._has_null_lists and not empty.is_floating_point():
                continue
            written = "" if shape is None else f", {shape[0] if len(shape) == 1 else shape}"
            return f"tl.tensor({_spelled(name)}{written})", empty
        return None


def _spelled(name: str) -> str:
    """As a string, a name such as `*` would be read as a pattern."""
    return repr(name) if column(name).meta.is_column() else f"pl.selectors.by_name({name!r})"
