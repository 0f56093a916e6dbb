"""Process workers, beside torch's DataLoader and SPDL's.

Usage: python benchmarks/workers.py [--quick] [--only start items transform memory]

SPDL is measured if it is installed (`pip install spdl`).
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

# Every worker imports this file, so tabload and SPDL are imported only where they are used:
# neither may slow the others' start.

START_BATCH = 1024


class Listing(Dataset[Any]):
    """An image folder's index: a path and a label for each file."""

    def __init__(self, rows: int) -> None:
        self.samples = [(f"train/n{i % 1000:08}/{i:08}.JPEG", i % 1000) for i in range(rows)]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, row: int) -> tuple[int, int]:
        path, label = self.samples[row]
        return len(path), label


class Arrays(Dataset[Any]):
    def __init__(self, rows: int, shape: tuple[int, ...]) -> None:
        self.rows, self.values = rows, np.random.default_rng(0).random((64, *shape), np.float32)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> tuple[Any, int]:
        return self.values[row % 64], row


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def one_start(library: str, workers: int, rows: int) -> None:
    """Runs in a fresh process, so that the fork server's own start is counted."""
    if library == "tabload":
        from tabload import DataLoader as make
    elif library == "spdl":
        from spdl.dataloader import get_pytorch_dataloader as make
    else:
        make = DataLoader
    dataset, times, total = Listing(rows), [], 0
    start = time.perf_counter()
    options = {"num_workers": workers, "multiprocessing_context": "forkserver"}
    for _, labels in make(dataset, batch_size=START_BATCH, shuffle=True, **options):
        times.append(time.perf_counter() - start)
        total += int(labels.sum())
    assert total == sum(label for _, label in dataset.samples)
    print(json.dumps([times[0], rows / times[-1]]))


def start_up(quick: bool) -> None:
    rows, counts = (20_000, [2]) if quick else (1_280_000, [1, 2, 4, 8])
    libraries = ["tabload", "torch", "spdl"]
    if importlib.util.find_spec("spdl") is None:
        print("SPDL is not installed (pip install spdl), so it is skipped.")
        libraries.remove("spdl")
    print(f"First batch, and rows/s over the first epoch: {rows:,} tuples, forkserver")
    first = {}
    for workers in counts:
        cells = []
        for library in libraries:
            command = [sys.executable, "-W", "ignore", __file__, "--one", library]
            output = subprocess.check_output([*command, str(workers), str(rows)], text=True)
            first[library, workers], rate = json.loads(output.splitlines()[-1])
            cells.append(f"{library} {first[library, workers]:5.1f} s {rate:9,.0f}/s")
        print(f"  {workers} workers   {'   '.join(cells)}", flush=True)
    ahead = all(first["tabload", workers] < first["torch", workers] for workers in counts)
    print(f"  ahead of torch at every count: {verdict(ahead)}")
    for peer, most in (("torch", 1 / 3), ("spdl", 1 / 2)):
        if (peer, 8) in first:
            ratio = first["tabload", 8] / first[peer, 8]
            met = verdict(ratio <= most)
            print(f"  8 workers: {ratio:.2f} of {peer}'s (at most {most:.2f}): {met}")


def race(loaders: list[Iterable[Any]], checksum: Callable[[Any], int], repeats: int) -> list[float]:
    """The median seconds of each loader's epoch. They take turns, and must agree."""
    times: list[list[float]] = [[] for _ in loaders]
    sums = set()
    for _ in range(repeats):
        for loader, spent in zip(loaders, times, strict=True):
            start = time.perf_counter()
            sums.add(sum(map(checksum, loader)))
            spent.append(time.perf_counter() - start)
    assert len(sums) == 1, "the loaders gave different rows"
    return [statistics.median(spent) for spent in times]


