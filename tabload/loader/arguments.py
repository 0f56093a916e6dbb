"""Checking a loader's arguments, and resolving them into a `LoaderConfig`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from multiprocessing.context import BaseContext
from typing import Any

import polars as pl
import pyarrow as pa
from torch.utils.data import (
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
    default_collate,
)

from tabload.batch import Batch
from tabload.batch_source import BatchSource
from tabload.device import check_device
from tabload.indices import positive
from tabload.loader.adapters import adapt, direct_source, holds_polars
from tabload.loader.config import LoaderConfig, Requests
from tabload.loader.fetch import split_transform
from tabload.loader.iterables import IterableRequests
from tabload.loader.ordered import OrderedRequests
from tabload.loader.user_sampler import SamplerRequests
from tabload.loader.user_state import Resumables, has_state
from tabload.loader.views import SamplerView
from tabload.machine import rank_bytes, rank_cores
from tabload.ranks import Group, Shard
from tabload.remedies import how_to_open, type_name
from tabload.sampling.samplers import OrderedBatchSampler
from tabload.workers.depth import WORKER_BYTES
from tabload.workers.process.start import choose_context

_PREFETCH_SHARE = 1 / 8  # of this rank's free memory
_RAW = (str, os.PathLike, Batch, dict, pl.DataFrame, pl.LazyFrame, pa.Table, pa.RecordBatch)
_INDEXERS = ("__getbatch__", "__getitem__", "__getitems__")
_ROW_SAMPLERS = (DistributedSampler, RandomSampler, SequentialSampler, WeightedRandomSampler)


def refuse_raw_table(dataset: Any, sampler: Any, stacks_items: bool) -> None:
    """Refuse a frame, a table or a path, unless torch's way of indexing it may be what is meant.

    `stacks_items` says that its items would go to torch's default collation.
    """
    kinds = (*_RAW, getattr(sys.modules.get("pandas"), "DataFrame", ()))
    kind = next((kind for kind in kinds if isinstance(dataset, kind)), None)
    if kind is None or any(
        getattr(type(dataset), name, None) is not getattr(kind, name, None) for name in _INDEXERS
    ):
        return  # a subclass that indexes in its own way is a dataset
    by_row = (
        sampler is None
        or type(sampler) in _ROW_SAMPLERS
        or isinstance(sampler, OrderedBatchSampler)
    )
    if isinstance(dataset, dict):
        fails = by_row and bool(dataset) and all(isinstance(name, str) for name in dataset)
    else:  # of the others, only a polars DataFrame gives a row for a number
        fails = stacks_items or (by_row and kind is not pl.DataFrame)
    if fails:
        raise TypeError(
            f"tl.DataLoader needs a dataset, not {type_name(dataset)}. Make one with "
            f"{how_to_open(dataset)}."
        )


def is_iterable(dataset: Any) -> bool:
    if hasattr(type(dataset), "__getbatch__"):
        return False
    if isinstance(dataset, IterableDataset):
        return True
    if hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__"):
        return False
    if not hasattr(dataset, "__iter__"):
        raise TypeError(
            f"a dataset needs __getbatch__, __getitem__ or __iter__; {type(dataset).__name__} has "
            "none of them"
        )
    return True


def default_workers(dataset: Any) -> int:
    source = direct_source(dataset)
    if source is None or not source.groups_batches:
        return 0
    return max(min(rank_cores(), int(rank_bytes() * _PREFETCH_SHARE / WORKER_BYTES)), 1)


def resolve(loader: Any, resumables: Resumables) -> LoaderConfig:
    """From the loader's attributes, which, as in torch, may be changed between epochs."""
    dataset, batches, iterable = loader.dataset, loader.batch_sampler, is_iterable(loader.dataset)
    sizing = batches if batches is not None and batches is loader._own_batches else loader
    # A batch sampler may also be put there by a subclass, as endless loaders do.
    sampler = batches if batches is not None and sizing is loader else loader._given_sampler
    workers = positive(loader.num_workers, "num_workers") if loader.num_workers != 0 else 0
    source = adapt(dataset, default_collate if iterable else loader.collate_fn, batches is not None)
    if not (source.takes_samplers or sampler is None or _lists_own_order(sampler, dataset)):
        raise ValueError(
            f"a mix chooses its own rows, so it cannot be used with a {type(sampler).__name__}. "
            "Pass batch_size=, shuffle= and shard= instead, or sample from tl.concat of its tables."
        )
    requests: Requests
    if iterable:
        requests = IterableRequests(resumables)
        if (
            workers > 1
            and isinstance(dataset, Iterator)
            and not isinstance(dataset, IterableDataset)
        ):
            raise ValueError(
                f"a {type(dataset).__name__} is one stream, which workers cannot divide. Pass "
                "num_workers=0 or 1, or an IterableDataset that splits by tl.get_worker_info()."
            )
    elif sampler is None or type(sampler).__iter__ is OrderedBatchSampler.__iter__:
        requests = _ordered(dataset, source, sampler, batches)
    else:
        requests = SamplerRequests(
            sampler if batches is None else batches, batches is not None, resumables
        )
    if loader.timeout and not workers:
        raise ValueError("timeout is for waiting on workers, so it needs num_workers above 0")
    if loader.window_rows is not None and loader.shuffle is True:
        raise ValueError('window_rows is for streaming: pass shuffle="window", not shuffle=True')
    transform = split_transform(loader.transform, source.metadata)
    return LoaderConfig(
        dataset=dataset,
        source=source,
        requests=requests,
        is_stateful=not iterable and has_state(dataset),
        batch_size=sizing.batch_size,
        drop_last=sizing.drop_last,
        shuffle=loader.shuffle,
        window_rows=_optional(loader.window_rows, "window_rows"),
        collate=loader.collate_fn,
        transform=transform,
        workers=workers,
        context=_context(loader, source, workers, transform.expressions is not None),
        persistent=loader.persistent_workers,
        worker_init_fn=loader.worker_init_fn,
        prefetch_factor=_optional(loader.prefetch_factor, "prefetch_factor"),
        prefetch_bytes=_optional(loader.prefetch_bytes, "prefetch_bytes"),
        timeout=loader.timeout,
        in_order=loader.in_order,
        pin_memory=loader.pin_memory,
        device=check_device(loader.device),
        shard=_shard(loader.shard, requests, iterable),
        even_steps=loader.even_steps,
    )


