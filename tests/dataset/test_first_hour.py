"""What a newcomer sees: rows, previews, short errors, and the call that they should have made."""

import contextlib
import io
import re
import traceback
import warnings
from operator import itemgetter

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain import ids

import tabload as tl
from tabload.errors import SchemaError, StepError
from tabload.progress import progress

c = pl.col
SEVEN = pl.DataFrame({"id": range(7)})


@given(st.slices(12))
def test_slices_follow_pythons_rules(chosen):
    table = tl.from_polars(SEVEN)
    assert ids([table[chosen]]) == ids([table.take(chosen)[:]]) == list(range(7))[chosen]


def test_an_integer_gives_a_row():
    frame = pl.DataFrame({"n": [1, 2], "s": ["a", None], "l": [[1], [2, 3]], "p": [{"q": 0.5}] * 2})
    table = tl.from_polars(frame).with_columns(x=tl.stack("n", "n"))
    for key in 1, -1, torch.tensor(1):
        row = table[key]
        assert (row["n"].tolist(), row["s"], row["p"]["q"].tolist()) == (2, None, 0.5)
        assert (row["l"].tolist(), row["x"].tolist()) == ([2, 3], [2, 2])
    assert [row["s"] for row in table] == ["a", None]
    for key in 2, -3, 2**70:
        with pytest.raises(IndexError, match=f"row {key} is out of range"):
            table[key]
    with pytest.raises(TypeError, match=r"select\('n'\)"):
        table["n"]


@pytest.fixture(scope="module")
def unreadable_end(tmp_path_factory):
    """Only the first 2,000 rows can be read, so a full scan fails."""
    path = tmp_path_factory.mktemp("preview") / "a.parquet"
    pq.write_table(pl.DataFrame({"id": range(6000)}).to_arrow(), path, row_group_size=2000)
    chunk = pq.read_metadata(path).row_group(2).column(0)
    with path.open("r+b") as file:
        file.seek(chunk.dictionary_page_offset)
        file.write(b"\xff" * chunk.total_compressed_size)
    return path


def shown(table):
    return [int(cell) for cell in re.findall(r"<tr><td>(\d+)</td>", table._repr_html_())]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (lambda t: t, [0, 1, 2, 3, 4]),
        (lambda t: t.filter(c("id") % 100 == 1).select(c("id") + 1), [2, 102, 202, 302, 402]),
        (lambda t: t.drop_nulls().map_batches(lambda f: f * 2).filter(c("id") > 5).head(2), [6, 8]),
        (lambda t: t.cache().take([9, 1000]).head(1).rename({"id": "n"}), [9]),
        (lambda t: t.cache().split(0)[0].filter(c("id") % 2 > 0), [1, 3, 5, 7, 9]),
        (lambda t: t.filter(c("id") % 2 > 0).with_row_index(offset=3), [3, 4, 5, 6, 7]),
        (lambda t: t.sort("id", descending=True), []),
        (lambda t: t.select(c("id").max() - c("id")), []),
        (lambda t: t.filter(c("id") % 2 > 0).split(0.5)[0], []),
    ],
)
def test_a_notebook_shows_the_first_rows_without_a_full_scan(unreadable_end, steps, expected):
    table = steps(tl.scan_parquet(unreadable_end))
    assert shown(table) == expected
    assert ("depend on all the others" in table._repr_html_()) == (not expected)


def test_previews_of_frames_queries_and_caches(tmp_path):
    table = tl.from_polars(SEVEN)
    assert shown(table.sort("id", descending=True).cache(tmp_path / "cache")) == [6, 5, 4, 3, 2]
    assert not (tmp_path / "cache").exists()
    assert shown(tl.from_polars(SEVEN.lazy()).filter(c("id") > 4)) == [5, 6]
    assert len(cached := table.filter(c("id") > 4).cache()) == 2
    assert shown(cached) == [5, 6]
    markup = tl.from_polars(pl.DataFrame({"<b>": ["<i>"]}))
    for one in markup, markup.select(c("<b>").cast(pl.Int8)):
        assert not re.search("<[bi]>", one._repr_html_())


def test_a_batch_prints_its_shapes_and_dtypes():
    frame = pl.DataFrame({"n": [1, 2], "s": ["a", "b"], "l": [[1.0], []], "p": [{"q": True}] * 2})
    assert repr(tl.from_polars(frame)[:]).splitlines() == [
        "Batch of 2 rows",
        "  n    int64 [2]",
        "  s    Arrow large_string [2]",
        "  l    Ragged of 2 lists, values float64 [1]",
        "  p.q  bool [2]",
    ]


