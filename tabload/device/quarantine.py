"""Keeps dropped pinned blocks from reuse while a copy that torch cannot see may be reading them.

torch ties an asynchronous copy to a pinned allocation by the storage's context or by the
allocation's first address. A tensor with a storage of its own in the middle of a block has neither,
so after `batch.to("cuda", non_blocking=True)` and `del batch` torch would hand the block out again
mid-copy. That copy may be on any stream, so only draining the device proves that it has ended.
"""

from __future__ import annotations

import threading
import weakref

import torch

from tabload.device import cuda
from tabload.device.blocks import Bytes, owner

MAX_BYTES = 128 << 20
MAX_BLOCKS = 256

# Process-wide, because batches and their copies outlive their loader.
_dropped: list[torch.Tensor] = []
_taking = threading.Lock()


def guard(block: Bytes) -> None:
    """Hold the memory of `block` here once its last tensor is dropped."""
    # This runs on any thread, even inside the garbage collector: it must not lock or wait.
    weakref.finalize(block, _dropped.append, owner(block)).atexit = False


def make_room() -> None:
    """If enough has gathered, drain the device and give it back to torch. For worker threads.

    Called before each allocation, it bounds what the quarantine adds to the pinned memory in use.
    """
    with _taking:
        # Taken before the drain, which says nothing about blocks that are dropped during it.
        taken = _dropped.copy()
        if len(taken) < MAX_BLOCKS and sum(memory.nbytes for memory in taken) < MAX_BYTES:
            return
        del _dropped[: len(taken)]
    try:
        cuda.runtime.drain()
    except BaseException:
        _dropped.extend(taken)
        raise
