"""Telling what an expression does, and computing it from only the columns that it reads."""

import pickle
import threading
import types

import polars as pl
import polars.selectors as cs
import pytest
from plain import output
from polars.testing import assert_frame_equal
from warm import Program

import tabload as tl
from tabload.errors import StepError
from tabload.features.expressions import formula_of
from tabload.plan.expressions import is_length_preserving, is_row_wise, is_unseeded, may_reorder

FRAME = pl.DataFrame(
    {"n": [3.5, 1.5, 2.5], "a": [3, 1, 2], "s": [*"xyx"], "l": [[1, 2], [3], [4]]}
).with_columns(c=pl.col("s").cast(pl.Categorical))
A = pl.col("a")
LOCK = threading.Lock()


def through_python(name):
    """The column, through a function that cannot be pickled."""
    dtype = FRAME.schema[name]
    return pl.col(name).map_batches(lambda s: (s, LOCK)[0], dtype, is_elementwise=True)


@pytest.mark.parametrize("col", [pl.col, through_python])
@pytest.mark.parametrize(
    ("build", "traits"),
    [
        (lambda col: col("a").fill_null(0).cast(pl.Int8).hash(), "row-wise"),
        (lambda col: col("l").list.eval(pl.element() + 1), "row-wise"),
        (lambda col: col("a").cum_sum(), ""),
        (lambda col: col("a").rank(), ""),
        (lambda col: col("a").sum().over("s"), ""),
        (lambda col: col("a").over("s", mapping_strategy="explode"), "reorders"),
        (lambda col: col("a").sort_by("s") + 1, "reorders"),
        (lambda col: col("a").reverse().alias("b"), "reorders"),
        (lambda col: col("a").shift(1, fill_value=0), "reorders"),
        (lambda col: col("a").bottom_k_by("s", 3), "reorders"),
        (lambda col: col("a").shuffle(seed=1), "reorders"),
        (lambda col: col("a").shuffle(), "reorders unseeded"),
        (lambda col: col("a").sample(fraction=1.0, shuffle=True, seed=1), "reorders"),
        (lambda col: col("a").sample(3, with_replacement=True) * 2, "reorders unseeded"),
        (lambda col: col("a").rank("random", descending=True), "reorders unseeded"),
        (lambda col: col("l").list.sample(1, seed=1), ""),
        (lambda col: col("l").list.sample(fraction=0.5, shuffle=False), "unseeded"),
        (lambda col: col("s").cast(pl.Categorical).to_physical(), ""),
        (lambda col: col("c").to_physical(), ""),
        (lambda col: col("c").cat.physical(), ""),
        (lambda col: col("a") + cs.categorical().to_physical(), ""),
    ],
)
def test_classification(col, build, traits):
    expr = build(col)
    found = is_row_wise(expr, FRAME.schema), may_reorder(expr), is_unseeded(expr)
    assert found == tuple(trait in traits for trait in ("row-wise", "reorders", "unseeded"))


def test_the_codes_of_a_functions_categories_need_the_whole_table():
    made = pl.col("s").map_batches(lambda s: s, pl.Categorical, is_elementwise=True)
    assert not is_row_wise(made.to_physical(), FRAME.schema)


@pytest.mark.parametrize("word", ["Sample", "Random", "Categorical", "Sort", "seed", ".shuffle()"])
def test_the_users_text_is_not_taken_for_an_operation(word):
    schema = pl.Schema({word: pl.String, "t": pl.Struct({word: pl.Int8})})
    called = pl.col(word).map_batches(lambda s: s, pl.String, is_elementwise=True)
    for expr in (
        (pl.col(word) + word).alias(word),
        cs.by_name(word).str.contains(word).name.prefix(word),
        pl.col("t").struct.field(word),
        pl.col(word).cast(pl.Enum([word])),
        pl.lit({word: 1, "seed": None}),
        called.str.strip_chars(word),
        pl.concat_str(called, pl.lit(word)),
    ):
        assert is_row_wise(expr, schema)
        assert not may_reorder(expr)
        assert not is_unseeded(expr)


def test_an_operation_is_found_a_thousand_levels_down():
    def deep(first):
        return sum([A] * 1000, first)

    assert is_row_wise(deep(A), FRAME.schema)
    assert not is_unseeded(deep(A.shuffle(seed=1)))
    assert is_unseeded(deep(A.shuffle()))


def test_the_saved_digest_of_a_deep_expression_does_not_change():
    deep = sum((pl.col(f"c{i}") for i in range(1000)), pl.lit(1.5))
    assert formula_of(deep).digest == "fc7f4da7a6969a805f526c1778df4967"


def test_is_length_preserving():
    exprs = [A.sort(), cs.numeric() + 1, A.unique(), cs.numeric().sum()]
    assert [is_length_preserving(e, FRAME.schema) for e in exprs] == [True, True, False, False]


def test_planning_neither_pickles_a_function_nor_replaces_pickle(tmp_path):
    touched = []

    class Watched(types.ModuleType):
        def __setattr__(self, name, value):
            touched.append(name)
            super().__setattr__(name, value)

    class Function:
        def __call__(self, values):
            return values * 2

        def __reduce__(self):
            touched.append("function")
            raise TypeError("not this one")

    pickle.__class__ = Watched
    try:
        doubled = A.map_batches(Function(), pl.Int64, is_elementwise=True)
        rows = tl.from_polars(FRAME).filter(doubled > 2).select(doubled.fill_null(0))
        assert rows.cache()[:]["a"].tolist() == [6, 4]
        with pytest.raises(StepError, match="is random"):
            rows.select(doubled.shuffle())
        assert len(tl.from_polars(FRAME).select(A + 1).cache(tmp_path)) == 3
    finally:
        pickle.__class__ = types.ModuleType
    assert touched == ["__class__"]  # by this test itself


@pytest.mark.parametrize(
    "expr",
    [
        A.cast(pl.dtype_of("n")),
        (A.cast(pl.dtype_of(pl.first())) + 1).cast(pl.String),
        A.map_elements(lambda value: divmod(value, 2)[0] + 0.5, pl.dtype_of(pl.first())),
        A.map_elements(lambda value: divmod(value, 2)[0] + 0.5, pl.dtype_of("n")),
        A.pipe_with_dtype(lambda *_: pl.sum_horizontal(cs.numeric())),
        A.pipe_with_dtype(lambda *_: cs.float().cum_sum()),
        (1 + A).name.keep(),
        pl.len() + pl.row_index(),
    ],
)
def test_an_expression_sees_the_columns_that_it_does_not_name(expr):
    chosen = tl.from_polars(FRAME).select(expr)
    assert_frame_equal(chosen.to_polars(), FRAME.select(expr))


def test_a_polars_with_other_names_gives_a_warning_and_right_values():
    script = """
import warnings, polars as pl, tabload as tl
pl.Expr.reverse = lambda self: self.cum_sum()  # as if its node had been renamed
frame = pl.DataFrame({"a": [[1, 2, 3]] * 50})
expr = pl.col("a").list.sample(1, seed=1).list.first()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        batches = tl.DataLoader(tl.from_polars(frame).select(expr), 7, num_workers=0)
        assert [v for b in batches for v in b["a"].tolist()] == frame.select(expr)["a"].to_list()
print(*(warning.message for warning in caught))
"""
    printed = output(Program(script))
    assert printed.count("cannot read the expressions") == 1
    assert "(Reverse)" in printed
