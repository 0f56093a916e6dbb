"""The dict of columns that a loader yields."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import torch

from tabload.batch.moving import move
from tabload.batch.picking import count_rows, pick_rows
from tabload.batch.summary import summary
from tabload.internals.cpython import calling_frame, is_unpacking
from tabload.internals.torch import pytree

_ROW_KEYS = (torch.Tensor, slice, list, range, np.ndarray, pa.Array, pa.ChunkedArray, pl.Series)


class Batch(OrderedDict[str, Any]):
    """Columns by name: tensors, `Ragged` lists, nested dicts and Arrow arrays, row for row.

    `batch[name]` is a column. A slice, a mask or indices give a `Batch` of those rows.
    It holds nothing but its items, so `Batch(mapping)` restores one whole. It is a torch pytree.

    Examples:
        >>> batch = tl.from_dict({"x": np.zeros((3, 2)), "y": [1, 0, 1]})[:]
        >>> batch[batch["y"] == 1]
        Batch of 2 rows
          x  float64 [2, 2]
          y  int64 [2]
    """

    # FSDP's cast keeps the type of an OrderedDict, but of no other dict. That is the only reason
    # for the base class, so a batch still compares as a dict.
    __eq__ = dict.__eq__
    __ne__ = dict.__ne__

    def __repr__(self) -> str:
        return summary(self)

    def __iter__(self) -> Iterator[str]:
        if not torch.compiler.is_compiling() and is_unpacking(calling_frame()):
            names = ", ".join(map(repr, super().__iter__()))
            warnings.warn(
                "a Batch is a dict, so unpacking it gives its columns' names. For `for x, y in "
                f"loader`, pass the loader transform=operator.itemgetter({names}).",
                stacklevel=2,
            )
        return super().__iter__()

    # `__missing__` alone would cost names nothing, but it never sees lists, arrays or slices.
    def __getitem__(self, key: Any) -> Any:
        if type(key) is str or not isinstance(key, _ROW_KEYS):
            return dict.__getitem__(self, key)  # torch.compile cannot trace an alias of this
        return Batch(pick_rows(self, key))

    def __missing__(self, key: object) -> Any:
        if isinstance(key, int):  # torch's default_collate asks for item 0
            raise KeyError(
                f"{key}: a Batch is indexed by column name. Under torch's own DataLoader it is "
                "already collated, so pass a collate_fn that returns its argument. For one row, "
                f"use batch[[{key}]]."
            )
        raise KeyError(f"no column {key!r}; the batch has {list(self)}")

    @property
    def num_rows(self) -> int:
        """How many rows it has. `len(batch)` counts columns, as for any dict.

        Examples:
            >>> batch = tl.from_dict({"a": [3, 1, 2]})[:]
            >>> batch.num_rows
            3
        """
        return count_rows(self) or 0

    def to(self, device: torch.device | str | int, non_blocking: bool | None = None) -> Batch:
        """The batch on another device. Arrow columns stay on the host.

        Args:
            device: as for `Tensor.to`.
            non_blocking: True or False is passed to each `Tensor.to`. By default, copies to a CUDA
                GPU start together and the host waits once at most, while other copies block.

        Examples:
            >>> batch = tl.from_dict({"a": [3, 1, 2]})[:]
            >>> batch.to("meta")["a"].device.type
            'meta'
        """
        return move(self, device, non_blocking)

    def pin_memory(self) -> Batch:
        """A copy in pinned memory, which needs a GPU. torch's own DataLoader calls it.

        Examples:
            >>> batch = tl.from_dict({"a": [3, 1, 2]})[:]
            >>> batch = batch.pin_memory() if torch.cuda.is_available() else batch
        """
        pinned: Batch = pytree.tree_map_only(torch.Tensor, torch.Tensor.pin_memory, self)
        return pinned

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (dict(self),)  # the one form that `torch.load` takes with `weights_only`

    def copy(self) -> Batch:
        """A new `Batch` with the same columns, which are not copied.

        Examples:
            >>> batch = tl.from_dict({"a": [3, 1, 2]})[:]
            >>> batch.copy()["a"] is batch["a"]
            True
        """
        return Batch(self)


pytree.register_pytree_node(
    Batch,
    lambda batch: (list(batch.values()), list(batch)),
    lambda columns, names: Batch(zip(names, columns, strict=True)),
    serialized_type_name="tabload.Batch",
    flatten_with_keys_fn=lambda batch: (
        [(pytree.MappingKey(name), column) for name, column in batch.items()],
        list(batch),
    ),
)
torch.serialization.add_safe_globals([Batch])
