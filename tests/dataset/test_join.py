"""`join` and `lookup` against polars' join."""

import tempfile
from datetime import date

import numpy as np
import polars as pl
import psutil
import pyarrow as pa
import pytest
import torch
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from plain import rows, rows_of_two_ranks, values
from polars.testing import assert_frame_equal

import tabload as tl
from tabload.errors import NullValueError, SchemaError

c = pl.col
KEYS = {
    "dense": lambda n: n - 3,
    "sparse": lambda n: n * 10**15,
    "unsigned": lambda n: n.cast(pl.UInt64) + 2**63,
    "text": lambda n: pl.format("a rather long key {}", n),
    "day": lambda n: n.cast(pl.Date),
}


def tables(kinds, seed):
    rng = np.random.default_rng(seed)

    def keys(numbers):
        n = pl.when(c("n") != 7).then(c("n"))
        digits = [n] if len(kinds) == 1 else [n // 4, n % 4]
        made = {f"k{i}": KEYS[kind](digits[i]) for i, kind in enumerate(kinds)}
        return pl.DataFrame({"n": numbers}).with_columns(**made)

    events = keys(rng.integers(20, size=60)).with_row_index("id").with_columns(x=c("n") / 4)
    users = keys(np.append(rng.permutation(20)[:15], 7)).with_columns(
        x=c("n") * 1.5,
        name=c("n").cast(pl.String),
        tags=pl.int_ranges(c("n") % 3),
        vector=pl.concat_arr(c("n") * 1.0, c("n") * 2.0),
    )
    return events.drop("n"), users.drop("n"), [f"k{i}" for i in range(len(kinds))]


@examples(15)
@given(
    st.lists(st.sampled_from(list(KEYS)), min_size=1, max_size=2),
    st.sampled_from(["inner", "left"]),
    st.sampled_from(["streamed", "after a cache", "before a cache", "then computed"]),
    st.sampled_from([False, True, "window"]),
    st.integers(0, 99),
)
def test_a_join_is_polars_join(kinds, how, route, shuffle, seed):
    events, users, on = tables(kinds, seed)
    items = pl.DataFrame({"item": range(60), "price": np.arange(60.0)})

    def joined(left, users, items):
        order = {"maintain_order": "left"} if isinstance(left, pl.DataFrame) else {}
        both = left.join(users, on, how, **order).join(
            items, left_on="id", right_on="item", **order
        )
        both = both.filter(c("price") % 7 > 0)
        return both.with_columns(c("price") + c("x")) if route == "then computed" else both

    with tempfile.TemporaryDirectory() as folder:
        events.write_parquet(f"{folder}/events.parquet", row_group_size=16)
        left = tl.scan_parquet(f"{folder}/events.parquet")
        left = left if route in ("streamed", "before a cache") else left.cache(f"{folder}/cache")
        view = tl.from_polars(users).cache().sort("x") if seed % 2 else tl.from_polars(users)
        table, expected = joined(left, view, tl.from_polars(items)), joined(events, users, items)
        table = table.cache(f"{folder}/cache") if route == "before a cache" else table
        assert_frame_equal(table.to_polars(), expected)
        table, expected = table.select(pl.exclude(on)), expected.drop(on)

        got, whole = rows_of_two_ranks(table, 5, shuffle), rows([tl.from_polars(expected)[:]])
        assert sorted(got, key=lambda row: row["id"]) == whole


USERS = pl.DataFrame(
    {
        "user": [5, 9, 2],
        "age": [50, 90, 20],
        "name": ["e", "i", "b"],
        "tags": [[5], [9, 9], []],
        "born": [date(1970, 1, 6)] * 3,
    }
)


def test_a_cached_join_follows_the_other_tables_values(tmp_path):
    events = tl.from_polars(pl.DataFrame({"user": [2, 5]}))
    for users in (USERS, USERS.with_columns(c("age") + 1)):
        cached = events.join(tl.from_polars(users.lazy()), "user").cache(tmp_path)
        assert cached[:]["age"].tolist() == users["age"][[2, 0]].to_list()


def test_stacks_are_kept_and_a_missing_integer_is_named():
    users = tl.from_polars(USERS).select("user", "age", x=tl.stack("age", "user", dtype=pl.Float32))
    joined = tl.from_polars(pl.DataFrame({"user": [9, 1]})).cache().join(users, "user", "left")
    assert joined.stacks == {"x": ["age", "user"]}
    assert values(joined.select("x")[:]) == [{"x": [90, 9]}, {"x": ["nan", "nan"]}]
    with pytest.raises(NullValueError, match="'age'"):
        joined[:]


def test_joined_columns_are_not_stored_for_each_row():
    vectors = pl.DataFrame({"user": range(100), "v": np.ones((100, 1000), np.float32)})
    events = tl.from_polars(pl.select(user=pl.int_range(500_000) % 101))
    before = psutil.Process().memory_info().rss
    for left in (events, events.cache()):
        joined = left.join(tl.from_polars(vectors), "user")
        assert next(iter(tl.DataLoader(joined, 8, True, num_workers=0)))["v"].shape == (8, 1000)
        assert psutil.Process().memory_info().rss - before < 300 << 20  # a copy has 2 GB


def test_bad_joins_are_explained():
    users = tl.from_polars(USERS)
    for attempt, error, message in [
        (lambda: len(users.join(tl.concat([users, users]), "user")), SchemaError, "user=5 is rep"),
        (lambda: users.join(users, ["born", "born"], "left")[:], SchemaError, "repeated"),
        (lambda: users.join(users, left_on="user", right_on="name"), SchemaError, "Cast one"),
        (lambda: users.join(users, "tags"), SchemaError, "cannot be a key"),
        (lambda: users.join(users, "nope"), SchemaError, "no column 'nope'"),
        (lambda: users.join(users, "user", suffix=""), SchemaError, "two columns named 'age'"),
        (lambda: users.join(users, "user", "full"), ValueError, "inner"),
        (lambda: users.join(users, left_on="user"), ValueError, "both"),
        (lambda: users.join(USERS, "user"), TypeError, "from_polars"),
        (lambda: users.lookup([5, 6], on="user"), KeyError, "user=6"),
        (lambda: users.lookup(["x"], on="name"), KeyError, "name='x'"),
        (lambda: users.lookup(["5"], on="user"), SchemaError, "Cast one"),
    ]:
        with pytest.raises(error, match=message):
            attempt()


@pytest.mark.parametrize("scale", [1, 10**12])
@given(st.lists(st.integers(0, 3), max_size=3), st.integers(0, 99))
@examples(10)
def test_looked_up_keys_lead_each_tensors_shape(scale, shape, seed):
    users = USERS.with_columns(c("user") * scale, x=pl.concat_arr("age", "age"))
    table = tl.from_polars(users).cache().sort("age")
    keys = torch.tensor(np.random.default_rng(seed).choice([5, 9, 2, -1, 3], shape)) * scale
    batch = table.lookup(keys, on="user", missing="zeros")
    expected = pl.DataFrame({"user": keys.ravel().numpy()}).join(
        users, "user", "left", maintain_order="left"
    )
    ages = torch.tensor(expected["age"].fill_null(0).to_list(), dtype=torch.int64).view(shape)
    assert torch.equal(batch["x"], torch.stack([ages, ages], -1))
    assert torch.equal(batch["born"], 5 * (ages > 0).int())
    assert batch["name"].to_pylist() == expected["name"].to_list()
    assert batch["tags"].lengths.tolist() == expected["tags"].list.len().fill_null(0).to_list()


def test_strings_are_looked_up_from_a_transform():
    users, names = tl.from_polars(USERS), ["b", "e", "i"] * 20
    events = tl.from_polars(pl.DataFrame({"name": names}))
    loader = tl.DataLoader(
        events, 4, num_workers=2, transform=lambda b: users.lookup(b["name"], on="name")
    )
    assert [row["age"] for row in rows(loader)] == [20, 50, 90] * 20
    for keys in (["i", None], pl.Series(["i", "?"], dtype=pl.Categorical), pa.array(["i", "?"])):
        assert users.lookup(keys, on="name", missing="zeros")["age"].tolist() == [90, 0]


def test_an_empty_other_table():
    users = tl.from_polars(USERS).select("user", x=c("age") / 2)
    events, nobody = users.select("user").cache(), users.head(0)
    assert list(tl.DataLoader(events.join(nobody, "user"), 2, True)) == []
    assert events.join(nobody, "user", "left")[:]["x"].isnan().tolist() == [True] * 3


def test_times_are_looked_up_as_arrays_and_as_a_batchs_integers():
    table = tl.from_polars(USERS.select("age", t=c("user").cast(pl.Datetime("ns"))))
    for keys in (np.array([2, 5], "M8[ns]"), table[[2, 0]]["t"]):
        assert table.lookup(keys, on="t")["age"].tolist() == [20, 50]


def test_a_categorical_with_its_own_categories_is_a_key():
    kind = pl.Categorical("cities")
    cities = tl.from_polars(pl.DataFrame({"city": pl.Series(["b", "a"], dtype=kind), "n": [1, 2]}))
    visits = tl.from_dict({"city": ["a", "b", "a"]})
    assert visits.join(cities, on="city")[:]["n"].tolist() == [2, 1, 2]
    assert cities.lookup(pl.Series(["a"], dtype=kind), on="city")["n"].tolist() == [2]
