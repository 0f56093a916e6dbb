"""The options of `tabload cache`."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from pathlib import Path

from tabload.cli.common import Commands, Outcome, add_command

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: base ** (power + 1)
    for power, letter in enumerate("kmgt")
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


def register(commands: Commands) -> None:
    group = commands.add_parser("cache", help="list, verify or prune a cache directory")
    actions = group.add_subparsers(dest="action", required=True, metavar="ACTION")
    listing = add_command(actions, "list", "show each entry's state, size and age", _run)
    verify = add_command(actions, "verify", "check every byte against its checksum", _run)
    prune = add_command(actions, "prune", "delete damaged and unfinished entries", _run)
    for parser in (listing, verify, prune):
        parser.add_argument(
            "directory", type=Path, metavar="DIR", help="what was passed to .cache(), or one entry"
        )
    prune.add_argument(
        "--verify", action="store_true", help="read every byte, to find corrupt entries too"
    )
    prune.add_argument(
        "--older-than",
        type=_amount(_SECONDS, "an age, such as 12h or 30d"),
        metavar="AGE",
        help="also entries written longer ago than this, such as 12h or 30d",
    )
    prune.add_argument(
        "--max-size",
        type=_amount(_BYTES, "a size, such as 500MB or 20GB"),
        metavar="SIZE",
        help="also the oldest entries, until the rest fit in this, such as 20GB",
    )
    prune.add_argument("--all", action="store_true", help="also every sound entry")
    prune.add_argument("--dry-run", action="store_true", help="only show what would be deleted")


def _run(options: argparse.Namespace) -> Outcome:
    from tabload.cli.cache_actions import list_entries, prune, verify

    return {"list": list_entries, "verify": verify, "prune": prune}[options.action](options)


def _amount(units: dict[str, int], what: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        # Ages keep their case: 3M must not pass for three minutes.
        found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(\w*)", text.lower() if "b" in units else text)
        if not found or found[2] not in units:
            raise argparse.ArgumentTypeError(f"{text!r} is not {what}")
        return float(found[1]) * units[found[2]]

    return parse
