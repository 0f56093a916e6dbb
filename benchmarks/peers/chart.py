"""The README's chart: a few bars for the whole job, and a few for a cached epoch."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.peers.markdown import describe_hardware, grouped, jobs
from benchmarks.peers.results import Record
from benchmarks.peers.roster import JOB_PEERS, LIMIT, PEERS, Peer
from benchmarks.peers.trial import HEADLINE
from benchmarks.tables import TABLES
from tabload.benchmark.report import format_rate, new_figure

_OURS, _THEIRS, _NOTE = "#1565c0", "#9aa0a6", "#444444"
_CACHES = ("tabload-memory", "tabload-disk")
# The fastest peers are always shown, whichever they are. These join them, since many use them.
_FASTEST_SHOWN = 2
_FAMILIAR = ("ray", "torch-workers")


@dataclass(frozen=True)
class _Bar:
    label: str
    length: float
    text: str


@dataclass(frozen=True)
class _Panel:
    title: str
    about: str
    bars: list[_Bar]


def draw(results: dict[str, Any], path: Path) -> None:
    records = results["records"]
    panels = [panel for panel in (_whole_job(records), _cached_epoch(records)) if panel]
    if not panels:
        return
    heights = [len(panel.bars) + 2.4 for panel in panels]
    figure = new_figure(figsize=(8, 0.3 + 0.3 * sum(heights)), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.2)
    parts = figure.subfigures(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for part, panel in zip(parts, panels, strict=True):
        _draw_panel(part, panel)
    note = f"Medians, in batches of {HEADLINE:,}, on {describe_hardware(results)}."
    if any(bar.text.startswith("~") for panel in panels for bar in panel.bars):
        note += " ~ is from part of an epoch."
    figure.supxlabel(note, fontsize=8.5, color=_NOTE)
    figure.savefig(path, dpi=120)


def _whole_job(records: list[Record]) -> _Panel | None:
    measured = {peer: record for peer, record in jobs(records).items() if "runs" in record}
    seconds = {
        peer: statistics.median(run["epoch_ends"][-1] for run in record["runs"])
        for peer, record in measured.items()
    }
    bars: dict[str, _Bar] = {}
    for peer in sorted(seconds, key=seconds.__getitem__):
        label = JOB_PEERS[peer].label
        if not peer.startswith("tabload"):
            label = label.split(",")[0]  # each library once, at its best
        elif peer not in _CACHES:
            continue
        bars.setdefault(label, _Bar(label, seconds[peer], f"{seconds[peer]:.1f} s"))
    if not bars:
        return None
    rows = next(iter(measured.values()))["rows"]
    return _Panel(
        "The whole job, in seconds (shorter is faster)",
        f"Fit features on {rows:,} raw rows, encode them, and load five shuffled epochs",
        list(bars.values()),
    )


def _cached_epoch(records: list[Record]) -> _Panel | None:
    if not (groups := grouped(records)):
        return None
    table, rows = min(groups, key=lambda key: (list(TABLES).index(key[0]), -key[1]))
    rates = {
        peer: rate
        for peer, record in groups[table, rows].items()
        if peer != LIMIT and (rate := record.get("rates", {}).get(str(HEADLINE)))
    }
    ranked = sorted(rates, key=lambda peer: -rates[peer]["median"])
    fastest = [peer for peer in ranked if not peer.startswith("tabload")][:_FASTEST_SHOWN]
    bars = [
        _Bar(
            _label(PEERS[peer]),
            rates[peer]["median"],
            ("~" if rates[peer]["estimated"] else "") + format_rate(rates[peer]["median"]),
        )
        for peer in ranked
        if peer in (*_CACHES, *fastest, *_FAMILIAR)
    ]
    title = "A cached epoch, in rows a second (longer is faster)"
    about = f"Shuffle and load {rows:,} prepared rows of the {table} table"
    return _Panel(title, about, bars) if bars else None


def _label(peer: Peer) -> str:
    if peer.shuffle == "uniform":
        return peer.label
    return f"{peer.label} ({'no' if peer.shuffle == 'none' else 'partial'} shuffle)"


def _draw_panel(part: Any, panel: _Panel) -> None:
    axes = part.subplots()
    axes.set_axis_off()
    longest = max(bar.length for bar in panel.bars)
    # The labels are inside the axes, so that the bars of both panels start at the same place.
    left = -0.8 * longest
    axes.set(xlim=(left, 1.15 * longest), ylim=(len(panel.bars) - 0.3, -2.6))
    axes.text(left, -2, panel.title, va="center", size=13, weight="bold")
    axes.text(left, -1.15, panel.about, va="center", size=10, color=_NOTE)
    for place, bar in enumerate(panel.bars):
        ours = bar.label.startswith("tabload")
        font = {"va": "center", "size": 11} | ({"color": _OURS, "weight": "bold"} if ours else {})
        axes.barh(place, bar.length, height=0.72, color=_OURS if ours else _THEIRS)
        axes.text(-0.015 * longest, place, bar.label, ha="right", **font)
        axes.text(bar.length + 0.015 * longest, place, bar.text, **font)
