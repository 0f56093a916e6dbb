"""Options, credentials and regions, and the stores other than S3."""

import base64
import importlib.util
import io
import tarfile
import time
from datetime import timedelta

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfFileSystem
from pyarrow import fs
from source_checks import assert_same_batches, write_numbers

import tabload as tl
from tabload.errors import SourceError, SourceNotFoundError
from tabload.features import Features, Vocabulary
from tabload.io.remote import s3
from tabload.io.remote.options import Limits, split_limits


@pytest.fixture
def local(server):
    write_numbers(server.root / "bucket/t", 5, 20_000, row_group_size=10_000)
    return tl.scan_parquet(server.root / "bucket/t")


def test_polars_options(server, local):
    options = {"max_retries": "7", "timeout": "1m", "connect_timeout": "5s", "file_cache_ttl": 0}
    options |= server.options | {"aws_request_payer": "true", "user_agent": "mine"}
    assert_same_batches(tl.scan_parquet("s3://bucket/t", storage_options=options), local)
    for request in server.log:
        assert request.headers["x-amz-request-payer"] == "requester"
        assert request.headers["User-Agent"] == "mine"


@pytest.mark.parametrize(
    "given", [90, "90", "90s", "1m 30s", "1.5min", "90000ms", "90 seconds", timedelta(seconds=90)]
)
def test_times(given):
    assert split_limits({"timeout": given, "retry_timeout_ms": 500, "other": 1}) == (
        Limits(timeout=90, retry_timeout=0.5),
        {"other": 1},
    )


@pytest.mark.parametrize("given", ["soon", "5 fortnights", -1, 0, "5s later", [5]])
def test_a_bad_time_is_named(given):
    with pytest.raises(ValueError, match="'connect_timeout' must be"):
        split_limits({"connect_timeout": given})


@pytest.mark.parametrize("scheme", ["s3", "gs", "az", "hf", "http"])
def test_an_unknown_option_is_named(server, scheme):
    url = f"{server.url}/a" if scheme == "http" else f"{scheme}://bucket/t"
    given = server.options if scheme == "s3" else {"endpoint": server.url} if scheme == "hf" else {}
    with pytest.raises(SourceError, match=r"no storage option 'max_retrys'.*mean 'max_retries'"):
        tl.scan_parquet(url, storage_options=given | {"max_retrys": 1})


def test_the_buckets_own_region_comes_before_the_environments(server, monkeypatch):
    def region(answer, **options):
        monkeypatch.setattr(fs, "resolve_s3_region", answer)
        keys = {"key": "dummy", "secret": "dummy"}
        return s3.connect_to_s3("s3", "b", keys | options, Limits())._client.config["region"]

    def unknown(bucket):
        raise OSError("no answer")

    with pytest.raises(SourceError, match="region of s3://b: no answer"):
        region(unknown)
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    assert region(lambda bucket: "us-west-2") == "us-west-2"
    assert region(unknown) == region(None, endpoint_url=server.url) == "eu-west-1"
    assert region(None, region="ap-south-1") == "ap-south-1"


@pytest.mark.parametrize("has_botocore", [True, False])
def test_credentials_as_the_sdk_finds_them(server, local, tmp_path, monkeypatch, has_botocore):
    def signer(**options):
        server.reset()
        remote = tl.scan_parquet("s3://bucket/t", storage_options={"region": "r", **options})
        assert remote[:3]["id"].tolist() == [0, 1, 2]
        [one] = {(r.headers["Authorization"] or "=none").split("=")[1][:4] for r in server.log}
        return one

    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    if has_botocore:
        assert signer() == "none"
    else:
        find = importlib.util.find_spec
        monkeypatch.setattr(
            importlib.util, "find_spec", lambda n: None if n == "botocore" else find(n)
        )
    (tmp_path / "keys").write_text(
        "[default]\naws_access_key_id=FILE\naws_secret_access_key=dummy\n"
        "[work]\naws_access_key_id=WORK\naws_secret_access_key=dummy\n"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    assert signer() == "FILE"
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "ENVI")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-the-environment")
    assert (signer(), signer(anon=True)) == ("ENVI", "none")
    assert signer(key="MINE", secret="dummy") == "MINE"
    assert not server.log[0].headers["x-amz-security-token"]
    if has_botocore:
        assert signer(aws_profile="work") == "WORK"


