"""Object stores: a real S3 server on loopback, and a store in memory that counts and fails."""

import errno
import io
import pickle

import boto3
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs
from fsspec.implementations.memory import MemoryFileSystem
from loopback import only_loopback
from moto.server import ThreadedMotoServer
from pyarrow import fs
from source_checks import read, values

from tabload.errors import CacheError, SourceError, SourceNotFoundError
from tabload.features import Features, Vocabulary
from tabload.io import IpcSource, ParquetSource

REGION = "us-east-1"


def parquet_bytes(columns, **options):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink, compression=None, use_dictionary=False, **options)
    return sink.getvalue()


@pytest.fixture(scope="module")
def server():
    with only_loopback():
        moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        moto.start()
        endpoint = f"http://127.0.0.1:{moto.get_host_and_port()[1]}"
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
        client = boto3.client("s3", REGION, endpoint_url=endpoint, **keys)
        client.create_bucket(Bucket="bucket")

        def put(key, body):
            client.put_object(Bucket="bucket", Key=key, Body=body)

        put("table/_SUCCESS", b"")
        put("table/day=1/", b"")
        put("table/day=1/a é.parquet", parquet_bytes({"n": [1, 2]}))
        put("table/day=2/a.parquet", parquet_bytes({"n": [3]}))
        yield endpoint, put
        client.close()
        moto.stop()


@pytest.fixture(params=["fsspec options", "polars options", "pyarrow.fs", "s3fs"])
def access(request, server):
    endpoint, _ = server
    client = {"endpoint_url": endpoint, "region_name": REGION}
    options = {"key": "dummy", "secret": "dummy", "client_kwargs": client}
    if request.param == "polars options":
        options = {
            "aws_access_key_id": "dummy",
            "aws_secret_access_key": "dummy",
            "aws_endpoint_url": endpoint,
            "aws_region": REGION,
            "aws_allow_http": "true",
        }
    elif request.param == "pyarrow.fs":
        keys = {"access_key": "dummy", "secret_key": "dummy"}
        return {"filesystem": fs.S3FileSystem(endpoint_override=endpoint, region=REGION, **keys)}
    elif request.param == "s3fs":
        return {"filesystem": s3fs.S3FileSystem(**options)}
    return {"storage_options": options}


def test_folders_and_globs_on_s3(access):
    for url in ("s3://bucket/table/", "s3://bucket/table/*/*.parquet"):
        source = pickle.loads(pickle.dumps(ParquetSource(url, **access)))
        assert values(source) == {"n": [1, 2, 3], "day": [1, 1, 2]}
    with pytest.raises(SourceNotFoundError, match="bucket/absent"):
        ParquetSource("s3://bucket/absent", **access)


def test_the_etag_tells_of_a_rewrite(server, access):
    _, put = server
    put("changing", parquet_bytes({"n": [1, 2, 3]}))
    old = ParquetSource("s3://bucket/changing", **access)
    key = old.cache_key()
    assert ParquetSource("s3://bucket/changing", **access).cache_key() == key
    put("changing", parquet_bytes({"n": [3, 2, 1]}))
    assert ParquetSource("s3://bucket/changing", **access).cache_key() != key
    with pytest.raises(SourceError, match="bucket/changing has changed"):
        read(old)


def test_many_partitions_with_folder_markers(server, access):
    _, put = server
    for day in range(5):
        put(f"marked/day={day}/", b"")
        put(f"marked/day={day}/empty/", b"")
        put(f"marked/day={day}/_SUCCESS", b"")
        put(f"marked/day={day}/a.parquet", parquet_bytes({"n": [day]}))
    days = list(range(5))
    assert values(ParquetSource("s3://bucket/marked", **access)) == {"n": days, "day": days}


def test_a_version_does_not_depend_on_the_client(server):
    endpoint, _ = server
    options = {"access_key": "dummy", "secret_key": "dummy", "region": REGION}
    options["endpoint_override"] = endpoint
    by_url = ParquetSource("s3://bucket/table", storage_options=options)
    by_pyarrow = ParquetSource("bucket/table", filesystem=fs.S3FileSystem(**options))
    assert [f.file.version for f in by_url.footers] == [f.file.version for f in by_pyarrow.footers]


def test_features_on_s3(access):
    features = Features.fit(pl.DataFrame({"word": ["b", "a", "b"]}), word=Vocabulary("word"))
    features.save("s3://bucket/features/f.json", **access)
    loaded = Features.load("s3://bucket/features/f.json", **access)
    assert loaded["word"].values["word"].to_list() == ["b", "a"]


def test_an_unknown_scheme():
    with pytest.raises(SourceError, match="nosuch://"):
        ParquetSource("nosuch://bucket/file")


class Store(MemoryFileSystem):
    cachable = False

    def __init__(self):
        super().__init__()
        self.store, self.pseudo_dirs = {}, [""]
        self.fetched, self.failures = 0, []

    def cat_file(self, path, start=None, end=None, **options):
        if self.failures:
            raise self.failures.pop()
        self.fetched += end - start
        return super().cat_file(path, start, end)


@pytest.fixture
def store():
    store = Store()
    store.pipe_file("/small", parquet_bytes({"n": [1]}))
    return store


@pytest.mark.parametrize("kind", [ParquetSource, IpcSource])
def test_only_the_needed_bytes_are_fetched(store, kind):
    table = pa.table({name: np.arange(40_000) for name in "abcde"})
    sink = io.BytesIO()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table, 10_000)
    data = sink.getvalue() if kind is IpcSource else parquet_bytes(table, row_group_size=10_000)
    store.pipe_file("/file", data)
    source = kind("/file", filesystem=store)
    assert store.fetched < 40_000
    store.fetched = 0
    assert values(source, 10_000, 30_000, ["c"]) == {"c": list(range(10_000, 30_000))}
    assert 160_000 <= store.fetched < 170_000


def test_passing_errors_are_retried_as_often_as_is_set(store):
    limits = {"max_retries": 3, "retry_init_backoff_ms": 1}
    source = ParquetSource("/small", filesystem=store, storage_options=limits)
    store.failures = [ConnectionResetError("reset")] * 3
    assert values(source) == {"n": [1]}
    store.failures = [TimeoutError("timed out")] * 10
    with pytest.raises(SourceError, match=r"small.*timed out"):
        read(source)
    assert len(store.failures) == 6


@pytest.mark.parametrize("refusal", [PermissionError("denied"), OSError(errno.ELOOP, "denied")])
def test_a_refusal_is_not_retried(store, refusal):
    store.failures = [refusal] * 2
    with pytest.raises(SourceError, match=r"small.*denied"):
        ParquetSource("/small", filesystem=store)
    assert len(store.failures) == 1


def test_a_store_without_versions_needs_the_users(store, monkeypatch):
    info = store.info
    monkeypatch.setattr(store, "info", lambda path: info(path) | {"created": None})
    with pytest.raises(CacheError, match="version="):
        ParquetSource("/small", filesystem=store).cache_key()
