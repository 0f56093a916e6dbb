"""What every kind of source promises, and that all of them give the same values."""

import datetime as dt
import pickle
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from polars.testing import assert_frame_equal
from source_checks import read

from tabload.errors import SchemaError
from tabload.io import (
    IpcSource,
    LazySource,
    ParquetSource,
    arrow_source,
    frame_from_arrow,
    parquet,
)

ROUTES = ["polars", "pyarrow", "remote", "ipc", "ipc-zstd", "ipc-remote", "arrow", "lazy"]
MOMENT = dt.datetime(2020, 2, 29, 1, 2, 3)
PAIR = pa.struct([("a.b", pa.int8()), ("s", pa.list_(pa.string()))])

# An Arrow type, two values of it, and the dtype that they must arrive in.
TYPES = [
    (pa.int8(), [-128, 127], pl.Int8),
    (pa.uint32(), [0, 2**32 - 1], pl.UInt32),
    (pa.uint64(), [1, 2**64 - 1], pl.UInt64),
    (pa.float16(), [0.5, -2.0], pl.Float16),
    (pa.float64(), [0.1, float("inf")], pl.Float64),
    (pa.bool_(), [True, False], pl.Boolean),
    (pa.null(), [None, None], pl.Null),
    (pa.string(), ["", "é" * 20], pl.String),
    (pa.string_view(), ["a", "b" * 20], pl.String),
    (pa.binary(2), [b"ab", b"\xff\x00"], pl.Binary),
    (pa.dictionary(pa.int8(), pa.string()), ["x", "y"], pl.String),
    (pa.date32(), [MOMENT.date(), dt.date(1, 1, 1)], pl.Date),
    (pa.date64(), [MOMENT.date(), dt.date(1900, 1, 1)], pl.Date),
    (pa.timestamp("s"), [MOMENT, dt.datetime(1900, 1, 1)], pl.Datetime("ms")),
    (pa.timestamp("ns"), [MOMENT, dt.datetime(1900, 1, 1)], pl.Datetime("ns")),
    (pa.timestamp("s", "Asia/Tokyo"), [MOMENT.replace(tzinfo=dt.UTC)] * 2, None),
    (pa.timestamp("us", "+05:30"), [MOMENT.replace(tzinfo=dt.UTC)] * 2, pl.Datetime("us", "UTC")),
    (pa.duration("s"), [dt.timedelta(1), dt.timedelta(-1)], pl.Duration("ms")),
    (pa.time32("s"), [dt.time(1, 2, 3), dt.time()], pl.Time),
    (pa.decimal128(9, 2), [Decimal("1.25"), Decimal("-3.10")], pl.Decimal(9, 2)),
    (pa.decimal256(20, 2), [Decimal("1.25"), Decimal("-3.10")], pl.Decimal(20, 2)),
    (pa.list_(pa.int32()), [[1, None], []], pl.List(pl.Int32)),
    (pa.list_view(pa.int32()), [[1, 2], []], pl.List(pl.Int32)),
    (pa.list_(pa.time32("ms")), [[dt.time(1)], []], pl.List(pl.Time)),
    (pa.list_(pa.float32(), 2), [[1.0, 2.0], [3.0, None]], pl.Array(pl.Float32, 2)),
    (
        PAIR,
        [{"a.b": 1, "s": ["x"]}, {"a.b": None, "s": None}],
        pl.Struct({"a.b": pl.Int8, "s": pl.List(pl.String)}),
    ),
]


@pytest.fixture(params=ROUTES)
def make(request, tmp_path, monkeypatch):
    """Turns an Arrow table into a source of three files, in groups of seven rows."""
    route = request.param
    if route == "polars":
        monkeypatch.setattr(ParquetSource, "_suits_polars", lambda *_: True)
    else:
        monkeypatch.setattr(parquet, "POLARS_GROUP_BYTES", 0)
    memory = MemoryFileSystem()

    def build(table):
        if route == "arrow":
            return arrow_source(pa.Table.from_batches(table.to_batches(7), table.schema))
        if route == "lazy":
            return LazySource(frame_from_arrow(table).lazy())
        half = len(table) // 2
        for i, part in enumerate([table.slice(0, half), table.slice(0, 0), table.slice(half)]):
            path = tmp_path / f"part-{i}"
            if "ipc" in route:
                options = pa.ipc.IpcWriteOptions(compression="zstd" if "zstd" in route else None)
                with pa.ipc.new_file(path, table.schema, options=options) as writer:
                    writer.write_table(part, 7)
            else:
                pq.write_table(part, path, row_group_size=7)
            if "remote" in route:
                memory.pipe_file(str(path), path.read_bytes())
        kind = IpcSource if "ipc" in route else ParquetSource
        return kind(tmp_path, filesystem=memory if "remote" in route else None)

    yield build
    memory.store.clear()


