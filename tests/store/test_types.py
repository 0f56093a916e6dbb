"""What a column becomes, against pyarrow, through every path."""

import datetime as dt
import decimal
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from plain import rows, values, without_nan
from pyarrow import types

import tabload as tl
from tabload.errors import NullValueError, SchemaError

NUMBERS = [
    *(getattr(pa, f"{sign}int{bits}")() for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(pa.float16(), pa.float32(), pa.float64(), pa.bool_()),
    *(pa.timestamp("ms"), pa.timestamp("ns", "Asia/Tokyo"), pa.duration("us"), pa.date32()),
    *(pa.time64("ns"), pa.decimal128(9, 2), pa.decimal128(38, 10), pa.decimal256(20, 3)),
]
TEXT = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.binary_view()]
LISTS = [pa.list_, pa.large_list, pa.list_view]
TYPES = st.recursive(
    st.sampled_from([*NUMBERS, *TEXT, pa.null(), pa.dictionary(pa.int8(), pa.string())]),
    lambda inner: st.one_of(
        st.builds(lambda make, kind: make(kind), st.sampled_from(LISTS), inner),
        st.builds(pa.list_, inner, st.integers(1, 3)),
        st.builds(
            lambda kind: pa.map_(pa.string(), kind), st.sampled_from([pa.int8(), pa.string()])
        ),
        st.builds(lambda a, b: pa.struct({"a": a, "b": b}), inner, inner),
    ),
    max_leaves=3,
)


def is_list(kind):
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.ListViewType) and not types.is_map(
        kind
    )


def is_tensor(kind):
    return is_tensor(kind.value_type) if types.is_fixed_size_list(kind) else kind in NUMBERS


def make(kind, rng, nulls):
    """A random value, with times as integers."""
    if types.is_null(kind) or rng.random() < nulls:
        return None
    if types.is_struct(kind):
        return {field.name: make(field.type, rng, nulls) for field in kind}
    if types.is_map(kind):
        return [(f"k{i}", make(kind.item_type, rng, nulls)) for i in range(rng.integers(3))]
    if types.is_nested(kind):
        size = kind.list_size if types.is_fixed_size_list(kind) else rng.integers(4)
        return [make(kind.value_type, rng, nulls) for _ in range(size)]
    if types.is_integer(kind):
        limits = np.iinfo(str(kind))
        return int(rng.integers(limits.min, limits.max, dtype=str(kind), endpoint=True))
    if types.is_floating(kind):
        return float(
            np.dtype(f"f{kind.byte_width}").type(
                rng.choice([rng.normal(), np.inf, np.nan], p=[0.9, 0.05, 0.05])
            )
        )
    if types.is_decimal(kind):
        digits = "".join(map(str, rng.integers(0, 10, rng.integers(1, kind.precision + 1))))
        return decimal.Decimal(f"{rng.choice(['', '-'])}{digits}e-{kind.scale}")
    if kind in NUMBERS:
        return bool(rng.integers(2)) if types.is_boolean(kind) else int(rng.integers(10**5)) * 10
    text = str(rng.choice(["", "a", "é漢", "longer than a view's twelve bytes"]))
    return text.encode() if "binary" in str(kind) else text


def expect(kind, value):
    """The design's table, for one value. Raises where a tensor cannot hold a null."""
    if types.is_fixed_size_list(kind) and is_tensor(kind):
        return [expect(kind.value_type, item) for item in value or [None] * kind.list_size]
    if types.is_floating(kind) or types.is_decimal(kind):
        return without_nan(float("nan" if value is None else value))
    if kind in NUMBERS:
        if value is None:
            raise NullValueError
        return value
    if is_list(kind) and kind.value_type in NUMBERS:
        return [expect(kind.value_type, item) for item in value or []]
    if types.is_struct(kind):
        return {field.name: expect(field.type, (value or {}).get(field.name)) for field in kind}
    return without_nan(pa.array([value], kind).to_pylist()[0])


def routes(table, folder):
    yield "arrow", tl.from_arrow(table)
    try:
        pq.write_table(table, folder / "a.parquet", row_group_size=11)
        if without_nan(pq.read_table(folder / "a.parquet").to_pylist()) == without_nan(
            table.to_pylist()
        ):
            yield "parquet", tl.scan_parquet(folder / "a.parquet")
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        pass  # pyarrow cannot write this type, or read it back


