"""The C kernels against their NumPy fallback, and both against plain Python."""

import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabload import kernels
from tabload.kernels import _native as native
from tabload.kernels import fallback

either = pytest.mark.parametrize("kernel", [native, fallback], ids=["c", "numpy"])
widths = st.lists(
    st.sampled_from([0, 1, 2, 3, 4, 4, 4, 4, 7, 8, 16, 31, 52, 257, 515]), max_size=12
)
seeds = st.integers(0, 2**32)
KEYS = np.arange(12, dtype=np.uint32)


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def i64(*values):
    return np.array(values, np.int64)


def places(widths, gap):
    edges = (gap + np.cumsum([0, *widths])).tolist()
    return list(zip(edges, widths, strict=False)), max(edges[-1], 1)


def test_the_c_kernels_are_chosen():
    assert kernels.NATIVE
    assert kernels.gather is native.gather


@either
@given(widths, st.integers(0, 3), st.integers(1, 90), st.integers(0, 200), seeds)
def test_gather(kernel, widths, gap, stored, wanted, seed):
    layout, stride = places(widths, gap)
    records = noise(seed, stored, stride)
    indices = np.random.default_rng(seed).integers(0, stored, wanted)
    fields = tuple((at, width, np.empty((wanted, width), np.uint8)) for at, width in layout)
    kernel.gather(records, stride, indices, fields)
    for at, width, column in fields:
        assert np.array_equal(column, records[indices, at : at + width])


@either
@given(widths | st.integers(1, 70).map(lambda k: [4] * k), st.integers(0, 3), seeds)
def test_interleave(kernel, widths, gap, seed):
    (layout, stride), rows = places(widths, gap), seed % 300
    fields = tuple((at, width, noise(seed + at, rows, width)) for at, width in layout)
    records = noise(seed, rows, stride)
    expected = records.copy()
    for at, width, column in fields:
        expected[:, at : at + width] = column
    kernel.interleave(records, stride, fields)
    assert np.array_equal(records, expected)


@either
@given(st.sampled_from([1, 4, 12]), st.lists(st.tuples(*[st.integers(0, 200)] * 2)), seeds)
def test_gather_spans(kernel, size, pairs, seed):
    heap, spans = noise(seed, 200, size), [sorted(pair) for pair in pairs]
    offsets = np.cumsum([0] + [stop - start for start, stop in spans])
    out = np.empty((offsets[-1], size), np.uint8)
    kernel.gather_spans(heap, size, i64(*(start for start, _ in spans)), offsets, out)
    assert out.tobytes() == b"".join(heap[start:stop].tobytes() for start, stop in spans)


@given(st.integers(1, 70) | st.integers(1, 2**31), st.integers(1, 70) | st.just(2**31), seeds)
def test_permute_agrees_with_its_fallback(high, low, seed):
    size = high * low - seed % low
    keys, start = noise(seed, 48).view(np.uint32), seed % size
    ours, theirs = np.empty((2, min(size - start, 1500)), np.int64)
    native.permute(size, high, low, keys, start, start % 7, ours)
    fallback.permute(size, high, low, keys, start, start % 7, theirs)
    assert np.array_equal(ours, theirs)
    assert len(set(ours.tolist())) == len(ours)
    assert 0 <= ours.min() - start % 7 <= ours.max() - start % 7 < size


