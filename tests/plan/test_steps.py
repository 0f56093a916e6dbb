"""Every step gives polars' answer on the whole table, by every route."""

import datetime as dt
import pickle

import numpy as np
import polars as pl
import polars.selectors as cs
import pyarrow.parquet as pq
import pytest
import torch
from plain import ids
from polars.testing import assert_frame_equal

import tabload as tl
from tabload.errors import SchemaError, StepError, TooLargeError

ROWS = 3000
RNG = np.random.default_rng(0)
FRAME = pl.DataFrame(
    {
        "id": np.arange(ROWS),
        "x1": RNG.normal(size=ROWS),
        "x2": pl.Series(RNG.normal(size=ROWS)).scatter(RNG.choice(ROWS, 900), None),
        "g": RNG.integers(0, 7, ROWS, np.int32),
        "s": [f"w{i}" for i in RNG.integers(0, 400, ROWS)],
        "l": [list(range(i % 5)) for i in range(ROWS)],
        "day": [dt.date(2020, 1, 1) + dt.timedelta(i // 10) for i in range(ROWS)],
    }
)
c = pl.col

QUERIES = {
    "pick": lambda t: t.select("s", "id", y="x1"),
    "selectors": lambda t: t.select(cs.float().fill_null(0) * 2, c(r"^[gs]$"), pl.nth(0) + 1),
    "pruned selector": lambda t: t.with_columns(cs.numeric() * 2).select("g"),
    "position after pruning": lambda t: t.select(a=pl.nth(3) + 1, b=pl.last()),
    "horizontal": lambda t: t.select(pl.sum_horizontal(cs.numeric()), n=c("l").list.len()),
    "swap": lambda t: t.with_columns(id="g", g="id", one=1),
    "mean": lambda t: t.with_columns((cs.float() - cs.float().mean()) / cs.float().std()),
    "shift": lambda t: t.select("id", c("x1").shift(3), c("g").cum_sum(), r=c("x1").rank()),
    "over": lambda t: t.select(m=c("x1").max().over("g"), f=c("x2").fill_null(strategy="forward")),
    "row number": lambda t: t.select("s", n=pl.int_range(pl.len()), total=pl.len()),
    "series": lambda t: t.with_columns(z=FRAME["id"].reverse()),
    "scalars": lambda t: t.select(c("x1").sum(), k=pl.lit(3)),
    "literal": lambda t: t.select(k=pl.lit(3)),
    "explode": lambda t: t.select(c("l").explode().drop_nulls()),
    "unique": lambda t: t.select(c("s").unique(maintain_order=True)),
    "seeded sample": lambda t: t.select(c("l").list.sample(fraction=0.5, seed=1)),
    "seeded shuffle": lambda t: t.select(c("l").list.eval(pl.element().shuffle(seed=1))),
    "struct": lambda t: t.select(p=pl.struct("g", "s")).select(c("p").struct.unnest()),
    "function": lambda t: t.select(c("x1").map_batches(lambda s: s - s.min(), pl.Float64)),
    "filter": lambda t: t.filter(c("x2") > 0, g=3),
    "filter twice": lambda t: t.filter(c("id") % 1000 < 300).filter(c("g") > 1).select("s"),
    "filter across rows": lambda t: t.filter(c("x1") > c("x1").mean()),
    "filter then mean": lambda t: t.filter(c("g") < 2).select(c("x1") - c("x1").mean()),
    "filter by a list": lambda t: t.filter([i % 3 == 0 for i in range(ROWS)]),
    "filter all": lambda t: t.filter(c("id") < 0).with_columns(c("x1") - c("x1").mean()),
    "filter ranges": lambda t: t.filter((c("id") >= 700) & (pl.lit(2100) > c("id"))),
    "filter between": lambda t: t.filter(c("id").is_between(699, 1400, closed="right")),
    "filter equal": lambda t: t.filter(c("day") == dt.date(2020, 3, 11)),
    "filter members": lambda t: t.filter(c("id").is_in([5, 700, 2999])),
    "filter either end": lambda t: t.filter((c("id") < 5) | (c("id") > 2990)),
    "filter replaced": lambda t: t.with_columns(-c("id")).filter(c("id") < -2000),
    "sort": lambda t: t.sort("g", -c("id"), descending=[True, False]),
    "sort nulls": lambda t: t.sort(["x2", "id"], nulls_last=True).head(2500).select("s"),
    "sort then shift": lambda t: (
        t.sort("g", maintain_order=True).with_columns(c("id").shift()).filter(g=1)
    ),
    "head": lambda t: t.head(701).select(c("id").max() - c("id")),
    "head past the end": lambda t: t.head(10**6),
    "head negative": lambda t: t.head(-2999),
    "drop": lambda t: t.drop("s", cs.float()).drop(["absent", r"^da.$"], strict=False),
    "rename": lambda t: t.rename({"id": "g", "g": "id", "s": "^s$"}).filter(c("g") > 2000),
    "rename all": lambda t: t.rename(str.upper).rename({"absent": "L"}, strict=False),
    "drop nulls": lambda t: t.drop_nulls(),
    "drop some nulls": lambda t: t.drop_nulls(["s", "x1"]).drop_nulls(cs.boolean()),
    "drop nulls by pattern": lambda t: t.drop_nulls(r"^x\d$").select("id"),
    "row index": lambda t: t.filter(g=1).with_row_index(offset=7).filter(c("x1") > 0).sort("x1"),
    "row index alone": lambda t: t.with_row_index("n").select("n"),
    "stack": lambda t: t.select("id", x=tl.stack("x2", "x1", c("x1") * 2, "x1")),
    "stack cast": lambda t: t.select(tl.stack(cs.numeric(), dtype=torch.float32).alias("x")),
    "stack reused": lambda t: (
        t.with_columns(x=tl.stack(r"^x\d$"))
        .filter(g=1)
        .sort("x1")
        .select("x", c("x").arr.max().alias("m"))
    ),
    "stack of flags": lambda t: t.select(b=tl.stack(c("x2") > 0, c("g") > c("g").mean())),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    for i, part in enumerate(FRAME.iter_slices(1400)):
        pq.write_table(part.to_arrow(), folder / f"part-{i}.parquet", row_group_size=350)
    return folder


@pytest.fixture(params=["parquet", "lazy", "after cache"])
def table(request, folder):
    if request.param == "lazy":
        return tl.from_polars(FRAME.lazy())
    scan = tl.scan_parquet(folder)
    return scan if request.param == "parquet" else scan.cache()


@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
def test_the_values_are_polars(table, query):
    expected, dataset = query(FRAME), query(table)
    assert dataset.schema == expected.schema
    assert len(dataset) == len(expected)
    assert_frame_equal(dataset.to_polars(), expected)
    assert_frame_equal(dataset.cache().to_polars(), expected)
    untouched = dataset.select(tl.arrow(pl.all()))
    chosen = RNG.integers(0, max(len(expected), 1), min(len(expected), 50))
    assert_frame_equal(pl.DataFrame(untouched[chosen]), expected[chosen])
    if len(expected):
        streamed = tl.DataLoader(untouched, 333, window_rows=500)
        assert_frame_equal(pl.concat(pl.DataFrame(batch) for batch in streamed), expected)


def test_sort_keeps_ties_in_order(table):
    assert_frame_equal(table.sort("g").to_polars(), FRAME.sort("g", maintain_order=True))


def test_category_codes_are_one_to_one(table):
    coded = table.with_columns(k=c("s").cast(pl.Categorical)).select("s", c("k").to_physical())
    pairs = coded.to_polars().unique()
    assert pairs["s"].n_unique() == pairs["k"].n_unique() == len(pairs)


def test_a_dataset_pickles_with_its_steps(table):
    query = QUERIES["stack reused"]
    assert_frame_equal(pickle.loads(pickle.dumps(query(table))).to_polars(), query(FRAME))


def damage(path, group, column):
    chunk = pq.read_metadata(path).row_group(group).column(column)
    with path.open("r+b") as file:
        file.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
        file.write(b"\xff" * chunk.total_compressed_size)


def test_only_the_columns_and_groups_that_are_needed_are_read(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(FRAME.to_arrow(), path, row_group_size=1000)
    damage(path, 0, 1)  # x1
    damage(path, 1, 0)  # id
    scan = tl.scan_parquet(path)
    assert len(scan.with_columns(cs.numeric() + cs.numeric().max()).select("g").cache()) == ROWS
    assert ids([scan.select("id")[[2999, 0]]]) == [2999, 0]
    assert ids(tl.DataLoader(scan.filter(c("id") >= 2998).select("id"), 5)) == [2998, 2999]
    ends = scan.filter(c("g") >= 0, c("day").dt.month().is_in([1, 9])).select("id")
    assert len(ends.to_polars()) == 610
    with pytest.raises(tl.TabloadError, match=r"a\.parquet"):
        scan.to_polars()


def test_partitions_are_pruned(tmp_path):
    FRAME.write_parquet(tmp_path, partition_by="g")
    damage(next((tmp_path / "g=2").iterdir()), 0, 1)
    kept = tl.scan_parquet(tmp_path).filter(c("g").is_in([1, 3]) & (c("x1") > 0))
    assert len(kept.to_polars()) == len(FRAME.filter(c("g").is_in([1, 3]), c("x1") > 0))


def test_map_batches(table):
    mapped = table.map_batches(lambda f: f.select("id", n=c("s").str.len_chars())).filter(n=2)
    expected = FRAME.select("id", n=c("s").str.len_chars()).filter(n=2)
    assert_frame_equal(mapped.to_polars(), expected)
    assert ids([mapped[[3, 1]]]) == expected["id"].gather([3, 1]).to_list()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda f: f.head(1), "keep the row count"),
        (lambda f: f.to_arrow(), "polars DataFrame"),
        (lambda f: f.select(c("id").cast(pl.Int64 if f["id"][0] else pl.Int32)), "same columns"),
    ],
)
def test_map_batches_is_held_to_its_contract(folder, function, message):
    with pytest.raises(StepError, match=message):
        tl.scan_parquet(folder).map_batches(function)[[2999]]


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda t: t.select("nope"), SchemaError, "'nope'.*'id', 'x1'"),
        (lambda t: t.with_columns(c("nope") + 1), SchemaError, "nope.*'id', 'x1'"),
        (lambda t: t.filter(c("nope") > 1), SchemaError, "nope.*'id', 'x1'"),
        (lambda t: t.sort("nope"), SchemaError, "nope.*'id', 'x1'"),
        (lambda t: t.split(0.5, by="nope"), SchemaError, "nope.*'id', 'x1'"),
        (lambda t: t.split(0.5, by="l"), SchemaError, "cannot be hashed"),
        (lambda t: t.split(20), ValueError, "between 0 and 1"),
        (lambda t: t.filter(c("id")), SchemaError, "Boolean"),
        (lambda t: t.select("id", c("id") + 1), SchemaError, "two outputs"),
        (lambda t: t.select(x=tl.stack("id", "x1")), SchemaError, "mixes 'id'.*dtype="),
        (lambda t: t.select(x=tl.stack("s")), SchemaError, "cannot hold 's'"),
        (lambda t: t.select(x=tl.stack("^z.*$")), SchemaError, "matches no column"),
        (lambda t: tl.stack("x1", dtype=torch.bfloat16), TypeError, "transform"),
        (lambda t: t.select(c("l").list.sample(1)), StepError, "random.*transform="),
        (lambda t: t.with_columns(c("id").shuffle()), StepError, "random.*transform="),
        (lambda t: t.sort("id", descending=[True, False]), ValueError, "one for each key"),
        (lambda t: t.select(lambda f: f), TypeError, "map_batches"),
        (lambda t: tl.scan_parquet("no/such/folder"), FileNotFoundError, "no/such/folder"),
        (lambda t: tl.from_polars({"a": [1]}), TypeError, "from_arrow"),
    ],
)
def test_mistakes_fail_at_construction(folder, step, error, message):
    with pytest.raises(error, match=message):
        step(tl.scan_parquet(folder))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(2**31, pl.Int32), (-1, pl.UInt8), (1e39, pl.Float32), (70_000, pl.Float16), (1e30, pl.Int64)],
)
def test_a_stacks_cast_fails_on_overflow(value, dtype):
    table = tl.from_polars(pl.DataFrame({"big": [value]}))
    with pytest.raises(StepError, match="'big'"):
        table.select(tl.stack("big", dtype=dtype))[[0]]