def per_item(quick: bool) -> None:
    import tabload as tl

    scale = 1 if quick else 8
    rows = 4000 * scale
    cases = [
        ("40 floats", Arrays(rows // 40, (40,)), 1, {}),
        ("40 floats", Arrays(rows, (40,)), 64, {}),
        ("40 floats, own sampler", Arrays(rows, (40,)), 64, {"sampler": range(rows)}),
        ("3x128x128 floats", Arrays(128 * scale, (3, 128, 128)), 32, {}),
        ("TensorDataset", TensorDataset(torch.rand(rows, 40), torch.arange(rows)), 64, {}),
    ]
    print("Per-item datasets, in rows/s (target: never slower than torch)")
    for name, dataset, batch_size, options in cases:
        for workers in (0, 2):
            loaders = [
                kind(dataset, batch_size, not options, num_workers=workers, **options)
                for kind in (tl.DataLoader, DataLoader)
            ]
            repeats = 1 if quick else 3 if workers else 9
            ours, theirs = race(loaders, lambda batch: int(batch[1].sum()), repeats)
            print(
                f"  {name:<23} batch {batch_size:<3} {workers} workers"
                f"   tabload {len(dataset) / ours:10,.0f}   torch {len(dataset) / theirs:8,.0f}"
                f"   {theirs / ours:5.2f}x",
                flush=True,
            )


def hash_in_python(batch: Any) -> int:
    total = 0
    for value in batch["id"].tolist():
        for _ in range(100):
            value = (value * 31 + 7) % 1_000_003
        total += value
    return total


def python_transform(quick: bool) -> None:
    import pyarrow as pa

    import tabload as tl

    rows = 20_000 if quick else 250_000
    table = tl.from_arrow(pa.table({"id": np.arange(rows)})).cache()
    options = {"worker_type": "process", "transform": hash_in_python}
    loaders = [tl.DataLoader(table, 1000, True, num_workers=n, **options) for n in (1, 2)]
    race(loaders, int, 1)  # starts the workers, which later epochs keep
    one, two = race(loaders, int, 1 if quick else 3)
    print(
        f"A pure-Python transform: {rows / one:,.0f} rows/s on 1 process, {rows / two:,.0f} on 2: "
        f"{one / two:.2f}x (at least 1.6x): {verdict(one / two >= 1.6)}"
    )


def count_rows(batch: Any) -> tuple[int, int]:
    return batch.num_rows, os.getpid()


def memory(quick: bool) -> None:
    import pyarrow as pa

    import tabload as tl

    def summed_pss(rows: int) -> int:
        """Of this process, the fork server and 8 workers, once they have read every row."""
        columns = {f"c{i}": np.arange(rows) for i in range(32)}
        table = tl.from_arrow(pa.table(columns)).cache()
        options = {"num_workers": 8, "worker_type": "process", "transform": count_rows}
        loader = tl.DataLoader(table, 1024, True, **options)
        counts, workers = zip(*loader, strict=True)
        assert (sum(counts), len(set(workers))) == (rows, 8)
        me = psutil.Process()
        total = sum(p.memory_full_info().pss for p in (me, *me.children(recursive=True)))
        return int(total) - sum(column.nbytes for column in columns.values())  # the source

    if sys.platform != "linux":
        print("Summed PSS is skipped: only Linux reports it.")
        return
    size = 1 << 27 if quick else 1 << 30
    floor = summed_pss(8 * 1024)
    copies = (summed_pss(size // 256) - floor) / size
    print(
        f"Summed PSS at 8 workers: {floor / 2**20:,.0f} MB with a tiny table, and {copies:.2f} "
        f"copies of a {size >> 20:,} MB one on top (one copy): {verdict(copies < 1.25)}"
    )


def main() -> None:
    parts = {"start": start_up, "items": per_item, "transform": python_transform, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that it runs")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        one_start(options.one[0], *map(int, options.one[1:]))
        return
    for name in options.only:
        parts[name](options.quick)


if __name__ == "__main__":
    main()
