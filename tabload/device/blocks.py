"""Lays tensors out in blocks of bytes, and cuts them out again with a storage each."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

Bytes = NDArray[np.uint8]

# A tensor's index among the leaves, its offset in bytes, and its strides there.
Slot = tuple[int, int, tuple[int, ...]]

ALIGNMENT = 64

# Those that DLPack carries unchanged; it turns uint4 into uint8, for one.
_DTYPES = frozenset(
    {torch.bool, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.uint8, torch.uint16, torch.uint32, torch.uint64}
    | {torch.bfloat16, torch.float16, torch.float32, torch.float64}
    | {torch.complex64, torch.complex128}
)


@dataclass(frozen=True, slots=True)
class Filled:
    """A block and the tensors in it, which lie within bytes `start` to `stop`."""

    block: Bytes
    slots: list[Slot]
    start: int
    stop: int


def owner(block: Bytes) -> torch.Tensor:
    """The allocation behind a block: the one tensor through which torch can track a copy."""
    base: object = block.base
    if not isinstance(base, torch.Tensor):
        raise TypeError("a block must be the very array that Delivery.allocate returned")
    return base


def is_plain(leaf: Any) -> bool:
    """Whether this is a host tensor that its bytes, dtype, shape and strides describe in full."""
    return (
        type(leaf) is torch.Tensor
        and leaf.is_cpu
        and leaf.dtype in _DTYPES
        and leaf.layout is torch.strided
        and not (leaf.requires_grad or leaf.is_nested or leaf.is_conj() or leaf.is_neg())
    )


def fill(
    leaves: list[Any], indices: list[int], block: Bytes | None, allocate: Callable[[int], Bytes]
) -> tuple[Filled | None, Filled | None]:
    """The plain, non-empty leaves at `indices`: those found in `block`, and the rest, packed."""
    found = None if block is None else _find(leaves, indices, block)
    if found:
        placed = {slot[0] for slot in found.slots}
        indices = [index for index in indices if index not in placed]
    return found, _pack(leaves, indices, allocate) if indices else None


def cut(
    memory: torch.Tensor, start: int, slots: list[Slot], leaves: list[Any]
) -> Iterator[tuple[int, torch.Tensor]]:
    """Each slot's index and tensor, over `memory`, which holds a block from byte `start` on."""
    typed: dict[torch.dtype, torch.Tensor] = {}
    for index, offset, strides in slots:
        like = leaves[index]
        dtype = like.dtype
        size = dtype.itemsize
        if dtype not in typed:
            typed[dtype] = memory[: len(memory) // size * size].view(dtype)
        flat = typed[dtype]
        view = flat.as_strided(
            like.shape, strides, flat.storage_offset() + (offset - start) // size
        )
        # The round trip gives it a storage of its own, which keeps `memory` alive.
        yield index, from_dlpack(to_dlpack(view))


def _find(leaves: list[Any], indices: list[int], block: Bytes) -> Filled | None:
    base = block.ctypes.data
    slots: list[Slot] = []
    stop = 0
    for offset, index in sorted([(leaves[index].data_ptr() - base, index) for index in indices]):
        tensor = leaves[index]
        end = offset + tensor.nbytes
        # One that overlaps the last is packed instead, or writing to it would change the other.
        if stop <= offset and end <= len(block) and not offset % tensor.itemsize:
            strides = tensor.stride()
            if tensor.is_contiguous() or strides == _dense_strides(tensor):
                slots.append((index, offset, strides))
                stop = end
    return Filled(block, slots, slots[0][1] // ALIGNMENT * ALIGNMENT, stop) if slots else None


def _pack(leaves: list[Any], indices: list[int], allocate: Callable[[int], Bytes]) -> Filled:
    slots: list[Slot] = []
    stop = 0
    for index in indices:
        tensor = leaves[index]
        offset = -(-stop // ALIGNMENT) * ALIGNMENT
        strides = tensor.stride() if tensor.is_contiguous() else _dense_strides(tensor)
        slots.append((index, offset, strides))
        stop = offset + tensor.nbytes
    block = allocate(stop)
    base = block.ctypes.data
    scattered = []
    for slot in slots:
        index, offset, strides = slot
        tensor = leaves[index]
        if strides == tensor.stride():
            # Unlike `copy_`, this wakes no thread pool to compete with the other workers.
            ctypes.memmove(base + offset, tensor.data_ptr(), tensor.nbytes)
        else:
            scattered.append(slot)
    for index, target in cut(owner(block), 0, scattered, leaves):
        target.copy_(leaves[index])
    return Filled(block, slots, 0, stop)


def _dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Strides without gaps or overlaps that keep the memory format, as `.to` chooses them."""
    return torch.empty_like(tensor).stride()
