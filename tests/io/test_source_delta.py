"""Tables that deltalake wrote, against deltalake's and polars' readers."""

import gc
import json
import os
import pickle
import shutil
import sys
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from polars.testing import assert_frame_equal

import tabload as tl
from tabload.errors import SchemaError, SourceError, SourceNotFoundError


def append(path, columns, mode="append", **options):
    write_deltalake(path, pa.table(columns), mode=mode, **options)


def add_day(path, day, rows=4):
    ids = range(day * rows, (day + 1) * rows)
    append(path, {"day": [day] * rows, "id": ids}, partition_by=["day"])


def commit(path, *actions):
    """For what deltalake does not write."""
    number = len(list((path / "_delta_log").glob("*.json")))
    (path / "_delta_log" / f"{number:020}.json").write_text("\n".join(map(json.dumps, actions)))


def added(file, name=None, **more):
    action = {"path": name or file.name, "size": file.stat().st_size, "partitionValues": {}}
    return {"add": action | {"modificationTime": 1, "dataChange": True} | more}


def needing(*features):
    lists = {"readerFeatures": features, "writerFeatures": features}
    return {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | lists}


def ids(dataset):
    return dataset.to_polars()["id"].to_list()


def check(path, version=None):
    dataset = pickle.loads(pickle.dumps(tl.scan_delta(path, version=version)))
    expected = pl.read_delta(str(path), version=version)
    assert dataset.schema == expected.schema
    assert_frame_equal(dataset.to_polars().sort("id"), expected.sort("id"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a table #é"


@pytest.fixture
def days(tmp_path):
    for day in (2, 0, 1):
        add_day(tmp_path / "days", day)
    return tmp_path / "days"


@pytest.mark.parametrize("partition_by", [None, ["k"]])
def test_every_version_of_a_table_with_a_history(tmp_path, partition_by):
    def rows(*numbers):
        return pa.table({"id": numbers, "k": [n % 2 for n in numbers], "x": map(float, numbers)})

    append(tmp_path, rows(0, 1), partition_by=partition_by)
    append(tmp_path, rows(2, 3, 4), "overwrite")
    append(tmp_path, rows(5, 6, 7))
    table = DeltaTable(tmp_path)
    table.delete("id = 3")
    table.update({"x": "-1.0"}, predicate="id = 4")
    table.create_checkpoint()
    merge = table.merge(rows(4, 8), "s.id = t.id", source_alias="s", target_alias="t")
    merge.when_matched_update_all().when_not_matched_insert_all().execute()
    table.optimize.compact()
    for version in range(table.version() + 1):
        check(tmp_path, version)
    table.vacuum(0, dry_run=False, enforce_retention_duration=False)
    check(tmp_path)
    with pytest.raises(SourceNotFoundError, match="VACUUM"):
        len(tl.scan_delta(tmp_path, version=0))


def test_types(tmp_path):
    columns = {
        "id": pa.array([0, 1], pa.uint8()),
        "at": pa.array([1, None], pa.timestamp("ms", "UTC")),
        "naive": pa.array([1, None], pa.timestamp("us")),
        "price": [Decimal("1.25"), None],
        "bytes": [b"\xff", None],
        "word": pa.array(["a", None]).dictionary_encode(),
        "map": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int8())),
    }
    append(tmp_path, columns)
    check(tmp_path)


def test_added_columns_and_fields_are_null_in_older_files(tmp_path):
    rows = 40_000  # enough for polars to decode
    old = {"id": range(rows), "s": [{"a": 1}] * rows, "l": [[{"a": 1}]] * rows}
    append(tmp_path, old)
    new = {"new": ["x"], "l": [[{"a": 2, "b": "y"}]], "s": [{"b": [2.5], "a": 2}], "id": [-1]}
    append(tmp_path, new, schema_mode="merge")
    check(tmp_path)
    check(tmp_path, 0)
    assert tl.scan_delta(tmp_path).select("new").to_polars()["new"].null_count() == rows
    append(tmp_path, {"id": ["a"]}, "overwrite", schema_mode="overwrite")
    check(tmp_path)