def test_unpacking_a_batch_says_how_to_get_tuples():
    table = tl.from_polars(SEVEN).select(x="id", y=-c("id"))
    with pytest.warns(UserWarning, match=r"itemgetter\('x', 'y'\)"):
        assert [(x, y) for _, (x, y) in enumerate(tl.DataLoader(table, 7))] == [("x", "y")]
    with warnings.catch_warnings(action="error"):
        [(x, y)] = tl.DataLoader(table, 7, transform=itemgetter("x", "y"))
        assert [*table[:]] == ["x", "y"]
    assert x.tolist() == (-y).tolist() == list(range(7))


def test_progress_shows_in_a_notebook():
    stream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    with contextlib.redirect_stderr(stream), progress("Fitting", 4, " rows", delay=0) as advance:
        advance(4)
    assert "Fitting: 100%" in stream.getvalue()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda t: t.select(x=tl.stack(c("di") + 1)),
        lambda t: t.filter(c("di") > 0),
        lambda t: t.drop("di"),
        lambda t: t.drop_nulls("di"),
        lambda t: t.rename({"di": "a"}),
        lambda t: t.sort("di"),
        lambda t: t.join(t, on="di"),
        lambda t: t.lookup([1], on="di"),
        lambda t: tl.features.Features.fit(t, x=tl.features.Standardize("di")),
        lambda t: tl.DataLoader(t, transform=c("di")),
        lambda t: t.map_batches(lambda f: f).select("di")[0],
        lambda t: next(iter(tl.DataLoader(t.map_batches(lambda f: f).select("di")))),
    ],
)
def test_a_missing_column_is_a_short_error(mistake):
    with pytest.raises(SchemaError, match=r"di.*'id'") as caught:
        mistake(tl.from_polars(SEVEN))
    assert "".join(traceback.format_exception(caught.value)).count('  File "') <= 7


@pytest.mark.parametrize(
    ("given", "call"),
    [
        (SEVEN, "from_polars"),
        (SEVEN.lazy(), "from_polars"),
        (SEVEN.to_arrow(), "from_arrow"),
        (pd.DataFrame({"id": [1]}), "from_pandas"),
        ({"id": [1]}, "from_dict"),
        ("data/flights", "scan_parquet"),
        ("adult.CSV", "scan_csv"),
        ("adult.tsv.gz", r"scan_csv\(path, separator="),
    ],
)
def test_the_call_to_use_is_named(given, call):
    with pytest.raises(TypeError, match=call):
        tl.DataLoader(given, batch_size=2)
    with pytest.raises(TypeError, match=call):
        tl.from_polars(SEVEN).join(given, on="id")


def test_what_torch_can_index_still_loads():
    assert [b.tolist() for b in tl.DataLoader({0: 5, 1: 6}, 2)] == [[5, 6]]
    assert [b.tolist() for b in tl.DataLoader({"a": 5}, sampler=["a"])] == [[5]]
    assert [b.height for b in tl.DataLoader(SEVEN, 4, collate_fn=pl.concat)] == [4, 3]


def test_a_function_that_returns_pandas_is_told_the_remedy():
    with pytest.raises(StepError, match=r"not a pandas DataFrame\. Return pl\.from_pandas"):
        tl.from_polars(SEVEN).map_batches(pl.DataFrame.to_pandas).to_polars()


def test_a_list_of_expressions_under_one_name_says_to_stack_or_pick():
    with pytest.raises(TypeError, match=r"tl\.stack\(exprs\).*exprs\[0\]"):
        tl.from_polars(SEVEN).select(y=[pl.col("id")])


def test_a_list_beside_a_number_in_a_stack_says_to_give_its_length():
    table = tl.from_dict({"v": [[0.5], []], "n": [1, 2], "f": [0.5, 1.5]})
    for names in (["v", "n"], ["n", "f", "v"]):
        with pytest.raises(SchemaError, match=r"tl\.tensor\('v', n\)"):
            table.select(x=tl.stack(names))


def test_a_huge_unsigned_row_does_not_count_from_the_end():
    with pytest.raises(IndexError, match=str(2**64 - 1)):
        tl.from_polars(SEVEN).take(np.array([2**64 - 1], np.uint64))


def test_a_features_error_leaves_out_polars_plan():
    scaled = tl.features.Features.fit(SEVEN, x=tl.features.Standardize("id")).exprs()
    with pytest.raises(SchemaError, match="holds neither numbers") as caught:
        tl.from_dict({"id": ["30"]}).select(scaled)
    assert "\n" not in str(caught.value)


def test_split_says_that_it_takes_one_share():
    with pytest.raises(TypeError, match="one share that is held out"):
        tl.from_polars(SEVEN).split([0.8, 0.2])
