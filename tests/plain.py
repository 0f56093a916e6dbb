"""Batches as plain Python values, to compare with independent answers."""

import math
import pickle
import subprocess
import sys
import textwrap

import pyarrow as pa
import torch

import tabload as tl


def values(column):
    """One value a row. NaN becomes the text "nan", so that it equals itself."""
    if isinstance(column, dict):
        columns = {name: values(child) for name, child in column.items()}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if isinstance(column, tl.Ragged):
        assert column.offsets.dtype == torch.int64
        assert (column.offsets[0], column.offsets[-1]) == (0, len(column.values))
        return [values(items) for items in column.values.split(column.lengths.tolist())]
    if isinstance(column, pa.Array):
        column.validate(full=True)
        return without_nan(column.to_pylist())
    assert column.is_contiguous()
    return without_nan(column.tolist())


def without_nan(value):
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    if isinstance(value, dict):
        return {name: without_nan(item) for name, item in value.items()}
    return "nan" if isinstance(value, float) and math.isnan(value) else value


def rows(batches):
    return [row for batch in batches for row in values(batch)]


def ids(batches):
    return [i for batch in batches for i in batch["id"].tolist()]


def start(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **pipes | options)


def output(process):
    out, err = process.communicate()
    assert process.returncode == 0, err
    return out.strip()


def rows_of_two_ranks(table, batch_size, shuffle):
    """Both shards' rows. On the way, the second is stopped, and resumed on a pickled copy."""

    def loader(rank, dataset=table):
        window = {"window_rows": 16} if shuffle == "window" else {}
        return tl.DataLoader(dataset, batch_size, shuffle, seed=2, shard=(rank, 2), **window)

    shards = [rows(loader(rank)) for rank in range(2)]
    done = rows([next(iter(stopped := loader(1)))])
    resumed = loader(1, pickle.loads(pickle.dumps(table)))
    resumed.load_state_dict(stopped.state_dict())
    assert done + rows(resumed) == shards[1]
    return shards[0] + shards[1]
