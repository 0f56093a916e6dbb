"""Long chains, many filters, and steps whose rows are larger than their input's."""

import inspect
import pickle
import shutil
import signal
import sys
from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
from effort import THOROUGH, examples, slow
from hypothesis import given
from hypothesis import strategies as st
from plain import ids, start

import tabload as tl
from tabload.plan.chunks import Operator
from tabload.plan.step import Step

ID, X = pl.col("id"), pl.col("x")
FRAME = pl.DataFrame({"id": range(3000), "x": np.arange(3000) * 7 % 101})

STEPS = {
    "add": lambda rows: rows.with_columns(X + 1),
    "centre": lambda rows: rows.with_columns(X - X.min()),
    "filter": lambda rows: rows.filter(X % 7 > 0),
    "filter by id": lambda rows: rows.filter(ID >= 450),
    "filter across rows": lambda rows: rows.filter(pl.col("x") < X.max()),
    "head": lambda rows: rows.head(-111),
    "sort": lambda rows: rows.sort("x", maintain_order=True),
    "function": lambda rows: (
        rows.map_batches(doubled, batch_size=700) if hasattr(rows, "cache") else doubled(rows)
    ),
    "unique": lambda rows: rows.select(
        pl.struct("id", "x").unique(maintain_order=True).struct.unnest()
    ),
    "cache": lambda rows: rows.cache() if hasattr(rows, "cache") else rows,
}


def doubled(frame):
    return frame.with_columns(X * 2 % 1009)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    path = tmp_path_factory.mktemp("plans") / "a.parquet"
    FRAME.write_parquet(path, row_group_size=400)
    return tl.scan_parquet(path)


