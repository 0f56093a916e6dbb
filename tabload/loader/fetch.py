"""What a worker does: fetch a request's batches from a source, and transform them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import polars as pl

from tabload.batch.allocation import Allocate, fresh
from tabload.batch.columns import convert_table
from tabload.batch.group import BatchGroup
from tabload.loader.rng import building
from tabload.loader.stats import timed
from tabload.plan.transform import BatchExpressions
from tabload.table import ColumnMetadata

EpochKey = tuple[int, ...]  # seed, epoch, rank and segment; with a step, it names a batch


@dataclass(slots=True)
class FetchRequest:
    """Consecutive batches of a map-style dataset."""

    key: EpochKey
    step: int
    #: Their keys and sizes, or a function for the worker to call that gives them. While a table
    #: is streamed, the keys are just the first row's place among those that its windows serve.
    rows: Any
    state: Any = None  # for the dataset to load first


@dataclass(slots=True)
class FetchResult:
    key: EpochKey
    step: int
    sizes: list[int]
    batches: Any = ()  # a BatchGroup or a list, and later perhaps a PendingTransfer
    seconds: dict[str, float] = field(default_factory=dict)
    nbytes: int = 0
    failure: Exception | None = None  # raised after these batches have been delivered
    state: Any = None  # the worker's number, and its dataset's state after these


class Readable(Protocol):
    """The part of a `BatchSource` that a fetch uses. A streamed table's chunks have just this."""

    stage: str

    def take(self, keys: Any, sizes: Sequence[int], allocate: Allocate) -> Iterable[Any]: ...

    def frame(self, keys: Any) -> pl.DataFrame: ...


class Transform(NamedTuple):
    expressions: BatchExpressions | None
    functions: tuple[Callable[[Any], Any], ...]


def split_transform(
    transform: Any, metadata: Callable[[], Mapping[str, ColumnMetadata]]
) -> Transform:
    several = isinstance(transform, Iterable) and not callable(transform)
    items = [] if transform is None else list(transform) if several else [transform]
    exprs = [item for item in items if isinstance(item, pl.Expr)]
    functions = tuple(items[len(exprs) :])
    if not all(callable(item) and not isinstance(item, pl.Expr) for item in functions):
        raise TypeError(
            "transform must be a polars expression, a function, or a list of expressions "
            f"followed by functions, not {transform!r}"
        )
    return Transform(BatchExpressions(exprs, metadata) if exprs else None, functions)


def fetch(
    source: Readable, transform: Transform, allocate: Allocate, request: FetchRequest
) -> FetchResult:
    """If one of several batches fails, those before it are still delivered."""
    keys, sizes = request.rows() if callable(request.rows) else request.rows
    result = FetchResult(request.key, request.step, sizes)

    def read(keys: Any, sizes: list[int], allocate: Allocate) -> Iterable[Any]:
        with timed(result.seconds, source.stage):
            if transform.expressions is None:
                return source.take(keys, sizes, allocate)
            frame = source.frame(keys)
        return apply_expressions(transform.expressions, frame, sizes, allocate, result.seconds)

    if len(sizes) == 1:
        with building((*request.key, request.step)):  # the dataset and functions share a generator
            result.batches = read(keys, sizes, allocate)
            return apply_functions(transform, result)
    try:
        result.batches = read(keys, sizes, allocate)
    except Exception:
        spans = pairwise(accumulate(sizes, initial=0))
        _until_failure(result, (b for i, j in spans for b in read(keys[i:j], [j - i], fresh)))
    return apply_functions_to_each(transform, result)


def apply_expressions(
    expressions: BatchExpressions,
    frame: pl.DataFrame,
    sizes: list[int],
    allocate: Allocate,
    seconds: dict[str, float],
) -> BatchGroup:
    with timed(seconds, "transform"):
        frame, marks = expressions.apply(frame)
        sizes = sizes if len(sizes) > 1 else [frame.height]
        return BatchGroup(convert_table(frame, marks), sizes, allocate)


def apply_functions(transform: Transform, result: FetchResult) -> FetchResult:
    """To a result of one batch, within that batch's `building`."""
    if transform.functions:
        with timed(result.seconds, "transform"):
            result.batches = [_call(transform, batch) for batch in result.batches]
    return result


def apply_functions_to_each(transform: Transform, result: FetchResult) -> FetchResult:
    def transformed(batch: Any, step: int) -> Any:
        with building((*result.key, step)):
            return _call(transform, batch)

    if transform.functions:
        with timed(result.seconds, "transform"):
            numbered = enumerate(result.batches, result.step)
            _until_failure(result, (transformed(batch, step) for step, batch in numbered))
    return result


def _call(transform: Transform, batch: Any) -> Any:
    for function in transform.functions:
        batch = function(batch)
    return batch


def _until_failure(result: FetchResult, batches: Iterator[Any]) -> None:
    result.batches = []
    try:
        result.batches.extend(batches)  # which keeps those that came
    except Exception as error:
        if not result.batches:
            raise
        result.failure = error
