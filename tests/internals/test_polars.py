"""What tabload relies on in polars' private and unstable calls. Run after each polars upgrade."""

import os
import pickle
import subprocess
import sys
import threading

import msgpack
import polars as pl
import pyarrow as pa
import pytest

from tabload.internals import polars as internals

A = pl.col("a")
SCHEMA = {"a": pl.Int64(), "b": pl.String(), "c": pl.Int64()}


class Counted:
    """A function that counts how often it is pickled."""

    pickled = 0

    def __call__(self, value, *_):
        return value

    def __reduce__(self):
        self.pickled += 1
        return Counted, ()


def test_as_subclass_keeps_the_expression():
    class Mine(pl.Expr):
        pass

    converted = internals.as_subclass(A + 1, Mine)
    assert type(converted) is Mine
    assert pl.DataFrame({"a": [1]}).select(converted).item() == 2


@pytest.mark.parametrize(
    ("expr", "answers"),
    [
        (A + 1, (True, True, False)),
        (A.cum_sum(), (False, True, False)),
        (A.drop_nulls(), (True, False, False)),
        (A.sum(), (False, False, True)),
    ],
)
def test_questions_about_rows(expr, answers):
    questions = internals.is_row_separable, internals.is_length_preserving, internals.is_scalar
    assert tuple(ask(expr, SCHEMA) for ask in questions) == answers


def test_piping_expands_selectors_once_and_in_order():
    seen = []

    def keep(expr, dtype):
        seen.append((expr.meta.root_names(), dtype))
        return expr

    frame, doubled = internals.planning_frame(SCHEMA), pl.col(pl.Int64) * 2.0
    for piped in (
        internals.pipe_one(doubled, keep),
        internals.pipe_with_dtype([doubled], lambda inputs: keep(*inputs[0])),
    ):
        seen.clear()
        assert frame.select(piped).collect_schema() == {"a": pl.Float64, "c": pl.Float64}
        assert seen == [(["a"], pl.Float64), (["c"], pl.Float64)]


def test_a_planning_frame_keeps_every_type():
    types = [pl.Enum(["x"]), pl.Categorical(), pl.Object(), pl.Array(pl.Int128, 2), pl.Null()]
    schema = dict(zip(["*", "^a$", "", "\0", "e"], types, strict=True))
    assert internals.planning_frame(schema).collect_schema() == schema


def test_collect_batches_gives_the_rows_in_order():
    frame = pl.DataFrame({"a": range(300_000)})
    assert pl.concat(internals.collect_batches(frame.lazy())).equals(frame)


def test_the_newest_arrow_has_string_views():
    table = internals.to_newest_arrow(pl.DataFrame({"b": ["x"]}))
    assert table.equals(pa.table({"b": pa.array(["x"], pa.string_view())}))


def test_to_extension():
    dtype = pl.Extension("tabload.test", pl.Int8())
    series = internals.to_extension(pl.Series([1, 2]), dtype)
    assert (series.dtype, series.ext.storage().to_list()) == (dtype, [1, 2])


def test_a_thread_limit_can_be_set_after_importing_tabload():
    script = (
        "import os, polars, tabload.internals.polars as internals\n"
        "os.environ['POLARS_MAX_THREADS'] = '1'\n"
        "internals.reload_env_vars()\n"
        "print(polars.thread_pool_size())"
    )
    env = os.environ | {"POLARS_MAX_THREADS": "3"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env).strip() == b"1"


def test_serialize_gives_messagepack():
    blob, whole = internals.serialize(A.alias("b"))
    assert whole
    assert msgpack.unpackb(blob) == {"Alias": [{"Column": "a"}, "b"]}
    query = pl.LazyFrame({"a": [1]})
    assert internals.serialize(query) == (query.serialize(), True)


@pytest.mark.parametrize(
    "build",
    [
        A.map_batches,
        A.map_elements,
        A.name.map,
        A.pipe_with_dtype,
        lambda function: pl.fold(0, function, ["a"]),
        lambda function: A.list.eval(pl.element().map_batches(function)),
        lambda function: pl.LazyFrame({"a": [1]}).map_batches(function),
    ],
)
def test_functions_are_found_without_being_pickled(build):
    function, dumps = Counted(), pickle.dumps
    assert not internals.serialize(build(function))[1]
    blob, objects = internals.extract_functions(build(function), marked=True)
    assert len(objects) == 1
    assert internals.MARK % 0 in blob
    assert (function.pickled, pickle.dumps) == (0, dumps)


def test_other_threads_pickle_as_usual_while_functions_are_extracted():
    expr, results = A.map_batches(abs), set()
    worker = threading.Thread(
        target=lambda: [internals.extract_functions(expr) for _ in range(2000)]
    )
    worker.start()
    while worker.is_alive() or not results:
        results.add(pickle.dumps(1))
    assert results == {pickle.dumps(1)}


def test_a_callback_is_found_under_polars_wrappers():
    def callback(*arguments):
        return pl.col("a")

    for expr in (
        internals.pipe_one(pl.col("a"), callback),
        internals.pipe_with_dtype([], callback),
    ):
        assert [*map(internals.unwrapped, internals.extract_functions(expr)[1])] == [callback]


def test_a_query_tells_the_files_that_it_has_listed(tmp_path):
    (first := tmp_path / "1.csv").write_text("a,b\n1,x\n")
    query = pl.scan_csv(tmp_path).select("a")
    query.collect_schema()
    (tmp_path / "2.csv").write_text("a,b\n2,y\n")
    assert internals.file_scans(query) == [("csv", [str(first)], {"a": pl.Int64, "b": pl.String})]
    assert query.collect().height == 1
    assert internals.file_scans(pl.LazyFrame({"a": [1]})) == []
    assert internals.file_scans(pl.scan_csv(b"a\n1\n")) is None