@either
@pytest.mark.parametrize(
    ("error", "name", "arguments"),
    [
        (IndexError, "gather", (noise(0, 8), 4, i64(2), ((0, 4, noise(0, 4)),))),
        (IndexError, "gather", (noise(0, 8), 4, i64(-1), ((0, 4, noise(0, 4)),))),
        (IndexError, "gather", (noise(0, 8), 4, i64(*[0] * 99, 2**62), ())),
        (ValueError, "gather", (noise(0, 8), 4, i64(0), ((1, 4, noise(0, 4)),))),
        (ValueError, "gather", (noise(0, 8), 4, i64(0), ((-1, 4, noise(0, 4)),))),
        (ValueError, "gather", (noise(0, 8), 4, i64(0, 1), ((0, 4, noise(0, 4)),))),
        (ValueError, "gather", (noise(0, 8), 0, i64(0), ())),
        (ValueError, "interleave", (noise(0, 8), 4, ((0, 4, noise(0, 4)),))),
        (ValueError, "interleave", (noise(0, 8), 4, ((2, 4, noise(0, 8)),))),
        (ValueError, "interleave", (noise(0, 8), -4, ())),
        (IndexError, "gather_spans", (noise(0, 8), 1, i64(5), i64(0, 4), noise(0, 4))),
        (IndexError, "gather_spans", (noise(0, 8), 1, i64(-1), i64(0, 4), noise(0, 4))),
        (IndexError, "gather_spans", (noise(0, 8), 1, i64(0, 0), i64(0, 6, 4), noise(0, 4))),
        (ValueError, "gather_spans", (noise(0, 8), 1, i64(0), i64(0, 5), noise(0, 4))),
        (ValueError, "gather_spans", (noise(0, 8), 1, i64(0), i64(), noise(0, 4))),
        (IndexError, "permute", (9, 3, 3, KEYS, 8, 0, i64(0, 0))),
        (IndexError, "permute", (9, 3, 3, KEYS, -1, 0, i64(0))),
        (ValueError, "permute", (10, 3, 3, KEYS, 0, 0, i64(0))),
        (ValueError, "permute", (9, 3, 3, KEYS[:4], 0, 0, i64(0))),
    ],
)
def test_every_bound_is_checked(kernel, error, name, arguments):
    with pytest.raises(error):
        getattr(kernel, name)(*arguments)


def test_python_runs_while_a_kernel_does():
    size = 1 << 24
    out = np.full(size, -1)
    thread = threading.Thread(target=native.permute, args=(size, 4096, 4096, KEYS, 0, 0, out))
    thread.start()
    seen_half_done = False
    while thread.is_alive() and not seen_half_done:
        seen_half_done = out[0] >= 0 > out[-1]
    thread.join()
    assert seen_half_done


@pytest.mark.parametrize("widths", [[4] * 9, [1, 8, 300], [2000], [3, 528]])
def test_more_than_the_cache_holds(widths):
    layout, stride = places(widths, 0)
    rows = (5 << 20) // stride + 1
    fields = tuple((at, width, noise(at, rows, width)) for at, width in layout)
    unaligned = np.zeros(rows * stride + 3, np.uint8)[3:]
    native.interleave(unaligned, stride, fields)
    assert np.array_equal(unaligned, np.hstack([column for _, _, column in fields]).ravel())
    indices = np.random.default_rng(0).permutation(rows)
    gathered = tuple((at, width, np.empty_like(column)) for at, width, column in fields)
    native.gather(unaligned, stride, indices, gathered)
    for (_, _, column), (_, _, out) in zip(fields, gathered, strict=True):
        assert np.array_equal(out, column[indices])


lengths = st.lists(st.sampled_from([0, 1, 2, 50, 3000]), min_size=1, max_size=9).filter(sum)


@either
@given(widths, lengths, st.integers(0, 200), seeds)
def test_concatenated_buffers_gather_as_one(kernel, widths, lengths, wanted, seed):
    layout, stride = places(widths, 1)
    parts = tuple(noise(seed + i, length, stride) for i, length in enumerate(lengths))
    together, whole = kernel.concat(parts, stride), np.concatenate(parts)
    indices = np.random.default_rng(seed).integers(0, len(whole), wanted)
    fields = tuple((at, width, np.empty((wanted, width), np.uint8)) for at, width in layout)
    kernel.gather(together, stride, indices, fields)
    for at, width, column in fields:
        assert np.array_equal(column, whole[indices, at : at + width])
    shifts, values = 7 - 5 * np.arange(len(parts)), indices.copy()
    kernel.shift(together, indices, shifts, values)
    assert np.array_equal(values, indices + shifts.repeat(lengths)[indices])


