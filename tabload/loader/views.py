"""A loader's own order, seen as the `sampler` that code written for torch expects to find."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import DistributedSampler, RandomSampler, Sampler, SequentialSampler

from tabload.batch_source import Shuffle
from tabload.indices import as_rows
from tabload.integrations import lightning
from tabload.internals.cpython import calling_frame
from tabload.internals.torch import never_compiled
from tabload.loader.config import LoaderConfig
from tabload.loader.ordered import OrderedRequests
from tabload.loader.state import LoaderState
from tabload.sampling.samplers import draw_seed
from tabload.sampling.shards import shard_span


class SamplerView(Sampler[int]):
    """The rows of the loader's next epoch, then of later ones. It leaves the loader as it is."""

    config: LoaderConfig  # which the loader keeps up to date

    def __init__(self, dataset: Any, state: LoaderState) -> None:
        self.data_source = self.dataset = dataset
        self.state = state
        #: Draw each order from torch's global generator, as an engine that reseeds it expects.
        self.reseeds = False
        self._listed = -1, 0  # the loader's next epoch, and how many have been listed from it on

    def as_sampler(self, shuffle: Shuffle, shard: Any) -> tuple[Shuffle, SamplerView | None]:
        """`shuffle` and `sampler` for a rebuilt loader, so that rows are not shuffled twice."""
        if isinstance(self, ShardView) and shard is not None:
            return self.config.shuffle, None
        return shuffle, None if shuffle and shuffle == self.config.shuffle else self

    def in_batch_sampler(self, shuffle: Shuffle, window_rows: Any, shard: Any) -> tuple[Any, ...]:
        """The same arguments for a new loader whose batch sampler wraps this view.

        The view shuffles and shards already, so the loader must not do so again.
        """
        if shuffle and shuffle == self.config.shuffle:
            shuffle = window_rows = None
            self.reseeds |= not self.config.shard
        return shuffle, window_rows, None if self.config.shard else shard

    def set_epoch(self, epoch: int) -> None:
        self._listed = -1, 0
        if not lightning.is_fabric_counting(calling_frame()):
            self.state.set_epoch_by_sampler(epoch)

    @never_compiled
    def __len__(self) -> int:
        rank, world = self.state.place(self.config)
        return len(range(*shard_span(len(self.dataset), world, rank)))

    @never_compiled
    def __iter__(self) -> Iterator[int]:
        self.state.shared_seed()
        upcoming = self.state.upcoming(self.config)
        listed = self._listed[1] if self._listed[0] == upcoming.epoch else 0
        self._listed = upcoming.epoch, listed + 1
        key = (draw_seed(None), 0) if self.reseeds else (upcoming.seed, upcoming.epoch + listed)
        yield from self._rows(key)

    def _rows(self, key: tuple[int, int]) -> Iterator[int]:
        config, requests = self.config, self.config.requests
        rank, world = self.state.place(config)
        segment = replace(requests.segment(config, world), drop_last=False)
        ordered = requests if isinstance(requests, OrderedRequests) else OrderedRequests(None)
        schedule = ordered.order(config).schedule(*key, [segment], rank)
        for step in range(0, schedule.steps, 64):
            yield from as_rows(schedule.batches(step, min(step + 64, schedule.steps))[0]).tolist()


class SequentialView(SamplerView, SequentialSampler):
    pass


class RandomView(SamplerView, RandomSampler):
    replacement, generator = False, None
    num_samples = property(lambda self: len(self.dataset))

    def __iter__(self) -> Iterator[int]:
        # Accelerate makes its ranks agree by giving the sampler a generator.
        lent = self.generator is not None and self.state.broadcast.drawn
        if lent and self.config.source.takes_samplers:
            return RandomSampler.__iter__(self)
        if lent:  # only the loader's own order knows the keys, so the generator seeds that
            return self._rows((draw_seed(self.generator), 0))
        return super().__iter__()


class ShardView(SamplerView, DistributedSampler[int]):
    """Lightning adds no sampler of its own to a loader that has one of these."""

    rank = property(lambda self: self.state.place(self.config)[0])
    num_replicas = property(lambda self: self.state.place(self.config)[1])
    epoch = property(lambda self: self.state.position(self.config).epoch)
    seed = property(lambda self: self.state.seed)
    shuffle = property(lambda self: bool(self.config.shuffle))