def numbered(rows=50):
    return pa.table({"n": np.arange(rows), "s": [f"row {i}" for i in range(rows)]})


def test_every_type_arrives_the_same_by_every_route(make):
    expected = {str(kind): [a, None, b, b, a] * 6 for kind, (a, b), _ in TYPES}
    source = make(pa.table({str(k): pa.array(expected[str(k)], k) for k, _, _ in TYPES}))
    for kind, _, dtype in TYPES:
        name = str(kind)
        assert dtype is None or source.schema[name] == dtype
        assert read(source, 3, 28, [name]).to_series().to_list() == expected[name][3:28], name
    assert read(source).to_dict(as_series=False) == expected


def test_any_range_from_several_threads(make):
    table = numbered()
    source, expected = make(table), pl.DataFrame(table)
    ranges = [(a, b) for a in range(0, 51, 6) for b in range(a, 51, 5)]
    with ThreadPoolExecutor(3) as pool:
        frames = pool.map(lambda span: read(source, *span, ["s", "n"]), ranges)
        for (a, b), frame in zip(ranges, frames, strict=True):
            assert_frame_equal(frame, expected.select("s", "n")[a:b])


def test_no_columns_still_have_a_height(make):
    assert [frame.shape for frame in make(numbered()).scan(3, 40, [])] == [(37, 0)]


def test_names_are_taken_literally(make):
    names = ["*", "^a.*$", "a", "a.b", "a b", "", "column_5", "é"]
    columns = {name: [i] * 10 for i, name in enumerate(names)}
    columns["a"] = [{"b": -1}] * 10
    source = make(pa.table(columns))
    for chosen in [*([name] for name in names), names[::-1], ["", "*"]]:
        found = read(source, columns=chosen).to_dict(as_series=False)
        assert found == {name: columns[name] for name in chosen}


def test_an_empty_table_keeps_its_schema(make):
    source = make(numbered().slice(0, 0))
    assert len(source) == 0
    assert source.schema == {"n": pl.Int64, "s": pl.String}
    assert list(source.scan(0, 0, ["n"])) == []
    assert source.row_bytes(["n", "s"]) >= 0
    assert source.identity()


def test_an_enum_stays_an_enum(make):
    size = pl.Enum(["small", "large"])
    frame = pl.DataFrame(
        {"e": ["large", None] * 5, "l": [["small"], []] * 5},
        {"e": size, "l": pl.List(size)},
    )
    assert_frame_equal(read(make(frame.to_arrow())), frame)


def test_a_pickled_source_is_the_same_source(make):
    source = make(numbered())
    read(source, 0, 3)  # leaves a reader parked
    copy = pickle.loads(pickle.dumps(source))
    assert_frame_equal(read(copy), pl.DataFrame(numbered()))
    assert (copy.identity(), copy.address()) == (source.identity(), source.address())
    assert copy.offsets().tolist() == source.offsets().tolist()


def test_identity_follows_the_order_of_rows(make):
    order = [0, 2, 1, *range(3, 50)]
    assert make(numbered()).identity() != make(numbered().take(order)).identity()


def test_row_bytes_is_near_the_truth(make):
    source = make(pa.table({"n": np.arange(70), "s": [f"{i:01000}" for i in range(70)]}))
    assert source.row_bytes(["n"]) == 8
    assert 30 < source.row_bytes(["s"]) < 3000


def test_an_unknown_column_lists_the_known(make):
    with pytest.raises(SchemaError, match=r"'x'.*\['n', 's'\]"):
        list(make(numbered()).scan(0, 1, ["x"]))
