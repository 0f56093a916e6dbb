"""S3, Google Cloud Storage and Azure through obstore, which wraps the client that polars uses.

Unlike pyarrow's, it needs no HEAD before a read, and each answer names its version.
"""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from tabload.errors import SourceError
from tabload.io.file import FileVersion
from tabload.io.remote.faults import redact
from tabload.io.remote.options import Limits, is_true, secrets_in
from tabload.io.remote.storage import Answer, Listing, RemoteStorage
from tabload.machine import descriptor_share
from tabload.once import once

CLIENT_OPTIONS = {
    *("allow_http", "allow_invalid_certificates", "default_content_type", "default_headers"),
    *("http1_only", "http2_only", "http2_keep_alive_interval", "http2_keep_alive_timeout"),
    *("http2_keep_alive_while_idle", "http2_max_frame_size", "pool_idle_timeout", "proxy_url"),
    *("pool_max_idle_per_host", "proxy_ca_certificate", "proxy_excludes", "randomize_addresses"),
    *("root_certificate", "user_agent"),
}


class ObjectStorage(RemoteStorage):
    """One bucket or container. A path starts with its name."""

    def __init__(
        self,
        url: str,
        name: str,
        options: Mapping[str, Any],
        limits: Limits,
        credentials: Callable[[], Any] | None = None,
    ) -> None:
        """`url` is the bucket's. `options` have obstore's names."""
        super().__init__(limits, secrets_in({**options, **getattr(credentials, "keys", {})}))
        self._url, self._options, self._credentials = url, options, credentials
        self.prefix, self.name = url.partition("://")[0] + "://", redact(name)
        try:
            self._client  # noqa: B018 (to check the options now)
        except Exception as error:
            reason = redact(str(error).partition("\n")[0], secrets_in(options))
            raise SourceError(f"cannot open {url}: {reason}. Check storage_options.") from None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_client"}

    def settings(self) -> dict[str, Any]:
        """Its options and present keys, with which another library can make the same client."""
        keys = self._credentials() if self._credentials else {}
        return {
            name: value for name, value in {**self._options, **keys}.items() if name != "expires_at"
        }

    @once
    def _client(self) -> Any:
        from obstore import store  # here, since local files do not need it

        config: Any = {k: v for k, v in self._options.items() if k not in CLIENT_OPTIONS}
        client: Any = {k: v for k, v in self._options.items() if k in CLIENT_OPTIONS}
        # Each table has a client, so idle sockets would soon use up the descriptors.
        client.setdefault("pool_max_idle_per_host", str(max(descriptor_share() // 16, 1)))
        client.setdefault("pool_idle_timeout", timedelta(seconds=10))
        for name in ("timeout", "connect_timeout", "read_timeout"):
            client[name] = timedelta(seconds=getattr(self.limits, name))
        common: Any = {"client_options": client, "credential_provider": self._credentials}
        common["retry_config"] = {"max_retries": 0}
        scheme, _, bucket = self._url.partition("://")
        if scheme.startswith("s3"):  # `from_url` does not take every one of its options
            return store.S3Store(bucket, **config, **common)
        return store.from_url(self._url.replace("gcs://", "gs://", 1), config=config, **common)

    def _list(self, folder: str) -> Listing:
        key = _key(folder)
        found = self._client.list_with_delimiter(key or None)
        # An empty object may stand for the folder itself.
        files = [meta for meta in found["objects"] if meta["path"] != key]
        names: Listing = {posixpath.basename(meta["path"]): self._of(meta) for meta in files}
        return names | dict.fromkeys(map(posixpath.basename, found["common_prefixes"]))

    def _list_below(self, folder: str) -> dict[str, Listing]:
        bucket, listings = folder.partition("/")[0], defaultdict[str, Listing](dict)
        for meta in self._client.list(_key(folder) or None, chunk_size=1000).collect():
            path, version = f"{bucket}/{meta['path']}", self._of(meta)
            listings[posixpath.dirname(path)].setdefault(posixpath.basename(path), version)
            while len(path := posixpath.dirname(path)) > len(folder):
                listings[posixpath.dirname(path)][posixpath.basename(path)] = None
        # Here the marker of an empty folder looks like an empty file.
        return {
            below: listing
            for below, listing in listings.items()
            if len(below) > len(folder)
            and not any(v and not v.size and name[0] not in "._" for name, v in listing.items())
        }

    def _version(self, path: str) -> FileVersion:
        if not _key(path):
            raise FileNotFoundError(path)
        return self._of(self._client.head(_key(path)))

    def _look_up(self, path: str, tail_bytes: int) -> tuple[FileVersion, Answer | None]:
        if _key(path) and not self.name.startswith("azure"):  # which has no ranges from the end
            try:
                answer = self._answer(path, {"suffix": tail_bytes})
            except Exception as error:
                # An empty file has no range.
                if not re.search("status code: 416|non-partial response", str(error)):
                    raise
            else:
                assert answer.version is not None
                return answer.version, answer._replace(parts=list(answer.parts))
        return self._version(path), None

    def _get(self, path: str, start: int, stop: int) -> Answer:
        return self._answer(path, (start, stop))

    def _put(self, path: str, data: bytes) -> None:
        if self.name.startswith("gcs") and is_true(self._options.get("skip_signature")):
            # The client would ask the metadata service for a token all the same.
            raise PermissionError("skip_signature allows only reading")
        self._client.put(_key(path), data, use_multipart=False)

    def _answer(self, path: str, byte_range: Any) -> Answer:
        result = self._client.get(_key(path), options={"range": byte_range})
        version = self._of(result.meta)
        return Answer(result.stream(min_chunk_size=1), version)

    def _of(self, meta: Mapping[str, Any]) -> FileVersion:
        tag = (meta["e_tag"] or "").strip('"')
        # Spelt as `ArrowStorage` spells it, so that a cache does not depend on the client.
        return FileVersion(meta["size"], str(f'"{tag}"'.encode() if tag else meta["last_modified"]))


def _key(path: str) -> str:
    return path.partition("/")[2]
