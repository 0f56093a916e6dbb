"""Choosing rows by number, and dividing them for validation."""

import pickle
from collections import Counter

import numpy as np
import polars as pl
import pytest
import torch
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from plain import ids, rows_of_two_ranks
from polars.testing import assert_frame_equal

import tabload as tl
from tabload.errors import SchemaError, StateError

ROWS = 200
RNG = np.random.default_rng(0)
FRAME = pl.DataFrame(
    {
        "id": range(ROWS),
        "label": RNG.choice(["a", "b", "c", None], ROWS, p=[0.7, 0.2, 0.05, 0.05]).tolist(),
        "user": RNG.integers(0, 23, ROWS),
    }
)
GOLDEN = [[3, 5, 10, 12], [1, 14, 20, 28], [5, 7, 9, 13], [2, 3, 4, 10]]
few = examples(12)


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "a.parquet"
    FRAME.write_parquet(path, row_group_size=30)
    return tl.scan_parquet(path)


@few
@given(st.lists(st.integers(-ROWS, ROWS - 1)), st.booleans(), st.booleans())
def test_take_gives_the_rows_that_polars_gathers(scan, indices, ascending, cached):
    indices = sorted({i % ROWS for i in indices}) if ascending else indices
    taken = (scan.cache() if cached else scan).take(indices)
    expected = FRAME[np.array(indices, np.int64)]
    assert_frame_equal(taken.to_polars(), expected)
    assert ids([taken[::-1]]) == expected["id"].reverse().to_list()


def test_take_keeps_its_own_indices_and_is_known_by_them(scan, tmp_path):
    for indices in np.array([3, 5]), np.array([5, 3]), torch.tensor([5, 3, 3]):
        expected, taken = indices.tolist(), scan.take(indices)
        indices[0] = 0
        assert ids([taken.cache(tmp_path)[:]]) == expected
    with pytest.raises(StateError):
        tl.DataLoader(scan.take([5, 3])).load_state_dict(
            tl.DataLoader(scan.take([3, 5])).state_dict()
        )
    with pytest.raises(IndexError, match="row -201 is out of range"):
        scan.take([0, -201])
    with pytest.raises(IndexError, match="row 200 is out of range"):
        len(scan.cache().take([200, 0]))
    with pytest.raises(TypeError, match="use filter"):
        scan.take(FRAME["id"] > 3)


@pytest.mark.parametrize("shuffle", [False, True, "window"])
@pytest.mark.parametrize(
    "choose",
    [
        lambda t: t.take([*range(90, 10, -1), 50, 50]),
        lambda t: t.split(0.3, stratify="label")[1],
        lambda t: t.folds(4, by="user")[0][0].head(100),
        lambda t: t.cache().folds(4)[3][1].with_row_index().rename({"index": "n"}),
    ],
)
def test_they_shard_and_resume(scan, choose, shuffle):
    table = choose(scan)
    found = [row["id"] for row in rows_of_two_ranks(table, 8, shuffle)]
    assert sorted(found) == sorted(table.to_polars()["id"])


@few
@given(st.lists(st.integers(0, 5), max_size=60), st.floats(0, 1), st.integers(0, 9))
def test_a_stratified_split_is_exact_to_a_row(labels, fraction, seed):
    frame = pl.DataFrame({"label": pl.Series(labels, dtype=pl.Int8)}).with_row_index("id")
    rest, held = (t[:] for t in tl.from_polars(frame).split(fraction, stratify="label", seed=seed))
    assert sorted(ids([rest, held])) == list(range(len(labels)))
    assert abs(held.num_rows - fraction * len(labels)) <= 0.5 + 1e-9
    counts = Counter(held["label"].tolist())
    assert all(abs(counts[label] - fraction * n) < 1 for label, n in Counter(labels).items())


@pytest.mark.parametrize(
    "how", [{}, {"stratify": "label"}, {"stratify": ["label", "user"]}, {"by": "user"}], ids=str
)
@pytest.mark.parametrize("k", [2, 7])
def test_each_row_is_validated_once(scan, k, how):
    folds = scan.folds(k, **how)
    held = [validation.to_polars() for _, validation in folds]
    assert_frame_equal(pl.concat(held).sort("id"), FRAME)
    for (train, _), frame in zip(folds, held, strict=True):
        assert_frame_equal(train.to_polars(), FRAME.filter(~pl.col("id").is_in([*frame["id"]])))
    sizes = [frame["user"].n_unique() if "by" in how else len(frame) for frame in held]
    assert max(sizes) - min(sizes) <= 1
    assert "by" not in how or sum(sizes) == FRAME["user"].n_unique()
    if "stratify" in how:
        counts = [Counter(frame.select(how["stratify"]).rows()) for frame in held]
        for label in set(FRAME.select(how["stratify"]).rows()):
            assert np.ptp([count[label] for count in counts]) <= 1
    for same in tl.from_polars(FRAME).cache().folds(k, **how), pickle.loads(pickle.dumps(folds)):
        assert_frame_equal(same[1][1].to_polars(), held[1])
    assert not scan.folds(k, seed=1, **how)[1][1].to_polars().equals(held[1])


def test_the_sides_for_a_seed_never_change(scan):
    sides = [scan.folds(5, **how)[0][1] for how in ({}, {"by": "user"}, {"stratify": "label"})]
    sides.append(scan.split(0.2, stratify="label")[1])
    assert [ids([side[:4]]) for side in sides] == GOLDEN


def test_each_fold_has_its_own_cache_and_a_cached_table_is_not_copied(scan, tmp_path):
    for _, validation in scan.folds(2, stratify="label"):
        assert_frame_equal(validation.cache(tmp_path).to_polars(), validation.to_polars())
    whole = scan.cache(tmp_path)
    for side in *whole.folds(2, by="user")[0], whole.take([4, 2]).rename({"id": "n"}).drop("user"):
        assert side.cache_path == whole.cache_path


def test_what_cannot_be_divided_is_explained(scan):
    with pytest.raises(ValueError, match="23 keys cannot fill 24 folds"):
        len(scan.folds(24, by="user")[0][0])
    with pytest.raises(ValueError, match="at least 2"):
        scan.folds(1)
    with pytest.raises(ValueError, match="not both"):
        scan.split(0.5, by="user", stratify="label")
    with pytest.raises(SchemaError, match="no column 'lable'"):
        scan.folds(3, stratify="lable")
