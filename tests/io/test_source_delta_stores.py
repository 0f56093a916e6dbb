"""Delta tables on a real S3 server on loopback."""

import pickle
import traceback

import boto3
import polars as pl
import pyarrow as pa
import pytest
from deltalake import write_deltalake
from loopback import only_loopback
from moto.server import ThreadedMotoServer

import tabload as tl
from tabload.errors import SourceError

REGION, SECRET = "us-east-1", "dummy-secret"
URL = "s3://lake/a table"


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    for number, key in enumerate(["a b/%é", "c"]):
        rows = pa.table({"k": [key], "id": [number]})
        write_deltalake(folder, rows, mode="append", partition_by=["k"])
    with only_loopback():
        moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        moto.start()
        endpoint = f"http://127.0.0.1:{moto.get_host_and_port()[1]}"
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": SECRET}
        client = boto3.client("s3", REGION, endpoint_url=endpoint, **keys)
        client.create_bucket(Bucket="lake")
        for file in filter(lambda one: one.is_file(), folder.rglob("*")):
            key = f"a table/{file.relative_to(folder)}"
            client.put_object(Bucket="lake", Key=key, Body=file.read_bytes())
        client.put_object(Bucket="lake", Key=f"damaged/_delta_log/{0:020}.json", Body=b"{")
        yield endpoint
        client.close()
        moto.stop()


def spelt(library, endpoint):
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": SECRET}
    polars = keys | {"aws_endpoint_url": endpoint, "aws_region": REGION}
    client = {"endpoint_url": endpoint, "region_name": REGION}
    return {"max_retries": 0} | {
        "polars": polars,
        "deltalake": {key.upper(): value for key, value in polars.items()}
        | {"AWS_ALLOW_HTTP": "true", "AWS_S3_ALLOW_UNSAFE_RENAME": "true"},
        "s3fs": {"key": "dummy", "secret": SECRET, "token": "dummy-token", "client_kwargs": client},
        "pyarrow": {"access_key": "dummy", "secret_key": SECRET, "region": REGION}
        | {"endpoint_override": endpoint.removeprefix("http://"), "scheme": "http"},
    }[library]


@pytest.mark.parametrize("library", ["polars", "deltalake", "s3fs", "pyarrow"])
def test_each_librarys_options(endpoint, library):
    dataset = tl.scan_delta(URL, storage_options=spelt(library, endpoint))
    assert pickle.loads(pickle.dumps(dataset)).to_polars().rows() == [("a b/%é", 0), ("c", 1)]


def test_keys_that_only_the_sdk_finds(endpoint, monkeypatch, tmp_path):
    keys = f"aws_access_key_id = dummy\naws_secret_access_key = {SECRET}"
    (tmp_path / "keys").write_text(f"[default]\n{keys}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    options = {"endpoint_url": endpoint, "region": REGION, "max_retries": 0}
    assert len(tl.scan_delta(URL, storage_options=options | {"profile": "default"})) == 2


def test_versions_and_caches(endpoint, tmp_path):
    def cached(version):
        dataset = tl.scan_delta(URL, version=version, storage_options=spelt("polars", endpoint))
        return dataset.filter(pl.col("k") != "c").cache(tmp_path)

    assert len(cached(0)) == 1
    assert cached(0).cache_path == cached("2200-01-01").cache_path
    with pytest.raises(SourceError, match="no version as old"):
        cached("2000-01-01")


@pytest.mark.parametrize(
    ("url", "more", "message"),
    [
        ("s3://lake/absent", {}, "no Delta table at s3://lake/absent"),
        ("s3://lake/damaged", {}, "cannot read the Delta table s3://lake/damaged"),
        ("s3://absent/table", {}, "s3://absent/table"),
        (f"s3://dummy:{SECRET}@lake/table", {}, "cannot hold keys"),
        (URL, {"use_ssl": False}, "only fsspec's"),
    ],
)
def test_errors_show_no_secret(endpoint, url, more, message):
    with pytest.raises(SourceError, match=message) as caught:
        tl.scan_delta(url, storage_options=spelt("s3fs", endpoint) | more)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
