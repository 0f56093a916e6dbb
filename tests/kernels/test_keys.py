"""Hashing, counting and looking up keys: the C kernels and their fallback against plain Python."""

import contextlib
import itertools
import struct
import threading
import time
from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabload.kernels import _native as native
from tabload.kernels import key_fallback
from tabload.kernels.keys import Keys, key_chunks

either = pytest.mark.parametrize("kernel", [native, key_fallback], ids=["c", "numpy"])
words = st.integers(0, 2**64 - 1)
secrets = st.binary(min_size=32, max_size=32)  # weak ones too, under which most keys collide
# Lengths on both sides of a view's 12 bytes and of whole words, with much in common.
strings = st.builds(lambda n, end: b"\0" * n + end, st.integers(0, 35), st.binary(max_size=2))
SECRET, MASK = bytes(range(7, 39)), 2**64 - 1


@st.composite
def columns(draw, count):
    """Columns of one type, sliced, in several chunks and with nulls."""
    dtype, values = draw(st.sampled_from([(pl.Binary, strings), (pl.UInt64, words)]))
    pool = st.sampled_from([None, *draw(st.lists(values, min_size=1, max_size=20))])
    chunk = st.builds(
        lambda some, skip: pl.Series(some, dtype=dtype).slice(skip),
        st.lists(pool, max_size=40),
        st.integers(0, 9),
    )
    chunks = st.lists(chunk, min_size=1, max_size=3).map(lambda c: pl.concat(c, rechunk=False))
    return [draw(chunks) for _ in range(count)]


def splitmix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def plain_hash(value, seed):
    if isinstance(value, int):
        return splitmix(value * 0x9E3779B97F4A7C15 + seed & MASK)
    state = splitmix(seed + len(value) & MASK)
    for at in range(0, len(value), 8):
        state = splitmix(state ^ int.from_bytes(value[at : at + 8], "little"))
    return state


def counted(kernel, values, secret=SECRET):
    table = kernel.table_new(8 if values.dtype.is_integer() else 16, secret)
    for _, keys in key_chunks(values):
        kernel.table_add(table, keys, None)
    return table


def found(kernel, table, values):
    out = np.empty(len(values), np.int64)
    for rows, keys in key_chunks(values):
        kernel.table_find(table, keys, 2**40, 0, out[rows])
    return out.tolist()


@either
@given(columns(1), words, st.sampled_from([0, 1, 1000, 2**63 - 2]))
def test_hash(kernel, columns, seed, buckets):
    [values] = columns
    out = np.empty(len(values), np.uint64)
    for rows, keys in key_chunks(values):
        kernel.hash_keys(keys, seed, 1, buckets, 2, out[rows])
    hashes = [None if value is None else plain_hash(value, seed) for value in values]
    assert out.tolist() == [1 if h is None else h % buckets + 2 if buckets else h for h in hashes]


@either
@given(columns(3), secrets)
def test_count_list_and_find(kernel, columns, secret):
    once, weighted, asked = columns
    table, expected = counted(kernel, once, secret), Counter(once.to_list())
    amounts = np.arange(1, len(weighted) + 1)
    for rows, keys in key_chunks(weighted):
        kernel.table_add(table, keys, amounts[rows])
    for value, amount in zip(weighted, amounts.tolist(), strict=True):
        expected[value] += amount
    del expected[None]
    data, offsets, numbers = map(bytes, kernel.table_items(table))
    keys = [data[a:b] for a, b in itertools.pairwise(np.frombuffer(offsets, np.int64))]
    keys = keys if once.dtype == pl.Binary else [int.from_bytes(key, "little") for key in keys]
    assert sorted(zip(keys, np.frombuffer(numbers, np.int64), strict=True)) == sorted(
        expected.items()
    )
    assert found(kernel, table, asked) == [2**40 if v is None else expected[v] for v in asked]


PATTERNS = {
    "high bits": lambda i: i.cast(pl.UInt64) * 2**44,
    "one hash under a fixed multiplier": lambda i: (
        i.cast(pl.UInt64) * pl.Series([pow(0x9E3779B97F4A7C15, -1, 2**64)], dtype=pl.UInt64)
    ),
    "short": lambda i: i.cast(pl.String),
    "same ends": lambda i: "x" * 40 + i.cast(pl.String).str.zfill(6) + "y" * 40,
}


