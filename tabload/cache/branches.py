"""Dividing an entry's tables into branches, whose rows it holds end to end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tabload.cache.contents import Contents, Leaf, Node
from tabload.hashing import digest
from tabload.io.digest import json_digest
from tabload.io.frame import describe_schema
from tabload.plan.concat import Concat
from tabload.plan.filter import Filter
from tabload.plan.map_batches import MapBatches
from tabload.plan.select import Select
from tabload.plan.step import Step
from tabload.table import SourceFile


@dataclass(eq=False)
class Branch:
    """A table, and the row-wise steps that its rows pass on their way to the entry."""

    base: range  # the table's nodes: a leaf, or all that a step which looks across rows sees
    path: list[int] = field(default_factory=list)  # the nodes after those, with any `concat`
    files: Sequence[SourceFile] = ()  # none unless the base is a leaf that can be divided
    key: str = ""  # of all but the files

    @property
    def nodes(self) -> list[int]:
        return [*self.base, *self.path]


def find_branches(contents: Contents) -> list[Branch]:
    """Empty if the entry can only be built in one piece."""
    nodes, stack = contents.nodes, list[list[Branch]]()
    for at, node in enumerate(nodes):
        if isinstance(node, Leaf):
            stack.append([Branch(range(at, at + 1))])
            continue
        count = len(node.parents)
        stack[-count:] = [branches := [branch for own in stack[-count:] for branch in own]]
        if isinstance(node, Step) and not _may_be_row_wise(node):
            stack[-1] = [Branch(range(branches[0].base.start, at + 1))]
        else:
            for branch in branches:
                branch.path.append(at)
    [branches] = stack
    for branch in branches:
        if isinstance(leaf := nodes[branch.base[-1]], Leaf):
            branch.files = [file for file in leaf.files() if file.rows]
    if len(branches) == 1 and not branches[0].files:
        return []
    keys = [_key(node, key) for node, key in zip(nodes, contents.node_keys, strict=True)]
    for branch in branches:
        counted = branch.path if branch.files else branch.nodes
        base = [] if branch.files else [contents.node_keys[at] for at in branch.base]
        branch.key = digest(*contents.context, *base, *(keys[at] for at in counted)).hex()
    return branches


def _may_be_row_wise(step: Step) -> bool:
    """After a function only its result can tell, so that is checked as a segment is built."""
    if isinstance(step, MapBatches | Select | Filter) and not step.has_static_schema:
        return True
    return step.is_row_wise


def _key(node: Node, key: str) -> str:
    """A `concat` does nothing to one parent's rows but widen them, whatever the other parents."""
    if isinstance(node, Concat):
        return json_digest(describe_schema(node.schema), repr(sorted(node.metadata.items())))
    return key
