"""A store that throttles, cuts, stalls, refuses or is down."""

import itertools
import json
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback

import fsspec
import polars as pl
import pytest
import s3fs
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow import fs
from source_checks import assert_same_batches, write_numbers

import tabload as tl
from tabload.errors import SourceError, SourceNotFoundError

QUICK = {"retry_init_backoff_ms": 2, "retry_max_backoff_ms": 50}


@pytest.fixture
def local(server):
    return tl.scan_parquet(write_numbers(server.root / "bucket/t", 6, 12_000, row_group_size=1500))


def opener(server, client, **limits):
    """A function that opens the table through this client, which itself retries nothing."""
    source, filesystem, options = "s3://bucket/t", None, QUICK | limits
    if client == "obstore":
        options |= server.options
    elif client == "pyarrow":
        filesystem = fs.S3FileSystem(
            access_key="dummy-id",
            secret_key="dummy-secret",
            region="us-east-1",
            endpoint_override=server.url,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )
    elif client == "s3fs":
        filesystem = s3fs.S3FileSystem(
            key="dummy-id",
            secret="dummy-secret",
            client_kwargs={"endpoint_url": server.url, "region_name": "us-east-1"},
            config_kwargs={"retries": {"total_max_attempts": 1}, "read_timeout": 0.5},
        )
        filesystem.retries = 1
    else:
        source = [f"{server.url}/bucket/t/{i}.parquet" for i in range(6)]
        filesystem = fsspec.filesystem("http") if client == "fsspec http" else None
    return lambda: tl.scan_parquet(source, filesystem=filesystem, storage_options=options)


CLIENTS = ["obstore", "http", "pyarrow", "s3fs", "fsspec http"]


@pytest.mark.parametrize("client", CLIENTS)
def test_an_epoch_survives_faults_and_an_outage(server, local, client, monkeypatch):
    # obstore ends a request at the timeout. On a busy machine, 128 at once would all outlast it.
    monkeypatch.setattr("tabload.io.remote.queue._MOST_REQUESTS", 16)
    mishaps = itertools.cycle([503, "cut", "stall", 500, "reset", "stall midway", 429])
    count, outage = itertools.count(), []

    def fault(request):
        number = next(count)
        if number == 25:
            outage.append(time.monotonic() + 1)
        if outage and time.monotonic() < outage[0]:
            return "reset" if number % 2 else 503
        return next(mishaps) if number % 5 == 2 else None

    server.fault = fault
    remote = opener(server, client, timeout="700ms")()
    columns = ["id", "b", "word"]  # apart, so that each takes a request
    assert_same_batches(
        remote.select(columns), local.select(columns), shuffle="window", window_rows=20_000
    )
    assert outage
    assert len(server.log) > 60


class SlowFiles(MemoryFileSystem):
    """A client without timeouts of its own. It has one file, and each read takes `seconds`."""

    cachable = False

    def __init__(self, seconds):
        super().__init__()
        self.store, self.seconds, self.reads, self.closing = {}, seconds, 0, threading.Event()
        with self.open("/a", "wb") as file:
            pl.DataFrame({"n": [1]}).write_parquet(file)

    def cat_file(self, *arguments, **options):
        self.reads += 1
        self.closing.wait(self.seconds)
        return super().cat_file(*arguments, **options)


def test_an_answer_that_comes_after_its_timeout_is_used():
    options = QUICK | {"timeout": "10ms", "retry_timeout": "20s"}
    table = tl.scan_parquet("/a", filesystem=SlowFiles(0.1), storage_options=options)
    assert table[:]["n"].tolist() == [1]


def test_requests_that_never_end_do_not_pile_up():
    files = SlowFiles(60)
    options = {"timeout": "5ms", "retry_timeout": "400ms", "retry_init_backoff": 0}
    try:
        with pytest.raises(SourceError, match="timed out"):
            tl.scan_parquet("/a", filesystem=files, storage_options=options)
        assert files.reads < 10
    finally:
        files.closing.set()


