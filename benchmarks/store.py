"""Serves a folder on loopback as S3 would: python -m benchmarks.store FOLDER prints its port.

Each subfolder is a bucket. The delays are those that Durner, Leis and Neumann measured for S3
(PVLDB 16(11)): 30 ms for a request, and 20 ms for each MiB.
"""

import os
import re
import sys
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

MIB = 1 << 20


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        time.sleep(self.server.latency)
        path, _, query = self.path.partition("?")
        self.serve(unquote(path).lstrip("/"), dict(parse_qsl(query)))

    def do_HEAD(self):
        self.do_GET()

    def serve(self, name, query):
        bucket, _, key = name.partition("/")
        if name == "_totals":
            self.answer(200, f"{self.server.requests} {self.server.sent}".encode())
            self.server.requests = self.server.sent = 0
        elif not key and self.file(bucket).is_dir():
            self.answer(200, self.listing(*self.entries(bucket, query)).encode())
        elif self.file(name).is_file():
            self.send_file(self.file(name))
        else:
            self.answer(404, b"<Error><Code>NoSuchKey</Code></Error>")

    def file(self, name):
        return self.server.root / os.path.normpath(f"/{name}").lstrip("/")

    def entries(self, bucket, query):
        """The files under a prefix by key, and the prefixes at which a delimiter stops."""
        top, prefix, files, folders = self.file(bucket), query.get("prefix", ""), {}, set()
        for path in sorted(self.file(f"{bucket}/{prefix.rpartition('/')[0]}").rglob("*")):
            key = str(path.relative_to(top))
            if key.startswith(prefix) and path.is_file():
                folder, slash, _ = key[len(prefix) :].partition("/")
                if slash and query.get("delimiter"):
                    folders.add(f"{prefix}{folder}/")
                else:
                    files[key] = path
        return files, sorted(folders)

    def listing(self, files, folders):
        items = [
            f"<Contents><Key>{escape(key)}</Key><LastModified>2026-01-01T00:00:00Z</LastModified>"
            f"<ETag>{etag(path)}</ETag><Size>{path.stat().st_size}</Size></Contents>"
            for key, path in files.items()
        ]
        items += [f"<CommonPrefixes><Prefix>{escape(f)}</Prefix></CommonPrefixes>" for f in folders]
        count = f"<IsTruncated>false</IsTruncated><KeyCount>{len(items)}</KeyCount>"
        return f"<ListBucketResult>{count}{''.join(items)}</ListBucketResult>"

    def send_file(self, path):
        size = path.stat().st_size
        wanted, headers = (
            range(size),
            {"ETag": etag(path), "Last-Modified": formatdate(0, usegmt=True)},
        )
        if asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
            first, last = asked.groups()
            wanted = wanted[int(first) : int(last or size) + 1] if first else wanted[-int(last) :]
            if not wanted:
                return self.answer(416, b"<Error><Code>InvalidRange</Code></Error>")
            headers["Content-Range"] = f"bytes {wanted.start}-{wanted[-1]}/{size}"
        self.answer(206 if asked else 200, b"", headers | {"Content-Length": len(wanted)})
        with path.open("rb") as file:
            return self.send_body(file, wanted if self.command == "GET" else range(0))

    def send_body(self, file, wanted):
        self.server.sent += len(wanted)
        for start in wanted[::MIB]:
            count = min(MIB, wanted.stop - start)
            time.sleep(self.server.seconds_per_mib * count / MIB)
            self.connection.sendfile(file, start, count)

    def answer(self, status, body=b"", headers=()):
        self.server.requests += 1
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def etag(path):
    return f'"{path.stat().st_ino:x}-{path.stat().st_mtime_ns:x}"'


class Store(ThreadingHTTPServer):
    request_queue_size = 1024
    block_on_close = False

    def __init__(self, root, handler=Handler, latency=0.03, seconds_per_mib=0.02):
        super().__init__(("127.0.0.1", 0), handler)
        self.root, self.latency, self.seconds_per_mib = Path(root), latency, seconds_per_mib
        self.requests = self.sent = 0

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # a client may hang up
            super().handle_error(request, address)


def s3_options(port):
    """In polars' spelling, which tabload takes too."""
    return {
        "aws_endpoint_url": f"http://127.0.0.1:{port}",
        "aws_allow_http": "true",
        "aws_region": "us-east-1",
        "aws_access_key_id": "dummy-id",
        "aws_secret_access_key": "dummy-secret",
    }


if __name__ == "__main__":
    store = Store(sys.argv[1])
    print(store.server_port, flush=True)
    store.serve_forever()
