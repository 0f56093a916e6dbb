"""Measure tabload and its peers, each in a process of its own, or report what was measured."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.peers.chart import draw
from benchmarks.peers.columns import cut
from benchmarks.peers.libraries import ENVIRONMENT
from benchmarks.peers.markdown import markdown
from benchmarks.peers.results import Record, add_record, open_results
from benchmarks.peers.roster import PEERS
from benchmarks.peers.runner import preload, run_trial
from benchmarks.peers.trial import HEADLINE, Trial
from benchmarks.tables import TABLES, row_hashes
from tabload.benchmark.report import format_rate

ROOT = Path(__file__).parents[2]

# A table, its rows and its batch sizes. The second shows growth, at a tenth of the rows.
PLAN = [
    ("clicks", 4_000_000, (32, 256, HEADLINE, 65_536)),
    ("clicks", 400_000, (HEADLINE,)),
    ("narrow", 4_000_000, (32, HEADLINE, 65_536)),
    ("wide", 200_000, (32, HEADLINE)),
    ("lists", 1_000_000, (32, HEADLINE, 65_536)),
    ("flights", 336_776, (32, HEADLINE, 65_536)),
]


def main() -> int:
    options = _parser().parse_args()
    if not options.report:
        return _measure(options)
    if not options.results.exists():
        sys.exit(f"{options.results} does not exist. Run without --report first.")
    results = json.loads(options.results.read_text())
    print(markdown(results))
    draw(results, options.chart)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS), help="default: all")
    add("--tables", nargs="+", choices=TABLES, default=list(TABLES), help="default: all")
    add("--scale", type=float, default=1, help="multiplies every table's rows")
    add("--seconds", type=float, default=0.6, help="for each batch size (default: %(default)s)")
    add("--timeout", type=float, default=120, help="for each process (default: %(default)s)")
    add("--results", type=Path, default=ROOT / "benchmarks/results/peers.json")
    add("--merge", action="store_true", help="keep the results that this run does not replace")
    add("--report", action="store_true", help="only print the tables and draw the chart")
    add("--chart", type=Path, default=ROOT / "docs/peers.png")
    return parser


def _measure(options: argparse.Namespace) -> int:
    modules = {module.split(".")[0] for name in options.peers if (module := PEERS[name].module)}
    if missing := sorted(m for m in modules if importlib.util.find_spec(m) is None):
        sys.exit(f"missing {', '.join(missing)}: pip install '.[peers]', or choose with --peers")
    partial = set(options.peers) != set(PEERS) or set(options.tables) != set(TABLES)
    if partial and options.results.exists() and not options.merge:
        sys.exit(f"this would drop results from {options.results}. Pass --merge or --results.")
    os.environ.update(ENVIRONMENT)
    preload(options.peers)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the trial is ended too
    results = open_results(options.results, merge=options.merge)
    start, failures = time.monotonic(), 0
    for table, full_rows, sizes in (step for step in PLAN if step[0] in options.tables):
        rows = max(round(full_rows * options.scale), 1)
        with tempfile.TemporaryDirectory() as folder:
            expected = Path(folder, "expected.npy")
            _save_hashes(table, rows, expected)
            for peer in options.peers:
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    trial = Trial(
                        peer, table, rows, sizes, options.seconds, expected, Path(scratch)
                    )
                    outcome = run_trial(trial, options.timeout)
                print(outcome.pop("trace", ""), end="", file=sys.stderr)
                record = {"table": table, "rows": rows, "peer": peer}
                record |= {"shuffle": PEERS[peer].shuffle, "seconds": options.seconds} | outcome
                add_record(options.results, results, record)
                failures += "error" in record
                print(f"{time.monotonic() - start:4.0f} s  {_summary(record)}", flush=True)
    return int(failures > 0)


def _save_hashes(table: str, rows: int, path: Path) -> None:
    batches = cut(TABLES[table].tensors(rows), HEADLINE)
    np.save(path, np.concatenate([row_hashes(batch) for batch in batches]))


def _summary(record: Record) -> str:
    rates = [f"{n}: {format_rate(r['median'])}" for n, r in record.get("rates", {}).items()]
    outcome = ", ".join(rates) or record.get("unsupported") or f"FAILED: {record['error']}"
    return f"{record['table']} {record['rows']:,}  {record['peer']:<18}  {outcome}"


if __name__ == "__main__":
    sys.exit(main())