@either
@given(lengths, st.sampled_from([1, 3, 8]), seeds)
def test_spans_of_concatenated_buffers(kernel, lengths, size, seed):
    parts = tuple(noise(seed + i, length, size) for i, length in enumerate(lengths))
    random, whole, ends = np.random.default_rng(seed), np.concatenate(parts), np.cumsum(lengths)
    owners = random.integers(0, len(parts), 1100)
    starts = random.integers((ends - lengths)[owners], ends[owners], endpoint=True)
    counts = np.minimum(random.integers(0, 200, 1100), ends[owners] - starts)
    out, offsets = np.empty((counts.sum(), size), np.uint8), np.append(0, counts.cumsum())
    kernel.gather_spans(kernel.concat(parts, size), size, starts, offsets, out)
    spans = [whole[start : start + count] for start, count in zip(starts, counts, strict=True)]
    assert np.array_equal(out, np.concatenate(spans))


@either
def test_concatenated_buffers_check_their_bounds(kernel):
    together, out = kernel.concat((noise(0, 3, 2), noise(1, 2, 2)), 2), np.empty(4, np.uint8)
    for outside in (i64(0, 5), i64(-1, 0)):
        with pytest.raises(IndexError):
            kernel.gather(together, 2, outside, ((0, 2, out),))
        with pytest.raises(IndexError):
            kernel.shift(together, outside, i64(0, 0), i64(0, 0))
    for start in (2, 4, 6, -1):  # the first would cross from one buffer to the next
        with pytest.raises(IndexError):
            kernel.gather_spans(together, 2, i64(start), i64(0, 2), out)
    with pytest.raises(ValueError, match="stride"):
        kernel.gather(together, 4, i64(0), ((0, 4, out),))
    with pytest.raises(ValueError, match="one shift"):
        kernel.shift(together, i64(0), i64(0), i64(0))


@either
@given(st.lists(st.integers(0, 40), max_size=4), lengths, st.integers(1, 60), seeds)
def test_runs(kernel, widths, lengths, length, seed):
    layout, stride = places(widths, seed % 2)
    parts = tuple(noise(seed + i, count, stride) for i, count in enumerate(lengths))
    random, whole = np.random.default_rng(seed), np.concatenate(parts)
    starts = random.integers(0, len(whole), 9, endpoint=True)
    counts = np.minimum(random.integers(0, 2 * length, 9).clip(0, length), len(whole) - starts)
    expected = np.zeros((9, length, stride), np.uint8)
    for run, start, count in zip(expected, starts, counts, strict=True):
        run[length - count :] = whole[start : start + count]
    for records in (whole, kernel.concat(parts, stride)):
        fields = tuple((at, width, noise(0, 9, length, width)) for at, width in layout)
        kernel.gather_runs(records, stride, starts, counts, length, fields)
        for at, width, column in fields:
            assert np.array_equal(column, expected[..., at : at + width])
        for start, count in [(len(whole), 1), (-1, 1), (0, length + 1), (0, -1)]:
            with pytest.raises(IndexError):
                kernel.gather_runs(records, stride, i64(start), i64(count), length, ())


@either
@given(st.integers(2, 20) | st.integers(2, 2**62), st.integers(0, 200), st.data())
def test_weave(kernel, total, count, data):
    share, phase = data.draw(st.integers(1, total - 1)), data.draw(st.integers(0, total - 1))
    turns = np.diff([(phase + i * share) // total for i in range(count + 1)]).astype(bool)
    first, second, out = np.flatnonzero(turns), np.flatnonzero(~turns), np.empty(count, np.int64)
    kernel.weave(first, second, share, total, phase, out)
    assert out.tolist() == list(range(count))
    wrong = [(np.append(first, 0), second), (np.append(first, 0), second[1:])]
    for one, other in wrong:
        with pytest.raises(ValueError, match="do not suit"):
            kernel.weave(one, other, share, total, phase, out)
