"""`tl.mix`, by what a loader yields. Row `r` of source `s` has the id `s * APART + r`."""

import json
import pickle
from collections import Counter
from fractions import Fraction
from itertools import islice

import numpy as np
import polars as pl
import pytest
import torch
from effort import examples
from hypothesis import example, given
from hypothesis import strategies as st
from loader_datasets import Batches, Items
from torch.utils.data import BatchSampler, ConcatDataset, RandomSampler, Subset, TensorDataset

import tabload as tl
from tabload.errors import SchemaError, StateError

APART = 10**10
every_shuffle = pytest.mark.parametrize("shuffle", [False, True, "window"])


def virtual(source, rows):
    return Batches(rows, lambda keys: {"id": keys + source * APART})


def table(source, rows):
    return tl.from_polars(pl.DataFrame({"id": np.arange(rows) + source * APART}))


def files(folder, source, rows, group=16):
    table(source, rows).to_polars().write_parquet(folder / f"{source}.pq", row_group_size=group)
    return tl.scan_parquet(folder / f"{source}.pq")


def virtual_mix(lengths, weights, **options):
    return tl.mix([virtual(*source) for source in enumerate(lengths)], weights, **options)


def load(dataset, batch_size, shuffle, window_rows=40, **options):
    window_rows = None if shuffle is True else window_rows
    options = {"seed": 0, "num_workers": 0, "window_rows": window_rows} | options
    return tl.DataLoader(dataset, batch_size, shuffle, **options)


def batches(loader, count=None):
    return [batch["id"].tolist() for batch in islice(loader, count)]


def flat(lists):
    return [item for one in lists for item in one]


