"""What the loader asks of this package, and the plain way to answer it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from tabload.device.blocks import Bytes
from tabload.device.tree import has_method, split


@dataclass(frozen=True, slots=True)
class Staged:
    """One fetch on its way. It may be dropped unclaimed at any time."""

    batches: list[Any]
    hand_over: Callable[[list[Any]], list[Any]] = list

    def claim(self) -> list[Any]:
        """The batches, safe to use on this thread's current stream. Never waits for a GPU."""
        return self.hand_over(self.batches)


class Delivery(Protocol):
    """Brings one pass's batches to where they were asked for. Workers call it, several at once."""

    def allocate(self, nbytes: int) -> Bytes:
        """A 64-byte-aligned host block, pinned where that applies. Its slices keep it alive."""

    def stage(self, batches: list[Any], block: Bytes | None) -> Staged:
        """Send one fetch on its way. Tensors in `block`, from `allocate`, skip the host copy."""


@dataclass(frozen=True, slots=True)
class PlainDelivery:
    """For anything but CUDA: `.pin_memory()` and `.to(device)`, a tensor at a time."""

    pin_memory: bool
    device: torch.device | None

    def allocate(self, nbytes: int) -> Bytes:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu").numpy()

    def stage(self, batches: list[Any], block: Bytes | None) -> Staged:
        if self.pin_memory:
            batches = _call_on_leaves(batches, "pin_memory")
        if self.device is None:
            return Staged(batches)
        # Left to the training thread: not every backend may be called from several.
        return Staged(batches, lambda batches: _call_on_leaves(batches, "to", self.device))


def _call_on_leaves(batches: list[Any], method: str, *arguments: Any) -> list[Any]:
    leaves: list[Any] = []
    build = split(batches, leaves, method)
    results: list[Any] = build(
        getattr(leaf, method)(*arguments) if has_method(leaf, method) else leaf for leaf in leaves
    )
    return results
