"""Making any map-style dataset a `BatchSource`. Nothing after this asks what a dataset was."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import polars as pl
import torch
from torch.utils.data import (
    ConcatDataset,
    StackDataset,
    Subset,
    TensorDataset,
    default_collate,
    default_convert,
)

from tabload.batch.allocation import Allocate
from tabload.batch_source import BatchSource
from tabload.dataset import TableDataset
from tabload.hashing import digest
from tabload.indices import Rows, from_either_end, integer_rows
from tabload.loader.mixed import Mix, unnumbered
from tabload.loader.results import as_batch, as_frame, select_rows
from tabload.loader.wrappers import ConcatSource, StackSource, SubsetSource, identity_of_parts

_ACCESSORS = ("__getbatch__", "__getitem__", "__getitems__", "__iter__")


def adapt(dataset: Any, collate: Callable[[Any], Any], batched: bool) -> BatchSource:
    """The fastest way to read a dataset that gives what torch's loader would."""
    source = direct_source(dataset)
    if source is not None and source.by_batch:
        if collate not in (default_collate, default_convert):
            raise ValueError(
                "this dataset gives whole batches through __getbatch__, so there is nothing for "
                "collate_fn to collate. Pass the function as transform= instead."
            )
        return source if batched or source.groups_batches else _Unbatched(dataset, collate, source)
    if not batched:
        return _Unbatched(dataset, collate, None)
    if source is not None and collate is default_collate:
        return _RowsOrItems(dataset, collate, source)
    return _Items(dataset, collate)


def direct_source(dataset: Any) -> BatchSource | None:
    """None unless it can be read by the batch. A wrapper counts only if its indexing is torch's."""
    if isinstance(dataset, Mix):
        return dataset._source
    if any(isinstance(part, Mix) for part in _inner(dataset)):
        raise unnumbered(f"it cannot go in a {type(dataset).__name__}")
    get_batch = getattr(type(dataset), "__getbatch__", None)
    if get_batch is TableDataset.__getbatch__:
        source: BatchSource = dataset._source
        return source
    if callable(get_batch):
        return _Batches(dataset)
    if _is_stock(dataset, TensorDataset):
        return _Tensors(dataset) if _tensor_types(dataset) else None
    if _is_stock(dataset, Subset):
        inner = direct_source(dataset.dataset)
        return None if inner is None else SubsetSource([inner], dataset.indices)
    if _is_stock(dataset, ConcatDataset):
        parts = [direct_source(part) for part in dataset.datasets]
        alike = None not in parts and len(set(map(_tensor_types, _leaves(dataset)))) == 1
        if alike or any(part is not None and part.by_batch for part in parts):
            return ConcatSource(_parts(dataset))
    is_stack = getattr(type(dataset), "__getitems__", None) is StackDataset.__getitems__
    if is_stack and _tables(dataset):
        names = list(dataset.datasets) if isinstance(dataset.datasets, dict) else None
        return StackSource(_parts(dataset), names)
    return None


def holds_polars(value: Any, frames_count: bool, depth: int = 6) -> bool:
    """Whether a table lies in a dataset's attributes, or in those of the ones that it wraps."""
    if isinstance(value, TableDataset):
        return True
    if isinstance(value, pl.DataFrame | pl.LazyFrame):
        return frames_count
    inside: Any = ()
    if isinstance(value, list | tuple | dict):
        # A few are enough, and there may be one for each row.
        inside = islice(value.values() if isinstance(value, dict) else value, 4)
    elif any(hasattr(type(value), name) for name in _ACCESSORS):
        inside = getattr(value, "__dict__", {}).values()
    return depth > 0 and any(holds_polars(item, frames_count, depth - 1) for item in inside)


@dataclass
class _UserSource(BatchSource):
    """A dataset that is asked for one batch at a time."""

    dataset: Any

    def __post_init__(self) -> None:
        self.uses_polars = bool(_tables(self.dataset))

    def __len__(self) -> int:
        return len(self.dataset)

    def get(self, keys: Any) -> Any:
        """One batch, as the dataset gives it."""

    def take(self, keys: Any, sizes: Sequence[int], allocate: Allocate) -> list[Any]:
        return [self.get(keys)]

    def frame(self, keys: Any) -> pl.DataFrame:
        return as_frame(self.get(keys))

    def identity(self) -> str:
        return _identify(self.dataset)

    def metadata(self) -> Mapping[str, Any]:
        return next((table._source.metadata() for table in _tables(self.dataset)), {})


