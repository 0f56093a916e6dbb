"""A store on loopback that can fail. It also speaks enough of Azure's and the Hub's protocols."""

import contextlib
import hashlib
import json
import os
import re
import socket
import struct
import threading
from email.utils import formatdate
from typing import NamedTuple
from urllib.parse import unquote

import pytest

from benchmarks import store


class Request(NamedTuple):
    method: str
    path: str
    headers: dict


class Handler(store.Handler):
    def do_GET(self):
        server = self.server
        with server.lock:
            server.log.append(request := Request(self.command, self.path, self.headers))
            self.fault = server.fault(request)
        if self.fault == "ignore range" or (
            self.fault == "no suffix" and "=-" in str(self.headers)
        ):
            del self.headers["Range"]
        if isinstance(self.fault, int):
            # As S3 does, the body quotes the request.
            quoted = f"{self.path} {self.headers['Authorization']}"
            code = {503: "SlowDown", 403: "AccessDenied"}.get(self.fault, "InternalError")
            self.answer(self.fault, f"<Error><Code>{code}</Code><R>{quoted}</R></Error>".encode())
        elif self.fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif self.fault == "stall":
            self.stall()
        else:
            super().do_GET()

    def do_PUT(self):
        path = self.file(unquote(self.path.partition("?")[0]))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.rfile.read(int(self.headers["Content-Length"])))
        self.answer(200, headers={"ETag": store.etag(path)})

    def stall(self):
        self.server.closing.wait(60)
        self.close_connection = True

    def send_body(self, file, wanted):
        if self.fault not in ("cut", "stall midway"):
            return super().send_body(file, wanted)
        super().send_body(file, wanted[: len(wanted) // 2])
        self.close_connection = True
        return self.stall() if self.fault == "stall midway" else None

    def serve(self, name, query):
        if query.get("comp") == "list":
            self.answer(200, self.azure_listing(*self.entries(name.strip("/"), query)).encode())
        elif found := re.fullmatch(
            r"api/datasets/(\w+/\w+)(?:/tree/main/?(.*)|/revision/.*)?", name
        ):
            self.hub_api(*found.groups())
        elif found := re.fullmatch(r"datasets/(\w+/\w+)/resolve/main/(.*)", name):
            # The other name of this server stands for the CDN.
            cdn = f"http://localhost:{self.server.server_port}/{'/'.join(found.groups())}?sig=cdn"
            linked = blob_id(self.file("/".join(found.groups())))
            self.answer(302, headers={"Location": cdn, "X-Linked-ETag": f'"{linked}"'})
        else:
            super().serve(name, query)

    def azure_listing(self, files, folders):
        items = [
            f"<Blob><Name>{key}</Name><Properties><Etag>{store.etag(path)[1:-1]}</Etag>"
            f"<Last-Modified>{formatdate(0, usegmt=True)}</Last-Modified><Content-Type/>"
            f"<Content-Length>{path.stat().st_size}</Content-Length></Properties></Blob>"
            for key, path in files.items()
        ]
        items += [f"<BlobPrefix><Name>{folder}</Name></BlobPrefix>" for folder in folders]
        return f"<EnumerationResults><Blobs>{''.join(items)}</Blobs></EnumerationResults>"

    def hub_api(self, repo, folder):
        top = self.file(repo)
        if not top.is_dir() or not (top / (folder or "")).is_dir():
            code = "EntryNotFound" if top.is_dir() else "RepoNotFound"
            return self.answer(404, b"{}", {"X-Error-Code": code})
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": str(path.relative_to(top)),
                "size": path.stat().st_size,
                "oid": blob_id(path) if path.is_file() else "0",
            }
            for path in sorted((top / (folder or "")).iterdir())
        ]
        return self.answer(200, json.dumps({"id": repo} if folder is None else entries).encode())


def blob_id(path):
    return hashlib.sha1(store.etag(path).encode()).hexdigest()


class Server(store.Store):
    """`fault` is asked about each request. It gives a status, the name of a mishap, or None."""

    def __init__(self, root):
        super().__init__(root, Handler, latency=0, seconds_per_mib=0)
        self.lock, self.closing = threading.Lock(), threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.options = store.s3_options(self.server_port)
        self.reset()

    def reset(self):
        self.log, self.sent, self.fault = [], 0, lambda request: None


@contextlib.contextmanager
def only_loopback(host="127.0.0.1:1"):
    """No client finds real credentials, a proxy or a metadata service."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "AZURE_", "GOOGLE_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("AWS_METADATA_ENDPOINT", f"http://{host}")
        patch.setenv("IDENTITY_ENDPOINT", f"http://{host}")
        patch.setenv("GCE_METADATA_HOST", host)
        patch.setenv("GCE_METADATA_IP", host)
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        yield


@contextlib.contextmanager
def serving(root):
    with Server(root) as server, only_loopback(f"127.0.0.1:{server.server_port}"):
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
