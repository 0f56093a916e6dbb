"""What code inside a worker can learn about where it runs."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Any

import torch.utils.data


@dataclass(frozen=True)
class WorkerInfo:
    """The same fields as torch's: `seed` differs for each worker and epoch."""

    id: int
    num_workers: int
    seed: int
    dataset: Any = field(repr=False)


_local = threading.local()


def get_worker_info() -> WorkerInfo | None:
    """Tell a dataset or a transform which worker is running it.

    It works in threads and in processes, where torch's own function works only in processes.

    Returns:
        `None` outside a worker. In one, an object with the worker's `id` (from 0), `num_workers`,
            the `dataset`, and a `seed` that differs for each worker and epoch.

    Examples:
        >>> class Numbers(torch.utils.data.IterableDataset):
        ...     def __iter__(self):
        ...         worker = tl.get_worker_info()
        ...         return iter(range(worker.id, 4, worker.num_workers))
        >>> list(tl.DataLoader(Numbers(), batch_size=None, num_workers=2, worker_type="thread"))
        [0, 1, 2, 3]
    """
    _local.asked = True
    return current_worker()


def was_asked() -> bool:
    """Whether the user's code has called `get_worker_info` on this thread."""
    return getattr(_local, "asked", False)


def forget_asking() -> None:
    _local.asked = False


def current_worker() -> WorkerInfo | None:
    info: WorkerInfo | None = getattr(_local, "info", None)
    if info is None and (process := torch.utils.data.get_worker_info()) is not None:
        return WorkerInfo(process.id, process.num_workers, process.seed, process.dataset)
    return info


def set_thread_info(info: WorkerInfo) -> None:
    _local.info = info
