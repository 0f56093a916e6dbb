"""The weighted, token and group samplers."""

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import tabload as tl


def drawn(sampler):
    return np.concatenate(list(sampler))


def test_rows_are_drawn_by_their_weights():
    weights = np.array([1, 0, 3, 6, 0])
    counts = np.bincount(
        drawn(tl.WeightedBatchSampler(weights, 999, num_samples=50_000, seed=0)), minlength=5
    )
    assert counts[1] == counts[4] == 0
    assert stats.chisquare(counts[weights > 0], [5000, 15_000, 30_000]).pvalue > 0.001


def test_without_replacement_the_first_draw_follows_the_weights():
    sampler = tl.WeightedBatchSampler([1, 0, 3], 2, replacement=False, seed=0)
    orders = [drawn(sampler).tolist() for _ in range(1000)]
    assert orders.count([2, 0]) + orders.count([0, 2]) == 1000
    assert 700 < orders.count([2, 0]) < 800


def test_classes_are_balanced_past_2_to_the_24_rows():
    labels = np.zeros(2**24 + 1000, np.int8)
    labels[-100:] = 1
    rows = drawn(tl.WeightedBatchSampler.balanced(labels, 4096, num_samples=20_000, seed=0))
    assert 0.48 < labels[rows].mean() < 0.52
    assert len(np.unique(rows[rows >= len(labels) - 100])) == 100


@given(st.lists(st.integers(0, 200), max_size=300), st.integers(200, 900))
def test_padded_batches_keep_to_the_budget(lengths, budget):
    sampler = tl.TokenBatchSampler(lengths, budget, seed=0)
    for batches in (list(sampler), list(sampler)):
        assert len(batches) == len(sampler)
        assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
        assert all(len(batch) * max(lengths[row] for row in batch) <= budget for batch in batches)


def test_buckets_waste_little_and_change_each_epoch():
    lengths = np.random.default_rng(0).geometric(0.02, 50_000)
    sampler = tl.TokenBatchSampler(torch.from_numpy(lengths), 4096, seed=0)
    assert lengths.sum() / (len(sampler) * 4096) > 0.85
    assert len({*map(frozenset, sampler)} & {*map(frozenset, sampler)}) < 10


@given(st.lists(st.sampled_from([*"abcdefg", None]), min_size=1), st.integers(1, 4))
def test_a_group_stays_together(keys, size):
    table = tl.from_polars(pl.DataFrame({"key": keys}).with_row_index("id"))
    sampler = tl.GroupBatchSampler(table.select("key").to_polars(), size, seed=1)
    batches = [batch["id"].tolist() for batch in tl.DataLoader(table, batch_sampler=sampler)]
    assert batches == list(sampler)
    for batch in batches:
        present = dict.fromkeys(keys[row] for row in batch)
        assert batch == [row for key in present for row in range(len(keys)) if keys[row] == key]
        assert len(present) == size or batch is batches[-1]
    assert sum(map(len, batches)) == len(keys)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tl.WeightedBatchSampler([1, -1], 2), "not negative"),
        (lambda: tl.WeightedBatchSampler([0, 0], 2), "above 0"),
        (lambda: tl.WeightedBatchSampler([1, None], 2), "finite"),
        (
            lambda: tl.WeightedBatchSampler([1, 0], 2, num_samples=2, replacement=False),
            "cannot draw",
        ),
        (lambda: tl.TokenBatchSampler([1, 9], 8), "row 1 has length 9"),
        (lambda: tl.GroupBatchSampler([1], 0), "groups_per_batch"),
        (lambda: len(tl.DataLoader([1, 2], batch_sampler=tl.GroupBatchSampler([1], 1))), "1 rows"),
        (lambda: tl.DataLoader([1], sampler=tl.GroupBatchSampler([1], 1)), "batch_sampler="),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()
