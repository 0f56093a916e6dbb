"""A loader's way through its epochs: seed, rank, position and saved state."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import DistributedSampler

from tabload.loader import ranks
from tabload.loader.fetchers import identify
from tabload.loader.iterables import has_state
from tabload.loader.ordering import choose_order, describe_order, new_leg
from tabload.loader.progress import Position, Progress, from_state, to_state
from tabload.loader.settings import Settings
from tabload.loader.tasks import ForeignSampler
from tabload.sampling.orders import Schedule
from tabload.sampling.shares import Share, section


class Course:
    settings: Settings

    def __init__(self, progress: Progress, accord: ranks.Accord, joint: bool) -> None:
        """`joint`: every rank of the process group runs this loader, so they can compare notes."""
        self.progress, self.accord = progress, accord
        self._joint, self._warned = joint, False
        if joint:
            accord.open()
            accord.post(progress.seed)

    def branch(self, joint: bool) -> Course:
        """For a framework's copy of the loader. Either one then saves and loads for both."""
        return Course(self.progress, self.accord, joint)

    def place(self) -> tuple[int, int]:
        self.accord.post(self.progress.seed)  # the loader may be older than the group
        return ranks.rank_and_world(self.settings.shard)

    def rank(self) -> int:
        """Under the user's `DistributedSampler` too, so that ranks draw different numbers."""
        sampler = getattr(self.settings.foreign, "sampler", self.settings.foreign)
        return sampler.rank if isinstance(sampler, DistributedSampler) else self.place()[0]

    def steps(self) -> int:
        """In a whole epoch."""
        settings, (rank, world) = self.settings, self.place()
        leg = new_leg(settings, world)
        if settings.built_in is not None:
            return choose_order(settings).schedule(0, 0, [leg], rank).steps
        return Share(len(settings.dataset), leg, rank).steps

    def own_rows(self) -> int:
        rank, world = self.place()
        start, stop = section(len(self.settings.dataset), world, rank)
        return stop - start

    def upcoming_schedule(self, epochs_on: int) -> Schedule:
        (rank, world), upcoming = self.place(), self.progress.upcoming()
        leg = replace(new_leg(self.settings, world), drop_last=False)
        return choose_order(self.settings).schedule(
            upcoming.seed, upcoming.epoch + epochs_on, [leg], rank
        )

    def heed_sampler(self) -> None:
        """Take over a `set_epoch` that was called on one of our batch samplers."""
        if (sampler := self.settings.built_in) is not None and sampler._asked_epoch is not None:
            self.progress.set_epoch_by_sampler(sampler._asked_epoch)
            sampler._asked_epoch = None

    def begin(self) -> Position:
        settings = self.settings
        self.heed_sampler()
        if (self._joint or settings.shard is True) and not self.accord.reached:
            self._agree()
        self._warn_if_undivided()
        position = self.progress.begin(new_leg(settings, self.place()[1]))
        position.exact = settings.in_order or not settings.workers
        return position

    def state(self) -> dict[str, Any]:
        settings = self.settings
        self.heed_sampler()
        self.progress.seed = self.accord.seed(self.progress.seed)
        position = self.progress.place()
        cursor = position.cursors.get(position.steps)
        begun = position.legs and settings.foreign is not None
        if not (position.steps or begun or position is self.progress.loaded):
            # Between epochs, the user's own state may say which one comes next.
            cursor = None
            if settings.foreign is not None:
                cursor = ForeignSampler(settings.foreign, settings.batched).cursor()
            elif (
                settings.kind == "iterable" and not settings.workers and has_state(settings.dataset)
            ):
                cursor = {
                    "next": 0,
                    "workers": [{"count": 0, "state": settings.dataset.state_dict()}],
                }
        return to_state(position, self._identity(), describe_order(settings), cursor)

    def load(self, state: Mapping[str, Any]) -> None:
        self.progress.load(from_state(state, self._identity(), describe_order(self.settings)))
        self.accord.restart()

    def _identity(self) -> str:
        return identify(self.settings.dataset)[:16]

    def _agree(self) -> None:
        settings, progress, facts = self.settings, self.progress, {}
        if ranks.group_size() > 1:
            upcoming = progress.upcoming()
            facts = {
                "the data": self._identity(),
                "the order": describe_order(settings),
                "the batches": new_leg(settings, self.place()[1]),
                "the seed": None if self.accord.drawn else progress.seed,
                "the position": (upcoming.epoch, upcoming.walked()),
            }
        progress.seed = ranks.agree(facts, progress.seed)
        self.accord.reached = bool(facts)  # a group may be yet to come

    def _warn_if_undivided(self) -> None:
        settings = self.settings
        undivided = settings.foreign is None and settings.kind != "iterable"
        if settings.shard is None and undivided and ranks.group_size() > 1 and not self._warned:
            self._warned = True
            warnings.warn(
                f"every rank will see every row: there are {ranks.group_size()} ranks, and this "
                "loader has no shard= and no sampler. Pass shard=True to divide the rows, or "
                "shard=False if that is what you want.",
                stacklevel=8,
            )
