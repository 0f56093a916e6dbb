"""`pin_memory=True`: batches in pinned blocks, which the user copies to a GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from tabload.device import cuda, quarantine
from tabload.device.blocks import Bytes, cut, fill, is_plain
from tabload.device.delivery import Staged
from tabload.device.tree import has_method, split


def pinned_block(nbytes: int, gpu: int) -> Bytes:
    quarantine.make_room()
    return cuda.runtime.pinned_bytes(nbytes, gpu).numpy()


def pin_alone(leaf: Any, gpu: int) -> Any:
    """Pin what cannot go in a block, if it can be pinned at all."""
    can_pin = leaf.is_cpu if isinstance(leaf, torch.Tensor) else has_method(leaf, "pin_memory")
    return cuda.runtime.pin(leaf, gpu) if can_pin else leaf


@dataclass(frozen=True, slots=True)
class PinnedDelivery:
    gpu: int

    def allocate(self, nbytes: int) -> Bytes:
        block = pinned_block(nbytes, self.gpu)
        quarantine.guard(block)
        return block

    def stage(self, batches: list[Any], block: Bytes | None) -> Staged:
        leaves: list[Any] = []
        build = split(batches, leaves, "pin_memory")
        plain = []
        for index, leaf in enumerate(leaves):
            if not is_plain(leaf):
                leaves[index] = pin_alone(leaf, self.gpu)
            elif leaf.numel():
                plain.append(index)
            else:
                leaves[index] = torch.empty_like(leaf)  # an empty view still shares a storage
        found, packed = fill(leaves, plain, block, self.allocate)
        for filled in filter(None, (found, packed)):
            slots = filled.slots
            if filled is found:
                slots = [slot for slot in slots if not _fills_its_storage(leaves[slot[0]])]
            # Through the array and not its owner: the quarantine watches the array.
            for index, tensor in cut(torch.from_numpy(filled.block), 0, slots, leaves):
                leaves[index] = tensor
        return Staged(build(iter(leaves)))


def _fills_its_storage(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == tensor.nbytes