@either
@pytest.mark.parametrize("pattern", PATTERNS)
def test_many_keys_that_a_weak_hash_would_pile_up(kernel, pattern):
    """Quadratic work on these would outlast the timeout."""
    values = PATTERNS[pattern](pl.int_range(500_000, eager=True))
    table = counted(kernel, pl.concat([values[:400_000], values[:7]]))
    assert found(kernel, table, values) == [2] * 7 + [1] * 399_993 + [0] * 100_000


def view(*numbers):
    return struct.pack("<4I", *numbers)


@either
def test_long_strings_whose_views_repeat(kernel):
    """As a dictionary decodes. Views that begin at one byte may still differ in length."""
    rng = np.random.default_rng(0)
    texts = pl.Series([None, "short", *(f"{i:020}{i}" for i in range(9000))])
    pool = pl.concat([texts, texts.str.head(20), texts.str.head(13)], rechunk=True)
    asked = pool.gather(rng.zipf(1.1, 50_000) % len(pool) * 7919 % len(pool))
    known = pl.concat([asked.head(3000), pool.gather_every(3)])
    counts = Counter(known.to_list())
    expected = [2**40 if value is None else counts[value] for value in asked]
    assert found(kernel, counted(kernel, known), asked) == expected


@either
def test_what_lies_under_a_null_or_after_a_short_string_is_ignored(kernel):
    views = view(1, 97, 0, 0) + view(1, 0xFFFF61, 5, 6) + view(99, 0, 7, 2**31)
    keys, table, out = (
        Keys(views, 16, b"\x06", 1, ()),
        kernel.table_new(16, SECRET),
        np.empty(3, int),
    )
    kernel.table_add(table, keys, None)
    kernel.table_find(table, keys, 9, 0, out)
    assert out.tolist() == [2, 2, 9]
    kernel.hash_keys(keys, 0, 9, 0, 0, out)
    assert out.view("u8").tolist() == [plain_hash(b"a", 0)] * 2 + [9]


@either
@pytest.mark.parametrize(
    ("error", "keys", "rows"),
    [
        (IndexError, Keys(view(13, 0, 1, 0), 16, None, 0, (bytes(20),)), 1),
        (IndexError, Keys(view(13, 0, 0, 8), 16, None, 0, (bytes(20),)), 1),
        (IndexError, Keys(view(2**32 - 1, 0, 0, 2), 16, None, 0, (bytes(20),)), 1),
        (ValueError, Keys(bytes(17), 16, None, 0, ()), 1),
        (ValueError, Keys(bytes(16), 4, None, 0, ()), 4),
        (ValueError, Keys(bytes(16), 16, b"\xff", 8, ()), 1),
        (ValueError, Keys(bytes(16), 16, b"\xff", -1, ()), 1),
        (ValueError, Keys(bytes(32), 16, None, 0, ()), 1),
        (TypeError, Keys(bytes(16), 16, None, 0, (b"", 5)), 1),
    ],
)
def test_every_bound_is_checked(kernel, error, keys, rows):
    table, out = kernel.table_new(16, SECRET), np.ones(rows, np.int64)
    with pytest.raises(error):
        kernel.hash_keys(keys, 0, 1, 0, 0, out)
    with pytest.raises(error):
        kernel.table_add(table, keys, out)
    with pytest.raises(error):
        kernel.table_find(table, keys, 1, 2, out)


@either
def test_a_table_refuses_other_keys_and_numbers_below_one(kernel):
    table, keys = kernel.table_new(8, SECRET), Keys(bytes(8), 8, None, 0, ())
    with pytest.raises(ValueError, match="positive"):
        kernel.table_add(table, keys, np.zeros(1, np.int64))
    with pytest.raises(ValueError, match="suit"):
        kernel.table_add(table, keys._replace(values=bytes(16), width=16), None)
    with pytest.raises(ValueError, match="32 secret bytes"):
        kernel.table_new(8, b"")


def test_a_table_cannot_be_read_while_another_thread_adds_to_it():
    table, refused = native.table_new(8, SECRET), False
    many = Keys(np.arange(2_000_000), 8, None, 0, ())

    def add():
        for _ in range(1000):
            with contextlib.suppress(RuntimeError):  # the reader was there first
                return native.table_add(table, many, None)
            time.sleep(0.001)
        return None

    thread = threading.Thread(target=add)
    thread.start()
    while thread.is_alive() and not refused:
        try:
            native.table_find(table, many._replace(values=b""), 1, 2, bytearray())
        except RuntimeError:
            refused = True
        time.sleep(0.001)
    thread.join()
    assert refused