def test_a_stack_reports_its_names_and_keeps_infinity():
    table = tl.from_polars(pl.DataFrame({"b": [np.inf], "a2": [1], "a1": [2]}))
    stacked = table.select(x=tl.stack("b", r"^a\d$", dtype=pl.Float32)).cache().select(y="x")
    assert stacked.stacks == {"y": ["b", "a2", "a1"]}
    assert stacked[[0]]["y"].tolist() == [[np.inf, 1, 2]]


def test_column_names_stay_text(tmp_path):
    frame = pl.DataFrame({"*": [1, 2], "^a$": [3, 4], "a": [6, 5], "a.b c": [7, 8], "#0:": [9, 9]})
    pq.write_table(frame.to_arrow(), tmp_path / "a.parquet")
    table = tl.scan_parquet(tmp_path / "a.parquet").with_columns(z=c("a") + 1).filter(c("a") > 0)
    batch = table.sort("a").cache(tmp_path / "cache")[:]
    assert {name: column.tolist() for name, column in batch.items()} == {
        "*": [2, 1], "^a$": [4, 3], "a": [5, 6], "a.b c": [8, 7], "#0:": [9, 9], "z": [6, 7]
    }  # fmt: skip


def test_a_step_across_rows_that_will_not_fit_fails_early(folder, monkeypatch):
    monkeypatch.setattr("tabload.plan.scanner.available_bytes", lambda: 70_000)
    scan = tl.scan_parquet(folder)
    assert len(scan.with_columns(c("x1").shift()).to_polars()) == ROWS
    with pytest.raises(TooLargeError, match=r"looks across rows.*'x1', 'x2'"):
        scan.with_columns(cs.float().shift()).to_polars()


