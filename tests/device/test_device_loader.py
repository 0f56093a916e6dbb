"""The whole loader over the double."""

import threading

import gpu_double
import numpy as np
import pyarrow as pa
import pytest
import torch

import tabload as tl

ROWS = 100_000  # several fetches
IDS = np.arange(ROWS)

both_ways = pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}], ids=str)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr("tabload.device.quarantine.MAX_BYTES", 1)
    return gpu_double.plug_in(monkeypatch)


class Columns:
    def __len__(self):
        return ROWS

    def __getbatch__(self, indices):
        return {"id": indices.copy(), "twice": indices * 2}


class Items:
    def __len__(self):
        return ROWS

    def __getitems__(self, indices):
        return Columns().__getbatch__(np.array(indices))


def table():
    lists = pa.LargeListArray.from_arrays(np.arange(ROWS + 1), IDS)
    names = pa.array(IDS).cast(pa.string())
    return tl.from_arrow(pa.table({"id": IDS, "twice": IDS * 2, "lists": lists, "name": names}))


def recompute(batch):
    return tl.Batch(batch, twice=batch["id"] * 2)


ROUTES = {
    "table": lambda: {"dataset": table()},
    "shuffled": lambda: {"dataset": table(), "shuffle": True},
    "window": lambda: {"dataset": table(), "shuffle": "window"},
    "transform": lambda: {"dataset": table().cache(), "transform": recompute},
    "no workers": lambda: {"dataset": table().cache(), "num_workers": 0},
    "own dataset": lambda: {"dataset": Columns()},
    "processes": lambda: {
        "dataset": Items(),
        "collate_fn": torch.utils.data.default_convert,
        "worker_type": "process",
    },
}


def load(route, **options):
    return tl.DataLoader(**{"batch_size": 4096, "num_workers": 2, **ROUTES[route](), **options})


def read_late(gpu, loader):
    """Whether an epoch is intact when each batch is dropped before the GPU has read it."""
    reads = [(gpu.read(batch["id"]), gpu.read(batch["twice"])) for batch in loader]
    gpu.finish()
    ids, twice = map(torch.cat, zip(*reads, strict=True))
    return np.array_equal(ids.sort().values, IDS) and torch.equal(twice, ids * 2)


@both_ways
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_survives_a_late_gpu(gpu, route, options):
    assert read_late(gpu, load(route, **options))


def test_a_missing_wait_is_seen(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "wait", lambda *_: None)
    assert not np.array_equal(gpu.value(next(iter(load("table", device="cuda")))["id"]), IDS[:4096])


@both_ways
def test_batches_held_across_an_epoch(gpu, options):
    loader = load("table", **options)
    held = list(loader)
    assert read_late(gpu, loader)
    for tensors in ([batch["id"] for batch in held], [batch["lists"].values for batch in held]):
        assert np.array_equal(torch.cat(tensors), IDS)
        assert all(gpu.is_on(t, 0) if "device" in options else gpu.is_pinned(t) for t in tensors)
    assert held[0]["name"][7].as_py() == "7"


@both_ways
@pytest.mark.parametrize("route", ["shuffled", "own dataset", "processes"])
def test_the_training_thread_neither_copies_nor_drains(gpu, route, options):
    for _ in load(route, **options):
        pass
    threads = gpu.drains + [thread for _, _, thread in gpu.uploads]
    assert threading.current_thread() not in threads


def test_a_fetch_of_fixed_columns_is_one_block_and_one_copy(gpu):
    dataset = table().select("id", "twice").cache()
    batches = list(tl.DataLoader(dataset, batch_size=256, shuffle=True, device="cuda:1"))
    assert len(gpu.host) == len(gpu.uploads) < len(batches) / 10
    assert {index for index, _, _ in gpu.uploads} == {1}


def test_an_absent_gpu_fails_at_construction(gpu):
    with pytest.raises(ValueError, match="cuda:7"):
        load("table", device="cuda:7")
