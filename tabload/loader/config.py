"""A loader's arguments once they are resolved, and the interface to what it reads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.context import BaseContext
from typing import Any

import torch

from tabload.batch.allocation import Allocate
from tabload.batch_source import BatchSource, Shuffle
from tabload.loader.fetch import FetchResult, Transform
from tabload.loader.position import Progress, ResumeToken
from tabload.loader.stats import Meter
from tabload.ranks import Shard
from tabload.sampling.shards import Segment
from tabload.workers.prefetch import Stage


@dataclass(frozen=True)
class LoaderConfig:
    dataset: Any
    source: BatchSource
    requests: Requests
    is_stateful: bool  # a map-style dataset with `state_dict` and `load_state_dict`
    batch_size: int | None
    drop_last: bool
    shuffle: Shuffle
    window_rows: int | None
    collate: Callable[[Any], Any]
    transform: Transform
    workers: int
    context: BaseContext | None  # None for threads
    persistent: bool
    worker_init_fn: Callable[[int], None] | None
    prefetch_factor: int | None
    prefetch_bytes: int | None
    timeout: float
    in_order: bool
    pin_memory: bool
    device: torch.device | None
    shard: Shard
    even_steps: bool


@dataclass
class EpochPlan:
    """What the workers are to do in one epoch."""

    fetch: Callable[[Any], FetchResult | None]  # None retires its worker
    requests: Iterator[Any]
    #: The resume token before the first batch, and those after each batch of a result.
    token: ResumeToken
    tokens: Callable[[ResumeToken, FetchResult], list[ResumeToken]] = lambda token, result: []
    last_step: Callable[[], int | None] = lambda: None  # once it is known
    #: Whether the epoch can go on after a batch has failed, as torch's does.
    can_skip: bool = False
    #: Whether each worker goes through a copy of the dataset by itself, from its start.
    independent_workers: bool = False
    first_worker: int = 0
    budget: int | None = None  # bytes to fetch ahead, in place of the default
    #: Streaming stages to close with the epoch. Empty otherwise.
    stages: list[Stage] = field(default_factory=list)


class Requests(ABC):
    """Decides which rows an epoch asks for: tabload's order, a user's sampler, or an iterable."""

    #: Whether tabload decides the rows, and so can divide them among ranks.
    can_shard = False

    @abstractmethod
    def describe(self, config: LoaderConfig) -> str:
        """Equal for two loaders just when saved state carries over from one to the other."""

    @abstractmethod
    def length(self, config: LoaderConfig, rank: int, world: int) -> int:
        """The batches in a whole epoch."""

    @abstractmethod
    def open(
        self, config: LoaderConfig, progress: Progress, meter: Meter, allocate: Allocate
    ) -> EpochPlan:
        """Plan the rest of an epoch. A resume that cannot be exact is refused here."""

    def cursor(self, config: LoaderConfig, latest: Progress | None) -> Any:
        """The sampler's or iterable's own state, to save between epochs."""
        return None

    def segment(self, config: LoaderConfig, world: int) -> Segment:
        even = config.even_steps or world == 1
        return Segment(world, config.batch_size or 1, config.drop_last, even)

    def promised_rows(self, config: LoaderConfig) -> int | None:
        """An iterable dataset's `len()`, used to warn if it yields more."""
        return None

    def own_rank(self) -> int | None:
        """Where the user's sampler has one, so that ranks draw different random numbers."""
        return None

    def asked_epoch(self) -> int | None:
        """What `set_epoch` on one of tabload's samplers has been told since the last call."""
        return None
