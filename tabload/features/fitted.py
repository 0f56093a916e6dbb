"""A fitted feature: matches new inputs to the fitted ones, and encodes them as in training."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import cast

import polars as pl
import polars.selectors as cs

from tabload.errors import SchemaError
from tabload.features.casts import (
    Callback,
    Typed,
    cast_and_encode,
    compute_and_encode,
    compute_and_encode_once,
)
from tabload.features.dtypes import family
from tabload.features.encoder import Encoder
from tabload.features.expressions import (
    PLAIN,
    Formula,
    expand,
    follows_table_order,
    formula_of,
    is_cast_column,
    needs_schema,
)
from tabload.features.training import TrainingInputs
from tabload.internals.polars import pipe_one, pipe_with_dtype
from tabload.plan.expressions import column, is_row_wise, is_unseeded
from tabload.plan.tensors import innermost


class Fitted:
    """An encoder for each column, and what those columns were in training."""

    def __init__(
        self, encoders: dict[str, Encoder], training: TrainingInputs, shared: bool
    ) -> None:
        self.encoders, self.training, self._shared = encoders, training, shared
        self._by_name = not shared and len(encoders) > 1
        self._has_steps = any(formula.digest != PLAIN for formula in training.formulas.values())
        # The type of a shared feature's values, if all its columns were of one family.
        families = {family(dtype): dtype for dtype in map(innermost, training.types.values())}
        self._shared_type = next(iter(families.values())) if len(families) == 1 else None

    def exprs(self, sources: Sequence[pl.Expr]) -> list[pl.Expr]:
        """As a rule, one expression for each source."""
        encoded = []
        names: list[str] = []
        for source in sources:
            if (outputs := self._expand_as_in_training(source)) is not None:
                encoded += self._encode_together(outputs)
                names += outputs
            elif follows_table_order(source):
                # A struct shows the callback all the outputs at once. Its first field is
                # padding, since the selector may match nothing and a struct cannot be empty.
                struct = pl.struct(pl.lit(0).alias("tabload:padding"), source)
                reorder = Callback(Fitted._encode_in_fitted_order, self, source, len(sources) == 1)
                encoded.append(pipe_with_dtype([struct], reorder))
            else:
                encoded.append(pipe_one(source, Callback(Fitted._encode, self)))
        fitted = list(self.encoders)
        if self._has_steps and names != fitted and sorted(names) == sorted(fitted):
            _warn(f"the inputs come in the order {names}, but were fitted as {fitted}.")
        return encoded

    def _encode(self, expr: pl.Expr, _: pl.DataType | None = None) -> pl.Expr:
        """Apply the feature to an expression with one output and no selectors."""
        name, given, training = expr.meta.output_name(), formula_of(expr), self.training
        known = name in self.encoders
        if not known and self._by_name:
            raise SchemaError(
                f"the feature was not fitted on a column {name!r}, but on {list(self.encoders)}. "
                "Leave that column out, or give it one of these names with .alias()."
            )
        like = name if known else self._most_similar(given)
        fitted = training.formulas[like]
        same = training.same_steps(fitted, given)
        if _is_skewed(expr, given, fitted, same=same, known=known):
            was = "the plain column" if fitted.digest == PLAIN else fitted.text
            _warn(f"{name!r} is given as {given.text}, but the feature was fitted on {was}.")
        trained = training.types.get(like) if known or not self._shared else self._shared_type
        encode = Callback(cast_and_encode, self.encoders[like], trained)
        if not same or given.digest == PLAIN or not given.reads:
            return pipe_one(expr, encode)
        types = [training.table[n] for n in fitted.reads]
        how = compute_and_encode_once if self.encoders[like].refuses_values else compute_and_encode
        compute = Callback(how, expr, types, encode)
        return pipe_with_dtype([column(n) for n in given.reads], compute).alias(name)

    def _expand_as_in_training(self, source: pl.Expr) -> dict[str, pl.Expr] | None:
        """The outputs of `source`, or None if it is a selector that was not fitted on."""
        if not needs_schema(source):
            return expand(source, {})
        try:
            outputs = expand(source, self.training.table)
        except (pl.exceptions.PolarsError, SchemaError):
            return None
        for names in self.training.matches:
            if outputs.keys() == set(names):
                return {n: outputs[n] for n in names} if follows_table_order(source) else outputs
        return None

    def _encode_together(self, outputs: dict[str, pl.Expr]) -> list[pl.Expr]:
        """Encode a selector's outputs as one expression where possible, as the selector was one."""
        encoded = [self._encode(expr) for expr in outputs.values()]
        first = next(iter(outputs.values()))
        # Inside a callback, tabload could not see that an expression needs the whole table.
        shown = [first] if self._needs_whole_table(first) else []
        if len(outputs) == 1:
            replace = Callback(_replace, {next(iter(outputs)): encoded[0]})
            return [pipe_with_dtype(shown, replace)] if shown else encoded
        # Build a selector in which each output takes the place of a column that only it reads.
        reads = [dict.fromkeys(expr.meta.root_names()) for expr in outputs.values()]
        readers = Counter(name for names in reads for name in names)
        places = [next((n for n in names if readers[n] == 1), None) for names in reads]
        if None in places:  # as for the fields of one struct
            places = list(outputs) if outputs.keys() <= readers.keys() else []
        if not places:
            return encoded
        names = cast(list[str], places)
        replace = Callback(_replace, dict(zip(names, encoded, strict=True)))
        return [pipe_with_dtype([cs.by_name(names).as_expr(), *shown], replace)]

    def _encode_in_fitted_order(self, source: pl.Expr, alone: bool, inputs: Typed) -> pl.Expr:
        """Encode a selector whose outputs are the fields of the struct in `inputs`."""
        ((struct, dtype),) = inputs
        outputs = {expr.meta.output_name(): expr for expr in struct.meta.pop()}
        names = [field.name for field in cast(pl.Struct, dtype).fields[1:]]
        # Unknown names first, so that their error comes before any warning about the others.
        unknown_first = sorted(names, key=lambda name: name in self.encoders)
        encoded = {name: self._encode(outputs[name]) for name in unknown_first}
        # A selector that is given alone is taken to stand for all the fitted columns.
        expects_all = alone and (self._has_steps or self._by_name)
        fitted = [name for name in self.encoders if name in encoded]
        if expects_all and fitted and (odd := sorted(encoded.keys() ^ self.encoders.keys())):
            _warn(f"the columns that the input matches differ from the fitted ones in {odd}.")
        places = [name for name in names if name in self.encoders]
        moved = {place: encoded[name] for place, name in zip(places, fitted, strict=True)}
        return pipe_with_dtype([source], Callback(_replace, encoded | moved))

    def _needs_whole_table(self, expr: pl.Expr) -> bool:
        if expr.meta.is_column():
            return False
        reads = set(expr.meta.root_names())
        if not reads <= self.training.table.keys():
            return is_unseeded(expr)
        schema = pl.Schema({name: self.training.table[name] for name in reads})
        try:
            return is_unseeded(expr) or not is_row_wise(expr, schema)
        except pl.exceptions.PolarsError:  # it is for columns of other types
            return True

    def _most_similar(self, given: Formula) -> str:
        """The first fitted column that was computed by the same steps, or else the first of all."""
        formulas = self.training.formulas
        alike = (name for name in formulas if self.training.same_steps(formulas[name], given))
        return next(alike, next(iter(formulas)))


def _replace(exprs: dict[str, pl.Expr], inputs: Typed) -> pl.Expr:
    """A `pipe_with_dtype` callback that puts an expression in the place of each column."""
    return exprs[inputs[0][0].meta.output_name()]


def _is_skewed(expr: pl.Expr, given: Formula, fitted: Formula, *, same: bool, known: bool) -> bool:
    """Whether an input is computed in another way than in training."""
    if not fitted.digest:  # all that is known is that it was computed
        return known and expr.meta.is_column()
    overlap = set(given.reads) & set(fitted.reads)
    if fitted.digest == PLAIN:  # it may well be derived from other columns
        return not same and bool(overlap) and not is_cast_column(expr)
    if not same or given.reads == fitted.reads:
        return not same
    return set(given.reads) == set(fitted.reads) or (known and bool(overlap))


def _warn(problem: str) -> None:
    warnings.warn(
        f"{problem} The model may get other values than in training. Pass the inputs that the "
        "feature was fitted on, or fit it again.",
        stacklevel=2,
    )