@pytest.mark.parametrize(
    "values",
    [
        ["a b/c=d%20é+#?:", "__NULL__", "\\N", "NULL", "007"],
        pa.array([-1, 7], pa.int16()),
        [date(2024, 2, 29), date(9999, 12, 31)],
        [datetime(2024, 1, 1, 1, 2, 3, 456789, UTC), datetime(1960, 1, 1, tzinfo=UTC)],
        [datetime(2024, 1, 1, 1, 2, 3, 456789), datetime(2024, 1, 1)],
        [True, False],
        [Decimal("1.50"), Decimal("100.05")],
        [0.1, -1e30],
    ],
    ids=lambda values: str(pa.array(values).type),
)
def test_partition_values(path, values):
    values = pa.array(values)
    values = pa.concat_arrays([values, pa.nulls(1, values.type)])
    written = pa.table({"k": values, "id": range(len(values))})
    append(path, written, partition_by=["k"])
    for _ in ("from the commit", "from a checkpoint"):
        dataset = tl.scan_delta(path)
        assert_frame_equal(dataset.to_polars().sort("id"), pl.from_arrow(written))
        assert ids(dataset.filter(pl.col("k") == values[1].as_py())) == [1]
        assert ids(dataset.filter(pl.col("k").is_null())) == [len(values) - 1]
        DeltaTable(path).create_checkpoint()


def test_an_empty_partition_value_is_null(tmp_path):
    append(tmp_path, {"id": [0, 1], "k": ["", "a"], "j": [1, 2]}, partition_by=["j", "k"])
    check(tmp_path)
    assert ids(tl.scan_delta(tmp_path).filter(pl.col("k").is_null())) == [0]


@pytest.mark.parametrize("partition_by", [None, ["day"]])
def test_empty_tables(tmp_path, path, partition_by):
    DeltaTable.create(path, pa.schema({"day": pa.int64(), "id": pa.int64()}), "error", partition_by)
    append(path, {"day": [1], "id": [1]})
    DeltaTable(path).delete()
    for version in (0, None):
        dataset = pickle.loads(pickle.dumps(tl.scan_delta(path, version=version)))
        assert dataset.schema == {"day": pl.Int64, "id": pl.Int64}
        assert not len(dataset.filter(pl.col("day") == 1).cache(tmp_path / "cache"))


def test_times(days):
    for number, file in enumerate(sorted((days / "_delta_log").glob("*.json"))):
        os.utime(file, (when := datetime(2024, 1, 1 + number, 12, tzinfo=UTC).timestamp(), when))
    east = timezone(timedelta(hours=2))
    for version, commits in [
        (datetime(2024, 1, 1, 12), 1),
        (datetime(2024, 1, 2, 13, tzinfo=east), 1),
        (date(2024, 1, 3), 2),
        ("2024-01-02", 1),
        ("2024-01-02T12:00:00Z", 2),
        ("2100-01-01 00:00", 3),
    ]:
        assert len(tl.scan_delta(days, version=version)) == 4 * commits
    with pytest.raises(SourceError, match="no version as old as 2024-01-01 00:00"):
        tl.scan_delta(days, version=date(2024, 1, 1))


def test_in_commit_timestamps(path):
    append(path, {"id": [0]})
    file = next((path / "_delta_log").glob("*.json"))
    first = {k: v for line in file.read_text().splitlines() for k, v in json.loads(line).items()}
    first["commitInfo"]["inCommitTimestamp"] = 10**12  # in 2001
    first["protocol"] |= {"minWriterVersion": 7, "writerFeatures": ["inCommitTimestamp"]}
    first["metaData"]["configuration"] = {"delta.enableInCommitTimestamps": "true"}
    file.unlink()
    commit(path, *({kind: action} for kind, action in first.items()))
    assert ids(tl.scan_delta(path, version="2002-01-01")) == [0]
    with pytest.raises(SourceError, match="was written at 2001"):
        tl.scan_delta(path, version="2000-01-01")


def test_a_log_whose_start_was_cleaned_up(days):
    DeltaTable(days).create_checkpoint()
    for number in (0, 1):
        (days / "_delta_log" / f"{number:020}.json").unlink()
    check(days)
    with pytest.raises(SourceError, match="no longer goes back to version 0"):
        tl.scan_delta(days, version=0)


