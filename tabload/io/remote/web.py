"""Files on a web server, read by ranges. Every request is a GET, as a presigned URL demands."""

from __future__ import annotations

import base64
import functools
import re
import ssl
import threading
from collections import defaultdict
from collections.abc import Mapping
from http.client import HTTPResponse
from typing import Any
from urllib import request as urllib
from urllib.error import HTTPError
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from tabload.hashing import digest
from tabload.io.file import FileVersion
from tabload.io.remote.options import Limits, secrets_in
from tabload.io.remote.spill import SpillFile
from tabload.io.remote.storage import Answer, Listing, RemoteStorage
from tabload.io.threads import LruCache

# What S3, CloudFront, Google and Azure add to a URL when they sign it, anew each time.
_SIGNATURE = re.compile(r"(?i)(x-(amz|goog)-)?signature|sig")
_SIGNING = re.compile(
    r"(?i)x-(amz|goog)-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|s(ig|v|t|e|p|r|s|i|ip|pr|rt|k(oid|tid|t|e|s|v))"
)


def is_signed(url: str) -> bool:
    return any(_SIGNATURE.fullmatch(name) for name, _ in parse_qsl(url.partition("?")[2]))


class WebClient:
    def __init__(self, headers: Mapping[str, str], limits: Limits) -> None:
        self._headers, self._limits = dict(headers), limits
        self._whole: LruCache[SpillFile] = LruCache()  # from a server that ignores ranges
        self._has_ranges = True
        self._downloading: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def __reduce__(self) -> tuple[Any, ...]:
        return WebClient, (self._headers, self._limits)

    def look_up(self, url: str, tail_bytes: int) -> tuple[FileVersion, Answer | None]:
        """With no `tail_bytes`, only the version."""
        try:
            with self._open(url, f"-{tail_bytes}" if tail_bytes else "0-0") as response:
                if (version := _version(response)) is None:
                    raise ValueError("the server does not give the file's size")
                is_tail = tail_bytes and response.length == min(tail_bytes, version.size)
                return version, Answer([response.read()], version) if is_tail else None
        except HTTPError as error:
            if tail_bytes and error.code in (400, 416, 501):  # no ranges from the end, as on Azure
                return self.look_up(url, 0)
            if error.code == 416:
                return FileVersion(0, ""), None
            raise

    def get(self, url: str, start: int, stop: int) -> Answer:
        if self._has_ranges:
            with self._open(url, f"{start}-{stop - 1}") as response:
                if response.status == 206:
                    if not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                        raise ValueError("the server sent another range than was asked for")
                    return Answer([response.read()], _version(response))
            self._has_ranges = False
        with self._downloading[url]:
            if (copy := self._whole.get(url)) is None:
                self._whole.put(url, copy := self._download(url))
        return Answer([copy.read(start, stop)])

    def _download(self, url: str) -> SpillFile:
        copy, size = SpillFile(0, b""), 0
        with self._open(url, None) as response:
            while part := response.read(1 << 20):
                copy.write(size, [part])
                size += len(part)
            if response.length:
                raise ConnectionError(f"the last {response.length:,} bytes did not arrive")
        return copy

    def _open(self, url: str, byte_range: str | None) -> HTTPResponse:
        request = urllib.Request(quote(url, safe="%/:=&?~+!$,;'@()*[]"))
        request.add_header("User-Agent", "tabload")  # the user's own headers come first
        if byte_range:
            request.add_header("Range", f"bytes={byte_range}")
        for name, value in self._headers.items():
            request.add_unredirected_header(name, value)
        redirects = _Redirects(self._headers)
        opener = urllib.build_opener(redirects, urllib.HTTPSHandler(context=_certificates()))
        try:
            response: HTTPResponse = opener.open(request, timeout=self._limits.read_timeout)
        except HTTPError as error:
            error.close()
            raise
        if redirects.linked_etag:
            response.headers["X-Linked-ETag"] = redirects.linked_etag
        return response


class _Redirects(urllib.HTTPRedirectHandler):
    """The user's headers go only to the server that they named."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        self._headers = headers
        self.linked_etag: str | None = None  # the Hub's, which its CDN does not repeat

    def redirect_request(self, req: urllib.Request, *answer: Any) -> Any:
        *_, headers, url = answer
        self.linked_etag = self.linked_etag or headers.get("X-Linked-ETag")
        if urlsplit(url)[:2] != urlsplit(req.full_url)[:2]:
            self._headers = {}
        following = super().redirect_request(req, *answer)
        for name, value in self._headers.items() if following else ():
            following.add_unredirected_header(name, value)  # type: ignore[union-attr]
        return following


@functools.cache
def _certificates() -> ssl.SSLContext:
    return ssl.create_default_context()


def _version(response: HTTPResponse) -> FileVersion | None:
    headers = response.headers
    total = headers.get("Content-Range", "").rpartition("/")[2] or headers["Content-Length"] or ""
    tag = headers["X-Linked-ETag"] or headers["ETag"] or headers["Last-Modified"] or ""
    return FileVersion(int(total), tag) if total.isdigit() else None


class WebStorage(RemoteStorage):
    """The files that share a URL's server, password and query. A path is a `public_part`."""

    def __init__(self, url: str, headers: Mapping[str, str], limits: Limits) -> None:
        parts, headers = urlsplit(url), dict(headers)
        if parts.username is not None:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
            headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        super().__init__(limits, secrets_in({"headers": headers, "token": parts.query}))
        self._client, self._query = WebClient(headers, limits), parts.query and f"?{parts.query}"
        # ?id=1 and ?id=2 may be different files.
        pairs, signed = parts.query.split("&"), is_signed(url)
        naming = [p for p in pairs if p and not (signed and _SIGNING.fullmatch(p.split("=")[0]))]
        self.variant = f" {digest(*naming).hex()}" if naming else ""
        self.name = f"web{self.variant}"

    def _list(self, folder: str) -> Listing:
        return {}

    def _version(self, path: str) -> FileVersion:
        return self._look_up(path, 0)[0]

    def _look_up(self, path: str, tail_bytes: int) -> tuple[FileVersion, Answer | None]:
        return self._client.look_up(path + self._query, tail_bytes)

    def _get(self, path: str, start: int, stop: int) -> Answer:
        return self._client.get(path + self._query, start, stop)

    def _put(self, path: str, data: bytes) -> None:
        raise ValueError("a web server can only be read; write to a file or an object store")