@examples(24)
@given(
    st.lists(TYPES, min_size=1, max_size=3), st.sampled_from([0, 0, 0.2, 1]), st.integers(0, 999)
)
def test_every_type_by_every_path(kinds, nulls, seed):
    rng = np.random.default_rng(seed)
    total, skipped = int(rng.integers(10, 50)), int(rng.integers(10))
    data = [[make(kind, rng, nulls) for _ in range(total)] for kind in kinds]
    columns = {"id": pa.array(range(-skipped, total - skipped))}
    for i, (kind, cells) in enumerate(zip(kinds, data, strict=True)):
        cut = int(rng.integers(total))
        whole = pa.array(cells, kind)
        columns[f"c{i}"] = pa.chunked_array([pa.array(cells[:cut], kind), whole[cut:]], kind)
    table = pa.table(columns).slice(skipped)
    try:
        expected = [
            {"id": row - skipped} | {f"c{i}": expect(k, data[i][row]) for i, k in enumerate(kinds)}
            for row in range(skipped, total)
        ]
    except NullValueError:
        expected = None

    with tempfile.TemporaryDirectory() as name:
        for route, dataset in routes(table, Path(name)):
            # In memory, the rows are cut in two so that they come from two segments.
            halves = [dataset.filter(pl.col("id") < 3), dataset.filter(pl.col("id") >= 3)]
            disk = (tl.concat(halves) if route == "arrow" else dataset).cache(Path(name, route))
            paths = [
                lambda d=dataset: [d[:]],
                lambda d=dataset: tl.DataLoader(d, 7),
                lambda d=dataset: tl.DataLoader(d, 7, "window", window_rows=16, num_workers=0),
                lambda d=dataset: tl.DataLoader(d.cache(), 7, True),
                lambda d=disk: tl.DataLoader(d, 7, True, transform=pl.col("id") + 0),
                lambda d=disk: tl.DataLoader(tl.open_cache(d.cache_path, verify=True), 7, True),
            ]
            for path in paths:
                if expected is None:
                    with pytest.raises(NullValueError, match=r"column 'c\d"):
                        list(path())
                else:
                    assert sorted(rows(path()), key=lambda row: row["id"]) == expected
            assert disk.schema == dataset.schema
            untouched = disk.select(tl.arrow(pl.all()))[:]
            assert values(untouched) == without_nan(table.to_pylist())


def test_dtypes_are_never_narrowed():
    names = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "bool"]
    names += ["float16", "float32", "float64"]
    table = tl.from_arrow(pa.table({name: np.ones(2, name) for name in names}))
    for dataset in (table, table.cache()):
        assert [column.dtype for column in dataset[[0]].values()] == [
            getattr(torch, n) for n in names
        ]
        assert [column.shape for column in dataset[[]].values()] == [(0,)] * len(names)


def test_times_are_in_the_unit_of_the_schema():
    table = tl.from_arrow(
        pa.table({"t": pa.array([3], pa.timestamp("s")), "clock": pa.array([2], pa.time32("s"))})
    )
    assert table.schema == {"t": pl.Datetime("ms"), "clock": pl.Time}
    assert values(table.cache()[:]) == [{"t": 3000, "clock": 2 * 10**9}]


def test_categories_arrive_as_text_and_keep_their_type_in_a_cache(tmp_path):
    levels = pl.Enum(["low", "high"])
    frame = pl.DataFrame({"e": ["high", None], "c": ["b", "a"], "l": [["low"], []]}).cast(
        {"e": levels, "c": pl.Categorical, "l": pl.List(levels)}
    )
    cached = tl.open_cache(tl.from_polars(frame).cache(tmp_path).cache_path)
    assert cached.to_polars().equals(frame)
    assert cached.schema == frame.schema
    assert cached[:]["e"].type == cached[:]["c"].type == pa.large_string()
    assert values(cached[:]) == frame.to_dicts()


def test_a_null_integer_names_its_column_file_and_remedy(tmp_path):
    pq.write_table(pa.table({"n": [1, 2]}), tmp_path / "good.parquet")
    pq.write_table(pa.table({"n": [3, None]}), tmp_path / "holes.parquet")
    scan = tl.scan_parquet(tmp_path)
    for dataset in (scan, scan.select(n=tl.stack("n", "n")), scan.cache(tmp_path / "_cache")):
        for shuffle in (False, True, "window"):
            with pytest.raises(NullValueError, match=r"'n'.*holes\.parquet.*fill_null"):
                list(tl.DataLoader(dataset, 4, shuffle))
    filled = tl.DataLoader(scan.cache(), 4, transform=pl.col("n").fill_null(0))
    assert rows(filled) == [{"n": n} for n in (1, 2, 3, 0)]


def test_types_that_nothing_can_hold_are_refused():
    frame = pl.DataFrame({"huge": pl.Series([1], dtype=pl.Int128)})
    with pytest.raises(SchemaError, match=r"'huge'.*Cast it"):
        tl.from_polars(frame).cache()[:]


def test_predictions_go_back_to_parquet_beside_their_ids(tmp_path):
    keys = pa.table(
        {
            "id": pa.array([2**63 + 1, None], pa.uint64()),
            "price": [decimal.Decimal("0.10"), None],
            "at": pa.array([dt.datetime(2024, 1, 1)] * 2, pa.timestamp("us", "Europe/Paris")),
        }
    )
    table = tl.from_arrow(keys.append_column("x", pa.array([1.0, 2.0])))
    [batch] = tl.DataLoader(table.with_columns(tl.arrow(pl.exclude("x"))).cache(tmp_path), 2)
    pq.write_table(pa.table(batch | {"x": (batch["x"] * 2).numpy()}), tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet") == keys.append_column("x", pa.array([2.0, 4.0]))
