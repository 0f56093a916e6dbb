"""torch's DataLoader interface. It wires the parts together and owns no algorithm."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.context import BaseContext
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
import torch

from tabload.batch_source import Shuffle
from tabload.indices import positive
from tabload.integrations import datapipes, lightning, readers
from tabload.internals.cpython import calling_frame
from tabload.internals.torch import never_compiled
from tabload.loader.arguments import default_workers, is_iterable, refuse_raw_table, resolve
from tabload.loader.config import EpochPlan, LoaderConfig
from tabload.loader.iterator import EpochIterator
from tabload.loader.position import Progress
from tabload.loader.stages import Reusables, open_stages
from tabload.loader.state import LoaderState
from tabload.loader.stats import Meter, Stats
from tabload.loader.views import RandomView, SamplerView, SequentialView, ShardView
from tabload.ranks import Group, group_size
from tabload.sampling.samplers import OrderedBatchSampler, draw_seed
from tabload.tracebacks import brief
from tabload.workers.prefetch import Results

if TYPE_CHECKING:
    import typing_extensions
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    _Item_co = typing_extensions.TypeVar("_Item_co", covariant=True, default=Any)
else:
    _Item_co = TypeVar("_Item_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[_Item_co]):
    """Yields a dataset's rows in batches. It takes every argument of torch's, with its meaning.

    A table's batch is a `Batch`, which is a dict of columns. For tuples, as in `for x, y in
    loader`, pass `transform=operator.itemgetter("x", "y")`.

    Args:
        dataset: a `TableDataset`, a `mix`, any object with `__len__` and `__getbatch__`, or any
            dataset that torch's loader takes.
        batch_size: the rows in a batch.
        shuffle: `True` is uniform over all rows, and brings an uncached table into memory.
            `"window"` streams in bounded memory, mixing `window_rows` rows at a time.
        sampler: as in torch.
        batch_sampler: as in torch, or one of tabload's, which shard and resume.
        num_workers: by default, sized to the cores for a `TableDataset`, and 0 for others.
        collate_fn: as in torch, for datasets that are read item by item.
        pin_memory: build batches in pinned memory.
        drop_last: leave out a last batch that is smaller than the others.
        timeout: the most seconds to wait for a worker, or 0 for no limit.
        worker_init_fn: as in torch.
        multiprocessing_context: as in torch. It implies process workers.
        generator: draws the seed, if there is no `seed`.
        prefetch_factor: fetches kept ahead for each worker. By default this is tuned while
            running, within `prefetch_bytes`.
        persistent_workers: as in torch.
        pin_memory_device: as in torch.
        in_order: as in torch.
        seed: with the epoch, it decides the order. By default it is drawn from `generator`, else
            from torch's global one.
        window_rows: the rows that `shuffle="window"` mixes at a time. By default it follows from
            their size.
        worker_type: `"thread"`, the default for datasets with `__getbatch__`, or `"process"`.
        transform: run by the workers on every batch: polars expressions (as `with_columns`), a
            function, or a list of expressions followed by functions.
        device: where batches arrive, copied ahead from pinned memory.
        prefetch_bytes: the most memory for batches that are fetched ahead.
        shard: `True` divides the rows among the ranks of `torch.distributed`. Under tensor or
            pipeline parallelism, pass the data-parallel process group or 1-D device mesh. Or pass
            `(rank, world_size)`.
        even_steps: whether all ranks take the same number of steps, as training needs.

    Examples:
        >>> from operator import itemgetter
        >>> ds = tl.from_dict({"x": np.zeros((5, 2)), "y": [0, 1, 1, 0, 1]})
        >>> for x, y in tl.DataLoader(ds, 3, shuffle=True, transform=itemgetter("x", "y")):
        ...     print(x.shape, y.shape)
        torch.Size([3, 2]) torch.Size([3])
        torch.Size([2, 2]) torch.Size([2])
    """

    @never_compiled
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: Shuffle = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: str | BaseContext | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        window_rows: int | None = None,
        worker_type: Literal["thread", "process"] | None = None,
        transform: Any = None,
        device: torch.device | str | int | None = None,
        prefetch_bytes: int | None = None,
        shard: bool | tuple[int, int] | ProcessGroup | DeviceMesh | None = None,
        even_steps: bool = True,
    ) -> None:
        if shuffle not in (None, False, True, "window"):
            raise ValueError(f'shuffle must be True, False or "window", not {shuffle!r}')
        if (rebuild := lightning.find_rebuild(sampler, batch_sampler)) is not None:
            original, shuffle, shard = rebuild.original, rebuild.shuffle, rebuild.shard
            sampler, batch_sampler, transform = None, original._given_sampler, original.transform
            batch_size = original.batch_size if batch_sampler is None else 1
            if rebuild.recorder is not None:  # predictions: each row once, whatever the steps
                drop_last = even_steps = False
        elif isinstance(sampler, SamplerView):  # rebuilt from another loader's attributes
            shuffle, sampler = sampler.as_sampler(shuffle, shard)
        elif isinstance(inner := getattr(batch_sampler, "sampler", None), SamplerView):
            shuffle, window_rows, shard = inner.in_batch_sampler(shuffle, window_rows, shard)
        dataset, shuffle = datapipes.shuffle_pipe(dataset, shuffle)
        given = sampler if batch_sampler is None else batch_sampler
        batched = batch_size is not None or batch_sampler is not None
        refuse_raw_table(dataset, given, stacks_items=batched and collate_fn is None)
        iterable = is_iterable(dataset)
        if iterable and (shuffle or given is not None):
            raise ValueError(
                "an iterable dataset (IterableDataset) decides its own order, so shuffle, sampler "
                "and batch_sampler do not apply. Shuffle inside it, or use a map-style dataset."
            )
        if shuffle and given is not None:
            raise ValueError(
                "sampler and batch_sampler options are mutually exclusive with shuffle"
            )
        if batch_size is not None:
            batch_size = positive(batch_size, "batch_size")
        if num_workers is not None and not isinstance(num_workers, int | np.integer):
            raise TypeError(f"num_workers must be an integer, not {num_workers!r}")

        self.shuffle = shuffle if shuffle in (None, "window") else bool(shuffle)
        self.seed, self.window_rows, self.worker_type = seed, window_rows, worker_type
        self.transform = list(transform) if isinstance(transform, Iterator) else transform
        self.device, self.prefetch_bytes = device, prefetch_bytes
        self.shard, self.even_steps = shard, even_steps
        self._given_sampler = given
        self._state: LoaderState
        if rebuild is None:
            group = Group.of(shard)
            self._on_all_ranks = shard is True or (
                group is not None and group.place()[1] == group_size()
            )
            self._state = _new_state(
                seed, generator, given, shard not in (None, False) and not self._on_all_ranks
            )
        else:
            self._on_all_ranks, self._state = (
                shard is True or shard != original.shard,
                original._state,
            )
        if self._on_all_ranks:
            self._state.broadcast.open()
            self._state.broadcast.post(self._state.seed)
        self._recorder = None if rebuild is None else rebuild.recorder
        self._reusables = Reusables()
        self._reported_length: int | None = None  # an iterable dataset's, once `len()` has asked
        self._meter, self._counted = Meter(), list[Progress]()

        view: SamplerView | None = None
        if not iterable and (given is None or isinstance(given, OrderedBatchSampler)):
            kind = SamplerView if given is not None else RandomView if shuffle else SequentialView
            view = (kind if shard is None else ShardView)(dataset, self._state)
        super().__init__(
            dataset,
            batch_size,
            sampler=view if given is None else sampler,
            batch_sampler=batch_sampler,
            num_workers=default_workers(dataset) if num_workers is None else num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self.prefetch_factor = prefetch_factor  # None means tuned here, not 2
        self._own_batches = self.batch_sampler if batch_sampler is None else None
        self._view = view
        if view is not None:
            vars(self)["sampler"] = view
        config = self._resolve()
        expressions = config.transform.expressions
        if expressions is not None and (schema := config.source.schema(running_code=False)):
            with brief():
                expressions.outputs(schema)  # fails now, not in a worker

    if not TYPE_CHECKING:  # a type checker would take it to allow any attribute

        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            if name in readers.WATCHED:
                return readers.answer(self, name, value, calling_frame())
            return value

    @never_compiled
    def __iter__(self) -> EpochIterator:  # type: ignore[override]
        return EpochIterator(self)

    @never_compiled
    def __len__(self) -> int:
        """The batches in a whole epoch, for this rank."""
        config = self._resolve()
        length = config.requests.length(config, *self._state.place(config))
        self._reported_length = config.requests.promised_rows(config)
        return length

    @property
    def epoch(self) -> int:
        """The epoch that is under way, else the next one. Assigning to it calls `set_epoch`.

        Examples:
            >>> loader = tl.DataLoader(tl.from_dict({"a": range(6)}), batch_size=2)
            >>> len(list(loader)), loader.epoch
            (3, 1)
        """
        return self._state.tell_epoch(self._config)

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        if "_config" in vars(self):  # a subclass may start its count before our constructor runs
            self.set_epoch(epoch)

    @never_compiled
    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch, and tell the sampler or dataset if it has `set_epoch`.

        Without it, epochs count up by themselves.

        Args:
            epoch: its number, which decides the order together with the seed.

        Examples:
            >>> loader = tl.DataLoader(tl.from_dict({"a": range(6)}), batch_size=2)
            >>> loader.set_epoch(7)
            >>> loader.epoch
            7
        """
        self._state.upcoming(self._config)  # what a sampler was told before must not win later
        self._state.set_epoch(epoch)
        given: Any = self._given_sampler
        listeners: list[Any] = [given, getattr(given, "sampler", None), self.dataset]
        for told in listeners:
            if hasattr(told, "set_epoch") and not isinstance(told, OrderedBatchSampler):
                told.set_epoch(self._state.upcoming(self._config).epoch)

    @never_compiled
    def state_dict(self) -> dict[str, Any]:
        """Small plain data from which to resume after the last batch that was delivered.

        Examples:
            >>> loader = tl.DataLoader(tl.from_dict({"a": range(6)}), batch_size=2)
            >>> torch.save({"loader": loader.state_dict()}, "checkpoint.pt")
        """
        return self._state.save(self._config)

    @never_compiled
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iterator go on from saved state, whatever `set_epoch` says.

        Args:
            state_dict: what `state_dict` gave, for a loader over the same rows.

        Examples:
            >>> loader = tl.DataLoader(tl.from_dict({"a": range(6)}), batch_size=2)
            >>> first = next(iter(loader))
            >>> resumed = tl.DataLoader(loader.dataset, batch_size=2)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> [batch["a"].tolist() for batch in resumed]
            [[2, 3], [4, 5]]
        """
        self._state.load(self._resolve(), state_dict)

    def stats(self) -> Stats:
        """Where the time went in the current or latest epoch. Print it for advice.

        Examples:
            >>> loader = tl.DataLoader(tl.from_dict({"a": range(6)}), batch_size=2)
            >>> batches = list(loader)
            >>> loader.stats().batches
            3
        """
        return self._meter.report(sum(at.step - at.first_step for at in self._counted))

    def check_worker_number_rationality(self) -> None:
        """Not torch's warning: more workers than cores is right for a dataset that waits."""

    def _resolve(self) -> LoaderConfig:
        self._config = resolve(self, self._state.resumables)
        if self._view is not None:
            self._view.config = self._config
        return self._config

    def _begin(self, meter: Meter) -> tuple[Progress, EpochPlan, Results]:
        config = self._resolve()
        meter.watch(config.source.stores())
        with self._state.beginning(config, self._on_all_ranks) as progress:
            self._meter, self._counted = meter, [progress]
            if self._recorder is not None:
                self._recorder.seen_batch_indices = lightning.BatchRows(config, progress)
            return progress, *open_stages(config, progress, meter, self._reusables)


def _new_state(seed: Any, generator: Any, sampler: Any, ranks_cannot_agree: bool) -> LoaderState:
    if seed is None and isinstance(sampler, OrderedBatchSampler):
        seed = sampler._seed
    if seed is None and generator is None and ranks_cannot_agree:
        seed = 0
    if seed is None:
        return LoaderState(draw_seed(generator), drawn=True)
    if not isinstance(seed, int | np.integer):
        raise TypeError(f"seed must be an integer, not {seed!r}")
    return LoaderState(operator.index(seed), drawn=False)
