"""Sharding and resuming exactly under Lightning's Trainer and Fabric.

Their public hooks are callbacks, which only the user can add, so a loader cannot rely on them.
"""

from __future__ import annotations

import contextlib
import math
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch.utils.data import DistributedSampler, Sampler

from tabload import ranks
from tabload.errors import StateError
from tabload.indices import as_rows
from tabload.integrations.versions import LIGHTNING
from tabload.once import once

_HIDDEN_BY_FABRIC = ("state_dict", "load_state_dict", "set_epoch", "stats")

# Lightning's fetchers that stay one batch ahead, by the id of the loader state that they move.
_prefetchers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def answer(loader: Any, name: str, value: Any, reader: FrameType) -> Any:
    """The value of a loader's attribute, for the function of Lightning's that reads it."""
    function = reader.f_code.co_name
    if name == "__dict__" and _module(reader).endswith("fabric.wrappers"):
        # Fabric's wrapper copies this and forwards nothing.
        return value | {method: getattr(loader, method) for method in _HIDDEN_BY_FABRIC}
    if name not in ("sampler", "batch_sampler"):
        return value
    if name == "sampler" and (loop := _epoch_setter(reader, ".fit_loop")) is not None:
        _follow_trainer(loader, loop.f_locals.get("self"))
    if name == "sampler" and function == "_requires_distributed_sampler":
        _learn_replica(loader, reader.f_locals.get("self"))
    if not (requests := loader._config.requests).can_shard:
        return value
    if name == "sampler" and function in ("_get_distributed_sampler", "_resolve_sampler"):
        return _SamplerProxy(loader)
    if name == "batch_sampler" and function == "_dataloader_init_kwargs_resolve_sampler":
        return value if requests.sampler is None else _BatchSamplerProxy(None)
    if name == "batch_sampler" and function == "_get_batch_indices":
        return value if loader._recorder is None else loader._recorder
    return value


class _SamplerProxy(Sampler[int]):
    """Carries a loader through Lightning's wrapping of samplers, to its copy's constructor."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader.sampler)

    def __iter__(self) -> Iterator[int]:
        yield from self.loader.sampler


@dataclass
class _BatchSamplerProxy:
    """Stands in for one of our batch samplers, in the only form that Lightning can rebuild."""

    sampler: Any
    batch_size: int = 1
    drop_last: bool = False


@dataclass(frozen=True)
class Rebuild:
    """Lightning's request to shard a loader, as the arguments that do so exactly."""

    original: Any
    shuffle: Any
    shard: Any
    #: When predicting: where Lightning looks for each batch's row numbers.
    recorder: Any


def find_rebuild(sampler: Any, batch_sampler: Any) -> Rebuild | None:
    """None unless a constructor got these arguments because Lightning is copying a loader."""
    injected = sampler if batch_sampler is None else getattr(batch_sampler, "sampler", None)
    distributed = isinstance(injected, DistributedSampler)
    inside = getattr(getattr(injected, "dataset", None), "__dict__", {}) if distributed else {}
    proxy = next((s for s in (injected, *inside.values()) if isinstance(s, _SamplerProxy)), None)
    if proxy is None:
        if isinstance(batch_sampler, _BatchSamplerProxy):
            raise ValueError(
                "Lightning cannot put another sampler under one of tabload's batch samplers. For "
                "overfit_batches, use a loader with batch_size= instead."
            )
        return None
    original: Any = proxy.loader
    shuffle, shard = original.shuffle, original.shard
    if distributed:
        assert isinstance(injected, DistributedSampler)
        place = injected.rank, injected.num_replicas  # not the group's under model parallelism
        shard = True if place == ranks.rank_and_world(True) else place
        if shuffle is None and original._given_sampler is None and original.window_rows is None:
            shuffle = injected.shuffle  # left open, so as for torch's loader
    recorder = None if isinstance(batch_sampler, _BatchSamplerProxy) else batch_sampler
    return Rebuild(original, shuffle, shard, recorder)


