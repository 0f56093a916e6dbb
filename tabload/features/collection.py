"""Fit several features in one pass, and keep them together."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import polars as pl

from tabload.dataset import TableDataset
from tabload.errors import SchemaError, StateError
from tabload.features import saved
from tabload.features.categorical import Vocabulary
from tabload.features.expressions import expand
from tabload.features.extension import Extension
from tabload.features.feature import Feature
from tabload.features.learning import Reading, learn, unsuitable
from tabload.features.training import TrainingInputs
from tabload.plan.expressions import column


# The values are `Any` because each kind of feature reports different things.
class Features(Mapping[str, Any]):
    """Fitted features by name: what `fit`, `extend` and `load` return."""

    def __init__(self, features: Mapping[str, Feature]) -> None:
        self._features = dict(features)

    @classmethod
    def fit(cls, data: TableDataset | pl.DataFrame, /, **features: Feature) -> Features:
        """Fitted copies of `features`, learned together in one streaming pass over `data`."""
        _check_table(data)
        schema = data.schema
        fits = {name: _Fit(name, feature, data, schema) for name, feature in features.items()}
        learn(data, [fit.reading for fit in fits.values() if fit.feature._reads_rows])
        return cls({name: fit.finish() for name, fit in fits.items()})

    def extend(
        self,
        dataset: TableDataset | pl.DataFrame,
        *,
        inputs: Mapping[str, str | pl.Expr | Sequence[str | pl.Expr]] | None = None,
    ) -> Features:
        """New `Features` in which every vocabulary keeps its codes and appends new values.

        It reads `dataset` once. Values seen `min_count` times in it are appended, the most frequent
        first and ties in order of value, until the vocabulary holds `max_size`. Counts add up. The
        other features stay as they are, and these `Features` do not change.

        A vocabulary that was fitted on expressions and then loaded needs them again, in `inputs`
        under its name.
        """
        _check_table(dataset)
        if inputs is not None and not isinstance(inputs, Mapping):
            raise TypeError("inputs must be a dict from a vocabulary's name to its expressions.")
        given = inputs or {}
        vocabularies = {name: f for name, f in self._features.items() if isinstance(f, Vocabulary)}
        if unknown := [name for name in given if name not in vocabularies]:
            raise ValueError(
                f"inputs names {unknown}, but the vocabularies are {list(vocabularies)}. Use the "
                "names that were given to Features.fit."
            )
        extensions = {n: Extension(n, f, dataset, given.get(n)) for n, f in vocabularies.items()}
        learn(dataset, [extension.reading for extension in extensions.values()])
        return type(self)(self._features | {name: e.finish() for name, e in extensions.items()})

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        filesystem: Any = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Features:
        """Read what `save` wrote. The file is plain data, and no code in it is ever run."""
        return cls(saved.read(*saved.locate(path, filesystem, storage_options)))

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        filesystem: Any = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Write versioned JSON to a file or URL. A reader never sees a part of it."""
        saved.write(self._features, *saved.locate(path, filesystem, storage_options))

    def exprs(self) -> list[pl.Expr]:
        """The expressions of every feature, for `with_columns`."""
        names = Counter(name for feature in self._features.values() for name in feature.columns)
        if twice := sorted(name for name, count in names.items() if count > 1):
            raise SchemaError(
                f"several features give columns named {twice}. Take each feature's .exprs() and "
                "rename them, or fit on aliased inputs."
            )
        return [expr for feature in self._features.values() for expr in feature.exprs()]

    def __getitem__(self, name: str) -> Any:
        if name not in self._features:
            raise KeyError(f"no feature {name!r}; the fitted ones are {list(self._features)}")
        return self._features[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def __repr__(self) -> str:
        return f"Features({self._features})"


class _Fit:
    """One feature's inputs, resolved against a table, and a learner for each of their columns."""

    def __init__(
        self, name: str, feature: Feature, data: TableDataset | pl.DataFrame, schema: pl.Schema
    ) -> None:
        if not isinstance(feature, Feature):
            raise TypeError(f"{name}= must be a feature, like Standardize('a'), not {feature!r}.")
        if feature._inputs is None:
            raise StateError(f"{name!r} was loaded without its expressions. Declare it again.")
        self.feature = feature
        try:
            self.inputs = [(source, expand(source, schema)) for source in feature._inputs]
            if empty := [source for source, outputs in self.inputs if not outputs]:
                raise SchemaError(f"in {name!r}, {empty[0]} matches none of {list(schema)}.")
            names = Counter(key for _, outputs in self.inputs for key in outputs)
            if twice := [key for key, count in names.items() if count > 1]:
                raise SchemaError(f"{name!r} has several inputs named {twice}. Alias or drop some.")
            columns = _types(data, feature._inputs, name, feature._takes_stacks)
        except pl.exceptions.PolarsError as error:
            raise unsuitable(name, error, schema) from error
        self.training = TrainingInputs.of(self.inputs, schema, columns)
        self.reading = Reading(feature._inputs, feature._learners(columns))

    def finish(self) -> Feature:
        inputs: list[pl.Expr] = []
        for source, outputs in self.inputs:
            inputs += map(column, outputs) if source.meta.is_column_selection() else [source]
        return self.feature._fitted_copy(self.reading.finish(), self.training, inputs)


def _check_table(data: object) -> None:
    if not isinstance(data, TableDataset | pl.DataFrame):
        raise TypeError(
            f"features learn from a TableDataset or a polars DataFrame, not a "
            f"{type(data).__name__}. Wrap it with tl.from_polars or tl.from_arrow."
        )


def _types(
    data: TableDataset | pl.DataFrame, inputs: list[pl.Expr], name: str, takes_stacks: bool
) -> pl.Schema:
    """The schema that a feature's inputs give. Warns if a selector took in a pandas index."""
    if isinstance(data, pl.DataFrame):
        return data.lazy().select(inputs).collect_schema()
    chosen = data.select(*inputs)
    if not takes_stacks and (stack := next(iter(chosen.stacks), None)) is not None:
        raise SchemaError(
            f"in {name!r}, {stack!r} is a stack, whose columns would share one set of statistics. "
            f"Fit on {chosen.stacks[stack]} first, then stack them: tl.stack(feature.exprs())."
        )
    for index in (key for key, known in chosen._table.metadata.items() if known.pandas_index):
        warnings.warn(
            f"in {name!r}, a selector matches {index!r}, which is a pandas index and probably "
            f"not a feature. Leave it out with pl.exclude({index!r}, ...), or name it.",
            stacklevel=4,
        )
    return chosen.schema
