"""Joins and sliding windows against hand-written loops: python -m benchmarks.combining

Each figure is the median of paired timings, taken after both sides gave the same rows.
"""

import argparse
import statistics
import tempfile
import time
from collections import deque
from functools import partial

import numpy as np
import polars as pl
import torch

import tabload as tl

BATCH, LENGTH, CHANNELS = 4096, 192, 5


def joins(rows, folder):
    """Events of four columns, with 16 floats and 4 codes for each user and for each item."""
    rng = np.random.default_rng(0)
    counts = {"user": rows // 8, "item": rows // 40}
    events = {name: rng.integers(count, size=rows) for name, count in counts.items()}
    events |= {"time": np.arange(rows), "label": rng.random(rows, np.float32)}
    sides = {
        name: {
            f"{name}_dense": rng.random((count, 16), np.float32),
            f"{name}_codes": rng.integers(1000, size=(count, 4)),
        }
        for name, count in counts.items()
    }
    table = tl.from_polars(pl.DataFrame(events)).cache(folder)
    for name, side in sides.items():
        table = table.join(tl.from_polars(pl.DataFrame(side).with_row_index(name)), name)

    def by_hand(order):
        for index in order.split(BATCH):
            batch = {n: torch.from_numpy(v).index_select(0, index) for n, v in events.items()}
            for name, side in sides.items():
                batch |= {
                    n: torch.from_numpy(v).index_select(0, batch[name]) for n, v in side.items()
                }
            yield batch

    return table, BATCH, {"two joins, against index_select": (by_hand, False)}


def windows(rows, folder):
    """100 series of 5 channels. The loop knows where windows may start."""
    values, each = torch.rand(rows // 8, CHANNELS), rows // 800
    frame = pl.DataFrame({"series": np.arange(len(values)) // each, "x": values.numpy()})
    table = tl.from_polars(frame).cache(folder).sliding(LENGTH, by="series").select("x")
    starts = torch.arange(len(values) - LENGTH + 1)
    starts = starts[starts // each == (starts + LENGTH - 1) // each]
    unfolded = values.unfold(0, LENGTH, 1)

    def by_hand(view, order):
        for index in starts[order].split(256):
            yield {"x": view.index_select(0, index)}

    # Transposed first, each window is one run of memory, which torch copies whole.
    loops = {
        "windows, against unfold and index_select": (partial(by_hand, unfolded), True),
        "the same, with the view transposed first": (partial(by_hand, unfolded.mT), False),
    }
    return table, 256, loops


def seconds(make):
    start = time.perf_counter()
    deque(make(), 0)
    return time.perf_counter() - start


def compare(name, table, size, by_hand, is_transposed, repeats):
    rows = torch.randperm(len(table))[:size]
    ours, theirs = table[rows], next(by_hand(rows))
    theirs = {n: column.mT for n, column in theirs.items()} if is_transposed else theirs
    if ours.keys() != theirs.keys() or not all(ours[n].equal(theirs[n]) for n in ours):
        raise SystemExit(f"{name}: the rows differ")
    loader = tl.DataLoader(table, size, shuffle=True)
    sides = lambda: by_hand(torch.randperm(len(table))), lambda: loader
    pairs = [[seconds(side) for side in sides] for _ in range(repeats + 1)][1:]
    ratios = sorted(hand / own for hand, own in pairs)
    print(f"{name}: {statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    for make in (joins, windows):
        with tempfile.TemporaryDirectory() as folder:
            table, size, loops = make(args.rows, folder)
            for name, loop in loops.items():
                compare(name, table, size, *loop, args.repeats)


if __name__ == "__main__":
    main()
