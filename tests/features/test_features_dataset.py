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
