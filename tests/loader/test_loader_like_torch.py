"""The same arguments go to torch's loader and to ours, and the results are compared."""

import inspect
import itertools
import os
import time

import numpy as np
import pytest
import torch
from loader_datasets import FORKING, Items, Stream, draws, lists, mixed, plain, until
from torch.utils import data

import tabload as tl

pytestmark = pytest.mark.filterwarnings(*FORKING)

LOADERS = (data.DataLoader, tl.DataLoader)
WORKERS = pytest.mark.parametrize("workers", [0, 2])


class Several(Items):
    def __getitems__(self, keys):
        return [(key, len(keys)) for key in keys]


class Doubled(data.TensorDataset):
    def __getitem__(self, key):
        return tuple(2 * value for value in super().__getitem__(key))


def tensors(kind=data.TensorDataset, rows=11):
    return kind(torch.arange(rows * 2.0).reshape(2, rows).T, torch.arange(rows))


DATASETS = {
    "mixed": lambda: Items(11, lambda i: mixed(int(i))),
    "list": lambda: [(i, str(i)) for i in range(11)],
    "getitems": lambda: Several(11),
    "tensors": tensors,
    "tensors, overridden": lambda: tensors(Doubled),
    "subset": lambda: data.Subset(tensors(rows=20), [-1, *range(19, 0, -2)]),
    "concat": lambda: data.ConcatDataset([tensors(rows=4), data.Subset(tensors(), range(7))]),
}

OPTIONS = {
    "default": dict,
    "short tail": lambda: {"batch_size": 4},
    "drop_last": lambda: {"batch_size": 4, "drop_last": True},
    "no batch": lambda: {"batch_size": 12, "drop_last": True},
    "unbatched": lambda: {"batch_size": None},
    "collate": lambda: {"batch_size": 3, "collate_fn": tuple},
    "convert": lambda: {"batch_size": None, "collate_fn": lambda item: [item]},
    "sampler": lambda: {"batch_size": 2, "sampler": [7, 7, -1, 0, 3]},
    "tensor sampler": lambda: {"batch_size": 2, "sampler": torch.tensor([5, 1, 9])},
    "one-shot sampler": lambda: {"batch_size": 2, "sampler": (i for i in (4, 2, 8))},
    "random sampler": lambda: {
        "batch_size": 4,
        "sampler": data.RandomSampler(range(11), generator=torch.Generator().manual_seed(1)),
    },
    "distributed": lambda: {"batch_size": 4, "sampler": data.DistributedSampler(range(11), 2, 1)},
    "batch_sampler": lambda: {"batch_sampler": [[3], (1, 2), np.array([9, 0, 9]), range(4), {5}]},
}


def compare(dataset, options, **more):
    """Two epochs, since the second shows what a loader wrongly keeps or forgets."""
    theirs, ours = (kind(dataset(), **options(), **more) for kind in LOADERS)
    for _ in range(2):
        assert plain([*iter(ours)]) == plain([*iter(theirs)])


@pytest.mark.parametrize("dataset", DATASETS.values(), ids=DATASETS)
def test_the_grid_without_workers(dataset):
    for options in OPTIONS.values():
        compare(dataset, options)


@pytest.mark.parametrize("number", range(len(OPTIONS)), ids=list(OPTIONS))
def test_the_grid_on_processes(number):
    dataset = list(DATASETS.values())[number % len(DATASETS)]
    more = {"persistent_workers": True, "prefetch_factor": 1} if number % 3 else {}
    compare(dataset, list(OPTIONS.values())[number], num_workers=2, **more)


@pytest.mark.parametrize("dataset", DATASETS.values(), ids=DATASETS)
def test_the_grid_on_threads(dataset):
    for options in OPTIONS.values():
        ours = tl.DataLoader(dataset(), **options(), num_workers=3, worker_type="thread")
        assert plain([*iter(ours)]) == plain([*iter(data.DataLoader(dataset(), **options()))])


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("name", ["short tail", "drop_last", "unbatched", "collate"])
def test_iterable_datasets(name, workers):
    dataset = Stream([5, 0, 14], mixed, data.get_worker_info)
    compare(lambda: dataset, OPTIONS[name], num_workers=workers, persistent_workers=workers > 0)


@WORKERS
def test_data_pipes_are_sharded(workers):
    pipe = data.datapipes.iter.IterableWrapper(range(9)).sharding_filter()
    compare(lambda: pipe, OPTIONS["short tail"], num_workers=workers)


@WORKERS
def test_keys_need_not_be_row_numbers(workers):
    table = {"a": 1, ("b", 2): 2, 0.5: 3}
    compare(lambda: table, lambda: {"sampler": list(table), "batch_size": 2}, num_workers=workers)


@pytest.mark.parametrize("batch_size", [None, 1, 2])
@pytest.mark.parametrize("keys", [[[0, 1], [5, 2]], [slice(0, 2), slice(4, 6)]])
def test_a_tensor_dataset_takes_any_key(keys, batch_size):
    compare(tensors, lambda: {"sampler": keys, "batch_size": batch_size})


def test_a_stock_tensor_dataset_is_not_read_by_the_item(monkeypatch):
    monkeypatch.setattr(data.TensorDataset, "__getitem__", None)
    for name in ("tensors", "subset", "concat"):
        for options in ({"shuffle": True}, {"sampler": range(11)}):
            assert len([*tl.DataLoader(DATASETS[name](), 4, **options)]) == 3


@WORKERS
def test_an_endless_sampler_that_refills_one_list(workers):
    def refilling():
        batch = []
        for start in itertools.count():
            batch[:] = start, start + 1
            yield batch

    loader = tl.DataLoader(Items(0), batch_sampler=refilling(), num_workers=workers)
    assert lists(itertools.islice(loader, 30)) == [[i, i + 1] for i in range(30)]


