"""Finding this process's place among the ranks, and making sure that they agree."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import os
from typing import Any

import torch.distributed as dist

from tabload.errors import StateError
from tabload.loader.settings import Shard

_loaders = itertools.count()
_SEED_WAIT = datetime.timedelta(seconds=10)


def group_size() -> int:
    """The size of the default process group, or 0 outside one."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def rank_and_world(shard: Shard) -> tuple[int, int]:
    if isinstance(shard, tuple):
        return shard
    if shard and group_size():
        return dist.get_rank(), group_size()
    launched = os.environ.get("WORLD_SIZE", "")
    # Until the group exists, the launcher's word is enough for `len()`.
    return 0, int(launched) if shard and launched.isdigit() and int(launched) else 1


def agree(facts: dict[str, Any], seed: int) -> int:
    """Compare `facts` across the ranks and return rank 0's seed. Every rank must call this."""
    if not group_size():
        if rank_and_world(True)[1] > 1:
            raise RuntimeError(
                "shard=True needs a process group: call torch.distributed.init_process_group "
                "first, or pass shard=(rank, world_size)."
            )
        return seed
    everyone: list[Any] = [None] * group_size()
    dist.all_gather_object(everyone, (facts, seed))
    for rank, (theirs, _) in enumerate(everyone):
        for name, value in everyone[0][0].items():
            if theirs[name] != value:
                raise StateError(
                    f"ranks 0 and {rank} disagree on {name} ({value} against {theirs[name]}), so "
                    "their shards would overlap or leave rows out. Give every rank the same rows "
                    "in the same order (a polars group_by, unique or join needs a sort after it), "
                    "the same arguments, and the same state."
                )
    return int(everyone[0][1])


class Accord:
    """How far the ranks have got with agreeing on a loader's seed.

    State saved before the first batch allows no collective, since often only some ranks save. So
    rank 0 posts a seed that it drew in the group's store, as soon as there is one.
    """

    def __init__(self, drawn: bool) -> None:
        self.drawn = drawn
        self.reached = False
        self._key: str | None = None
        self._posted = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._key is not None:  # numbered in another process
            self.open()

    def open(self) -> None:
        self.reached = self._posted = False
        self._key = f"tabload/seed/{next(_loaders)}" if self.drawn else None

    def restart(self) -> None:
        """The seed now comes from saved state, which the ranks have yet to compare."""
        self.drawn = False
        self.open()

    def post(self, seed: int) -> None:
        if self._key and not self._posted and group_size() and dist.get_rank() == 0:
            _store().set(self._key, str(seed))
            self._posted = True

    def seed(self, own: int) -> int:
        self.post(own)
        if self._key and not self.reached and group_size() and dist.get_rank() > 0:
            with contextlib.suppress(dist.DistError):  # `agree` settles it in any case
                _store().wait([self._key], _SEED_WAIT)
                return int(_store().get(self._key))
        return own


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()