class _Batches(_UserSource):
    by_batch = True

    def get(self, keys: Any) -> Any:
        return self.dataset.__getbatch__(integer_rows(keys))

    def take(self, keys: Any, sizes: Sequence[int], allocate: Allocate) -> list[Any]:
        return [as_batch(self.get(keys))]


class _Tensors(_UserSource):
    def get(self, keys: Any) -> Any:
        rows = from_either_end(keys, len(self))
        return [select_rows(tensor, rows).contiguous() for tensor in self.dataset.tensors]


@dataclass
class _Items(_UserSource):
    collate: Callable[[Any], Any]

    def keys(self, rows: Rows) -> Any:
        return rows.tolist()

    def get(self, keys: Any) -> Any:
        dataset = self.dataset
        if getattr(dataset, "__getitems__", None):
            return self.collate(dataset.__getitems__(keys))
        return self.collate([dataset[key] for key in keys])

    def remedy(self, streamed: bool) -> tuple[str, str]:
        return "the dataset's items", "give it __getbatch__, or raise num_workers"


@dataclass
class _RowsOrItems(_Items):
    """A tensor takes any key, such as a slice or a list, but only row numbers can be gathered."""

    tensors: BatchSource
    stage = "gather"

    def keys(self, rows: Rows) -> Any:
        return rows

    def get(self, keys: Any) -> Any:
        try:
            rows = integer_rows(keys)
        except (TypeError, ValueError):
            return super().get(keys)
        return self.tensors.batch(rows)


@dataclass
class _Unbatched(_Items):
    """`batch_size=None`: whatever the sampler yields is one key."""

    batches: BatchSource | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.by_batch = self.batches is not None

    def keys(self, rows: Rows) -> Any:
        return int(rows[0])

    def get(self, keys: Any) -> Any:
        if self.batches is not None and np.ndim(keys):
            return self.batches.batch(keys)
        return self.collate(self.dataset[keys])


def _identify(dataset: Any) -> str:
    if isinstance(dataset, TableDataset):
        return dataset._source.identity()
    length = len(dataset) if hasattr(dataset, "__len__") else ""
    if _is_stock(dataset, Subset):
        with contextlib.suppress(TypeError, ValueError):  # its keys are not row numbers
            rows = integer_rows(dataset.indices).tobytes()
            return identity_of_parts(length, [_identify(dataset.dataset)], rows)
    elif _is_stock(dataset, ConcatDataset):
        return identity_of_parts(length, map(_identify, dataset.datasets))
    samples = []
    if _is_stock(dataset, TensorDataset) and _tensor_types(dataset):
        samples = [t[:: len(t) // 256 + 1].detach().cpu().flatten() for t in dataset.tensors]
    return digest(
        length, *(s.contiguous().view(torch.uint8).numpy().tobytes() for s in samples)
    ).hex()


def _inner(dataset: Any) -> list[Any]:
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    parts = dataset.datasets if isinstance(dataset, ConcatDataset | StackDataset) else ()
    return list(parts.values() if isinstance(parts, dict) else parts)


def _parts(dataset: Any) -> list[BatchSource]:
    sources = ((part, direct_source(part)) for part in _inner(dataset))
    return [_Items(part, default_collate) if source is None else source for part, source in sources]


def _leaves(dataset: Any) -> list[Any]:
    """The datasets under any number of torch's wrappers."""
    return [leaf for part in _inner(dataset) for leaf in _leaves(part)] or [dataset]


def _tables(dataset: Any) -> list[TableDataset]:
    return [leaf for leaf in _leaves(dataset) if isinstance(leaf, TableDataset)]


def _is_stock(dataset: Any, wrapper: type) -> bool:
    return isinstance(dataset, wrapper) and all(
        getattr(type(dataset), name, None) is getattr(wrapper, name, None)
        for name in ("__getitem__", "__getitems__", "__len__")
    )


def _tensor_types(dataset: Any) -> tuple[Any, ...]:
    """Empty unless `index_select` gives what indexing and stacking would."""
    tensors = dataset.tensors if isinstance(dataset, TensorDataset) else ()
    plain = all(
        type(t) is torch.Tensor
        and t.layout == torch.strided
        and not (t.is_nested or t.is_quantized)
        for t in tensors
    )
    return tuple((t.dtype, t.shape[1:]) for t in tensors) if plain else ()
