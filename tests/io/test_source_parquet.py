import datetime as dt
import gc
import os
import shutil

import numpy as np
import polars as pl
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from plain import output
from source_checks import read, values, write
from warm import Program

from tabload.errors import SourceError, TabloadError
from tabload.io import ParquetSource, file, parquet, parquet_cursor
from tabload.io import parquet_footer as footers
from tabload.table import CHUNK_BYTES

PLAIN = {"compression": None, "use_dictionary": False}


@pytest.fixture
def cursors(monkeypatch):
    """Sends every read to pyarrow, and lists the groups of each cursor that is opened."""
    opened = []

    def cursor(footer, groups, *rest):
        opened.append(groups)
        return parquet_cursor.Cursor(footer, groups, *rest)

    monkeypatch.setattr(parquet, "POLARS_GROUP_BYTES", 0)
    monkeypatch.setattr(parquet, "Cursor", cursor)
    return opened


def rewrite(path, columns, **options):
    """Writes other rows, leaving the modification time as it was."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        write(path, columns, **options)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_only_the_groups_in_range_are_decoded(tmp_path, cursors):
    source = ParquetSource(write(tmp_path / "f", {"n": range(100)}, row_group_size=10))
    assert source.offsets().tolist() == list(range(0, 101, 10))
    assert values(source, 25, 50) == {"n": list(range(25, 50))}
    assert cursors == [range(2, 5)]


@pytest.mark.parametrize("overlap", [0, 1024])
def test_interleaved_scans_resume_where_they_stopped(tmp_path, cursors, overlap):
    table = {"n": np.arange(80_000), "s": np.arange(80_000).astype(str)}
    source = ParquetSource(write(tmp_path / "f", table, row_group_size=5000))
    for start, stop in [(0, 2000), (2000, 2010), (2010, 4000), (4000, 5000)]:
        for base in range(0, 80_000, 5000):
            rows = range(base + max(start - overlap, 0), base + stop)
            found = values(source, rows.start, rows.stop)
            assert found == {"n": list(rows), "s": list(map(str, rows))}
    assert len(cursors) == 16


def test_few_descriptors_are_held_and_none_outlive_the_source(tmp_path, cursors):
    def held():
        return sum(str(tmp_path) in entry.path for entry in psutil.Process().open_files())

    source = ParquetSource(write(tmp_path / "f", {"n": range(1000)}, row_group_size=10))
    read(source)
    assert held() == 0
    for start in range(0, 1000, 10):
        read(source, start, start + 5)
    assert 0 < held() <= 20
    del source
    gc.collect()
    assert held() == 0


def test_a_huge_group_streams(tmp_path, cursors, monkeypatch):
    monkeypatch.setattr(parquet_cursor, "CHUNK_BYTES", 1 << 20)
    monkeypatch.setattr("tabload.io.files.CHUNK_BYTES", 1 << 20)
    rows = 4_000_000
    path = write(tmp_path / "f", {"n": np.arange(rows)}, row_group_size=rows, **PLAIN)
    before, total = pa.total_allocated_bytes(), 0
    for frame in ParquetSource(path).scan(0, rows, ["n"]):
        total += frame["n"].sum()
        assert pa.total_allocated_bytes() - before < 6 << 20
    assert total == rows * (rows - 1) // 2


@pytest.mark.parametrize("rows", [1500, 30_000])
def test_long_strings_behind_a_dictionary_come_in_pieces(tmp_path, rows):
    text = "x" * (150_000_000 // rows)
    column = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int8), [text])
    source = ParquetSource(write(tmp_path / "f", {"s": column}, store_schema=False))
    heights = [frame.height for frame in source.scan(0, rows, ["s"])]
    assert sum(heights) == rows
    assert max(heights) * len(text) < 1.5 * CHUNK_BYTES


@pytest.mark.parametrize("nested", [False, True])
def test_chunks_stay_small_where_long_strings_follow_short_ones(tmp_path, nested):
    codes = np.repeat(np.int32([0, 1]), [20_000, 1500])
    column = pa.DictionaryArray.from_arrays(codes, ["short", "x" * 100_000])
    if nested:
        column = pa.ListArray.from_arrays(np.arange(len(codes) + 1), column)
    source = ParquetSource(write(tmp_path / "f", {"s": column}, store_schema=False))
    texts = (chunk["s"] for chunk in source.scan(0, len(codes), ["s"]))
    sizes = [(text.list.first() if nested else text).str.len_bytes().sum() for text in texts]
    assert sum(sizes) == 20_000 * 5 + 1500 * 100_000
    assert max(sizes) < 1.5 * CHUNK_BYTES
    assert len(sizes) < 10


def test_sizing_each_column_of_a_wide_file_opens_no_reader_for_each(tmp_path, monkeypatch):
    # Opening a reader visits every column, so one for each would take quadratic time.
    source = ParquetSource(write(tmp_path / "f", {str(i): ["text"] for i in range(200)}))
    opened, reader = [], pq.ParquetReader
    monkeypatch.setattr(pq, "ParquetReader", lambda: opened.append(1) or reader())
    assert all(source.row_bytes([name]) > 4 for name in source.schema)
    assert len(opened) == 1


def test_many_small_files_under_a_descriptor_limit(tmp_path):
    data = write(tmp_path / "0", {"n": [1, 2]}).read_bytes()
    for i in range(1, 1000):
        (tmp_path / str(i)).write_bytes(data)
    code = """
