"""What `bench` found, as text, plain data or a chart."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass
from typing import Any

from tabload.benchmark.text import format_lines, table_lines


@dataclass(frozen=True)
class Result:
    """One mode. If it failed, it has `error` and no figures."""

    name: str
    shuffle: str
    tabload: bool
    rows_per_second: float | None = None  # the median of `rates`
    rates: tuple[float, ...] = ()  # one for each epoch
    set_up_seconds: float | None = None
    first_batch_seconds: float | None = None
    whole_epochs: bool | None = None
    error: str | None = None


@dataclass(frozen=True, repr=False)
class Report:
    """What `bench` found. Print it for a table."""

    rows: int | None
    batch_size: int
    cores: int
    results: list[Result]
    notes: list[str]

    def __repr__(self) -> str:
        best = max(r.rows_per_second or 0 for r in self.results if not r.tabload)
        lines = [["mode", "shuffle", "rows/s", "range", "speed-up", "set-up", "first batch"]]
        notes = [*self.notes, "Speed-up is over the faster way of loading per item."]
        for result in self.results:
            if (rate := result.rows_per_second) is None:
                lines.append([result.name, result.shuffle, "failed", "", "", "", ""])
                notes.append(f"{result.name} failed: {result.error}")
                continue
            low, high = format_rate(min(result.rates)), format_rate(max(result.rates))
            lines.append(
                [
                    result.name,
                    result.shuffle,
                    ("" if result.whole_epochs else "~") + format_rate(rate),
                    f"{low}-{high}" if len(result.rates) > 1 else "one epoch",
                    f"{rate / best:,.{1 if rate >= best else 2}f}x",
                    f"{result.set_up_seconds:.2f} s",
                    f"{result.first_batch_seconds:.3f} s",
                ]
            )
        if any(result.whole_epochs is False for result in self.results):
            notes.append("~ is an estimate from the start of each epoch.")
        return format_lines([self._title(), "", *table_lines(lines, range(2, 7)), "", *notes])

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data, which `tabload bench --json` prints."""
        return asdict(self)

    def save_chart(self, path: str | os.PathLike[str]) -> None:
        """Draw the rates as bars. The suffix chooses the format. Needs matplotlib."""
        shown = [(r, r.rows_per_second) for r in self.results if r.rows_per_second is not None]
        figure = new_figure(figsize=(8, 1.2 + 0.45 * len(shown)), layout="constrained")
        axes = figure.subplots()
        for place, (result, rate) in enumerate(shown):
            spread = [[rate - min(result.rates)], [max(result.rates) - rate]]
            axes.barh(place, rate, xerr=spread, color="#1b6ec2" if result.tabload else "#9aa0a6")
            label = f" {'' if result.whole_epochs else '~'}{format_rate(rate)}"
            axes.text(max(result.rates), place, label, va="center")
        axes.set_yticks(range(len(shown)), [result.name for result, _ in shown])
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.xaxis.set_major_formatter(lambda rate, _: format_rate(rate))
        axes.set(title=self._title(), xlabel="rows a second (median and range)")
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, dpi=150)

    def _title(self) -> str:
        rows = "Rows" if self.rows is None else f"{self.rows:,} rows"
        return f"{rows} in batches of {self.batch_size:,}, on {self.cores} cores"


def new_figure(**options: Any) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("a chart needs matplotlib: pip install matplotlib") from None
    return Figure(**options)


def format_rate(rate: float) -> str:
    for unit in ("", "k", "M"):
        if rate < 999.5:
            return f"{rate:.3g}{unit}"
        rate /= 1000
    return f"{rate:.3g}G"
