"""Seeding and sharding torch's DataPipes as its own loader does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterDataPipe, graph, graph_settings

from tabload import ranks
from tabload.workers.info import WorkerInfo


@dataclass(frozen=True)
class PipeSetup:
    """What one epoch's workers do to their copies of a pipe."""

    seed: int
    rank: int
    world: int
    shards: bool  # whether it has a `sharding_filter`

    def apply(self, pipe: Any, worker: WorkerInfo | None) -> None:
        graph_settings.apply_random_seed(pipe, torch.Generator().manual_seed(self.seed))
        number, count = (worker.id, worker.num_workers) if worker else (0, 1)
        if worker or self.world > 1:
            graph_settings.apply_sharding(pipe, count * self.world, number * self.world + self.rank)


def shuffle_pipe(dataset: Any, shuffle: Any) -> tuple[Any, Any]:
    """The loader's `dataset` and `shuffle`. For a pipe, `shuffle` switches its own shufflers."""
    if not isinstance(dataset, IterDataPipe) or shuffle == "window":
        return dataset, shuffle
    return graph_settings.apply_shuffle_settings(dataset, shuffle), None


def set_up_pipe(dataset: Any, key: tuple[int, ...], among_ranks: bool) -> PipeSetup | None:
    """One epoch's setup, or None if this is no pipe.

    Every rank must call this for a pipe that both shuffles and shards.
    """
    if not isinstance(dataset, IterDataPipe):
        return None
    pipes = graph_settings.get_all_graph_pipes(graph.traverse_dps(dataset))
    shards = any(hasattr(type(pipe), "apply_sharding") for pipe in pipes)
    seed, (rank, world) = hash(key), (0, 1)
    if shards and among_ranks and ranks.group_size() > 1:
        rank, world = ranks.rank_and_world(True)
        if any(hasattr(type(pipe), "set_seed") for pipe in pipes):
            seed = ranks.exchange(seed, None)[0]  # the ranks must divide one and the same order
    return PipeSetup(seed, rank, world, shards)
