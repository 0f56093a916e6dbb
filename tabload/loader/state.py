"""The one owner of a loader's seed, epoch and step. It decides which epoch comes next."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tabload import ranks
from tabload.integrations import lightning
from tabload.loader import stateful
from tabload.loader.config import LoaderConfig
from tabload.loader.older_state import read_state
from tabload.loader.position import Position, Progress, ResumeToken, to_state, token_at
from tabload.loader.user_state import Resumables, is_snapshot, only_snapshot


class LoaderState:
    """A framework's copy of a loader shares this, so either one saves and loads for both."""

    def __init__(self, seed: int, drawn: bool) -> None:
        self.seed = seed
        self.broadcast = ranks.SeedBroadcast(drawn)
        self.resumables = Resumables()
        self.loaded: Position | None = None  # until an iterator goes on from it
        self.current: Progress | None = None  # of the iterator that delivered last
        self._latest: Progress | None = None  # of the last to begin, even after `set_epoch`
        #: What `shard=True` means under a framework that knows which ranks are data-parallel.
        self._replica: tuple[int, int] | None = None
        self._cycled = False
        self._next_epoch = self._offset = 0
        self._chosen: int | None = None
        self._warned = False

    def place(self, config: LoaderConfig) -> tuple[int, int]:
        """This rank's number, and how many divide the rows."""
        if ranks.group_size():
            self.broadcast.post(self.seed)  # the loader may be older than the group
        if config.shard is True and (replica := self._replica or lightning.replica_in_mesh()):
            return replica
        return ranks.rank_and_world(config.shard)

    def set_replica(self, rank: int, world: int) -> None:
        self._replica = rank, world

    def shared_seed(self) -> int:
        """The seed, which is rank 0's if the ranks drew their own."""
        self.seed = self.broadcast.seed(self.seed)
        return self.seed

    def position(self, config: LoaderConfig) -> Position:
        """What saved state would resume from."""
        upcoming, at = self.upcoming(config), self.current
        if self.loaded is not None or at is None or (at.step == at.last_step and not at.lookahead):
            return upcoming
        return _position(at)

    def upcoming(self, config: LoaderConfig) -> Position:
        """Where the next iterator will begin."""
        if (epoch := config.requests.asked_epoch()) is not None:
            self.set_epoch_by_sampler(epoch)
        return self.loaded or Position(self.seed, self._next_epoch)

    def tell_epoch(self, config: LoaderConfig) -> int:
        """Return the epoch. A loaded one now counts as chosen by the user."""
        if self.loaded is not None:
            self._chosen = self.loaded.epoch  # the user's loop will count on from it
        return self.position(config).epoch

    def set_epoch(self, epoch: int) -> None:
        self._next_epoch = self._chosen = operator.index(epoch)
        self.current = None  # an iterator that is still live comes back with its next batch

    def set_epoch_by_sampler(self, epoch: int) -> None:
        """Some frameworks count from 0 again after a resume. Go on from the saved epoch."""
        if self.loaded is None and self._is_only_fetched_ahead():
            return  # that epoch has already begun
        if self.loaded is not None and not self._cycled:
            self._offset = self.loaded.epoch - epoch
        self.set_epoch(epoch + self._offset)

    def follow_lookahead(self, holds_batch: bool, drops_it: bool) -> None:
        """For a trainer that fetches a batch ahead. If it drops that one, give it again."""
        if self._latest is not None:
            self._latest.lookahead |= holds_batch
            if drops_it and self._is_only_fetched_ahead():
                self._restore(_position(self._latest))

    def follow_cycling(self, starts_cycling: bool, between_epochs: bool, epoch: int | None) -> None:
        """For a trainer that goes through the loader several times in each of its own epochs."""
        self._cycled |= starts_cycling
        if self._cycled and between_epochs:
            self.end_loaded_epoch(next_epoch=epoch)

    def _is_only_fetched_ahead(self) -> bool:
        """Whether a trainer has taken just one batch of the latest epoch, and has yet to use it."""
        at = self._latest
        return at is not None and at.lookahead and at.step == at.first_step + 1

    def end_loaded_epoch(self, from_step: float = 1, next_epoch: int | None = None) -> None:
        """For a trainer that cuts epochs short: state saved at the cut resumes at the next."""
        if (loaded := self.loaded) is None:
            return
        if loaded.segments and loaded.segments[-1].steps >= from_step > 0:
            token = loaded.token and replace(loaded.token, cursor=_cut_short(loaded.token.cursor))
            self.loaded = loaded = Position(self.seed, loaded.epoch + 1, token=token)
        if next_epoch is not None:
            self.loaded = replace(loaded, epoch=next_epoch)

    @contextmanager
    def beginning(self, config: LoaderConfig, on_all_ranks: bool) -> Iterator[Progress]:
        """Start an epoch. If the loader runs `on_all_ranks`, they first compare their state.

        If the block fails, loaded state stays loaded, or another try would start afresh in silence.
        """
        in_group = config.shard is True or isinstance(config.shard, ranks.Group)
        if (on_all_ranks or in_group) and not self.broadcast.agreed:
            self._agree(config)
        if ranks.group_size() > 1 and not self._warned:
            self._warned = True
            ranks.warn_of_sharding(config.shard, config.requests.can_shard, self.place(config)[1])
        start, (rank, world) = self.upcoming(config), self.place(config)
        segments, segment, step = list(start.segments), config.requests.segment(config, world), 0
        if segments and replace(segments[-1], steps=0) == segment:
            step = segments.pop().steps
        token, latest = start.token or self._token_between_epochs(config), self._latest
        # A resumed epoch may have ended before every worker had a request to bring it its state.
        unsent = bool(token.dataset and latest and latest.restores and latest.first_step)
        key_rank = config.requests.own_rank() or rank
        self.current = self._latest = Progress(
            key=(start.seed, start.epoch, key_rank, len(segments)),
            rank=rank,
            segments=[*segments, segment],
            first_step=step,
            step=step,
            token=token,
            restores=self.loaded is not None or unsent,
            in_order=config.in_order or not config.workers,
            # A loop that tells the dataset its epochs will tell it the next one too.
            chosen=self._chosen == start.epoch or hasattr(config.dataset, "set_epoch"),
            lookahead=lightning.is_fetched_ahead(self),
        )
        self._next_epoch, self._chosen = start.epoch + 1, None
        loaded, self.loaded = self.loaded, None
        try:
            yield self._latest
        except BaseException:
            self.loaded = loaded
            raise

    def save(self, config: LoaderConfig) -> dict[str, Any]:
        self.shared_seed()
        position = self.position(config)
        token = position.token or self._token_between_epochs(config)
        if config.is_stateful and (position is not self.loaded or not token.dataset):
            token = replace(token, dataset=stateful.states_to_save(config, token.dataset))
        state = to_state(
            position, token, config.source.identity(), config.requests.describe(config)
        )
        workers = (token.cursor or {}).get("workers", ())
        if ranks.group_size() > 1 and (token.dataset or any(map(is_snapshot, workers))):
            state["rank"] = ranks.rank_and_world(True)[0]
        return state

    def load(self, config: LoaderConfig, state: Mapping[str, Any]) -> None:
        self._restore(read_state(config, state))
        self.broadcast.restart()
        if state.get("rank", rank := ranks.rank_and_world(True)[0]) != rank:
            warnings.warn(
                f"this state holds the dataset's own state as it was on rank {state['rank']}, and "
                f"this is rank {rank}. If that differs between ranks, the resume is not exact: "
                "save and load each rank's copy.",
                stacklevel=3,
            )

    def _restore(self, position: Position) -> None:
        self.loaded, self.seed, self._offset = position, position.seed, 0
        self.current = self._latest = None

    def _token_between_epochs(self, config: LoaderConfig) -> ResumeToken:
        at = self._latest
        carried = at is not None and config.persistent and config.context is not None
        states = token_at(at, at.step).dataset if at is not None and carried else None
        return ResumeToken(config.requests.cursor(config, at), states)

    def _agree(self, config: LoaderConfig) -> None:
        facts = {}
        if ranks.group_size() > 1:
            upcoming = self.upcoming(config)
            facts = {
                "the data": config.source.identity(),
                "the order": config.requests.describe(config),
                "the batches": config.requests.segment(config, self.place(config)[1]),
                "the seed": None if self.broadcast.drawn else self.seed,
                "the position": (upcoming.epoch, upcoming.segments),
            }
        self.seed = ranks.agree(facts, self.seed, config.shard)
        self.broadcast.agreed = bool(facts)  # a group may be yet to come


def _position(at: Progress) -> Position:
    step = max(at.step - at.lookahead, at.first_step)
    segments = (*at.segments[:-1], *([replace(at.segments[-1], steps=step)] if step else []))
    return Position(at.key[0], at.key[1], segments, token_at(at, step), at.in_order or not step)


def _cut_short(cursor: Any) -> Any:
    """Turn a mid-epoch cursor into one for the next epoch. None with several workers."""
    workers = (cursor or {}).get("workers", [cursor or {}])
    if len(workers) > 1 or not (kept := only_snapshot(workers[0])):
        return None
    kept["cut"] = True
    return {"next": 0, "workers": [kept | {"count": 0}]} if "workers" in cursor else kept
