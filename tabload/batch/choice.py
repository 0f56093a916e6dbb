"""Which of a batch's rows a slice, a mask or some indices choose."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

#: A slice with both ends and no step, or int64 row numbers. None is negative or out of range.
Choice = slice | torch.Tensor


def choose(key: Any, length: int) -> Choice:
    """Read `key` as NumPy does, for `length` rows. A tensor's rows stay on its device."""
    if isinstance(key, slice):
        start, stop, step = key.indices(length)
        if step == 1:
            return slice(start, max(start, stop))
        return start + step * torch.arange(len(range(start, stop, step)), device="cpu")
    index = key if isinstance(key, torch.Tensor) else _as_tensor(key, length)
    if index.ndim != 1 or index.is_floating_point() or index.is_complex():
        raise _unsuitable(key, index)
    if index.dtype != torch.bool:
        return _checked(index, length)
    if len(index) != length:
        raise IndexError(
            f"the mask has {len(index):,} entries for {length:,} rows. Give one for each row."
        )
    return index.nonzero()[:, 0]


def out_of_range(row: int, length: int) -> IndexError:
    valid = f"Use {-length} to {length - 1}." if length else "There is none to pick."
    return IndexError(f"row {row} is out of range for {length:,} rows. {valid}")


def _as_tensor(key: Any, length: int) -> torch.Tensor:
    array = np.asarray(key)
    if array.shape == (0,) and array.dtype != bool:  # NumPy takes [] for floats
        array = np.empty(0, np.int64)
    if array.dtype == object and array.ndim == 1 and all(type(row) is int for row in array):
        raise out_of_range(max(array, key=abs), length)
    if isinstance(key, tuple) or array.dtype.kind not in "biu":
        raise _unsuitable(key, array)
    # A copy, since torch takes neither read-only arrays nor negative strides.
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def _checked(index: torch.Tensor, length: int) -> torch.Tensor:
    rows = index.long()
    if not len(rows):
        return rows
    if torch.compiler.is_compiling():  # reading the values would break the graph, so torch checks
        return torch.arange(length, device=rows.device)[rows]
    # On a GPU this is one wait. Unchecked, a bad index would end the process's use of CUDA.
    lowest, highest = torch.stack(rows.aminmax()).tolist()
    if lowest < 0 and index.dtype == torch.uint64:
        raise out_of_range(lowest + 2**64, length)
    if lowest < -length or highest >= length:
        raise out_of_range(lowest if lowest < -length else highest, length)
    return rows % length if lowest < 0 else rows


def _unsuitable(key: Any, array: Any) -> TypeError:
    return TypeError(
        "rows are picked by a slice, or by a 1-D list, array or tensor of integers or bools "
        f"without nulls, not by {type(key).__name__} ({array.ndim}-D, {array.dtype}). For one "
        "row, pass [i]. Columns are picked one at a time, by name."
    )
