"""Walking a tree of tables. Nothing here recurses, so a chain may be of any length."""

from collections.abc import Callable

from tabload.table import Table


def post_order(table: Table, is_leaf: Callable[[Table], bool] = lambda table: False) -> list[Table]:
    """Each table after its parents, from left to right."""
    found, pending = [], [table]
    while pending:
        found.append(table := pending.pop())
        pending += () if is_leaf(table) else table.parents
    return found[::-1]


def pop_parents(stack: list[Table], table: Table) -> list[Table]:
    """For a walk in `post_order`: remove what was made of this table's parents, and return it."""
    return [stack.pop() for _ in table.parents][::-1]