def test_the_given_endpoint_comes_before_the_environments(server, local, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"{server.url}/elsewhere")
    assert len(tl.scan_parquet("s3://bucket/t", storage_options=server.options)) == len(local)


def test_odd_names_and_an_empty_file(server):
    names = ["a é.parquet", "b%20c.parquet", "d#e?f=1.parquet", "g+h&i.parquet", "SlowDown.parquet"]
    (folder := server.root / "bucket/t[1]").mkdir(parents=True)
    for i, name in enumerate(names):
        pq.write_table(pa.table({"id": [i]}), folder / name)
    for source in ("s3://bucket/t[1]", [f"s3://bucket/t[1]/{name}" for name in names]):
        remote = tl.scan_parquet(source, storage_options=server.options)
        assert sorted(remote[:]["id"].tolist()) == [0, 1, 2, 3, 4]
    (folder / "empty").touch()
    for url in ("s3://bucket/t[1]", "s3://bucket/t[1]/empty"):
        with pytest.raises(SourceError, match="empty is empty"):
            tl.scan_parquet(url, storage_options=server.options)
    with pytest.raises(SourceNotFoundError):
        tl.scan_parquet("s3://bucket/SlowDown", storage_options=server.options)


def other_store(server, scheme):
    if scheme == "gs":
        return {
            "google_base_url": server.url,
            "bearer_token": "dummy",
            "allow_http": "true",
        }
    return {
        "azure_storage_account_name": "dummy",
        "azure_storage_account_key": base64.b64encode(b"dummy").decode(),
        "azure_storage_endpoint": server.url,
        "allow_http": "true",
    }


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_google_and_azure(server, local, tmp_path, scheme):
    options = other_store(server, scheme)
    remote = tl.scan_parquet(f"{scheme}://bucket/t/", storage_options=options)
    assert len(server.log) <= 8
    assert_same_batches(remote, local, shuffle="window", window_rows=20_000)
    assert_same_batches(remote.cache(tmp_path / "cache"), local)
    one = tl.scan_parquet(f"{scheme}://bucket/t/1.parquet", storage_options=options)
    assert one[:1]["id"].tolist() == [20_000]
    write_numbers(server.root / "bucket/t", 2, 20_000, row_group_size=10_000)
    with pytest.raises(SourceError, match="has changed"):
        remote[:]


@pytest.mark.parametrize("fault", [None, "no suffix", "ignore range"])
def test_a_web_server(server, local, fault):
    server.fault = lambda request: fault
    urls = [f"{server.url}/bucket/t/{i}.parquet" for i in range(5)]
    remote = tl.scan_parquet(
        urls, storage_options={"headers": {"X-Key": "mine"}, "user_agent": "me"}
    )
    assert len(server.log) <= {None: 5, "no suffix": 10, "ignore range": 15}[fault]
    assert {(r.headers["User-Agent"], r.headers["X-Key"]) for r in server.log} == {("me", "mine")}
    assert {request.method for request in server.log} == {"GET"}
    assert_same_batches(remote.select("id", "c"), local.select("id", "c"))
    server.sent = 0
    assert_same_batches(remote.select("a"), local.select("a"))
    assert fault == "ignore range" or server.sent < 1.1 * 8 * len(local)


@pytest.mark.parametrize("name", ["id", "key", "sp", "auth_user"])
def test_a_query_counts_for_a_cache_unless_it_is_a_signature(server, local, tmp_path, name):
    def entry(query):
        remote = tl.scan_parquet(f"{server.url}/bucket/t/0.parquet?{query}")
        return remote.select("id").cache(tmp_path / "cache").cache_path, remote._table.address()

    assert not set(entry(f"{name}=1")) & set(entry(f"{name}=2"))
    assert entry("id=1&X-Amz-Date=1&X-Amz-Signature=a") == entry("id=1&X-Amz-Signature=b")