def of_source(ids, source):
    return [i % APART for i in ids if i // APART == source]


@st.composite
def mixes(draw):
    lengths = draw(st.lists(st.integers(1, 150), min_size=1, max_size=4))
    weights = [draw(st.sampled_from([0.1, 0.3, 1, 1, 2.5, 7])) for _ in lengths]
    return lengths, weights, draw(st.none() | st.integers(1, 400))


@every_shuffle
@examples(15)
@given(mixes(), st.integers(1, 40), st.integers(1, 120))
def test_batches_are_in_proportion_and_a_source_is_used_up_first(shuffle, case, size, window):
    lengths, weights, num_rows = case
    shares = [Fraction(str(w)) / sum(Fraction(str(w)) for w in weights) for w in weights]
    loader = load(virtual_mix(lengths, weights, num_rows=num_rows), size, shuffle, window)
    got = batches(loader)
    longest = int(min(length / share for length, share in zip(lengths, shares, strict=True)))
    assert (len(flat(got)), len(got)) == (num_rows or longest, len(loader))
    for source, (length, share) in enumerate(zip(lengths, shares, strict=True)):
        assert all(abs(len(of_source(b, source)) - share * len(b)) <= 2 for b in got)
        rows = of_source(flat(got), source)
        assert abs(len(rows) - share * len(flat(got))) < 1
        assert num_rows or len(rows) <= length
        for one_pass in (rows[at : at + length] for at in range(0, len(rows), length)):
            assert len(set(one_pass) & set(range(length))) == len(one_pass)
            assert shuffle or one_pass == list(range(len(one_pass)))


@examples(15)
@given(st.lists(st.floats(0, 9), min_size=5, max_size=40), st.integers(1, 300))
@example(np.log([1, 17, 32, 206, 294, 1000]), 77)  # the hardest weights that a search found
def test_many_sources_are_within_two_rows_of_their_rounded_shares(logs, size):
    lengths = np.exp(logs).astype(int)
    mixed = virtual_mix(lengths.tolist(), lengths.tolist(), num_rows=3 * int(lengths.sum()))
    for ids in batches(load(mixed, size, True), 100):
        counts = np.bincount(np.array(ids) // APART, minlength=len(lengths))
        assert abs(counts - np.rint(lengths / lengths.sum() * len(ids))).max() <= 2


@every_shuffle
@examples(8)
@given(mixes(), st.integers(1, 20), st.integers(1, 3), st.integers(1, 3), st.integers(0, 6))
def test_shards_resume_on_any_world_size(shuffle, case, size, world, later, steps):
    lengths, weights, num_rows = case
    mixed = virtual_mix(lengths, weights, num_rows=num_rows)

    def ranks(world):
        return [
            load(mixed, size, shuffle, shard=(r, world), even_steps=False) for r in range(world)
        ]

    whole, stopped = [batches(loader) for loader in ranks(world)], ranks(world)
    assert len(flat(flat(whole))) == len(mixed)
    for source, length in enumerate(lengths):
        times = Counter(of_source(flat(flat(whole)), source))
        assert np.ptp([times[row] for row in range(length)]) <= 1
    steps = max(min(steps, len(whole[0]) - 1), 0)
    before, resumed = [batches(loader, steps) for loader in stopped], ranks(later)
    for loader in resumed:
        loader.load_state_dict(json.loads(json.dumps(stopped[0].state_dict())))
    after = [batches(loader) for loader in resumed]
    if later == world:
        assert [a + b for a, b in zip(before, after, strict=True)] == whole
    elif steps:
        assert sorted(flat(flat(before + after))) == sorted(flat(flat(whole)))


@every_shuffle
@pytest.mark.parametrize("workers", [0, 2])
def test_files_stream_the_rows_of_the_order(tmp_path, shuffle, workers):
    sources = [files(tmp_path, *source) for source in enumerate([3, 70, 500])]
    mixed = tl.mix(sources, [1, 4, 5], num_rows=301)
    options = {"shard": (1, 2), "num_workers": workers, "drop_last": True}
    loader, again = (load(mixed, 7, shuffle, **options) for _ in range(2))
    starts = np.array([0, 3, 73])  # the sampler lists the rows of all sources, end to end
    rows = np.array(list(loader.sampler))[:147]
    owners = starts.searchsorted(rows, "right") - 1
    got = batches(loader, 9)
    again.load_state_dict(loader.state_dict())
    assert flat(got + batches(again)) == (rows - starts[owners] + owners * APART).tolist()
    assert bool(mixed._source.uncached()) == (shuffle is not True)


@pytest.mark.parametrize("shuffle", [True, "window"])
@pytest.mark.parametrize("kind", ["files", "cached"])
def test_every_positive_and_a_fresh_tenth_of_the_negatives(tmp_path, shuffle, kind):
    pos, neg = files(tmp_path, 0, 97), files(tmp_path, 1, 5003, group=5003)
    pos, neg = (pos.cache(), neg.cache(tmp_path / "cache")) if kind == "cached" else (pos, neg)
    loader = load(tl.mix([pos, neg], [len(pos), len(neg) / 10]), 64, shuffle, window_rows=300)
    epochs = [flat(batches(loader)) for _ in range(2)]
    first, second = (set(of_source(ids, 1)) for ids in epochs)
    assert all(sorted(of_source(ids, 0)) == list(range(97)) for ids in epochs)
    assert len(first) == len(second) == 500
    assert len(first & second) < 150
    assert {row // 1001 for row in first} == set(range(5))


@given(st.integers(1, 10**10), st.integers(1, 10**10), st.sampled_from([3, 7, 10, 100]))
def test_float_weights_lose_no_row(pos, neg, part):
    mixed = virtual_mix([pos, neg], [pos, neg / part])
    assert mixed._source.mixture.interleaving.counts == [pos, neg // part]


@pytest.mark.parametrize("seed", range(4))
def test_many_sources_stay_in_proportion(seed):
    weights = np.random.default_rng(seed).lognormal(0, 1, 5 + 5 * seed)
    mixed = virtual_mix([9000] * len(weights), weights, num_rows=20_000)
    owners = np.reshape(batches(load(mixed, 500, True)), (-1, 100)) // APART
    counts = (owners[..., None] == np.arange(len(weights))).sum(axis=1)
    assert abs(counts - 100 * weights / weights.sum()).max() <= 2


@every_shuffle
def test_five_billion_rows_resume_near_their_end(shuffle):
    mixed = virtual_mix([3 * 10**9 + 1, 4 * 10**9], [0.6, 0.4])
    loader = load(mixed, 1000, shuffle, window_rows=None)
    assert len(mixed) == 5 * 10**9 + 1
    assert len(of_source(batches(loader, 1)[0], 0)) == 600
    state = loader.state_dict()
    state["legs"][0][-1] = len(loader) - 2
    loader.load_state_dict(state)
    full, last = batches(loader)
    assert (len(set(full)), len(last)) == (1000, 1)
    assert len(of_source(full, 0)) in (599, 600, 601)


# Saved state counts on these.
GOLDEN = {
    False: (293175213979480156, "shuffle=False"),
    True: (293175429230197699, "shuffle=True"),
    "window": (293175437178045181, 'shuffle="window", window_rows=1000, blocks 83bd3e34'),
}


@every_shuffle
def test_the_order_never_changes(shuffle):
    mixed = virtual_mix([5, 5000, 90_000, 300, 64], [1, 9, 5, 0.5, 2], num_rows=12_000)
    loader = load(mixed, 3000, shuffle, window_rows=1000, seed=7, shard=(1, 2))
    loader.set_epoch(3)
    checksum = sum(i * row for i, row in enumerate(flat(batches(loader)), 1))
    state = loader.state_dict()
    expected, order = GOLDEN[shuffle]
    assert (checksum, state["data"]) == (expected, "295be85f676a3530")
    counts = "mixing 686 + 6171 + 3429 + 343 + ... rows (e432f3d3cb81c803)"
    assert state["order"] == f"{order}, {counts}"


@every_shuffle
def test_a_pickled_mix_gives_the_same_batches(tmp_path, shuffle):
    mixed = tl.mix([files(tmp_path, 0, 90).cache(), files(tmp_path, 1, 200)], [1, 1])
    early = pickle.dumps(mixed)
    expected = batches(load(mixed, 16, shuffle))
    for copy in map(pickle.loads, [early, pickle.dumps(mixed)]):
        assert batches(load(copy, 16, shuffle)) == expected


def test_processes_and_transforms(tmp_path):
    mixed = tl.mix([files(tmp_path, 0, 90).cache(), table(1, 200).cache()], [1, 1])
    options = {"transform": [pl.col("id") + 1, dict], "worker_type": "process", "num_workers": 1}
    got = flat(batches(load(mixed, 16, True, **options)))
    assert [i - 1 for i in got] == flat(batches(load(mixed, 16, True)))


def test_other_kinds_of_source():
    kinds = tl.mix(
        [table(0, 4), virtual(1, 9), Subset(table(2, 9), [8, 7]), table(3, 0)], [2, 2, 1, 0]
    )
    expected = [0, 1, 2, 3, *range(APART, APART + 4), 2 * APART + 7, 2 * APART + 8]
    assert sorted(flat(batches(load(kinds, 3, False)))) == expected
    tensors = tl.mix([TensorDataset(torch.zeros(9)), TensorDataset(torch.ones(3))], [2, 1])
    assert [x.sum().item() for (x,) in load(tensors, 3, True)] == [1, 1, 1]


def test_state_for_another_mix_is_refused():
    loader = load(virtual_mix([50, 80], [1, 1]), 8, True)
    batches(loader, 2)
    load(virtual_mix([50, 80], [3, 3]), 8, True).load_state_dict(state := loader.state_dict())
    for other, message in [
        (virtual_mix([50, 80], [2, 3], num_rows=100), r"mixing 50 \+ 50 rows.*mixing 40 \+ 60"),
        (virtual_mix([50, 80], [1, 1], num_rows=90), "mixing 45"),
        (virtual_mix([50, 81], [1, 1]), "other data"),
        (tl.mix([table(0, 50), table(1, 80)], [1, 1]), "other data"),
    ]:
        with pytest.raises(StateError, match=message):
            load(other, 8, True).load_state_dict(state)


def test_a_framework_may_wrap_the_loaders_own_sampler():
    loader = load(mixed := virtual_mix([20, 500], [1, 1]), 8, True)
    rebuilt = tl.DataLoader(mixed, batch_sampler=BatchSampler(loader.sampler, 8, False))
    assert batches(rebuilt) == batches(loader)
    unseeded = tl.DataLoader(mixed, 8, True)
    unseeded.sampler.generator = torch.Generator()  # as Accelerate does
    assert sum(row < 20 for row in unseeded.sampler) == 20
    assert max(unseeded.sampler) > 40


def test_errors_say_what_to_do():
    a, b = table(0, 5), table(1, 5)
    mixed = tl.mix([a, b], [1, 1])
    for error, message, call in [
        (TypeError, "list of datasets", lambda: tl.mix(a, [1])),
        (ValueError, "at least one", lambda: tl.mix([], [])),
        (TypeError, "list of numbers", lambda: tl.mix([a], 1)),
        (ValueError, "2 datasets and 1 weights", lambda: tl.mix([a, b], [1])),
        (ValueError, "not negative", lambda: tl.mix([a, b], [1, -1])),
        (ValueError, "finite", lambda: tl.mix([a, b], [1, float("nan")])),
        (ValueError, "above 0", lambda: tl.mix([a, b], [0, 0])),
        (ValueError, "num_rows", lambda: tl.mix([a, b], [1, 1], num_rows=0)),
        (ValueError, r"datasets\[1\] has no rows", lambda: tl.mix([a, table(1, 0)], [1, 1])),
        (TypeError, "__getbatch__", lambda: tl.mix([a, Items(3)], [1, 1])),
        (TypeError, "itself a mix", lambda: tl.mix([a, mixed], [1, 1])),
        (SchemaError, "'id'", lambda: tl.mix([a, b.select(x="id")], [1, 1])),
        (TypeError, "cannot be indexed", lambda: mixed[0]),
        (TypeError, "in a Subset", lambda: tl.DataLoader(Subset(mixed, [0]))),
        (TypeError, "in a ConcatDataset", lambda: tl.DataLoader(ConcatDataset([a, mixed]))),
        (ValueError, "its own rows", lambda: tl.DataLoader(mixed, sampler=RandomSampler(mixed))),
        (
            ValueError,
            "its own rows",
            lambda: tl.DataLoader(mixed, batch_sampler=tl.WeightedBatchSampler([1] * 10, 2)),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


def numbered(start, stop):
    return tl.from_polars(pl.select(id=pl.int_range(start, stop)))


def test_each_pass_over_a_small_source_has_an_order_of_its_own():
    mixed = tl.mix([numbered(0, 4096)], [1], num_rows=20 * 4096)
    assert len({tuple(batch["id"].tolist()) for batch in tl.DataLoader(mixed, 4096, True)}) == 20


def test_float32_weights_cost_no_row():
    assert len(tl.mix([numbered(0, 9000), numbered(0, 1000)], torch.tensor([0.9, 0.1]))) == 10_000