def test_bad_arguments(days):
    for version, error in [
        (-1, ValueError),
        ("3", ValueError),
        (True, TypeError),
        (1.0, TypeError),
    ]:
        with pytest.raises(error, match="version must be"):
            tl.scan_delta(days, version=version)
    with pytest.raises(SourceError, match=r"at version 9.*history"):
        tl.scan_delta(days, version=9)
    for source in (days / "absent", days / "day=1"):
        with pytest.raises(SourceNotFoundError, match="no Delta table at"):
            tl.scan_delta(source)
    with pytest.raises(TypeError, match="one Delta table"):
        tl.scan_delta([days])
    with pytest.raises(SourceError, match="nosuch://"):
        tl.scan_delta("nosuch://bucket/table")
    with pytest.raises(SourceError, match="'%20'"):
        tl.scan_delta(days.rename(days.with_name("a%20b")))


def test_without_deltalake(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(ImportError, match=r"tabload\[delta\]"):
        tl.scan_delta(tmp_path)


def test_a_snapshot_is_pinned_and_holds_nothing_of_deltalake(days):
    gc.collect()
    dataset = tl.scan_delta(days.as_uri())
    assert not any(type(one) is DeltaTable for one in gc.get_objects())
    assert b"deltalake" not in pickle.dumps(dataset).replace(bytes(days), b"")
    add_day(days, 3)
    assert len(dataset) == 12


def test_files_come_oldest_first(days):
    order = [8, 9, 10, 11, 0, 1, 2, 3, 4, 5, 6, 7]
    assert ids(tl.scan_delta(days)) == order
    DeltaTable(days).create_checkpoint()
    assert ids(tl.scan_delta(shutil.copytree(days, days.with_name("copy")))) == order
    DeltaTable(days).delete("day = 0")
    add_day(days, -1)
    assert ids(tl.scan_delta(days)) == [8, 9, 10, 11, 4, 5, 6, 7, -4, -3, -2, -1]


def test_streaming(days):
    loader = tl.DataLoader(tl.scan_delta(days), 5, shuffle="window", seed=0)
    rows = [row for b in loader for row in zip(b["id"].tolist(), b["day"].tolist(), strict=True)]
    assert sorted(rows) == [(n, n // 4) for n in range(12)]


def test_files_that_are_ruled_out_are_not_opened(days):
    shutil.rmtree(days / "day=2")
    assert ids(tl.scan_delta(days).filter(pl.col("day") < 2)) == list(range(8))


def test_a_commit_that_is_ruled_out_changes_nothing(days, tmp_path):
    def observed():
        wanted = tl.scan_delta(days).filter(pl.col("day") < 3)
        cached = wanted.cache(tmp_path / "cache")
        loaders = [tl.DataLoader(one, 2, shuffle=True, seed=0) for one in (wanted.cache(), cached)]
        loaders.append(tl.DataLoader(wanted, 2, shuffle="window", seed=0))
        firsts = [next(iter(loader))["id"].tolist() for loader in loaders]
        return cached.cache_path, firsts, [loader.state_dict() for loader in loaders]

    before = observed()
    add_day(days, 3)
    assert observed() == before
    add_day(days, -1)
    assert observed()[0] != before[0]


@pytest.mark.parametrize("partition_by", [None, ["day"]])
def test_an_append_builds_only_itself(path, tmp_path, partition_by):
    def segments():
        cached = tl.scan_delta(path).cache(tmp_path / "cache")
        assert ids(cached) == ids(tl.scan_delta(path))
        return {file.stat().st_ino for file in cached.cache_path.glob("*/*") if file.is_file()}

    for day in (3, 2):
        append(path, {"day": [day], "id": [day]}, partition_by=partition_by)
    before = segments()
    append(path, {"day": [1], "id": [1]})
    assert before
    assert before < segments()


def test_the_cache_follows_the_schema_and_the_version_asked_for(path, tmp_path):
    def cached(number=None, **options):
        return tl.scan_delta(path, version=number).cache(tmp_path / "cache", **options)

    append(path, {"id": [0]})
    append(path, {"id": [1]})
    assert cached().cache_path == cached(1).cache_path
    assert [ids(cached(number, version="same")) for number in (0, 1)] == [[0], [0, 1]]
    assert len(cached()) == 2
    append(path, {"id": pa.array([], "int64"), "x": pa.array([], "float")}, schema_mode="merge")
    assert cached().to_polars().columns == ["id", "x"]


@pytest.mark.parametrize("metadata", [{}, {"org.apache.spark.version": "3.5.0"}])
def test_int96(tmp_path, metadata):
    times = [datetime(2024, 1, 1, 1, 2, 3, 4, UTC), datetime(9999, 12, 31, tzinfo=UTC)]
    table = pa.table({"at": times, "all": [times, None]})
    DeltaTable.create(tmp_path, table.schema)
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    with pq.ParquetWriter(file := tmp_path / "a.parquet", table.schema, **options) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata(metadata)
    commit(tmp_path, added(file))
    dataset = tl.scan_delta(tmp_path)
    assert_frame_equal(dataset.to_polars(), pl.from_arrow(table))
    assert len(dataset.filter(pl.col("at") > times[0])) == 1


def test_files_of_other_writers(path, tmp_path):
    append(path, {"id": [0], "pair": [[1.0, 2.0]], "word": ["a"]})
    pair = pa.array([[3, 4]], pa.list_(pa.float32(), 2))
    columns = {"extra": [0], "pair": pair, "id": pa.array([1], "int32"), "WORD": ["b"]}
    pq.write_table(pa.table(columns), file := tmp_path / "cloned from.parquet")
    commit(path, added(file, file.as_uri().replace("///", "/")))
    dataset = tl.scan_delta(path)
    assert list(dataset.schema) == ["id", "pair", "word"]
    assert dataset.select("id", "pair").to_polars().rows() == [(1, [3, 4]), (0, [1, 2])]
    with pytest.raises(SchemaError, match="'word' is called 'WORD'"):
        dataset.to_polars()
    commit(path, added(file, "nosuch://bucket/a.parquet"))
    with pytest.raises(SourceError, match="another store"):
        tl.scan_delta(path)


def test_deletion_vectors_are_refused_only_while_one_is_live(path):
    append(path, {"id": range(30)}, configuration={"delta.enableDeletionVectors": "true"})
    [file] = path.glob("*.parquet")
    inline = "^Bg9^0rr910000000000iXQKl0rr91000f55c8Xg0@@D72lkbi5=-{L"
    vector = {"storageType": "i", "pathOrInlineDv": inline, "sizeInBytes": 44, "cardinality": 6}
    removed = {"remove": {"path": file.name, "dataChange": True}}
    commit(path, removed, added(file, deletionVector=vector, stats='{"numRecords":30}'))
    assert len(tl.from_arrow(DeltaTable(path).scan())) == 24  # the remedy
    for _ in ("from the commit", "from a checkpoint"):
        with pytest.raises(SourceError, match=r"deletion vectors .* on 1 of its files"):
            tl.scan_delta(path)
        DeltaTable(path).create_checkpoint()
    assert len(tl.scan_delta(path, version=0)) == 30
    append(path, {"id": [7]}, "overwrite")
    assert ids(tl.scan_delta(path)) == [7]


def test_column_mapping_is_refused(path):
    append(path, {"id": [1]}, configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(SourceError, match="column mapping"):
        tl.scan_delta(path)
    assert ids(tl.from_arrow(DeltaTable(path).scan())) == [1]  # the remedy


@pytest.mark.parametrize("feature", ["typeWidening", "notYetInvented"])
def test_other_reader_features_are_refused(path, feature):
    append(path, {"id": [1]})
    commit(path, needing("variantType", "vacuumProtocolCheck"))
    assert ids(tl.scan_delta(path)) == [1]
    commit(path, needing(feature))
    with pytest.raises(SourceError, match=feature):
        tl.scan_delta(path)


def test_a_variant_column_is_refused(path):
    append(path, {"id": [1]})
    lines = next((path / "_delta_log").glob("*.json")).read_text().splitlines()
    [described] = [line for line in lines if line.startswith('{"metaData"')]
    commit(path, needing("variantType"), json.loads(described.replace("long", "variant")))
    with pytest.raises(SourceError, match="variant column"):
        tl.scan_delta(path)
