"""What one entry of a disk cache is to hold: its key, the check on its functions, and its rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import polars as pl

from tabload.batch.columns import Locate, nowhere
from tabload.cache.behaviour import BehaviourCheck, Record, outputs_digest
from tabload.cache.keys import step_key
from tabload.cache.samples import write_samples
from tabload.cache.writer import write_manifest, write_rows
from tabload.hashing import digest
from tabload.plan.step import Step
from tabload.plan.tree import pop_parents
from tabload.table import SourceFile, Table

# Entries that differ only in what their functions gave share this many digits of their keys.
SHARED_DIGITS = 16


class Leaf(NamedTuple):
    """A source or an earlier disk cache, behind which an entry does not look."""

    table: Table
    key: str
    files: Callable[[], Sequence[SourceFile]]


#: The tables that an entry is made through, each after its parents.
Node = Leaf | Table


class Contents:
    def __init__(self, nodes: Sequence[Node], version: str | int | None) -> None:
        """Raises `CacheError` if a step cannot be fingerprinted and there is no `version`."""
        self.nodes = nodes
        self.node_keys = [_node_key(node, version is not None) for node in nodes]
        self.check = BehaviourCheck(steps_among(nodes))
        #: What every key of this entry's begins with.
        self.context = 1, pl.__version__, repr(version)
        #: All that is known without running the user's functions.
        self.key = digest(*self.context, *self.node_keys).hex()
        #: Finds a row's file, if this process wrote the rows. Otherwise that could run every step.
        self.locate: Locate = nowhere

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(self.check.warnings))

    def write(self, folder: Path) -> str:
        """Write the entry in one piece, and return its key."""
        table = rebuilt(self.nodes, self.check)
        extents = write_rows(folder, table)
        key = self.write_samples(folder, self.check.record())
        write_manifest(folder, key, table, table.identity(), extents)
        table.release()
        self.locate = table.locate
        return key

    def write_samples(self, folder: Path, record: Record) -> str:
        """Return the entry's key, which ends with what the functions gave, if there are any."""
        if not self.check.names:
            return self.key
        write_samples(folder, record)
        places = [at for at, node in enumerate(self.nodes) if isinstance(node, Step)]
        self.check.warnings += [
            _changes_its_key(name)
            for step, name in self.check.names.items()
            if _node_key(self.nodes[places[step]], True) != self.node_keys[places[step]]
        ]
        return self.key[:SHARED_DIGITS] + outputs_digest(record)[: len(self.key) - SHARED_DIGITS]


def steps_among(nodes: Iterable[Node]) -> list[Step]:
    return [node for node in nodes if isinstance(node, Step)]


def rebuilt(nodes: Sequence[Node], check: BehaviourCheck) -> Table:
    """New tables, with nothing kept from earlier runs, when functions may have differed."""
    made: list[Table] = []
    steps = 0
    for node in nodes:
        if isinstance(node, Leaf):
            made.append(node.table)
            continue
        parents = pop_parents(made, node)
        if isinstance(node, Step):
            parents, steps = [check.watch(steps, node, parents[0])], steps + 1
        made.append(node.with_parents(parents))
    return made.pop()


def _node_key(node: Node, versioned: bool) -> str:
    if isinstance(node, Leaf):
        return node.key
    return step_key(node, versioned) if isinstance(node, Step) else f"concat {len(node.parents)}"


def _changes_its_key(name: str) -> str:
    return (
        f"{name} changes its own cache key while it runs, so the same rows may be built again. "
        "It alters something that it names, such as a counter or a memo. "
        "Call it once before caching, if that settles it, or pass "
        "map_batches(fn, version=...) and change the version whenever the function changes."
    )
