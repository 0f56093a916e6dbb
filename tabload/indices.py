"""The forms in which rows can be asked for."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Rows = NDArray[np.int64]
Selection = slice | Rows  # a slice has both ends and no step


def as_rows(selection: Selection) -> Rows:
    if isinstance(selection, slice):
        return np.arange(selection.start, selection.stop, dtype=np.int64)
    return selection


def integer_rows(indices: Any) -> Rows:
    """A range, list, array or tensor of integers as a contiguous int64 array."""
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)
    array = np.asarray(indices.cpu() if isinstance(indices, torch.Tensor) else indices)
    if array.dtype == object and array.ndim == 1 and all(type(i) is int for i in array):
        raise IndexError(f"row {max(array, key=abs)} is out of range")
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            "rows are chosen by a slice, or a 1-D range, list, array or tensor of integers, not "
            f"by {type(indices).__name__} ({array.ndim}-D, {array.dtype})."
            + (" To keep the rows where a mask is true, use filter." if array.dtype == bool else "")
        )
    if array.dtype == np.uint64 and array.max(initial=0) >= 2**63:  # it would become negative
        raise IndexError(f"row {array.max()} is out of range")
    return np.ascontiguousarray(array, np.int64)


def checked_rows(indices: Any, length: int) -> Rows:
    """Like `integer_rows`, and slices too, by Python's rules. Only they count from the end."""
    if isinstance(indices, slice):
        indices = range(*indices.indices(length))
    rows = integer_rows(indices)
    if len(rows) and rows.view(np.uint64).max() >= length:
        wrong = rows[(rows < 0) | (rows >= length)][0]
        raise IndexError(f"row {wrong} is out of range for a dataset of {length:,} rows")
    return rows


def from_either_end(indices: Any, length: int) -> Rows:
    """Like `checked_rows`, but negative indices count from the end, as in torch's own datasets."""
    rows = integer_rows(indices)
    if len(rows) and rows.view(np.uint64).max() >= length:
        return checked_rows(np.where((rows < 0) & (rows >= -length), rows + length, rows), length)
    return rows


def positive(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return int(value)


def is_integer(value: Any) -> bool:
    """Python's or NumPy's, or a tensor or array of one with no dimensions. Not a bool."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    return isinstance(value, int) and not isinstance(value, bool)
