"""Each safeguard against a race, with it and without: the double must see the difference."""

import gpu_double
import numpy as np
import pytest
import torch

from tabload.device import open_delivery, quarantine

CUDA = torch.device("cuda")


@pytest.fixture
def gpu(monkeypatch):
    return gpu_double.plug_in(monkeypatch)


@pytest.fixture(params=[True, False], ids=["safe", "sabotaged"])
def safe(request):
    return request.param


def nothing(*_):
    pass


def fetch(delivery, value, wrap=lambda tensor: tensor):
    """Two batches full of `value`, of which nothing but the result keeps the block alive."""
    block = delivery.allocate(1024)
    numbers = block.view(np.int64)
    numbers[:] = value
    return delivery.stage([wrap(torch.from_numpy(half)) for half in np.split(numbers, 2)], block)


def is_full_of(tensor, value):
    return bool((tensor == value).all())


def test_training_waits_for_the_copy(gpu, monkeypatch, safe):
    if not safe:
        monkeypatch.setattr(gpu, "wait", nothing)
    _, batch = fetch(open_delivery(False, CUDA), 7).claim()
    assert is_full_of(gpu.value(batch), 7) == safe


def test_claiming_does_not_block_the_host(gpu):
    _, batch = fetch(open_delivery(False, CUDA), 7).claim()
    assert not is_full_of(batch, 7)
    assert not gpu.drains


def test_device_memory_outlasts_the_kernels_that_read_it(gpu, monkeypatch, safe):
    if not safe:
        monkeypatch.setattr(gpu, "record_stream", nothing)
    read = gpu.read(fetch(open_delivery(False, CUDA), 7).claim()[1])
    gpu.finish()
    assert is_full_of(read, 7) == safe


def test_host_memory_outlasts_our_copy(gpu, monkeypatch, safe):
    if not safe:
        monkeypatch.setattr("tabload.device.upload.owner", torch.from_numpy)
    _, batch = fetch(open_delivery(False, CUDA), 7).claim()
    assert is_full_of(gpu.value(batch), 7) == safe


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("removed", [None, "guard", "drain"])
def test_host_memory_outlasts_the_users_copy(gpu, monkeypatch, packed, removed):
    monkeypatch.setattr(quarantine, "MAX_BYTES", 4096)
    if removed:
        monkeypatch.setattr(quarantine if removed == "guard" else gpu, removed, nothing)
    wrap = torch.clone if packed else lambda tensor: tensor
    # A delivery each, so that every copy also outlives its loader.
    reads = [gpu.read(fetch(open_delivery(True, None), n, wrap).claim()[1]) for n in range(20)]
    gpu.finish()
    assert all(map(is_full_of, reads, range(20))) == (removed is None)


def test_host_memory_outlasts_a_custom_objects_copy(gpu, monkeypatch, safe):
    if not safe:
        monkeypatch.setattr(quarantine, "guard", nothing)

    class Custom:
        def __init__(self, tensor):
            self.tensor = tensor

        def to(self, device):
            return [gpu.read(self.tensor)]

    _, (batch,) = fetch(open_delivery(False, CUDA), 7, Custom).claim()
    assert is_full_of(gpu.value(batch), 7) == safe


def test_a_block_dropped_during_a_drain_waits_for_the_next(gpu, monkeypatch):
    monkeypatch.setattr(quarantine, "MAX_BYTES", 1)
    delivery, reads = open_delivery(True, None), []
    held = fetch(delivery, 7).claim()
    fetch(delivery, 0)

    def drain_while_training_goes_on():
        gpu.finish()
        reads.append(gpu.read(held[1]))
        held.clear()

    monkeypatch.setattr(gpu, "drain", drain_while_training_goes_on)
    delivery.allocate(64)
    gpu.finish()
    assert is_full_of(reads[0], 7)


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 8192), ("MAX_BLOCKS", 8)])
def test_the_quarantine_is_bounded_and_drains_seldom(gpu, monkeypatch, limit, value):
    monkeypatch.setattr(quarantine, limit, value)
    delivery = open_delivery(True, None)
    for n in range(81):
        fetch(delivery, n).claim()
    assert gpu.pinned_peak == 8192
    assert len(gpu.drains) == 10


def test_uploads_never_drain_and_free_their_host_blocks(gpu, monkeypatch):
    monkeypatch.setattr(quarantine, "MAX_BYTES", 1)
    delivery = open_delivery(True, CUDA)
    for n in range(5):
        fetch(delivery, n).claim()
    gpu.finish()
    assert (gpu.drains, gpu.pinned_now) == ([], 0)


@pytest.mark.parametrize("device", [None, CUDA], ids=["pinned", "cuda"])
def test_a_held_batch_survives_its_neighbours_and_unclaimed_fetches(gpu, monkeypatch, device):
    monkeypatch.setattr(quarantine, "MAX_BYTES", 1)
    delivery, held = open_delivery(True, device), []
    for n in range(10):
        fetch(delivery, -1)
        held.append(fetch(delivery, n).claim()[1])
        gpu.finish()
    gpu.finish()
    assert all(map(is_full_of, held, range(10)))