import resource, sys
from tabload.io import ParquetSource
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
print([frame["n"].sum() for frame in ParquetSource(sys.argv[1]).scan(0, 2000, ["n"])])
"""
    assert output(Program(code, tmp_path)) == "[3000]"


def test_polars_reads_large_plain_groups_and_pyarrow_takes_over(tmp_path, monkeypatch):
    path = write(tmp_path / "[a] é", {"n": np.arange(100_000)})
    with monkeypatch.context() as patch:
        patch.setattr(parquet, "Cursor", None)
        assert values(ParquetSource(path), 5, 9000) == {"n": list(range(5, 9000))}
    with monkeypatch.context() as patch:  # polars would fetch the whole group for a sliver of it
        patch.setattr(parquet, "read_with_polars", None)
        assert values(ParquetSource(path), 5, 8) == {"n": [5, 6, 7]}

    def panic(*args, **options):
        raise pl.exceptions.PanicException("not implemented")

    monkeypatch.setattr(pl, "scan_parquet", panic)
    assert values(ParquetSource(path), 5, 9000) == {"n": list(range(5, 9000))}


def test_dictionaries_inside_lists_across_row_groups(tmp_path):
    lists = [[str(i), "a"] for i in range(30)]
    column = pa.array(lists, pa.list_(pa.dictionary(pa.int8(), pa.string())))
    assert values(ParquetSource(write(tmp_path / "a", {"l": column}, row_group_size=7))) == {
        "l": lists
    }


def test_page_checksums_are_verified(tmp_path):
    path = write(tmp_path / "bad", {"n": np.arange(100_000)}, write_page_checksum=True, **PLAIN)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(SourceError, match=r"bad.*checksum"):
        read(ParquetSource(path))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-20], "truncated"),
        (lambda data: b"", "empty.*delete"),
        (lambda data: data[:-8] + b"\xff\xff\xff\x7fPAR1", "footer claims"),
        (lambda data: data[:4] + b"\xff" * (len(data) - 12) + data[-8:], "corrupt"),
        (lambda data: data[:4] + b"\xff" * 50 + data[54:], "corrupt"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"a,b\n1,2\n", r"tl\.from_polars\(pl\.scan_csv"),
        (lambda data: b'{"a": 1}\n', "scan_ndjson"),
        (lambda data: b"ARROW1\0\0", "scan_ipc"),
        (lambda data: bytes(100), "not a Parquet file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, damage, message):
    data = write(tmp_path / "a.parquet", {"n": range(100)}).read_bytes()
    (tmp_path / "b.parquet").write_bytes(damage(data))
    with pytest.raises(SourceError, match=rf"(?s)b\.parquet.*{message}"):
        read(ParquetSource(tmp_path))


@pytest.mark.parametrize(("places", "message"), [(1, "disagree"), (-1, "other rows")])
def test_a_footer_that_miscounts_its_rows(tmp_path, places, message):
    path = write(tmp_path / "f", {"n": [7] * 41})
    data = path.read_bytes()
    cut = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    # In Thrift, the next field as a 64-bit 41, and as 42.
    path.write_bytes(data[:cut] + data[cut:].replace(b"\x16\x52", b"\x16\x54", places))
    with pytest.raises(SourceError, match=message):
        read(ParquetSource(path))


def test_invalid_text_is_refused(tmp_path):
    path = write(tmp_path / "f", {"s": pa.array([b"\xff\xfe"]).view(pa.string())})
    with pytest.raises(SourceError, match="UTF"):
        read(ParquetSource(path))


@pytest.mark.parametrize(
    ("module", "limit"),
    [(file, "MAX_FOOTER_BYTES"), (footers, "MAX_GROUP_BYTES"), (parquet, "MAX_ROW_BYTES")],
)
def test_limits(tmp_path, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 100)
    with pytest.raises(SourceError, match=r"big.*limit"):
        read(ParquetSource(write(tmp_path / "big", {"l": [list(range(100))]})))


def test_a_rewrite_under_the_same_size_footer_and_time_is_noticed(tmp_path):
    path = write(tmp_path / "f", {"n": [1, 2, 3]}, **PLAIN)
    old, metadata = ParquetSource(path), pq.read_metadata(path)
    key, identity = old.cache_key(), old.identity()
    assert ParquetSource(path).cache_key() == key
    rewrite(path, {"n": [3, 2, 1]}, **PLAIN)
    assert pq.read_metadata(path).equals(metadata)
    for use in (read, ParquetSource.cache_key):
        with pytest.raises(SourceError, match="has changed since"):
            use(old)
    new = ParquetSource(path)
    assert new.cache_key() != key
    assert new.identity() != identity
    assert new.address() == old.address()
    path.unlink()
    with pytest.raises(SourceError, match="removed"):
        read(new)


def test_identity_survives_a_move_but_not_a_new_partition_value(tmp_path):
    write(tmp_path / "a/k=1/f", {"n": np.arange(50_000)})
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    shutil.copytree(tmp_path / "a/k=1", tmp_path / "c/k=2")
    a, b, c = (ParquetSource(tmp_path / name) for name in "abc")
    assert a.identity() == b.identity() != c.identity()
    assert a.cache_key() != b.cache_key()


@pytest.mark.parametrize(
    "kind", ["int8", "uint32", "uint64", "date32", "date64", "timestamp[s]", "timestamp[ns]"]
)
def test_bounds_are_those_of_the_rows(tmp_path, kind):
    top = {"uint32": 2**32 - 1, "uint64": 2**64 - 1, "date64": 0}.get(kind, 100)
    column = pa.array([top, 0, None, None, None, top], kind)
    source = ParquetSource(write(tmp_path / "f", {"x": column}, row_group_size=2))
    groups = list(read(source).iter_slices(2))
    bounds = source.bounds("x")
    assert not bounds.constant
    assert bounds.low.equals(pl.concat(g.min() for g in groups)["x"], check_dtypes=True)
    assert bounds.high.equals(pl.concat(g.max() for g in groups)["x"], check_dtypes=True)


def test_doubtful_bounds_are_unknown(tmp_path):
    write(tmp_path / "a", {"n": pa.array([1], "int8"), "f": [1.0], "s": ["x"]})
    write(tmp_path / "b", {"n": [2]}, write_statistics=False)
    write(tmp_path / "c", {"f": [1.0]})
    source = ParquetSource(tmp_path, missing_columns="insert")
    assert source.bounds("n").high.to_list() == [1, None, None]
    assert source.bounds("f") is source.bounds("s") is None


def int96(path, column, *, spark=False, store_schema=False):
    table = pa.table({"t": column})
    options = {"use_deprecated_int96_timestamps": True, "store_schema": store_schema}
    with pq.ParquetWriter(path, table.schema, **options) as writer:
        writer.write_table(table)
        if spark:
            writer.add_key_value_metadata({"org.apache.spark.version": "3.5.0"})
    return ParquetSource(path)


@pytest.mark.parametrize("nest", [lambda v: v, lambda v: {"a": 1, "l": [v]}])
def test_far_int96_dates(tmp_path, nest):
    far = [nest(dt.datetime(9999, 12, 31, 0, 0, 0, 1)), None, nest(dt.datetime(1, 1, 1))]
    assert values(int96(tmp_path / "spark", far, spark=True)) == {"t": far}
    assert values(int96(tmp_path / "arrow", far, store_schema=True)) == {"t": far}
    assert values(int96(tmp_path / "other", far)) == {"t": far}


def test_int96_nanoseconds(tmp_path):
    fine = pa.array([1, 1_700_000_000_123_456_789], "timestamp[ns]")
    source = int96(tmp_path / "other", fine)
    assert read(source)["t"].to_arrow() == fine
    assert source.bounds("t").low.to_list() == [None]
    with pytest.raises(SourceError, match="INT96"):
        read(int96(tmp_path / "spark", fine, spark=True))


def test_no_flipped_footer_bit_escapes_as_a_crash_or_a_nameless_error(tmp_path):
    columns = {"n": [1, None], "l": [["a"], []]}
    data = write(tmp_path / "good", columns, store_schema=False).read_bytes()
    errors = {}
    for at in range(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), len(data)):
        path = tmp_path / f"bad-{at}.parquet"
        path.write_bytes(data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :])
        try:
            source = ParquetSource(path)
            source.bounds("n")
            read(source)
        except TabloadError as error:
            errors[str(path)] = str(error)
    assert len(errors) > 50  # other flips land in names and statistics, and still read
    assert [message for path, message in errors.items() if path not in message] == []
