"""The results as Markdown tables."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from typing import Any

from benchmarks.peers.job import TOLERANCE
from benchmarks.peers.results import Record
from benchmarks.peers.roster import JOB_PEERS, LIMIT, PEERS, SHUFFLES
from benchmarks.peers.trial import HEADLINE
from benchmarks.tables import RAW, TABLES
from tabload.benchmark.report import format_rate

# The pyarrow loop keeps nothing between epochs, so its like is streaming.
_RIVALS = {"pyarrow": "tabload-window"}
_DEFAULT_RIVAL = "tabload-disk"

_METHOD = f"""\
Rates are rows a second: the median epoch, with its shuffle and first batch, ± half the range of
epochs (absent if there was time for only one). `~` marks an epoch that was stopped early and taken
to go on at that pace. Set-up runs from Parquet files in the page cache to a ready loader, without
imports. The first batch and memory are those of the first epoch, in batches of {HEADLINE:,}, whose
rows are checked against the table. Memory is the sampled peak of private memory above that at the
start, child processes included. "Mapped" is resident files, libraries too, and shared memory."""

_JOB_METHOD = f"""\
The clock runs from Parquet files in the page cache to the end of the first and of the fifth
shuffled epoch, in batches of {HEADLINE:,}. It includes fitting, but not imports. A batch holds the
label, `dense` (float32: standardised `log1p`, with nulls as 0) and `ids` (int64: 1 for null, 2 for
values seen once, and from 3 by falling count, then by value). Each run has a fresh process. Figures
are medians, with the range in brackets, and memory is the peak over all five epochs. Once the clock
has stopped, every run gives a sixth epoch, which is checked row by row: labels and ids exactly, and
`dense` to within {TOLERANCE}."""


def markdown(results: dict[str, Any]) -> str:
    groups = grouped(results["records"])
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [
        f"Measured on {describe_hardware(results)}, with {versions}.",
        *_whole_job(results["records"]),
        "## The loaders",
        "The peers start from stacked columns in memory, unless this table says otherwise.",
        _table(
            ["loader", "shuffle", "how"], ([p.label, p.shuffle, p.about] for p in PEERS.values())
        ),
        "Shuffles: " + "; ".join(f"{kind}, {what}" for kind, what in SHUFFLES.items()) + ".",
        "## Where tabload loses",
        "This lists every faster median in the tables below, whatever the spread. Each peer is set "
        "against the disk cache, except the pyarrow loop, which like streaming keeps nothing.",
        _losses(groups),
        "## Epochs",
        _METHOD,
    ]
    for table in TABLES:
        sizes = sorted((rows for name, rows in groups if name == table), reverse=True)
        for rows in sizes:
            parts.append(f"### {table}, {rows:,} rows")
            if rows == sizes[0]:
                about = TABLES[table].about
                parts.append(f"{about[0].upper()}{about[1:]}.")
            parts += _rates(groups[table, rows], brief=rows != sizes[0])
    return "\n\n".join(parts)


def grouped(records: list[Record]) -> dict[tuple[str, int], dict[str, Record]]:
    groups: dict[tuple[str, int], dict[str, Record]] = {}
    loaders = (record for record in records if record["table"] in TABLES)
    for record in sorted(loaders, key=lambda record: list(PEERS).index(record["peer"])):
        groups.setdefault((record["table"], record["rows"]), {})[record["peer"]] = record
    return groups


def describe_hardware(results: dict[str, Any]) -> str:
    return "{cores} cores of {processor}, {memory_gb} GB, {system}".format(**results["hardware"])


def jobs(records: list[Record]) -> dict[str, Record]:
    """Each peer's record of the whole job, on the most rows that were measured."""
    raw = [record for record in records if record["table"] == RAW.name]
    rows = max((record["rows"] for record in raw), default=0)
    by_peer = {record["peer"]: record for record in raw if record["rows"] == rows}
    return {peer: by_peer[peer] for peer in JOB_PEERS if peer in by_peer}


