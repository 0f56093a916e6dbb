"""The `tabload` command."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence

from tabload.cli import bench, cache, inspect
from tabload.cli.common import Outcome
from tabload.errors import TabloadError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="tabload",
        description="Look at tables, time ways of loading them, and manage disk caches.",
        epilog="exit status: 0 success, 1 bad data or a failed check, 2 bad usage, 130 interrupted",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (bench, inspect, cache):
        module.register(commands)
    try:
        options = parser.parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        outcome: Outcome = options.run(options)
        print(json.dumps(outcome.data, indent=2) if options.json else outcome.text, flush=True)
    except BrokenPipeError:  # as in `tabload inspect ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (TabloadError, OSError, ValueError, ImportError, MemoryError) as error:
        outcome = Outcome({"error": str(error) or type(error).__name__}, "")
        outcome.problems.append(outcome.data["error"])
        if options.json:
            print(json.dumps(outcome.data))
    except KeyboardInterrupt:
        print("tabload: interrupted", file=sys.stderr)
        return 130
    for problem in outcome.problems:
        print(f"tabload: error: {problem}", file=sys.stderr)
    return 1 if outcome.problems else 0
