"""`device="cuda"`: one asynchronous copy a block, on a side stream, ahead of training."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tabload.device import cuda, quarantine
from tabload.device.blocks import Bytes, cut, fill, is_plain, owner
from tabload.device.delivery import Staged
from tabload.device.pinned import pin_alone, pinned_block
from tabload.device.tree import has_method, split


@dataclass(frozen=True, slots=True)
class UploadDelivery:
    gpu: int
    pin_memory: bool

    def allocate(self, nbytes: int) -> Bytes:
        # No quarantine, and so no drain: torch tracks a copy that goes through the block's owner.
        return pinned_block(nbytes, self.gpu)

    def stage(self, batches: list[Any], block: Bytes | None) -> Staged:
        leaves: list[Any] = []
        build = split(batches, leaves, "to")
        plain, others = [], []
        for index, leaf in enumerate(leaves):
            if not is_plain(leaf):
                if has_method(leaf, "to") or has_method(leaf, "pin_memory"):
                    others.append(index)
            elif leaf.numel():
                plain.append(index)
            else:
                leaves[index] = cuda.runtime.move(leaf, self.gpu)

        events, allocations = [], []
        for filled in filter(None, fill(leaves, plain, block, self.allocate)):
            memory = cuda.runtime.upload(owner(filled.block)[filled.start : filled.stop], self.gpu)
            # `record_stream` ignores a tensor that came through DLPack, so it gets the block.
            allocations.append(memory)
            for index, tensor in cut(memory, filled.start, filled.slots, leaves):
                leaves[index] = tensor
        if allocations:
            events.append(cuda.runtime.after_uploads(self.gpu))

        if others:
            if block is not None:
                quarantine.guard(block)  # a transform or a `.to` may copy from it unseen
            for index in others:
                leaves[index] = leaf = self._move_alone(leaves[index])
                if _is_device_allocation(leaf):
                    allocations.append(leaf)
            events.append(cuda.runtime.after_own_work(self.gpu))
        return Staged(build(iter(leaves)), partial(self._hand_over, events, allocations))

    def _move_alone(self, leaf: Any) -> Any:
        if self.pin_memory and not isinstance(leaf, torch.Tensor):
            leaf = pin_alone(leaf, self.gpu)
        return cuda.runtime.move(leaf, self.gpu) if has_method(leaf, "to") else leaf

    def _hand_over(
        self, events: list[cuda.Event], allocations: list[torch.Tensor], batches: list[Any]
    ) -> list[Any]:
        for event in events:
            cuda.runtime.wait(event, self.gpu)
        for memory in allocations:
            cuda.runtime.record_stream(memory, self.gpu)
        return batches


def _is_device_allocation(leaf: Any) -> bool:
    """Whether `record_stream` takes it: sparse, nested and quantized tensors have no such call."""
    return (
        type(leaf) in (torch.Tensor, torch.nn.Parameter)
        and leaf.layout is torch.strided
        and not (leaf.is_nested or leaf.is_quantized)
    )
