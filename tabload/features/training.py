"""What a feature was fitted on: the table's columns and types, and how each input was computed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from tabload.features import dtypes
from tabload.features.expressions import PLAIN, Formula, formula_of, needs_schema, steps_in

#: Each input of a feature, with an expression for each of its outputs, by name.
Expanded = list[tuple[pl.Expr, dict[str, pl.Expr]]]


@dataclass(frozen=True)
class TrainingInputs:
    """A file from the first release has only `computed`, and `formulas` guessed from it."""

    computed: list[str]  # the fitted columns that came from expressions, which are never saved
    formulas: dict[str, Formula]  # by fitted column
    types: dict[str, pl.DataType] = field(default_factory=dict)  # by fitted column
    table: dict[str, pl.DataType] = field(default_factory=dict)  # the training table's schema
    matches: list[list[str]] = field(default_factory=list)  # the columns that each selector gave
    polars: str = ""  # its version

    @classmethod
    def of(
        cls, inputs: Expanded, table: pl.Schema, types: Mapping[str, pl.DataType]
    ) -> TrainingInputs:
        computed, formulas, matches = list[str](), dict[str, Formula](), []
        for source, outputs in inputs:
            computed += [] if source.meta.is_column_selection() else outputs
            formulas |= {name: formula_of(expr) for name, expr in outputs.items()}
            matches += [list(outputs)] if needs_schema(source) else []
        read = {name for formula in formulas.values() for name in formula.reads}
        # A selector may depend on columns that it leaves out, but not on their categories.
        kept = {
            name: pl.Enum([]) if dtype == pl.Enum and name not in read else _as_loaded(dtype)
            for name, dtype in table.items()
            if matches or name in read
        }
        types = {name: _as_loaded(dtype) for name, dtype in types.items()}
        return cls(computed, formulas, types, kept, matches, pl.__version__)

    @classmethod
    def restore(cls, state: Any, names: Sequence[str], computed: list[str]) -> TrainingInputs:
        if state is None:
            plain = {name: Formula((name,), PLAIN, "") for name in names}
            return cls(computed, plain | dict.fromkeys(computed, Formula((), "", "an expression")))
        inputs = dict(zip(names, state["inputs"], strict=True))
        restored = cls(
            computed,
            {n: Formula(tuple(i["reads"]), i["digest"], i["text"]) for n, i in inputs.items()},
            {name: dtypes.from_text(described["type"]) for name, described in inputs.items()},
            {name: dtypes.from_text(text) for name, text in state["table"]},
            [list(names) for names in state["matches"]],
            state["polars"],
        )
        if any(name not in restored.table for f in restored.formulas.values() for name in f.reads):
            raise ValueError("an input reads a column whose type is not recorded")
        return restored

    def state(self) -> dict[str, Any] | None:
        if not self.types:
            return None
        return {
            "inputs": [
                f._asdict() | {"reads": list(f.reads), "type": str(self.types[name])}
                for name, f in self.formulas.items()
            ],
            # Pairs, since their order counts and a tool may sort the keys of an object.
            "table": [[name, str(dtype)] for name, dtype in self.table.items()],
            "matches": [list(names) for names in self.matches],
            "polars": self.polars,
        }

    def same_steps(self, fitted: Formula, given: Formula) -> bool:
        """Whether both do the same computation, though perhaps on different columns."""
        if fitted.digest == given.digest:
            return bool(fitted.digest)
        # Another version of polars may serialise the same expression differently.
        texts = {steps_in(formula.text) for formula in (fitted, given)}
        return self.polars != pl.__version__ and len(texts) == 1


def _as_loaded(dtype: pl.DataType) -> pl.DataType:
    """Equal types may pickle differently, and a cache's key must survive saving and loading."""
    loaded = dtypes.from_text(str(dtype))
    return loaded if loaded == dtype else dtype
