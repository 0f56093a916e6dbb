"""A mix against one table: python -m benchmarks.mix

Each figure is the median of paired ratios of rows a second, with its quartiles. Both sides have the
same rows in the same files. It also times the first batch and a resume as the sources grow.
"""

import argparse
import statistics
import time
from itertools import pairwise

import tabload as tl
from benchmarks.tables import TABLES, checksum

BATCH = 4096
SHUFFLES = {"true": True, "window": "window", "false": False}


def rate(loader):
    start = time.perf_counter()
    rows = sum(batch.num_rows for batch in loader)
    return rows / (time.perf_counter() - start)


def ratio(mixed, whole, shuffle, repeats):
    loaders = [tl.DataLoader(dataset, BATCH, shuffle, seed=0) for dataset in (mixed, whole)]
    if len(mixed) == len(whole) and len(set(map(checksum, loaders))) > 1:
        raise SystemExit("the mix does not have the table's rows")
    ratios = [rate(loaders[0]) / rate(loaders[1]) for _ in range(repeats + 1)][1:]
    low, median, high = statistics.quantiles(ratios)
    return f"{median:.2f}x ({low:.2f}-{high:.2f})"


def compare(table, cached, shuffles, repeats):
    paths = table.paths()

    def parts(*cuts):
        scans = (table.select(tl.scan_parquet(paths[a:b])) for a, b in pairwise([*cuts, None]))
        return [scan.cache() if cached else scan for scan in scans]

    [whole], two, four = parts(0), parts(0, 1), parts(0, 1, 2, 3)
    mixes = {
        "two sources": tl.mix(two, [*map(len, two)]),
        "four sources": tl.mix(four, [*map(len, four)]),
        "a tenth of one": tl.mix(two, [len(two[0]), len(two[1]) / 10]),
    }
    for shuffle in (one for one in shuffles if cached or one is not True):
        figures = (f"{name} {ratio(one, whole, shuffle, repeats)}" for name, one in mixes.items())
        kind = "cached" if cached else "streamed"
        print(f"{table.name}, {kind}, shuffle={shuffle}: {', '.join(figures)}", flush=True)


class Virtual:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __getbatch__(self, indices):
        return indices


def start_times(rows, shuffle):
    """Milliseconds to the first batch, and to the first after a resume near the epoch's end."""
    state, times = None, []
    for _ in range(2):
        start = time.perf_counter()
        mixed = tl.mix([Virtual(rows // 2), Virtual(rows)], [1, 1])
        loader = tl.DataLoader(mixed, BATCH, shuffle, seed=0)
        if state is not None:
            loader.load_state_dict(state)
        next(iter(loader))
        times.append(1000 * (time.perf_counter() - start))
        state = loader.state_dict()
        state["legs"][0][-1] = len(loader) - 2
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["clicks", "narrow"])
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--streamed", action="store_true", help="from Parquet, with no cache")
    parser.add_argument("--shuffles", nargs="+", choices=SHUFFLES, default=[*SHUFFLES])
    args = parser.parse_args()
    shuffles = [SHUFFLES[name] for name in args.shuffles]
    for shuffle in shuffles:
        for rows in (5 * 10**6, 5 * 10**9, 5 * 10**12):
            runs = [start_times(rows, shuffle) for _ in range(args.repeats)]
            first, resume = map(statistics.median, zip(*runs, strict=True))
            print(f"{rows:,} rows, {shuffle=}: first batch {first:.1f} ms, resume {resume:.1f} ms")
    for table in map(TABLES.__getitem__, args.tables):
        compare(table, not args.streamed, shuffles, args.repeats)


if __name__ == "__main__":
    main()
