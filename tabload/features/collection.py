"""Fit several features in one pass, and keep them together."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import polars as pl

from tabload.dataset import TableDataset
from tabload.errors import SchemaError, StateError
from tabload.features import saved
from tabload.features.categorical import Vocabulary
from tabload.features.expressions import expand, needs_schema
from tabload.features.extension import Extension
from tabload.features.feature import Feature, Inputs
from tabload.features.labels import Labels
from tabload.features.learning import Reading, learn, unsuitable
from tabload.features.training import TrainingInputs
from tabload.plan.expressions import column
from tabload.remedies import how_to_open, type_name


# The values are `Any` because each kind of feature reports different things.
class Features(Mapping[str, Any]):
    """Fitted features by name, as a read-only mapping. Make them with `fit`, or `load` them.

    Args:
        features: Features that are fitted already, by name. Use it to combine those of two fits.

    Examples:
        >>> frame = pl.DataFrame({"x": [1, 5]})
        >>> features = tl.features.Features.fit(frame, dense=tl.features.Standardize("x"))
        >>> list(features), features["dense"].means
        (['dense'], {'x': 3.0})
    """

    def __init__(self, features: Mapping[str, Feature]) -> None:
        self._features = dict(features)

    @classmethod
    def fit(cls, data: TableDataset | pl.DataFrame, /, **features: Feature) -> Features:
        """Learn every feature in one streaming pass, and return fitted copies.

        The result does not depend on row groups or threads. A long fit shows its progress at a
        terminal or in a notebook.

        Args:
            data: The training rows, as a `TableDataset` or a polars DataFrame.
            **features: The features to fit, under names of your choice.

        Examples:
            >>> from tabload.features import Features, Labels, Standardize
            >>> flights = tl.scan_parquet("data/flights").head(1000)
            >>> features = Features.fit(flights, x=Standardize("distance"), y=Labels("origin"))
            >>> features["y"].cardinalities
            {'origin': 3}
        """
        _check_table(data)
        schema = data.schema
        fits = {name: _Fit(name, feature, data, schema) for name, feature in features.items()}
        _warn_of_leaked_labels(fits)
        readings = [fit.reading for fit in fits.values() if fit.feature._reads_rows]
        learn(data, readings, "Fitting features")
        fitted = {name: fit.finish() for name, fit in fits.items()}
        for name, feature in fitted.items():
            for problem in feature._warnings():
                warnings.warn(f"in {name!r}, {problem}", stacklevel=2)
        return cls(fitted)

    def extend(
        self, dataset: TableDataset | pl.DataFrame, *, inputs: Mapping[str, Inputs] | None = None
    ) -> Features:
        """Return new `Features` in which every vocabulary keeps its codes and appends new values.

        Values that are seen `min_count` times in `dataset` are appended, the most frequent first
        and ties in order of value, until the vocabulary holds `max_size`. Counts add up, from the
        call in which a value entered. The other features, `Labels` among them, stay as they are,
        and these `Features` do not change.

        Args:
            dataset: The new rows, as a `TableDataset` or a polars DataFrame, which is read once.
                It needs every vocabulary's columns. Integers may be wider than in the first fit,
                but strings in the place of integers are an error.
            inputs: The expressions of each vocabulary that was fitted on expressions and then
                loaded, under its name.

        Examples:
            >>> item = tl.features.Vocabulary("item")
            >>> monday = tl.features.Features.fit(pl.DataFrame({"item": ["b"]}), f=item)
            >>> monday.extend(pl.DataFrame({"item": ["a"]}))["f"].values["item"].to_list()
            ['b', 'a']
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
        learn(dataset, [e.reading for e in extensions.values()], "Extending vocabularies")
        return type(self)(self._features | {name: e.finish() for name, e in extensions.items()})

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        filesystem: Any = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Features:
        """Read what `save` wrote. The file is plain data, and no code in it is ever run.

        Args:
            path: A local path or a URL.
            filesystem: A pyarrow or fsspec file system to read it through.
            storage_options: Settings for the URL's store, as for `scan_parquet`.

        Raises:
            StateError: The file is damaged, or is from a newer version.

        Examples:
            >>> frame = pl.DataFrame({"x": [1, 5]})
            >>> tl.features.Features.fit(frame, f=tl.features.Standardize("x")).save("scale.json")
            >>> tl.features.Features.load("scale.json")["f"].means
            {'x': 3.0}
        """
        return cls(saved.read(*saved.locate(path, filesystem, storage_options)))

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        filesystem: Any = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the features as versioned JSON, with integers exact. No reader sees a part of it.

        Args:
            path: A local path or a URL.
            filesystem: A pyarrow or fsspec file system to write it through.
            storage_options: Settings for the URL's store, as for `scan_parquet`.

        Examples:
            >>> frame = pl.DataFrame({"x": [1, 5]})
            >>> tl.features.Features.fit(frame, f=tl.features.Standardize("x")).save("scale.json")
        """
        saved.write(self._features, *saved.locate(path, filesystem, storage_options))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Features:
        """Make the features again from their `state_dict`.

        Args:
            state: What `state_dict` returned. It is neither changed nor kept.

        Raises:
            StateError: The state is damaged, or is from a newer version.

        Examples:
            >>> frame = pl.DataFrame({"x": [1, 5]})
            >>> state = tl.features.Features.fit(frame, f=tl.features.Standardize("x")).state_dict()
            >>> tl.features.Features.from_state_dict(state)["f"].means
            {'x': 3.0}
        """
        return cls(saved.from_state(state, "this state"))

    def state_dict(self) -> dict[str, Any]:
        """Return what `save` writes as plain data, to keep in a model's checkpoint.

        It survives JSON, and `torch.load` with `weights_only=True`.

        Examples:
            >>> frame = pl.DataFrame({"x": [1, 5]})
            >>> features = tl.features.Features.fit(frame, f=tl.features.Standardize("x"))
            >>> torch.save({"features": features.state_dict()}, "checkpoint.pt")
        """
        return saved.to_state(self._features)

    def exprs(self) -> list[pl.Expr]:
        """Return the expressions of every feature, for `select`, `with_columns` or `transform=`.

        Examples:
            >>> from tabload.features import Features, Labels, Standardize
            >>> frame = pl.DataFrame({"x": [1, 5], "y": ["no", "yes"]})
            >>> features = Features.fit(frame, x=Standardize("x"), y=Labels("y"))
            >>> frame.select(features.exprs()).rows()
            [(-1.0, 0), (1.0, 1)]
        """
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


def _warn_of_leaked_labels(fits: Mapping[str, _Fit]) -> None:
    """A selector such as `cs.string()` easily takes the target for an input."""
    labels = {name: fit for name, fit in fits.items() if isinstance(fit.feature, Labels)}
    targets = {key for fit in labels.values() for _, outputs in fit.inputs for key in outputs}
    for name in (name for name in fits if name not in labels):
        selected = (outputs for source, outputs in fits[name].inputs if needs_schema(source))
        for target in sorted(targets.intersection(chain.from_iterable(selected))):
            warnings.warn(
                f"in {name!r}, a selector matches {target!r}, which Labels has as the target, so "
                f"a model would see its answer. Leave it out with .exclude({target!r}).",
                stacklevel=3,
            )


def _check_table(data: object) -> None:
    if not isinstance(data, TableDataset | pl.DataFrame):
        call = how_to_open(data) or "tl.from_pandas, tl.from_arrow or tl.from_dict"
        raise TypeError(
            f"features learn from a TableDataset or a polars DataFrame, not {type_name(data)}. "
            f"Make a dataset of it with {call}."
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
