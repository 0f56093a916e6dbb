"""Peak memory as tables grow, each case in a process of its own: python -m benchmarks.memory

Linux only. It needs about 7 GB of temporary disk and, for the strings, 8 GB of memory.
"""

import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import tabload as tl
from benchmarks.tables import RAW, TABLES
from tabload.features import Features, Standardize, Vocabulary

CLICKS, ROW_BYTES = TABLES["clicks"], 160
CAP_BYTES = 2000 << 20  # a third of the larger table


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def clicks(times):
    """The table's files, `times` times over."""
    return CLICKS.select(tl.scan_parquet(CLICKS.paths() * times))


def epoch(dataset, shuffle):
    rows = sum(batch.num_rows for batch in tl.DataLoader(dataset, 4096, shuffle))
    if rows != len(dataset):
        raise SystemExit(f"the epoch gave {rows} of {len(dataset)} rows")


def materialise(times):
    before, table = resident("VmRSS"), clicks(times).cache()
    size = len(table) * ROW_BYTES
    built = resident("VmHWM") - before
    Path("/proc/self/clear_refs").write_text("5")  # starts a new peak
    held = resident("VmRSS")
    epoch(table, True)
    return size, built, resident("VmHWM") - held


def stream(times, shuffle):
    epoch(clicks(times), shuffle)
    return resident("VmHWM")


def stream_one_group(path):
    epoch(tl.scan_parquet(path), "window")
    return resident("VmHWM")


def build(times):
    """Sampled, since the kernel keeps no peak that leaves mapped files out."""
    samples, done = [], threading.Event()

    def watch():
        while not done.wait(0.005):
            samples.append(resident("RssAnon"))

    threading.Thread(target=watch).start()
    with tempfile.TemporaryDirectory() as directory:
        try:
            len(clicks(times).cache(directory))
        finally:
            done.set()
    return max(samples)


def stream_cache(times):
    with tempfile.TemporaryDirectory() as directory:
        epoch(clicks(times).cache(directory), "window")
    return resident("VmHWM")


def fit(times):
    """Ten times the rows have the same distinct values, so only the time should grow."""
    paths, started = RAW.paths() * times, time.perf_counter()
    dense, ids = (
        Standardize(*RAW.outputs["dense"]),
        Vocabulary(*RAW.outputs["ids"], min_count=2 * times),
    )
    Features.fit(tl.scan_parquet(paths), dense=dense, ids=ids)
    return resident("VmHWM"), time.perf_counter() - started


def write_one_group(path, rows):
    columns = {f"x{i}": np.random.default_rng(i).random(rows, "float32") for i in range(8)}
    pq.write_table(pa.table(columns), path, row_group_size=rows)


def many_strings():
    """One column of 2.4 GB, past what 32-bit offsets can reach, by every path."""
    rows, width = 600_000, 4000
    with tempfile.TemporaryDirectory() as directory:
        numbers = pl.LazyFrame({"id": range(rows)})
        text = pl.col("id").cast(pl.String).str.pad_start(width, "0")
        numbers.with_columns(text=text).sink_parquet(f"{directory}/a", row_group_size=20_000)
        scan = tl.scan_parquet(f"{directory}/a")
        whole = [scan.cache()[:]]
        paths = [(scan, False), (scan, "window"), (scan.cache(f"{directory}/cache"), True)]
        for batches in (whole, *(tl.DataLoader(d, 4096, shuffle) for d, shuffle in paths)):
            right = 0
            for batch in batches:
                read = pc.utf8_slice_codeunits(batch["text"], -8).cast(pa.int64()).to_numpy()
                right += int((read == batch["id"].numpy()).sum())
            if right != rows:
                raise SystemExit(f"only {right} of {rows} strings were right")
    return rows * width


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def mb(count):
    return f"{count / 1e6:,.0f} MB"


def growth(label, small, large):
    print(f"{label}: {mb(small)}, and {mb(large)} at 10x the rows ({large / small:.2f}x)")


def main():
    started = time.perf_counter()
    CLICKS.paths()
    RAW.paths()
    for times in (1, 3):
        size, built, added = alone(materialise, times)
        print(f"materialising {mb(size)} takes {mb(built)}; an epoch adds {mb(added)}")
    growth("reading in order", *(alone(stream, times, False) for times in (1, 10)))
    small, large = (alone(stream, times, "window") for times in (1, 10))
    growth("window shuffle from Parquet", small, large)
    size = 10 * CLICKS.rows * ROW_BYTES
    verdict = "within" if large <= CAP_BYTES else "OVER"
    print(f"  that epoch of {mb(size)} stayed {verdict} a cap of {mb(CAP_BYTES)}")
    growth("window shuffle from a disk cache", *(alone(stream_cache, times) for times in (1, 10)))
    growth("building a disk cache", *(alone(build, times) for times in (1, 10)))
    (small, short), (large, long) = (alone(fit, times) for times in (1, 10))
    growth("fitting features", small, large)
    print(f"  that took {short:.1f} s and {long:.1f} s")
    with tempfile.TemporaryDirectory() as directory:
        peaks = []
        for rows in (5_000_000, 50_000_000):
            alone(write_one_group, f"{directory}/a", rows)
            peaks.append(alone(stream_one_group, f"{directory}/a"))
    growth("window shuffle of one row group", *peaks)
    print(f"{mb(alone(many_strings))} of strings in one column came out right by every path")
    print(f"({time.perf_counter() - started:.0f} s)")


if __name__ == "__main__":
    main()