@pytest.mark.parametrize(
    "url",
    [
        "az://c/f.parquet?sv=1&sig=hunter2",
        "s3://b/f.parquet?X-Amz-Signature=hunter2",
        "s3://id:hunter2@b/f.parquet",
        "simplecache::http://me:hunter2@127.0.0.1:1/f.parquet",
    ],
)
def test_a_secret_in_another_kind_of_url_is_refused_unseen(server, url):
    options = other_store(server, "az") if url.startswith("az") else server.options
    with pytest.raises(SourceError, match="cannot") as caught:
        tl.scan_parquet(url, storage_options=options)
    assert "hunter2" not in str(caught.value)


def test_an_archive_is_read_by_one_thread_at_a_time(tmp_path):
    paths = write_numbers(tmp_path / "t", 12, 20_000, row_group_size=1000)
    with tarfile.open(tmp_path / "t.tar", "w") as archive:
        archive.add(tmp_path / "t", "t")

    class Slow(io.FileIO):
        def read(self, size=-1):
            time.sleep(0.0005)  # between a seek and its read
            return super().read(size)

    with Slow(tmp_path / "t.tar") as file:
        remote = tl.scan_parquet(
            [f"t/{path.name}" for path in paths], filesystem=fsspec.filesystem("tar", fo=file)
        )
        assert_same_batches(remote.select("id", "b"), tl.scan_parquet(paths).select("id", "b"))


@pytest.mark.parametrize("source", ["folder", "glob", "list", "filesystem"])
def test_the_hub(server, tmp_path, source):
    paths = write_numbers(server.root / "org/repo/data", 6, 20_000, row_group_size=10_000)
    url, given = "hf://datasets/org/repo/data", {"endpoint": server.url, "token": "hf_dummy"}
    options = {"storage_options": given}
    if source == "filesystem":
        options = {"filesystem": HfFileSystem(**given)}
    url = {"glob": f"{url}/*.parquet", "list": [f"{url}/{p.name}" for p in paths]}.get(source, url)
    cached = tl.scan_parquet(url, **options).select("a").cache(tmp_path / "cache")
    assert_same_batches(cached, tl.scan_parquet(paths).select("a"))
    assert server.sent < 1.1 * 8 * len(cached) + 6 * 42_000  # with each footer and its samples
    assert sum("/tree/main/data?" in request.path for request in server.log) <= 4
    for request in server.log:
        is_cdn = "sig=cdn" in request.path
        assert request.headers["Authorization"] == (None if is_cdn else "Bearer hf_dummy")
    opened = tl.scan_parquet(url, **options).select("a")
    assert opened.cache(tmp_path / "cache").cache_path == cached.cache_path
    paths[3].write_bytes(paths[3].read_bytes())
    with pytest.raises(SourceError, match=r"3\.parquet has changed"):
        opened[:]


@pytest.mark.parametrize("scheme", ["s3", "gs", "az", "memory", "file"])
def test_features_at_a_url(server, local, scheme):
    features = Features.fit(local, word=Vocabulary("word"))
    options = {"s3": server.options} | {one: other_store(server, one) for one in ("gs", "az")}
    options, root = options.get(scheme), f"{server.root}/" if scheme == "file" else ""
    url = f"{scheme}://{root}bucket/f.json"
    features.save(url, storage_options=options)
    loaded = [Features.load(url, storage_options=options)]
    if scheme != "memory":
        loaded.append(Features.load(f"{server.url}/bucket/f.json"))
    for one in loaded:
        assert one["word"].values["word"].equals(features["word"].values["word"])
    with pytest.raises(FileNotFoundError, match="absent"):
        Features.load(f"{url}.absent", storage_options=options)
    with pytest.raises(SourceError, match="can only be read"):
        features.save(f"{server.url}/bucket/f.json")


def test_an_anonymous_write_to_google_looks_for_no_credentials(server, local):
    options = {"base_url": server.url, "skip_signature": True, "allow_http": True}
    features = Features.fit(local, word=Vocabulary("word"))
    with pytest.raises(SourceError, match=r"denied.*only reading"):
        features.save("gs://bucket/f.json", storage_options=options)
    assert not server.log