@dataclass
class BatchRows:
    """The row numbers of an epoch's batches, worked out only if a prediction writer asks."""

    config: Any
    progress: Any

    @once
    def _schedule(self) -> Any:
        order, at = self.config.requests.order(self.config), self.progress
        return order.schedule(*at.key[:2], at.segments, at.rank)

    def __getitem__(self, step: int) -> Any:
        return as_rows(self._schedule.batches(step, step + 1)[0]).tolist()


def is_fabric_counting(caller: FrameType) -> bool:
    """Whether a `set_epoch` is Fabric's count of epochs, which knows of no resume."""
    return _epoch_setter(caller, "fabric.wrappers") is not None


def _epoch_setter(frame: FrameType, module: str) -> FrameType | None:
    """The loop that is telling samplers their epoch in `frame`, if it is in this module."""
    loop = frame.f_back if frame.f_code.co_name == "_set_sampler_epoch" else None
    return loop if loop is not None and _module(loop).endswith(module) else None


def is_fetched_ahead(state: object) -> bool:
    """Whether a Trainer reads one batch ahead, as it does when a loader has no length."""
    return id(state) in _prefetchers


def replica_in_mesh() -> tuple[int, int] | None:
    """The data-parallel rank and size under ModelParallelStrategy, which may not tell a loader."""
    return ranks.place_in_mesh("data_parallel") if sys.modules.keys() & LIGHTNING else None


def _learn_replica(loader: Any, owner: Any) -> None:
    """Take the data-parallel rank from the strategy of Fabric, or of a Trainer's data connector."""
    strategy = getattr(getattr(owner, "trainer", owner), "strategy", None)
    if place := getattr(strategy, "distributed_sampler_kwargs", None):
        loader._state.set_replica(place["rank"], place["num_replicas"])


def _follow_trainer(loader: Any, loop: Any) -> None:
    """As the Trainer begins an epoch: mend the ways in which its resume would not be exact."""
    if (fetcher := getattr(loop, "_data_fetcher", None)) is None:
        return
    loaders = loop._combined_loader.flattened
    ours = [one for one in loaders if _is_ours(one)]
    if not ours or loader is not ours[0]:  # the first one's turn serves them all
        return
    prefetches = bool(getattr(fetcher, "prefetch_batches", 0)) and fetcher.length is None
    loaded = loop.is_resuming and _load_skipped_states(loop, loaders)
    starts_again = loop.trainer.current_epoch > 0 and not (loop.is_resuming or loop.restarting)
    for one in ours:
        if prefetches:
            _prefetchers[id(one._state)] = fetcher
            one._state.follow_lookahead(bool(fetcher.batches), drops_it=starts_again)
        _end_loaded_epoch(one, loop)
    if loaded and prefetches:
        iter(fetcher)  # it holds a batch from before the load


def _load_skipped_states(loop: Any, loaders: list[Any]) -> bool:
    """Load the loader states that the Trainer left unused, and return whether there were any.

    It skips those of an end-of-epoch checkpoint, and all of them if it set its loaders up early.
    """
    states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    stateful = (one for one in loaders if hasattr(one, "load_state_dict"))
    for one, state in zip(stateful, states, strict=False):
        if _is_ours(one) and loop.restarting:
            one.load_state_dict(state)
        elif _is_ours(one):
            with contextlib.suppress(StateError):  # a new epoch may well have new data
                one.load_state_dict(state)
                one._state.end_loaded_epoch()
    return bool(states)


def _end_loaded_epoch(loader: Any, loop: Any) -> None:
    """Fit loaded state to the Trainer's epoch, which may be part of the loader's, or several."""
    state, steps, epochs = loader._state, loop.max_batches, loop.epoch_progress.current
    if state.loaded is None or math.isinf(steps):
        return
    state.end_loaded_epoch(from_step=steps)
    cycles = False
    with contextlib.suppress(TypeError):  # it has no length
        cycles = loop.is_resuming and len(loader) < steps
    told = epochs.processed if loader._config.requests.can_shard else None
    state.follow_cycling(cycles, epochs.started <= epochs.processed, told)


def _is_ours(loader: Any) -> bool:
    return any(kind.__module__.startswith("tabload.") for kind in type(loader).__mro__)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
