"""Extend a fitted vocabulary with the values of another table."""

from __future__ import annotations

from dataclasses import dataclass

import polars as pl

from tabload.dataset import TableDataset
from tabload.errors import SchemaError, StateError
from tabload.features.categorical import Vocabulary
from tabload.features.codes import Lookup, key_type
from tabload.features.elements import with_elements
from tabload.features.encoder import Encoder
from tabload.features.feature import Inputs, parse
from tabload.features.fitted import Fitted
from tabload.features.learning import Reading, unsuitable


class Extension:
    """One vocabulary's inputs, resolved against a new table, and a learner for each column."""

    def __init__(
        self,
        name: str,
        feature: Vocabulary,
        data: TableDataset | pl.DataFrame,
        inputs: Inputs | None,
    ) -> None:
        self._feature, training = feature, feature._fitted().training
        if inputs is not None:
            sources = parse([inputs])
        elif feature._inputs is not None:
            sources = feature._inputs
        else:
            raise StateError(
                f"{name!r} was fitted on expressions for {training.computed}, and saved features "
                "hold no code. Pass the same inputs again: "
                f".extend(dataset, inputs={{{name!r}: [...]}})."
            )
        # Read the table as applying the feature would, with the same casts and warnings, so that
        # the values which are counted are those which will be looked up.
        lookups = feature._encoders(Lookup)
        keys: dict[str, Encoder] = {column: _Keys(lookup) for column, lookup in lookups.items()}
        exprs = Fitted(keys, training, feature._shared).exprs(sources)
        try:
            if isinstance(data, pl.DataFrame):
                found = data.lazy().select(exprs).collect_schema()
            else:
                found = data.select(*exprs).schema
        except pl.exceptions.PolarsError as error:
            raise unsuitable(name, error, data.schema) from error
        if set(found) != set(keys):
            raise SchemaError(
                f"the inputs of {name!r} give the columns {list(found)}, but it was fitted on "
                f"{list(keys)}. Give one input for each, named with .alias()."
            )
        columns = {column: found[column] for column in keys}
        self.reading = Reading(exprs, feature._for_each(columns, feature._extender))

    def finish(self) -> Vocabulary:
        # What it was fitted on stays, since the old codes depend on it, and so do cache keys.
        old = self._feature
        return old._fitted_copy(self.reading.finish(), old._fitted().training, old._inputs)


@dataclass(frozen=True)
class _Keys(Encoder):
    """Gives the values that `lookup` would be asked for."""

    lookup: Lookup

    def expr(self, source: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        self.lookup.check(name := source.meta.output_name(), dtype)
        return source.cast(with_elements(dtype, key_type(name, dtype)))
