"""Fit several features in one pass, and keep them together."""

from __future__ import annotations

import itertools
import os
import warnings
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from tabload.dataset import TableDataset
from tabload.errors import SchemaError, StateError
from tabload.features import saved
from tabload.features.encoder import Learner
from tabload.features.expressions import expand
from tabload.features.feature import Feature
from tabload.features.training import TrainingInputs
from tabload.io import FrameSource
from tabload.io.threads import parallel_map
from tabload.machine import rank_cores
from tabload.plan.expressions import column, missing_column
from tabload.plan.scanner import map_in_order


# The values are `Any` because each kind of feature reports different things.
class Features(Mapping[str, Any]):
    """Fitted features by name: what `Features.fit` and `Features.load` return."""

    def __init__(self, features: Mapping[str, Feature]) -> None:
        self._features = dict(features)

    @classmethod
    def fit(cls, data: TableDataset | pl.DataFrame, /, **features: Feature) -> Features:
        """Fitted copies of `features`, learned together in one streaming pass over `data`."""
        if not isinstance(data, TableDataset | pl.DataFrame):
            raise TypeError(
                f"features are fitted on a TableDataset or a polars DataFrame, not a "
                f"{type(data).__name__}. Wrap it with tl.from_polars or tl.from_arrow."
            )
        schema = data.schema
        fits = {name: _Fit(name, feature, data, schema) for name, feature in features.items()}
        # Features may read the same column, so each one's columns get its number as a prefix.
        reading = [fit for fit in fits.values() if fit.feature._reads_rows]
        wanted = [e.name.prefix(f"{i}:") for i, fit in enumerate(reading) for e, _ in fit.inputs]
        if wanted:
            _learn(data.select(*wanted), reading)
        return cls({name: fit.finish() for name, fit in fits.items()})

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
            columns = _types(data, feature._inputs, name)
        except pl.exceptions.PolarsError as error:
            problem = f"in {name!r}, an input does not suit the table: {str(error).splitlines()[0]}"
            raise missing_column(problem.split("; valid")[0], schema) from error
        self.training = TrainingInputs.of(self.inputs, schema, columns)
        if feature._shared:
            self.learners = dict.fromkeys(columns, feature._learner(columns))
        else:
            self.learners = {key: feature._learner({key: dtype}) for key, dtype in columns.items()}

    def finish(self) -> Feature:
        # The columns of a shared feature have one learner, which must finish only once.
        distinct = list(dict.fromkeys(self.learners.values()))
        finished = parallel_map(lambda learner: learner.finish(), distinct, rank_cores())
        done = dict(zip(distinct, finished, strict=True))
        encoders = {name: done[learner] for name, learner in self.learners.items()}
        inputs: list[pl.Expr] = []
        for source, outputs in self.inputs:
            inputs += map(column, outputs) if source.meta.is_column_selection() else [source]
        return self.feature._fitted_copy(encoders, self.training, inputs)


def _learn(data: TableDataset | pl.DataFrame, fits: list[_Fit]) -> None:
    table = FrameSource(data) if isinstance(data, pl.DataFrame) else data._table
    columns = table.schema.names()
    learners = [fits[int(n)].learners[name] for n, name in (c.split(":", 1) for c in columns)]
    turns = itertools.count()

    def scan(frame: pl.DataFrame) -> list[tuple[Learner, Any]]:
        # Threads begin at different columns, so that they seldom want the same learner.
        work = deque(zip(learners, frame.get_columns(), strict=True))
        work.rotate(int(next(turns) * 0.618 * len(work)))
        return [(learner, learner.scan(values)) for learner, values in work]

    for scanned in map_in_order(table, columns, scan):
        for learner, result in scanned:
            learner.update(result)


def _types(data: TableDataset | pl.DataFrame, inputs: list[pl.Expr], name: str) -> pl.Schema:
    """The schema that a feature's inputs give. Warns if a selector took in a pandas index."""
    if isinstance(data, pl.DataFrame):
        return data.lazy().select(inputs).collect_schema()
    chosen = data.select(*inputs)
    for index in (key for key, known in chosen._table.metadata.items() if known.pandas_index):
        warnings.warn(
            f"in {name!r}, a selector matches {index!r}, which is a pandas index and probably "
            f"not a feature. Leave it out with pl.exclude({index!r}, ...), or name it.",
            stacklevel=4,
        )
    return chosen.schema
