"""Turning the byte ranges that a scan needs into requests."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

Range = tuple[int, int]

# At this size, a request to S3 spends about three quarters of its time on the transfer.
REQUEST_BYTES = 4 << 20
_LONGEST_GAP = 1 << 20
_WASTED_SHARE = 0.1


def joined(ranges: Sequence[Range]) -> list[Range]:
    """The same bytes, in order, as ranges that do not touch."""
    result: list[Range] = []
    for start, stop in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(stop, result[-1][1])
        elif start < stop:
            result.append((start, stop))
    return result


def without(wanted: Sequence[Range], held: Sequence[Range]) -> Iterator[Range]:
    """Both are in order, and free of overlaps."""
    for start, stop in wanted:
        at = bisect_right(held, start, key=lambda other: other[1])
        while start < stop:
            low, high = held[at] if at < len(held) else (stop, stop)
            if start < low:
                yield start, min(low, stop)
            start, at = high, at + 1


def requests_for(wanted: Sequence[Range], held: Sequence[Range]) -> list[Range]:
    """Ranges that cover the `wanted` bytes that are not `held`, and none that are.

    The smallest gaps are bridged, until that has added a tenth. Ranges in which a wanted one begins
    come first, so that a reader of many long columns can start early.
    """
    missing = list(without(joined(wanted), held))
    gaps = [(before[1], after[0]) for before, after in pairwise(missing)]
    gaps = [gap for gap in gaps if list(without([gap], held)) == [gap]]
    spare = _WASTED_SHARE * sum(stop - start for start, stop in missing)
    for start, stop in sorted(gaps, key=lambda gap: gap[1] - gap[0]):
        if stop - start > min(spare, _LONGEST_GAP):
            break
        missing.append((start, stop))
        spare -= stop - start
    requests: list[Range] = []
    for start, stop in joined(missing):
        count = -((start - stop) // REQUEST_BYTES)
        requests += pairwise(start + (stop - start) * i // count for i in range(count + 1))
    ordered = sorted(wanted)

    def depth(request: Range) -> float:
        start, stop = ordered[bisect_right(ordered, (request[1],)) - 1]
        return max(request[0] - start, 0) / max(stop - start, 1)

    return sorted(requests, key=depth)