@examples(12)
@given(st.lists(st.sampled_from(sorted(STEPS)), max_size=7))
def test_any_chain_gives_polars_rows_however_it_is_read(files, names):
    table, expected = files, FRAME
    for name in names:
        table, expected = STEPS[name](table), STEPS[name](expected)
    rows = [len(expected) - 1, 0, len(expected) // 2]
    assert table[rows]["x"].tolist() == expected["x"].gather(rows).to_list()
    assert table.to_polars().equals(expected)
    loader = tl.DataLoader(table, 500, "window", window_rows=900, num_workers=0)
    assert sorted(ids(loader)) == sorted(expected["id"])


@pytest.fixture
def frames_left():
    """Lowers the recursion limit, so that a short chain shows what a long one would."""
    before, left = sys.getrecursionlimit(), 1000 if THOROUGH else 150
    sys.setrecursionlimit(len(inspect.stack(0)) + left)
    yield left + 20  # the test may start from a shallower frame than this
    sys.setrecursionlimit(before)


@pytest.mark.parametrize(
    "cycle", [["add"], ["add", "function"], ["add", "cache", "sort"], ["sort"], ["unique"]]
)
def test_a_chain_may_be_longer_than_the_recursion_limit(cycle, frames_left):
    expected = FRAME.head(20)
    table = tl.from_polars(expected)
    for step in [STEPS[name] for name in cycle] * (frames_left // len(cycle) + 1):
        table, expected = step(table), step(expected)
    loader = tl.DataLoader(pickle.loads(pickle.dumps(table)), 20, num_workers=1)
    loader.load_state_dict(loader.state_dict())
    assert next(iter(loader))["x"].tolist() == expected["x"].to_list()


def test_many_filters_are_counted_in_one_scan(files):
    seen = []
    table = files.map_batches(lambda frame: seen.append(frame.height) or frame)
    for i in range(1000):
        table = table.filter(pl.col("id") != 2 * i)
    assert len(table) == 2000
    assert sum(seen) == 1024 + len(FRAME)  # the sample that gives the schema, then the rows
    assert table[:3]["id"].tolist() == [1, 3, 5]


@pytest.mark.parametrize("read", [tl.TableDataset.to_polars, lambda table: table[:]])
def test_batch_size_bounds_every_call(files, read):
    seen = []
    table = files.map_batches(lambda frame: seen.append(frame.height) or frame, batch_size=37)
    assert list(read(table)["id"]) == list(range(3000))
    assert max(seen) == 37


@pytest.mark.parametrize("size", [0, -1, 2.5, True])
def test_a_bad_batch_size_is_refused(files, size):
    with pytest.raises(ValueError, match="batch_size must be a positive integer"):
        files.map_batches(doubled, batch_size=size)


def test_a_function_that_widens_rows_gets_fewer_of_them():
    seen = []

    def embed(frame):
        seen.append(frame.height)
        return frame.with_columns(e=pl.Series(np.zeros((frame.height, 4096), np.uint8)))

    table = tl.from_polars(pl.DataFrame({"id": range(40_000)})).map_batches(embed)
    assert table.select("id").to_polars()["id"].to_list() == list(range(40_000))
    assert 24 << 20 < max(seen) * 4096 < 64 << 20


def test_an_expression_that_widens_rows_into_lists_gets_fewer_of_them():
    seen = []

    def embed(ids):
        seen.append(len(ids))
        return pl.Series(np.zeros((len(ids), 4096), np.uint8)).arr.to_list()

    wide = ID.map_batches(embed, pl.List(pl.UInt8), is_elementwise=True)
    table = tl.from_polars(pl.DataFrame({"id": range(40_000)})).with_columns(e=wide)
    assert table.to_polars()["id"].to_list() == list(range(40_000))
    assert max(seen) * 4096 < 64 << 20


@slow
def test_a_long_chain_of_disk_caches_is_built_once(tmp_path):
    def chain():
        table = tl.from_polars(FRAME.head(5))
        for _ in range(110):
            table = table.with_columns(ID + 1).cache(tmp_path)
        return table

    last = chain().cache_path
    for entry in set(tmp_path.iterdir()) - {last}:
        shutil.rmtree(entry)
    assert chain()[:]["id"].tolist() == list(range(110, 115))
    assert list(tmp_path.iterdir()) == [last]


@pytest.mark.parametrize("kept", [pytest.param(0, marks=slow), 4_999_999])
def test_ctrl_c_ends_a_build_within_one_call(tmp_path, kept):
    process = start(
        """
        import sys, time
        import polars as pl, tabload as tl

        def slow(frame):
            if frame["id"][0] == 100:
                print("building", flush=True)
            print(file=sys.stderr, flush=True)
            time.sleep(0.1)
            return frame

        table = tl.from_polars(pl.DataFrame({"id": range(int(sys.argv[2]))}))
        try:
            table = table.map_batches(slow, batch_size=100, version=1)
            if first := int(sys.argv[3]):
                table = table.filter(pl.col("id") >= first)
            len(table.cache(sys.argv[1]))
        except KeyboardInterrupt:
            print("interrupted")
        """,
        tmp_path,
        5_000_000,  # several row groups, so that threads build it, with 50,000 calls in all
        kept,
    )
    assert process.stdout.readline() == "building\n"
    process.send_signal(signal.SIGINT)
    out, calls = process.communicate()
    assert out == "interrupted\n"
    assert len(calls) < 200
    assert not list(tmp_path.iterdir())


@dataclass(eq=False, repr=False)
class Negate(Step):
    """This and the next override only what docs/architecture.md says that they must."""

    tag = "negate"

    def operator(self, columns):
        return Operator(columns, lambda chunk: chunk._replace(frame=chunk.frame * -1))


@dataclass(eq=False, repr=False)
class Reverse(Step):
    tag = "reverse"

    def input_rows(self, rows):
        return len(self.input) - 1 - rows

    def scan_loose(self, start, stop, columns):
        yield self.take(np.arange(start, stop), columns)

    def own_offsets(self, later):
        return len(self.input) - self.input.offsets()[::-1]

    def own_identity(self):
        return self.input.identity()[::-1]


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(("step", "expected"), [(Negate, FRAME * -1), (Reverse, FRAME.reverse())])
def test_a_new_step_works_with_the_others(files, tmp_path, cached, step, expected):
    table = tl.TableDataset(step((files.cache() if cached else files)._table))
    assert table[:]["id"].tolist() == expected["id"].to_list()
    kept = table.filter(ID < 1000).select("id").cache(tmp_path)
    assert ids(tl.DataLoader(kept, 999)) == expected.filter(ID < 1000)["id"].to_list()
