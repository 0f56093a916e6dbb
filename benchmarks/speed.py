"""tabload against the loops that users write, in one run: python -m benchmarks.speed

Each figure is the median of paired timings, taken after both sides gave the same rows.
"""

import argparse
import itertools
import statistics
import tempfile
import time

import numpy as np
import pyarrow.parquet as pq
import torch

import tabload as tl
from benchmarks.tables import TABLES, checksum, row_hashes

BATCH = 4096
PER_ITEM_BATCHES = 25  # a whole epoch would take a minute


class PerItem(torch.utils.data.Dataset):
    def __init__(self, tensors):
        self.tensors = tensors

    def __len__(self):
        return len(next(iter(self.tensors.values())))

    def __getitem__(self, row):
        return {name: tensor[row] for name, tensor in self.tensors.items()}


def index_select(tensors):
    for index in torch.randperm(len(PerItem(tensors))).split(BATCH):
        yield {name: tensor.index_select(0, index) for name, tensor in tensors.items()}


def pyarrow_loop(table, rows):
    for path in table.paths(rows):
        for batch in pq.ParquetFile(path).iter_batches(BATCH):
            yield {
                name: torch.from_numpy(
                    batch[columns].to_numpy().copy()
                    if isinstance(columns, str)
                    else np.stack([batch[column].to_numpy() for column in columns], axis=1)
                )
                for name, columns in table.outputs.items()
            }


def seconds(run):
    start = time.perf_counter()
    for _ in run():
        pass
    return time.perf_counter() - start


def require(same):
    if not same:
        raise SystemExit("the loaders gave different rows")


def compare(label, ours, theirs, repeats):
    require(checksum(ours()) == checksum(theirs()))
    pairs = [(seconds(ours), seconds(theirs)) for _ in range(repeats)]
    ratios = sorted(b / a for a, b in pairs)
    a, b = (statistics.median(times) for times in zip(*pairs, strict=True))
    spread = f"{ratios[0]:.1f} to {ratios[-1]:.1f}"
    print(f"{label}: {statistics.median(ratios):.2f}x ({spread}; {a:.3f} s against {b:.3f} s)")
    return a


def per_item_rate(tensors):
    batches = iter(torch.utils.data.DataLoader(PerItem(tensors), BATCH, shuffle=True))
    taken = [next(batches)]  # leaves building the permutation out of the timing
    start = time.perf_counter()
    taken += itertools.islice(batches, PER_ITEM_BATCHES)
    elapsed = time.perf_counter() - start
    hashes = np.concatenate([row_hashes(batch) for batch in taken])
    require(np.isin(hashes, row_hashes(tensors)).all())
    return (len(hashes) - BATCH) / elapsed


def warm(table, rows, repeats):
    tensors = table.tensors(rows)
    with tempfile.TemporaryDirectory() as directory:
        for name, place in (("disk", directory), ("memory", None)):
            loader = tl.DataLoader(table.dataset(rows).cache(place), BATCH, shuffle=True)
            label = f"{name} cache against index_select"
            epoch = compare(label, loader.__iter__, lambda: index_select(tensors), repeats)
    ours, theirs = len(loader.dataset) / epoch, per_item_rate(tensors)
    print(f"memory cache against per-item: {ours / theirs:.0f}x ({ours:,.0f} and {theirs:,.0f}/s)")


def building(table, rows, repeats):
    times = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as directory:

            def open_it(directory=directory):
                return [table.dataset(rows).cache(directory)[[0]]]

            times.append([seconds(open_it), seconds(open_it), seconds(lambda: table.tensors(rows))])
    build, reopen, by_hand = map(statistics.median, zip(*times, strict=True))
    print(f"building the disk cache: {build:.2f} s, {build / by_hand:.2f}x reading it by hand")
    print(f"reopening it, from the path to a first row: {reopen * 1000:.0f} ms")


class Virtual:
    def __len__(self):
        return 5_000_000_000

    def __getbatch__(self, indices):
        return {"row": indices}


def at_scale():
    state = None
    for label, world in (("first batch", 1024), ("resume", 1024), ("resume on 1,000 ranks", 1000)):
        start = time.perf_counter()
        loader = tl.DataLoader(Virtual(), BATCH, shuffle=True, shard=(world - 1, world))
        if state:
            loader.load_state_dict(state)
        next(iter(loader))
        print(
            f"5 billion rows on 1,024 ranks, {label}: {(time.perf_counter() - start) * 1e3:.1f} ms"
        )
        state = loader.state_dict()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, help="in each table, in place of its own count")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    rows, repeats, clicks = options.rows, options.repeats, TABLES["clicks"]

    warm(clicks, rows, repeats)
    for table in (clicks, TABLES["wide"]):
        compare(
            f"{table.name}, Parquet to the end of a first epoch, against index_select",
            lambda table=table: tl.DataLoader(table.dataset(rows), BATCH, shuffle=True),
            lambda table=table: index_select(table.tensors(rows)),
            repeats,
        )
    compare(
        "window shuffle from Parquet against an unshuffled pyarrow loop",
        lambda: tl.DataLoader(clicks.dataset(rows), BATCH, "window", window_rows=1_000_000),
        lambda: pyarrow_loop(clicks, rows),
        repeats,
    )
    building(clicks, rows, repeats)
    at_scale()


if __name__ == "__main__":
    main()
