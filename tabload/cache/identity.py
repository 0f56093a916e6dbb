"""The identity of an entry in segments, which equals that of its table without a cache.

A filter's identity depends on the numbers of the rows that it keeps, and those move when files come
and go. So each segment keeps its masks, and the entry says how to combine them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tabload.cache.manifest import mask_name
from tabload.plan.concat import concat_identity
from tabload.plan.masked import masked_identity, rows_checksum
from tabload.region import Region

_BLOCK_ROWS = 1 << 16


def identity_of_segments(
    program: Sequence[Any], segments: Sequence[tuple[Sequence[int], Mapping[str, Region]]]
) -> str:
    """`segments` has the length of each mask, and the files. See docs/cache-format.md."""
    stack: list[str] = []
    for item in program:
        if isinstance(item, str):
            stack.append(item)
        elif "concat" in item:
            stack[-item["concat"] :] = [concat_identity(stack[-item["concat"] :])]
        else:
            checksum = first = 0
            for segment, number in item["filter"]:
                lengths, files = segments[segment]
                checksum += _checksum(first, lengths[number], files.get(mask_name(number)))
                first += lengths[number]
            stack.append(masked_identity(stack.pop(), checksum % 2**64))
    return stack.pop()


def _checksum(first: int, length: int, mask: Region | None) -> int:
    total = 0
    for at in range(0, length, _BLOCK_ROWS):
        if mask is None:  # every row is kept
            rows = np.arange(min(_BLOCK_ROWS, length - at))
        else:
            rows = np.flatnonzero(
                np.unpackbits(mask.data[at // 8 :][: _BLOCK_ROWS // 8]).view(bool)
            )
        total += rows_checksum(first + at + rows)
    return total