def _lists_own_order(sampler: Any, dataset: Any) -> bool:
    """Whether it only wraps a loader's order of this dataset, as a framework's sampler does."""
    if isinstance(sampler, SamplerView):
        return sampler.dataset is dataset
    inner = (getattr(sampler, name, None) for name in ("batch_sampler", "sampler"))
    return any(one not in (None, sampler) and _lists_own_order(one, dataset) for one in inner)


def _ordered(dataset: Any, source: BatchSource, sampler: Any, batches: Any) -> OrderedRequests:
    if sampler is not None and sampler is not batches:
        raise ValueError(f"{type(sampler).__name__} yields batches: pass it as batch_sampler=")
    if not hasattr(dataset, "__len__"):
        raise TypeError(f"{type(dataset).__name__} needs __len__, or the loader needs a sampler")
    if batches is None and (source.groups_batches or not hasattr(dataset, "__getitem__")):
        raise ValueError("this dataset is read by the batch, so batch_size cannot be None")
    return OrderedRequests(sampler)


def _context(loader: Any, source: BatchSource, workers: int, exprs: bool) -> BaseContext | None:
    kind, requested = loader.worker_type, loader.multiprocessing_context
    if kind not in (None, "thread", "process"):
        raise ValueError(f"worker_type must be 'thread' or 'process', not {kind!r}")
    if kind == "thread" and requested is not None:
        raise ValueError("multiprocessing_context is for processes, but worker_type is 'thread'")
    if not workers or kind == "thread" or (kind is None and requested is None and source.by_batch):
        return None
    # torch's loader has no __getbatch__, so no script relies on such a dataset being forked.
    hidden = requested is None and holds_polars(loader.dataset, frames_count=source.by_batch)
    return choose_context(requested, uses_polars=exprs or source.uses_polars or hidden)


def _shard(shard: Any, requests: Requests, iterable: bool) -> Shard:
    if shard is None or shard is False:
        return shard
    if not requests.can_shard:
        raise ValueError(
            f"shard= cannot divide {'an iterable dataset' if iterable else 'your own sampler'}, "
            "which must choose each rank's rows itself. Leave shard out"
            + ("." if iterable else ", or use shuffle= or one of tabload's batch samplers.")
        )
    if shard is True:
        return True
    if (group := Group.of(shard)) is not None:
        return group
    pair = tuple(shard) if isinstance(shard, tuple | list) else ()
    if (
        len(pair) != 2
        or not all(hasattr(n, "__index__") for n in pair)
        or not 0 <= pair[0] < pair[1]
    ):
        raise ValueError(
            "shard must be a bool, a process group that this rank is in, a 1-D device mesh, or "
            f"(rank, world_size) with rank below world_size, not {shard!r}"
        )
    return int(pair[0]), int(pair[1])


def _optional(value: Any, name: str) -> int | None:
    return None if value is None else positive(value, name)
