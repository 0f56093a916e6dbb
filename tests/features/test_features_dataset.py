import gc
import io
import itertools
import re
import sys
import weakref

import numpy as np
import polars as pl
import pytest

import tabload as tl
from tabload.features import Features, HashBuckets, QuantileBuckets, Standardize, Vocabulary


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    return pl.DataFrame(
        {
            "i1": rng.integers(0, 99, 3000),
            "i2": rng.integers(0, 9, 3000),
            "price": rng.normal(size=3000),
            "*": rng.choice(list("abcde"), 3000),
            "user": rng.integers(0, 2**62, 3000),
        }
    )


def fit(data):
    return Features.fit(
        data,
        dense=Standardize(pl.col(r"^i\d+$").log1p()),
        price=QuantileBuckets("price", buckets=8),
        word=Vocabulary("*"),
        user=HashBuckets("user", cardinality=100),
    )


def test_a_dataset_is_read_once_and_fits_as_its_frame_does(frame, tmp_path):
    frame.write_parquet(tmp_path / "t.parquet", row_group_size=700)
    sizes = []

    def count(piece):
        sizes.append(len(piece))
        return piece

    dataset = tl.scan_parquet(tmp_path / "t.parquet").map_batches(count)
    assert dataset.schema == frame.schema
    sizes.clear()
    fit(dataset).save(tmp_path / "a.json")
    fit(frame).save(tmp_path / "b.json")
    assert len(frame) <= sum(sizes) < 2 * len(frame)
    assert (tmp_path / "a.json").read_text() == (tmp_path / "b.json").read_text()


def test_a_long_fit_and_a_long_extend_show_their_progress(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    # Each look at the clock finds it later, so the work seems long.
    monkeypatch.setattr("tqdm.std.time", itertools.count(0, 10).__next__)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    table = tl.from_polars(pl.DataFrame({"a": range(500)})).filter(pl.col("a") >= 200)
    Features.fit(table, f=Vocabulary("a")).extend(table)
    for activity in ("Fitting features", "Extending vocabularies"):
        assert re.search(f"{activity}: 100%.* 300/300", terminal.getvalue())


def test_expressions_serve_in_stacks_caches_and_transforms(frame, tmp_path):
    dataset, features = tl.from_polars(frame), fit(frame)
    expected = frame.select(features.exprs())
    codes = [expr for name in ("price", "word", "user") for expr in features[name].exprs()]
    stacked = dataset.select(dense=tl.stack(*features["dense"].exprs()), codes=tl.stack(*codes))
    batch = stacked.cache(tmp_path)[: len(frame)]
    np.testing.assert_array_equal(batch["dense"], expected[:, :2].to_numpy())
    np.testing.assert_array_equal(batch["codes"], expected[:, 2:].to_numpy())
    (batch,) = tl.DataLoader(dataset, batch_size=len(frame), transform=features.exprs())
    assert {name: batch[name].tolist() for name in batch} == expected.to_dict(as_series=False)


def test_threads_fit_many_row_groups_to_the_same_bits_as_one_frame(tmp_path):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({"n": rng.zipf(1.3, 1_500_000), "x": rng.normal(size=1_500_000)})
    frame = frame.with_columns(s=pl.col("n").cast(pl.String) + "-with-a-long-tail")
    frame.write_parquet(tmp_path / "a.parquet", row_group_size=90_000)
    declared = {"ids": Vocabulary("n", "s", min_count=2), "x": Standardize("x")}
    ours = Features.fit(tl.scan_parquet(tmp_path), **declared)
    for name, values in ours["ids"].values.items():
        counts = frame.group_by(name).len().filter(pl.col("len") >= 2)
        assert values.equals(counts.sort("len", name, descending=[True, False])[name])
    whole = Features.fit(frame, x=declared["x"])["x"]
    assert (ours["x"].means, ours["x"].scales) == (whole.means, whole.scales)


def test_requests_of_any_schema_reuse_the_same_expressions():
    fitted = Features.fit(pl.DataFrame({"a": [7, 7, 5], "b": [1, 2, 2]}), f=Vocabulary("a", "b"))
    stacked = tl.stack(fitted["f"].exprs())
    requests = [{"a": 7, "b": 1}, {"b": 2, "a": 5}, {"a": None, "b": 9}, {"a": 5, "b": 1}]
    got = [tl.from_polars(pl.DataFrame([r])).select(x=stacked)[:]["x"].tolist() for r in requests]
    assert got == [[[3, 4]], [[4, 3]], [[1, 2]], [[4, 4]]]


def test_a_remembered_plan_does_not_keep_its_vocabulary_alive():
    frame = pl.DataFrame({"a": [7]})
    feature = Features.fit(frame, f=Vocabulary("a"))["f"]
    encoder = weakref.ref(feature._fit.encoders["a"])
    assert tl.from_polars(frame).select(feature.exprs())[:]["a"].tolist() == [3]
    del feature
    while gc.collect():
        pass
    assert encoder() is None


def test_a_cache_samples_the_users_functions_in_a_feature_but_not_the_feature(tmp_path):
    frame = pl.DataFrame({"a": [7, 5]})
    through_python = pl.col("a").map_batches(lambda s: s.abs(), pl.Int64, is_elementwise=True)
    for source, sampled in [(pl.col("a").abs(), False), (through_python, True)]:
        exprs = Features.fit(frame, f=Vocabulary(source))["f"].exprs()
        entry = tl.from_polars(frame).select(exprs).cache(tmp_path).cache_path
        assert (entry / "samples.json").exists() == sampled