def test_split_by_row(table):
    rest, held_out = (side.to_polars()["id"].to_list() for side in table.split(0.2, seed=1))
    assert len(held_out) == 600
    assert sorted(rest + held_out) == list(range(ROWS))
    assert held_out == tl.from_polars(FRAME).split(0.2, seed=1)[1][:]["id"].tolist()
    assert held_out != table.split(0.2, seed=2)[1][:]["id"].tolist()
    assert 250 < sum(i < ROWS // 2 for i in held_out) < 350


@pytest.mark.parametrize("by", ["s", ["s", "g"], "x2"])
def test_split_by_key_survives_appending(table, by):
    rest, held_out = (set(side.to_polars().select(by).rows()) for side in table.split(0.3, by=by))
    assert not rest & held_out
    assert 0.22 < len(held_out) / len(rest | held_out) < 0.38
    earlier = tl.from_polars(FRAME.head(500).cast({"g": pl.Int8})).split(0.3, by=by)
    assert set(earlier[0].to_polars().select(by).rows()) <= rest
    assert set(earlier[1].to_polars().select(by).rows()) <= held_out


def test_sides_never_change():
    table = tl.from_polars(pl.DataFrame({"id": range(12), "s": list("abcdefghijkl")}))
    sides = [ids([table.split(0.3, by=by, seed=1)[1][:]]) for by in (None, "id", "s")]
    assert sides == [[1, 5, 7, 9], [2, 3, 6, 8, 10], [7]]


def test_a_type_that_polars_mispredicts_never_gives_wrong_values():
    frame, query = (
        pl.DataFrame({"f": pl.Series([1, 2], dtype=pl.Float32)}),
        pl.concat_list("f", 0.5),
    )
    promised, made = frame.lazy().select(query).collect_schema(), frame.select(query).schema
    if promised == made:
        pytest.skip("this polars predicts the type correctly")
    with pytest.raises(StepError, match=r"'f' would be List\(Float32\)"):
        tl.from_polars(frame).select(query).cache()[:]


def test_a_column_of_nulls_stacks_beside_floats():
    table = tl.from_polars(pl.DataFrame({"a": [None], "b": [1.0]})).select(x=tl.stack("a", "b"))
    assert table[:]["x"].isnan().tolist() == [[True, False]]
