"""What the process tests run in workers. It imports little, since every worker imports it."""

import ctypes
import os
import random
import time
from dataclasses import dataclass

import numpy as np
import torch


@dataclass
class Sample:
    features: torch.Tensor
    name: str


class TwoArguments(Exception):
    def __init__(self, row, reason):
        super().__init__(f"row {row}: {reason}")
        self.row = row


class FailsToLoad:
    def __reduce__(self):
        return int, ("not a number",)


def call(task):
    function, *arguments = task
    return function(*arguments)


def echo(value):
    return value


def throw(kind, *arguments):
    raise kind(*arguments)


def dataset():
    return torch.utils.data.get_worker_info().dataset


def draw(_=None):
    info = torch.utils.data.get_worker_info()
    numbers = random.random(), np.random.rand(), torch.rand(()).item()
    return info.id, info.num_workers, info.seed, *numbers


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.005)


def hold_the_gil(path):
    path.touch()
    ctypes.PyDLL(None).sleep(600)