def test_positional_order_and_attributes():
    theirs, ours = (inspect.signature(kind).parameters for kind in LOADERS)
    assert [(p.name, p.kind) for p in ours.values()][: len(theirs)] == [
        (p.name, p.kind) for p in theirs.values()
    ]
    dataset = Items(11)
    names = [name for name in theirs if name not in ("shuffle", "sampler", "batch_sampler")]
    workers = {"num_workers": 2, "prefetch_factor": 3, "multiprocessing_context": "spawn"}
    for name in ("default", "drop_last", "unbatched", "sampler", "batch_sampler"):
        for more in ({}, {**workers, "timeout": 2, "in_order": False, "worker_init_fn": print}):
            theirs, ours = (kind(dataset, **OPTIONS[name](), **more) for kind in LOADERS)
            assert [getattr(ours, n) for n in names] == [getattr(theirs, n) for n in names]
            assert len(ours) == len(iter(ours)) == len(theirs)
            assert isinstance(ours.sampler, type(theirs.sampler))
            for sampler in ("sampler", "batch_sampler"):
                given = [list(getattr(loader, sampler) or ()) for loader in (ours, theirs)]
                assert plain(given[0]) == plain(given[1])
    with pytest.raises(ValueError, match="should not be set"):
        ours.batch_size = 2


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 1.5},
        {"batch_size": None, "drop_last": True},
        {"num_workers": -1},
        {"timeout": -1},
        {"prefetch_factor": 2},
        {"prefetch_factor": -1, "num_workers": 1},
        {"persistent_workers": True},
        {"multiprocessing_context": "fork"},
        {"multiprocessing_context": "spoon", "num_workers": 1},
        {"sampler": [0], "shuffle": True},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_sampler": [[0]], "sampler": [0]},
        {"batch_sampler": [[0]], "drop_last": True},
        {"dataset": Stream([1]), "shuffle": True},
        {"dataset": Stream([1]), "sampler": [0]},
        {"dataset": Stream([1]), "batch_sampler": [[0]]},
    ],
    ids=lambda options: " ".join(options),
)
def test_bad_arguments_fail_at_construction(options):
    for kind in LOADERS:
        with pytest.raises(ValueError, match=r"\w"):
            kind(**{"dataset": Items(3), **options})


@WORKERS
@pytest.mark.parametrize("bad", [0, 2, 5])
def test_a_pass_goes_on_after_a_failed_batch(workers, bad):
    def outcomes(kind):
        batches = iter(kind(Items(6, lambda i: 60 // (i - bad)), num_workers=workers))
        for _ in range(8):
            try:
                yield next(batches).item()
            except (ZeroDivisionError, StopIteration) as error:
                yield type(error)

    assert list(outcomes(tl.DataLoader)) == list(outcomes(data.DataLoader))


@WORKERS
def test_a_samplers_error_comes_after_its_batches(workers):
    class Failing:
        def __len__(self):
            return 3

        def __iter__(self):
            yield from range(3)
            raise KeyError("sampler")

    batches = iter(tl.DataLoader(Items(3), sampler=Failing(), num_workers=workers))
    assert lists(itertools.islice(batches, 3)) == [[0], [1], [2]]
    with pytest.raises(KeyError, match="sampler"):
        next(batches)


def test_shuffling_follows_the_generator_or_the_global_seed():
    def epochs(**options):
        loader = tl.DataLoader(Items(50), 50, True, **options)
        return [next(iter(loader)).tolist() for _ in range(2)]

    def seeded(seed):
        torch.manual_seed(seed)
        return epochs()

    first, second = seeded(0)
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert seeded(0) == [first, second] != seeded(1)
    assert epochs(generator=torch.manual_seed(2)) == epochs(generator=torch.manual_seed(2))


@pytest.mark.parametrize("persistent", [False, True])
def test_every_worker_and_epoch_has_random_streams_of_its_own(persistent):
    def run():
        options = {"num_workers": 2, "persistent_workers": persistent, "seed": 1}
        loader = tl.DataLoader(Items(2, draws), None, **options)
        return [number for _ in range(2) for item in loader for number in item]

    numbers = run()
    assert len(set(numbers)) == 12
    assert run() == numbers


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_see_the_dataset_as_it_was_when_they_started(persistent):
    def init(worker):
        data.get_worker_info().dataset.rows += 10 * worker + 10

    def describe(_):
        info = data.get_worker_info()
        assert info.seed == torch.initial_seed()
        return info.id, info.num_workers, info.dataset.rows, info.dataset.tag, os.getpid()

    def run(kind):
        dataset = Items(3, describe)
        options = {"worker_init_fn": init, "persistent_workers": persistent}
        loader, seen = kind(dataset, None, num_workers=2, **options), []
        for dataset.tag in "ab":
            seen += loader
        return [row[:4] for row in seen], len({row[4] for row in seen})

    assert run(tl.DataLoader) == run(data.DataLoader)


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_out_of_order_batches_overtake_a_slow_one(kind, tmp_path):
    def item(i):
        if i == 0:
            until((tmp_path / "go").exists)
        return i

    batches = iter(tl.DataLoader(Items(40, item), num_workers=2, in_order=False, worker_type=kind))
    early = [next(batches).item() for _ in range(20)]
    (tmp_path / "go").touch()
    assert 0 not in early
    assert sorted(early + [batch.item() for batch in batches]) == list(range(40))


def test_a_timeout_is_a_runtime_error():
    loader = tl.DataLoader(Items(1, lambda _: time.sleep(60)), num_workers=1, timeout=0.05)
    with pytest.raises(RuntimeError, match=r"timed out after 0.05 seconds.*worker 0 \(pid \d+"):
        next(iter(loader))
