"""Clicks from a store with S3's delays, beside polars and pyarrow: python -m benchmarks.remote

The store is a process on loopback, so it takes some of the cores' time too.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from urllib.request import urlopen

import polars as pl
import pyarrow.dataset
import pyarrow.fs
import pyarrow.parquet as pq

import tabload as tl
from benchmarks.store import s3_options
from benchmarks.tables import TABLES, checksum
from tabload.features import Features, Standardize, Vocabulary

CLICKS = TABLES["clicks"]
GROUP_ROWS = {"small": 20_000, "large": 1 << 20}  # the second is pyarrow's default


@contextlib.contextmanager
def store(root):
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", no_proxy="127.0.0.1", NO_PROXY="127.0.0.1")
    command = [sys.executable, "-m", "benchmarks.store", root]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield s3_options(int(server.stdout.readline()))
        finally:
            server.kill()


def write(folder, rows, group_rows):
    folder.mkdir(parents=True)
    table = pq.read_table(CLICKS.paths(rows))
    for start in range(0, rows, 1 << 20):
        pq.write_table(table.slice(start, 1 << 20), folder / f"{start:012}.parquet", group_rows)
    return sum(path.stat().st_size for path in folder.iterdir())


def contenders(path, options):
    """Each starts from the URL, so opening counts. polars and pyarrow only decode."""

    def scan():
        return tl.scan_parquet(f"s3://{path}/", storage_options=options)

    def arrow():
        filesystem = pyarrow.fs.S3FileSystem(
            access_key=options["aws_access_key_id"],
            secret_key=options["aws_secret_access_key"],
            region=options["aws_region"],
            endpoint_override=options["aws_endpoint_url"],
        )
        return pyarrow.dataset.dataset(path, filesystem=filesystem).to_batches()

    def build():
        with tempfile.TemporaryDirectory() as directory:
            yield len(CLICKS.select(scan()).cache(directory))

    def fit():
        dense, ids = Standardize(*CLICKS.outputs["dense"]), Vocabulary(*CLICKS.outputs["ids"])
        yield Features.fit(scan(), dense=dense, ids=ids)

    return {
        "polars": lambda: pl.scan_parquet(
            f"s3://{path}/", storage_options=options
        ).collect_batches(),
        "pyarrow": arrow,
        "tabload, in order": lambda: tl.DataLoader(CLICKS.select(scan()), 4096),
        "tabload, window": lambda: tl.DataLoader(CLICKS.select(scan()), 4096, "window"),
        "tabload, building a cache": build,
        "tabload, fitting": fit,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=CLICKS.rows)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    expected = checksum([CLICKS.tensors(args.rows)])
    with tempfile.TemporaryDirectory() as root, store(root) as options:
        for name, group_rows in GROUP_ROWS.items():
            size = write(Path(root, "bucket", name), args.rows, group_rows)
            ways = contenders(f"bucket/{name}", options)
            for way in ("tabload, in order", "tabload, window"):
                if checksum(ways[way]()) != expected:
                    raise SystemExit(f"{way} gave other rows than the files hold")
            runs = {way: [] for way in ways}
            for _ in range(args.repeats):
                for way, start in ways.items():
                    runs[way].append(measure(start, options["aws_endpoint_url"]))
            print(f"row groups of {group_rows:,} rows, {size / 1e6:.0f} MB:")
            for way, own in runs.items():
                seconds, requests, sent = map(statistics.median, zip(*own, strict=True))
                share = statistics.median(
                    b[0] / a[0] for a, b in zip(own, runs["polars"], strict=True)
                )
                print(
                    f"  {way:26}{seconds:6.2f} s {share:5.2f} of polars' rate "
                    f"{requests:5.0f} requests {sent / size:5.2f}x the bytes"
                )


def measure(start, url):
    def totals():
        with urlopen(f"{url}/_totals") as answer:
            return [int(count) for count in answer.read().split()]

    totals()
    started = time.perf_counter()
    deque(start(), 0)
    return time.perf_counter() - started, *totals()


if __name__ == "__main__":
    main()
