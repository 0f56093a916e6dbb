"""`tabload bench`."""

from __future__ import annotations

import argparse
import math
from pathlib import Path

from tabload.cli.common import Commands, Outcome, add_command, add_table_options, open_table


def register(commands: Commands) -> None:
    parser = add_command(commands, "bench", "time per-item loading and tabload on a table", _run)
    add_table_options(parser)
    parser.add_argument(
        "--batch-size", type=_batch_size, default=4096, metavar="N", help="default: %(default)s"
    )
    parser.add_argument(
        "--seconds",
        type=_seconds,
        default=60,
        metavar="S",
        help="about the longest to run for (default: %(default)s)",
    )
    parser.add_argument(
        "--no-stack",
        action="store_true",
        help="a tensor for each column, instead of one for each numeric type",
    )
    parser.add_argument(
        "--directory",
        type=_folder,
        metavar="DIR",
        help="where to make the trial disk cache (default: the temporary folder)",
    )
    parser.add_argument(
        "--chart",
        type=_chart,
        metavar="FILE",
        help="also draw a .png, .svg or .pdf chart; needs matplotlib",
    )


def _run(options: argparse.Namespace) -> Outcome:
    from tabload.benchmark.comparison import compare
    from tabload.benchmark.report import new_figure

    if options.chart:
        new_figure()  # fails now rather than after a minute
    _, table = open_table(options)
    stack = not options.no_stack
    report = compare(
        table, options.batch_size, options.seconds, None, options.directory, stack=stack
    )
    problems = [f"{result.name} failed" for result in report.results if result.error]
    if options.chart:
        try:
            report.save_chart(options.chart)
        except OSError as error:
            problems.append(f"cannot write {options.chart}: {error.strerror}")
    return Outcome(report.to_dict(), str(report).splitlines(), problems)


def _batch_size(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {text}")
    return Path(text)


def _chart(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text} must end in .png, .svg or .pdf")
    _folder(str(path.parent))
    return path
