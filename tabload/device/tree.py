"""Takes a batch apart and puts it together again, by the rules of torch's `pin_memory`.

torch's pytrees will not do: they skip unregistered mappings and sequences, which it enters.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import torch

from tabload.batch import Batch, Ragged

Build = Callable[[Iterator[Any]], Any]

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})


def has_method(value: Any, name: str) -> bool:
    return callable(getattr(value, name, None))


def split(node: Any, leaves: list[Any], method: str) -> Build:
    """Append the leaves of `node`, and return what builds its like from an iterator of new ones.

    A container that has `method` knows best how to move, so it counts as a leaf.
    """
    kind = type(node)
    if kind is torch.Tensor:
        leaves.append(node)
        return next
    if kind is Batch or kind is dict:
        fields = [(key, split(value, leaves, method)) for key, value in node.items()]
        return lambda new: kind({key: build(new) for key, build in fields})
    if kind is Ragged:
        leaves += (node.values, node.offsets)
        return _build_ragged
    if isinstance(node, Batch) or not has_method(node, method):
        if isinstance(node, Mapping):
            fields = [(key, split(value, leaves, method)) for key, value in node.items()]
            return lambda new: _mapping_like(node, {key: build(new) for key, build in fields})
        if isinstance(node, Sequence) and not isinstance(node, str | bytes):
            if _SCALARS.issuperset(map(type, node)):
                return lambda _: node
            items = [split(item, leaves, method) for item in node]
            return lambda new: _sequence_like(node, [build(new) for build in items])
    leaves.append(node)
    return next


def _build_ragged(new: Iterator[Any]) -> Ragged:
    return Ragged(next(new), next(new))


def _mapping_like(old: Any, items: dict[Any, Any]) -> Any:
    try:
        if not isinstance(old, MutableMapping):
            return type(old)(items)
        clone = copy.copy(old)  # keeps attributes, such as a defaultdict's factory
        clone.update(items)
    except TypeError:
        return items
    return clone


def _sequence_like(old: Any, items: list[Any]) -> Any:
    kind = type(old)
    if isinstance(old, tuple) and hasattr(old, "_fields"):
        return kind(*items)
    try:
        if kind is list or not isinstance(old, MutableSequence):
            return kind(items)
        clone = copy.copy(old)
        for index, item in enumerate(items):
            clone[index] = item
    except TypeError:
        return items
    return clone
