"""The `tabload` command.

To keep `--help` quick, the commands import torch, polars and most of tabload only when they run.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import traceback
import warnings
from collections.abc import Iterable, Sequence
from typing import NoReturn, TextIO

from tabload import __version__
from tabload.cli import bench, cache, inspect
from tabload.cli.common import Outcome
from tabload.errors import TabloadError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    parser = _Parser(
        prog="tabload",
        description="Look at tables, time ways of loading them, and manage disk caches.",
        epilog="exit status: 0 success, 1 bad data or a failed check, 2 bad usage, 130 interrupted",
    )
    parser.add_argument("--version", action="version", version=f"tabload {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (bench, inspect, cache):
        module.register(commands)
    try:
        options = parser.parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        outcome = _run(options)
        if options.json:
            print(json.dumps(outcome.data, indent=2), flush=True)
        elif outcome.lines:
            _show(outcome.lines, sys.stdout)
    except BrokenPipeError:  # as in `tabload inspect ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # as when the output goes to a full disk
        outcome = Outcome({}, [], [str(error)])
    except KeyboardInterrupt:
        print("tabload: interrupted", file=sys.stderr)
        return 130
    for problem in outcome.problems:
        _show([f"tabload: error: {problem}"], sys.stderr)
    return 1 if outcome.problems else 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        from tabload.benchmark.text import printable

        super().error(printable(message))


def _run(options: argparse.Namespace) -> Outcome:
    """The command's outcome. Errors and warnings may quote users' text, so none is printed raw."""
    from polars.exceptions import PanicException

    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            outcome: Outcome = options.run(options)
            return outcome
        except (TabloadError, OSError, ValueError, ImportError, MemoryError) as error:
            problem = str(error) or type(error).__name__
        except (Exception, PanicException) as error:
            traceback.print_tb(error.__traceback__)
            problem = f"{type(error).__name__}: {error}"
    return Outcome({"error": problem}, [], [problem])


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    _show([f"tabload: warning: {message}"], sys.stderr)


def _show(lines: Iterable[str], stream: TextIO) -> None:
    from tabload.benchmark.text import format_lines

    encoding = stream.encoding or "utf-8"
    text = format_lines(lines).encode(encoding, "backslashreplace").decode(encoding)
    print(text, file=stream, flush=True)
