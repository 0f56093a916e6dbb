"""Every call into polars that it keeps private or marks unstable."""

from __future__ import annotations

import builtins
import functools
import inspect
import io
import pickle
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import polars as pl
import pyarrow as pa
from polars.io.plugins import register_io_source

Schema = Mapping[str, pl.DataType]
ExprT = TypeVar("ExprT", bound=pl.Expr)

#: What `extract_functions` leaves in the place of each function, with its number.
MARK = b"<tabload: object %d>"
_PATCHING = threading.Lock()


def as_subclass(expr: pl.Expr, cls: type[ExprT]) -> ExprT:
    converted = cls._from_pyexpr(expr._pyexpr)
    assert isinstance(converted, cls)
    return converted


def is_row_separable(expr: pl.Expr, schema: Schema) -> bool:
    return expr.meta.is_row_separable(schema=schema)


def is_length_preserving(expr: pl.Expr, schema: Schema) -> bool:
    return expr.meta.is_length_preserving(schema=schema)


def is_scalar(expr: pl.Expr, schema: Schema | None = None) -> bool:
    return expr.meta.is_scalar(schema=schema)


def pipe_with_dtype(
    exprs: Sequence[pl.Expr], function: Callable[[Sequence[tuple[pl.Expr, pl.DataType]]], pl.Expr]
) -> pl.Expr:
    """While it plans a query, polars calls `function` for each output, with selectors expanded."""
    return pl.pipe_with_dtype(exprs, function)


def pipe_one(expr: pl.Expr, function: Callable[[pl.Expr, pl.DataType], pl.Expr]) -> pl.Expr:
    return expr.pipe_with_dtype(function)


def planning_frame(schema: Schema) -> pl.LazyFrame:
    """A frame to plan queries on. `pl.LazyFrame(schema=)` would build a Series for each column."""
    return register_io_source(lambda *_: iter(()), schema=schema)


def collect_batches(query: pl.LazyFrame) -> Iterator[pl.DataFrame]:
    return iter(query.collect_batches())


def file_scans(query: pl.LazyFrame) -> list[tuple[str, list[str], pl.Schema]] | None:
    """The format, paths and schema of each scan. None if it reads more than paths and frames."""
    scans = []
    try:
        plan = query._ldf.with_optimizations(pl.QueryOptFlags.none()._pyoptflags).visit()
        pending = [plan.get_node()]
        while pending:
            plan.set_node(pending.pop())
            pending += (inputs := plan.get_inputs())
            if not inputs and type(leaf := plan.view_current_node()).__name__ != "DataFrameScan":
                scans.append((leaf.scan_type[0], list(leaf.paths), pl.Schema(plan.get_schema())))
    except (Exception, pl.exceptions.PanicException):
        return None
    return scans


def to_newest_arrow(data: pl.DataFrame | pl.Series) -> pa.Table | pa.Array:
    """In polars' own layouts, such as string views, so that nothing is copied."""
    return data.to_arrow(compat_level=pl.CompatLevel.newest())


def to_extension(series: pl.Series, dtype: pl.BaseExtension) -> pl.Series:
    return series.cast(dtype.ext_storage()).ext.to(dtype)


def reload_env_vars() -> None:
    pl.Config.reload_env_vars()


def serialize(value: pl.Expr | pl.LazyFrame) -> tuple[bytes, bool]:
    """MessagePack, and whether it is whole. It stops at a Python function, which is not pickled.

    polars imports pickle for each function that it meets, and an import from compiled code goes
    through the `__import__` of the calling frame. So it is called from a frame that refuses.
    """
    file = io.BytesIO()
    write = types.FunctionType(_write.__code__, {"__builtins__": {"__import__": _refuse_pickle}})
    try:
        write(value._pyexpr if isinstance(value, pl.Expr) else value._ldf, file)
    except pl.exceptions.ComputeError:
        return file.getvalue(), False
    return file.getvalue(), True


def _write(inner: Any, file: io.BytesIO) -> None:
    inner.serialize_binary(file)


def _refuse_pickle(name: str, *args: Any) -> types.ModuleType:
    if name in ("pickle", "cloudpickle"):
        raise ImportError(name)
    return builtins.__import__(name, *args)


def extract_functions(
    value: pl.Expr | pl.LazyFrame, *, marked: bool = False
) -> tuple[bytes, list[object] | None]:
    """Whole MessagePack, and the Python objects that were left out of it. For disk caches only.

    With `marked`, each object leaves a `MARK` behind. The list is None if this version of polars
    has pickled something after all.
    """
    blob, whole = serialize(value)
    if whole and _stops_at_functions():
        return blob, []
    blob, objects = _intercept_pickling(value, marked)
    # A pickle starts with the byte 0x80, which polars writes as an integer or after "PLPYFN".
    if not _can_intercept() and (b"\xcc\x80" in blob or b"PLPYFN" in blob):
        return blob, None
    return blob, objects


def unwrapped(held: Any) -> Any:
    """The function that was given to polars, from one of the objects of `extract_functions`."""
    while str(getattr(held, "__module__", "")).startswith("polars."):
        is_closure = isinstance(held, types.FunctionType)
        inside = inspect.getclosurevars(held).nonlocals if is_closure else {}
        if "function" not in inside:
            break
        held = inside["function"]
    return held


def _intercept_pickling(value: pl.Expr | pl.LazyFrame, marked: bool) -> tuple[bytes, list[object]]:
    """polars cannot list an expression's functions, but it hands each to `pickle.dumps`.

    That function is replaced for a moment. Other threads pickle as usual meanwhile.
    """
    objects: list[object] = []
    collector: int | None = threading.get_ident()

    def collect(held: object, *args: Any, **kwargs: Any) -> bytes:
        if threading.get_ident() != collector:
            return dumps(held, *args, **kwargs)
        objects.append(held)
        return MARK % (len(objects) - 1) if marked else b""

    with _PATCHING:
        dumps = pickle.dumps
        pickle.dumps = collect  # type: ignore[assignment]
        try:
            return (value.meta if isinstance(value, pl.Expr) else value).serialize(), objects
        finally:
            pickle.dumps = dumps
            collector = None


def _with_functions() -> list[pl.Expr]:
    """One expression for each of the two ways in which polars stores a function."""
    return [pl.col("a").map_batches(abs), pl.col("a").name.map(str.upper)]


@functools.cache
def _stops_at_functions() -> bool:
    return not any(serialize(expr)[1] for expr in _with_functions())


@functools.cache
def _can_intercept() -> bool:
    return all(_intercept_pickling(expr, False)[1] for expr in _with_functions())
