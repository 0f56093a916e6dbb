"""The columns that one `select` or `with_columns` gives, and what each is made from."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import polars as pl

from tabload.errors import SchemaError
from tabload.plan.expressions import (
    Evaluator,
    duplicate_output,
    missing_column,
    outputs_without,
    resolve,
)
from tabload.plan.stacking import element_type, loose_stack, position_names, tight_stack, tighten
from tabload.plan.tensors import Conversion, conversion, has_nested_items
from tabload.plan.terms import AsTensor, Term
from tabload.table import ColumnMetadata, by_name, frame_of

_IndexKinds = Mapping[str, Literal["stored", "range"]]
_NO_METADATA = ColumnMetadata()


class _Part(NamedTuple):
    name: str
    key: str
    dtype: pl.DataType  # once it is converted
    convert: Conversion | None = None


class Output(NamedTuple):
    keys: tuple[str, ...]  # input columns, or results of `Outputs.computed`
    dtype: pl.DataType
    metadata: ColumnMetadata
    element: pl.DataType | None = None  # of a stack that is made here
    plain: bool = False  # it stacks distinct input columns, with no cast
    #: Only if it is converted, or is a stack with arrays in it. Those are built as Arrays.
    parts: tuple[_Part, ...] = ()

    @property
    def passes_values_on(self) -> bool:
        return self.element is None and not self.parts


class Outputs:
    """Resolves terms against a schema. Columns that are only picked or renamed bypass polars."""

    def __init__(
        self,
        schema: pl.Schema,
        metadata: Mapping[str, ColumnMetadata],
        terms: Sequence[Term],
        keep: bool,
    ) -> None:
        self._input, self._input_metadata = schema, metadata
        self._tag = "#"
        while any(name.startswith(self._tag) for name in schema):
            self._tag += "#"
        exprs = [expr for term in terms for expr in term.exprs]
        picks = [self._picked(expr) for expr in exprs]
        #: Expressions by number. Each result's key is a tag, that number, and its own name.
        self.computed = {
            i: expr.name.prefix(f"{self._tag}{i}:")
            for i, expr in enumerate(exprs)
            if picks[i] is None
        }
        self.evaluator = Evaluator(schema, list(self.computed.values()))
        parts: list[list[tuple[str, str]]] = [pick or [] for pick in picks]
        for key in self.evaluator.outputs:
            parts[self.number(key)].append((key.split(":", 1)[1], key))
        self.picks_any = any(picks)

        self.columns: dict[str, Output] = {}
        remaining = iter(parts)
        # The name gives an unnamed index away, even after another tool has rewritten the file.
        indexes: _IndexKinds = {
            **{name: "stored" for name in schema if name.startswith("__index_level_")},
            **{name: m.pandas_index for name, m in metadata.items() if m.pandas_index},
        }
        for term in terms:
            found = [(expr, asked, next(remaining)) for expr, asked in term.parts()]
            # The parts that a selector made from a pandas index, and that index's kind.
            from_index = {
                key: kind
                for index, kind in indexes.items()
                for expr, _, some in found
                for key in self._made_from(index, expr, some)
            }
            typed = [self._part(*part, asked) for _, asked, some in found for part in some]
            self._add(term, typed, from_index)
        if keep:
            kept = {n: Output((n,), t, metadata.get(n, _NO_METADATA)) for n, t in schema.items()}
            self.columns = kept | self.columns
        self.schema = pl.Schema({n: o.dtype for n, o in self.columns.items()}, check_dtypes=False)
        self.metadata = {
            name: o.metadata for name, o in self.columns.items() if o.metadata != _NO_METADATA
        }

    def number(self, key: str) -> int:
        return int(key[len(self._tag) : key.index(":")])

    def keys(self, columns: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(key for name in columns for key in self.columns[name].keys))

    def unsized(self) -> dict[str, str]:
        """The keys and names of the Spark ML vectors whose size only their rows can tell."""
        parts = [part for output in self.columns.values() for part in output.parts]
        return {p.key: p.convert.name for p in parts if p.convert and p.convert.shape is None}

    def assemble(
        self, inputs: pl.DataFrame, computed: Mapping[str, pl.Series], columns: Sequence[str]
    ) -> pl.DataFrame:
        """The columns, from the values of their keys. Stacks of scalars are left loose."""

        def part(key: str) -> pl.Series:
            return _broadcast(computed[key], inputs.height) if key in computed else given[key]

        def converted(of: _Part) -> pl.Series:
            values = part(of.key)
            if of.key in self._input:  # it may be a loose stack
                schema = pl.Schema({"part": self._input[of.key]})
                values = tighten(values.to_frame("part"), schema).to_series()
            return values if of.convert is None else of.convert(values)

        built, given = {}, by_name(inputs)
        for name in columns:
            output = self.columns[name]
            if output.element is None:
                built[name] = converted(*output.parts) if output.parts else part(*output.keys)
            elif output.parts:
                labels, parts = [p.name for p in output.parts], list(map(converted, output.parts))
                built[name] = tight_stack(name, parts, labels, output.element)
            elif output.plain:  # nothing to cast or rename, which a wide stack would feel
                built[name] = pl.DataFrame([given[key] for key in output.keys]).to_struct()
            else:
                parts = [part(key) for key in output.keys]
                built[name] = loose_stack(name, parts, output.metadata.stacked, output.element)
        return frame_of(built, inputs.height)

    def _picked(self, expr: pl.Expr) -> list[tuple[str, str]] | None:
        """(output name, input name) pairs, if the expression computes nothing."""
        bare = expr if expr.meta.is_column() else _unaliased(expr)
        if bare.meta.is_column():
            source = bare.meta.output_name()
            if source not in self._input:
                raise missing_column(f"there is no column {source!r}", self._input)
            return [(source if bare is expr else expr.meta.output_name(), source)]
        if expr.meta.is_column_selection():
            return [(name, name) for name in resolve(expr, self._input)]
        return None

    def _made_from(self, index: str, expr: pl.Expr, parts: list[tuple[str, str]]) -> list[str]:
        """The keys of the parts that exist only because a selector took in this column."""
        others = outputs_without(index, expr, self._input)
        if others is None or len(others) == len(parts):
            return []
        remaining = set(others)
        return [key for name, key in parts if name not in remaining]

    def _part(self, name: str, key: str, asked: AsTensor | None) -> _Part:
        is_computed = key in self.evaluator.outputs
        dtype = self.evaluator.outputs[key] if is_computed else self._input[key]
        if asked is None:
            return _Part(name, key, dtype)
        read = self.evaluator.inputs([key]) if is_computed else [key]
        recorded = self._input_metadata.get(key, _NO_METADATA).shape
        convert = conversion(read[0] if len(read) == 1 else name, dtype, asked.shape, recorded)
        return _Part(name, key, dtype if convert is None else convert.dtype, convert)

    def _column(self, term: Term, part: _Part, from_index: _IndexKinds) -> Output:
        given = _NO_METADATA if part.convert else self._input_metadata.get(part.key, _NO_METADATA)
        if term.arrow:
            given = replace(given, arrow=True, tensor=False)
        elif term.parts()[0][1] is not None:
            given = replace(given, arrow=False, tensor=has_nested_items(part.dtype))
        # An index that is asked for by name becomes an ordinary column.
        metadata = replace(given, pandas_index=from_index.get(part.key))
        return Output((part.key,), part.dtype, metadata, parts=(part,) if part.convert else ())

    def _stack(self, term: Term, parts: list[_Part]) -> tuple[str, Output]:
        names, keys = tuple(part.name for part in parts), tuple(part.key for part in parts)
        name = term.name if term.name is not None else names[0] if names else ""
        dtypes = [part.dtype for part in parts]
        inner = element_type(name, list(zip(names, dtypes, strict=True)), term.dtype)
        plain = len({k for k in keys if k not in self.evaluator.outputs}) == len(keys)
        plain = plain and set(dtypes) == {inner}
        plain = plain and all(keys) and "\0" not in "".join(keys)  # they become field names
        if has_arrays := any(isinstance(dtype, pl.Array) for dtype in dtypes):
            names = tuple(position for part in parts for position in self._positions(part))
        if not names:
            raise SchemaError(f"the stack {name!r} has only empty arrays. Leave it out.")
        dtype, metadata = pl.Array(inner, len(names)), ColumnMetadata(term.arrow, names)
        return name, Output(keys, dtype, metadata, inner, plain, (*parts,) if has_arrays else ())

    def _positions(self, part: _Part) -> Sequence[str]:
        stacked = self._input_metadata.get(part.key, _NO_METADATA).stacked
        return position_names(part.name, part.dtype, stacked)

    def _add(self, term: Term, parts: list[_Part], from_index: _IndexKinds) -> None:
        if term.stacked:
            added = [self._stack(term, _check_indexes(parts, from_index))]
        else:
            added = [(part.name, self._column(term, part, from_index)) for part in parts]
        for name, output in added:
            if name in self.columns:
                raise duplicate_output(name)
            self.columns[name] = output


def _check_indexes(parts: list[_Part], kinds: _IndexKinds) -> list[_Part]:
    """Leave a range index out of a stack, and warn if the stack holds a stored index."""
    for name in (part.name for part in parts if kinds.get(part.key) == "stored"):
        warnings.warn(
            f"a selector puts {name!r} into a stack, but it is a pandas index and probably not a "
            f"feature. Leave it out with pl.exclude({name!r}, ...), or name it to keep it. For a "
            "pandas DataFrame, use tl.from_pandas, which leaves the index out.",
            stacklevel=2,
        )
    return [part for part in parts if kinds.get(part.key) != "range"]


def _unaliased(expr: pl.Expr) -> pl.Expr:
    """`expr` without an outermost `.alias()`."""
    name = expr.meta.output_name(raise_if_undetermined=False)
    inputs = expr.meta.pop()
    if name is not None and len(inputs) == 1 and expr.meta.eq(inputs[0].alias(name)):
        return inputs[0]
    return expr


def _broadcast(values: pl.Series, height: int) -> pl.Series:
    if len(values) == height:
        return values
    if len(values) == 1:
        return values.new_from_index(0, height)
    raise pl.exceptions.ShapeError(f"it gave {len(values):,} values for {height:,} rows")