def test_a_stalled_request_is_sent_again_long_before_it_times_out(server, local):
    remote = opener(server, "obstore", read_timeout="10m", retry_timeout=0)()
    assert_same_batches(remote, local)
    stalls = iter(["stall"])
    server.fault = lambda request: next(stalls, None)
    assert_same_batches(remote, local)  # the stalled one ends in an error, which is not retried


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(
    ("status", "message"), [(403, "access was denied"), (503, "throttling.*3 times.*max_retries")]
)
def test_a_refusal_is_called_what_it_is(server, local, client, status, message):
    scan = opener(server, client, max_retries=2)
    remote = scan()
    server.fault = lambda request: status
    for work in (scan, lambda: list(tl.DataLoader(remote, 1000))):
        with pytest.raises(SourceError, match=f"bucket/t.*{message}") as caught:
            work()
        shown = "".join(traceback.format_exception(caught.value, limit=0))
        assert not isinstance(caught.value, FileNotFoundError)
        assert not any(word in shown for word in ("corrupt", "dummy-", "Signature"))
    server.reset()
    assert_same_batches(remote, local)  # nothing is left broken


def test_a_failure_is_not_remembered(server, local):
    remote = opener(server, "obstore", max_retries=0)()
    server.fault = lambda request: 503
    with pytest.raises(SourceError, match="throttling"):
        remote[:3]
    server.reset()
    assert remote[:3]["id"].tolist() == [0, 1, 2]


def test_retries_stop_at_the_time_that_is_set(server, local):
    server.fault = lambda request: 500
    with pytest.raises(SourceError, match=r"keeps failing \(HTTP 500.*raise retry_timeout"):
        opener(server, "obstore", retry_timeout="300ms")()
    assert 3 < len(server.log) < 40


@pytest.mark.parametrize("client", CLIENTS)
def test_a_wrong_endpoint_is_reported_at_once(server, client):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server.url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        server.options["aws_endpoint_url"] = server.url
        with pytest.raises(SourceError, match=r"no connection.*4 times.*endpoint"):
            opener(server, client)()


@pytest.mark.parametrize("client", CLIENTS)
def test_a_missing_table(server, client):
    (server.root / "bucket").mkdir()
    with pytest.raises(SourceNotFoundError, match="bucket/t"):
        opener(server, client)()


@pytest.mark.parametrize("through_fsspec", [False, True])
def test_nothing_shows_a_password_or_a_signature(server, local, tmp_path, through_fsspec):
    host = server.url.replace("//", "//someone:hunter2@")
    query = "X-Amz-Credential=KEYID/2026/s3&X-Amz-Signature=5ecre7"
    options = QUICK | {"max_retries": 1} | ({"block_size": 1000} if through_fsspec else {})
    url = f"{host}/bucket/t/0.parquet?{query}"
    remote = tl.scan_parquet([url], storage_options=options)
    assert remote.schema == local.schema
    cached = remote.cache(tmp_path / "cache")
    shown = [repr(remote), json.dumps(tl.DataLoader(cached, 100).state_dict())]
    shown += [path.read_text() for path in cached.cache_path.glob("*.json")]
    assert all(query in r.path and r.headers["Authorization"] for r in server.log)
    (server.root / "bucket/t/0.parquet").write_bytes(b"other")
    for fault in (None, 403, 404, 503, "reset"):
        server.fault = lambda request, fault=fault: fault
        for work in (lambda: remote[:], lambda: tl.scan_parquet(url, storage_options=options)):
            with pytest.raises(SourceError, match=r"0\.parquet") as caught:
                work()
            shown += traceback.format_exception(caught.value, limit=0)
    assert not any(secret in text for text in shown for secret in ("hunter2", "5ecre7", "KEYID"))


SCRIPT = """
import json, sys, tabload as tl
for line in sys.stdin:
    try:
        if line == "open\\n":
            table = tl.scan_parquet("s3://bucket/t", storage_options=json.loads(sys.argv[1]))
        else:
            workers = 0 if line == "inline\\n" else 2
            list(tl.DataLoader(table, 1000, line == "build\\n", num_workers=workers))
        print("done", flush=True)
    except KeyboardInterrupt:
        print("interrupted", flush=True)
"""


def test_ctrl_c_ends_any_wait_and_the_process_exits(server, local):
    options = json.dumps(server.options | {"read_timeout": "10m"})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", SCRIPT, options], **pipes) as process:
        try:
            print("open", file=process.stdin)
            assert process.stdout.readline() == "done\n"
            for fault, work in itertools.product(
                [503, "stall"], ["open", "epoch", "inline", "build"]
            ):
                server.reset()
                server.fault = lambda request, fault=fault: fault
                print(work, file=process.stdin)
                while not server.log:
                    time.sleep(0.01)
                time.sleep(0.1)
                process.send_signal(signal.SIGINT)
                assert process.stdout.readline() == "interrupted\n"
            process.stdin.close()
            assert process.wait(30) == 0
        finally:
            process.kill()
