"""A cache over data that changes every day: python -m benchmarks.daily

It times a sliding window against one day's build, and an epoch over 100 segments against one over
a single piece.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections import deque
from dataclasses import replace
from pathlib import Path

import polars as pl

import tabload as tl
from benchmarks.tables import TABLES, checksum

WINDOW_DAYS, SEGMENTS = 7, 100


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def disk_bytes(folder):
    stats = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum({stat.st_ino: stat.st_size for stat in stats}.values())


def slide(table, folder, repeats):
    """A day is one of the table's files. Both sides scan, filter, build and open."""

    def build(first, last, cache):
        days = tl.scan_parquet(folder / "log").filter(pl.col("date").is_between(first, last))
        return len(table.select(days).cache(folder / cache))

    paths, times, sizes = table.paths(), [], []
    for day in range(WINDOW_DAYS + repeats):
        (partition := folder / "log" / f"date={day:03}").mkdir(parents=True)
        shutil.copy(paths[day % len(paths)], partition)
        if day == WINDOW_DAYS - 1:
            build(0, day, "window")
        elif day >= WINDOW_DAYS:
            before = disk_bytes(folder / "window")
            alone = seconds(lambda day=day: build(day, day, "day"))
            times.append(
                seconds(lambda day=day: build(day - WINDOW_DAYS + 1, day, "window")) / alone
            )
            sizes.append((disk_bytes(folder / "window") - before) / disk_bytes(folder / "day"))
            shutil.rmtree(folder / "day")
    return statistics.median(times), statistics.median(sizes)


def epoch(table, folder, repeats):
    paths = replace(table, name=f"{table.name}-in-{SEGMENTS}", files=SEGMENTS).paths()
    # Each part of a concat is a segment, however small. `head` keeps a table in one piece.
    parts = table.select(tl.concat(tl.scan_parquet(path) for path in paths))
    loaders = [
        tl.DataLoader(dataset.cache(folder / "epoch"), 4096, shuffle=True, seed=0)
        for dataset in (parts, parts.head(table.rows))
    ]
    counts = [len(list(loader.dataset.cache_path.glob("*.segment"))) for loader in loaders]
    if counts != [SEGMENTS, 0] or len(set(map(checksum, loaders))) > 1:
        raise SystemExit(f"the caches differ in their rows, or have {counts} segments")
    pairs = [[seconds(lambda x=x: deque(x, 0)) for x in loaders] for _ in range(5 * repeats)]
    return statistics.median(segmented / whole for segmented, whole in pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["clicks", "narrow", "wide", "lists"])
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    for table in map(TABLES.__getitem__, args.tables):
        with tempfile.TemporaryDirectory() as name:
            time_, disk = slide(table, Path(name), args.repeats)
            ratio = epoch(table, Path(name), args.repeats)
        print(
            f"{table.name}: a slide takes {time_:.2f}x one day's build and {disk:.2f}x its disk; "
            f"an epoch over {SEGMENTS} segments takes {ratio:.2f}x one piece's",
            flush=True,
        )


if __name__ == "__main__":
    main()
