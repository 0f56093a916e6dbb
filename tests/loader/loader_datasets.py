"""Datasets and checks that the loader's tests share. Workers import this by name."""

import os
import random
import time
from collections import namedtuple
from collections.abc import Mapping

import numpy as np
import torch
from torch.utils.data import IterableDataset

import tabload as tl

Point = namedtuple("Point", "x y")

# What torch's loader, and Python when it forks, say about the machine rather than the test.
FORKING = ["ignore:.*use of fork:DeprecationWarning", "ignore:This DataLoader will create"]


class Items:
    """`make(key)` for each key."""

    def __init__(self, rows, make=int):
        self.rows, self.make = rows, make

    def __len__(self):
        return self.rows

    def __getitem__(self, key):
        return self.make(key)


class Batches:
    """`make(indices)` for each batch."""

    def __init__(self, rows, make=np.copy):
        self.rows, self.make = rows, make

    def __len__(self):
        return self.rows

    def __getbatch__(self, indices):
        return self.make(indices)


class Stream(IterableDataset):
    """Worker `i` yields `make(n)` for `counts[i]` numbers of its own, from `100 * i`."""

    def __init__(self, counts, make=int, ask=tl.get_worker_info):
        self.counts, self.make, self.ask = counts, make, ask

    def __iter__(self):
        worker = info.id if (info := self.ask()) else 0
        return map(self.make, range(100 * worker, 100 * worker + self.counts[worker]))


def mixed(i):
    return {
        "image": torch.full((2, 3), i, dtype=torch.bfloat16),
        "array": np.array([i, -i], np.int16),
        "point": Point(float(i), [i % 2 == 0, np.float32(i)]),
        "name": f"row {i}",
    }


def draws(_):
    return random.random(), np.random.rand(), torch.rand(()).item()


def with_pid(batch):
    return batch, os.getpid()


def plain(value):
    """A value that equals another's only if their types, dtypes, shapes and contents do."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, value.shape, value.tolist()
    if isinstance(value, Mapping):
        return type(value), [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [plain(item) for item in value]
    return type(value), value


def lists(batches):
    return [batch.tolist() for batch in batches]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