def _rates(records: dict[str, Record], *, brief: bool) -> list[str]:
    sizes = sorted({size for r in records.values() for size in r.get("rates", ())}, key=int)
    head = ["loader", *(f"batch {int(size):,}" for size in sizes)]
    head += ["set-up (s)", "first batch (ms)", "memory (MB)", *([] if brief else ["mapped (MB)"])]
    lines, partly_checked, absent = [], [], []
    for peer, record in records.items():
        label = PEERS[peer].label
        if "rates" not in record:
            why = record.get("unsupported") or f"failed: {record['error'].splitlines()[0]}"
            absent.append(f"{label}: {why}.")
            continue
        line = [label, *(_rate(record["rates"].get(size)) for size in sizes)]
        line += [f"{record['set_up_seconds']:.2f}", f"{record['first_batch_seconds'] * 1000:,.0f}"]
        line += [_megabytes(record[key]) for key in ("peak_bytes", "mapped_bytes")]
        lines.append(line[: len(head)])
        if (share := record["rows_checked"] / record["rows"]) < 1:
            partly_checked.append(f"{label} ({100 * share:.2g}%)")
    if partly_checked:
        absent.append(f"Too slow to check every row: {'; '.join(partly_checked)}.")
    return [_table(head, lines), *absent]


def _whole_job(all_records: list[Record]) -> list[str]:
    if not (records := jobs(all_records)):
        return []
    head = ["loader", "shuffle", "first epoch ends (s)", "fifth epoch ends (s)"]
    head += ["memory (MB)", "mapped (MB)", "runs"]
    lines = []
    for peer, record in records.items():
        line = [JOB_PEERS[peer].label, JOB_PEERS[peer].shuffle]
        if runs := record.get("runs"):
            for epoch in (0, -1):
                ends = [run["epoch_ends"][epoch] for run in runs]
                line.append(f"{statistics.median(ends):.2f} ({min(ends):.2f} to {max(ends):.2f})")
            for key in ("peak_bytes", "mapped_bytes"):
                line.append(_megabytes(statistics.median(run[key] for run in runs)))
            line.append(str(len(runs)))
        else:
            line.append(f"failed: {record['error'].splitlines()[0]}")
        lines.append(line + [""] * (len(head) - len(line)))
    return [
        "## The whole job",
        f"{next(iter(records.values()))['rows']:,} rows, {RAW.about}.",
        _JOB_METHOD,
        _table(head, lines),
        "tabload fits with `Features.fit`. The others end with tensors in memory, and shuffle them "
        "with `index_select` + split.",
        "\n".join(f"- **{JOB_PEERS[peer].label}:** {JOB_PEERS[peer].about}." for peer in records),
    ]


def _losses(groups: dict[tuple[str, int], dict[str, Record]]) -> str:
    lines = []
    for (table, rows), records in sorted(groups.items()):
        for peer, record in records.items():
            ours = records.get(_RIVALS.get(peer, _DEFAULT_RIVAL), {}).get("rates", {})
            leads = [
                f"{rate['median'] / ours[size]['median']:.2f}x at {int(size):,}"
                for size, rate in record.get("rates", {}).items()
                if size in ours and rate["median"] > ours[size]["median"]
            ]
            if leads and not peer.startswith("tabload") and peer != LIMIT:
                lines.append([f"{table}, {rows:,} rows", PEERS[peer].label, ", ".join(leads)])
    head = ["table", "peer", "its lead, by batch size"]
    return _table(head, lines) if lines else "No peer was faster in these results."


def _rate(rate: dict[str, Any] | None) -> str:
    if rate is None:
        return ""
    epochs, text = rate["epochs"], ("~" if rate["estimated"] else "") + format_rate(rate["median"])
    spread = (max(epochs) - min(epochs)) / 2 / rate["median"]
    return f"{text} ±{spread:.0%}" if len(epochs) > 1 else text


def _megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f}"


def _table(head: list[str], lines: Iterable[list[str]]) -> str:
    top, *body = (f"| {' | '.join(line)} |" for line in (head, *lines))
    return "\n".join([top, "|" + "---|" * len(head), *body])
