"""From a path or URL, and the user's options, to the storage that holds it."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from pyarrow import fs as arrow_fs

from tabload.errors import SourceError
from tabload.io.remote.connect import connect, wrap
from tabload.io.remote.filesystems import FsspecStorage
from tabload.io.remote.options import split_limits
from tabload.io.remote.storage import RemoteStorage
from tabload.io.remote.web import WebStorage, is_signed
from tabload.io.storage import LocalStorage, Storage, public_part

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://(.*)", re.DOTALL)


class Resolver:
    """Finds each path's storage, connecting once to each store."""

    def __init__(self, filesystem: Any, options: Mapping[str, Any] | None) -> None:
        self._options = dict(options or {})
        self._root = ""
        while isinstance(filesystem, arrow_fs.SubTreeFileSystem):
            self._root, filesystem = filesystem.base_path + self._root, filesystem.base_fs
        if isinstance(filesystem, arrow_fs.PyFileSystem) and isinstance(
            filesystem.handler, arrow_fs.FSSpecHandler
        ):
            filesystem = filesystem.handler.fs
        self._local = LocalStorage()
        self._given = None if filesystem is None else self._wrap(filesystem)
        self._stores: dict[tuple[str, str, str], Storage] = {}
        self._hosts: dict[tuple[str, str], RemoteStorage] = {}

    def resolve(self, text: str) -> tuple[Storage, str]:
        url = _URL.fullmatch(text)
        scheme, path = (url[1].lower(), url[2]) if url else ("", text)
        host, is_web = path.partition("/")[0], scheme in ("http", "https")
        if not is_web:
            _refuse_secrets(scheme, text)
        if is_web:
            path = text
        elif scheme == "file":
            path = path.removeprefix("localhost")
            path = path if os.path.lexists(path) else unquote(path)
        if self._root:
            path = self._root + path.lstrip("/")
        storage = self._given or (self._local if scheme in ("", "file") else None)
        if storage is None:
            key = scheme, host, urlsplit(text).query if is_web else ""
            if key not in self._stores:
                self._stores[key] = made = connect(scheme, host, text, self._options)
                # Each presigned URL has its own storage, but one bound on requests holds for all.
                first = self._hosts.setdefault((scheme, host), made)
                made.queue, made.waits = first.queue, first.waits
            storage = self._stores[key]
        if storage.local:
            path = os.path.join(os.getcwd(), os.path.expanduser(path))
            # Dropping "link/.." from a path would name another file.
            return storage, os.path.realpath(path) if "/.." in path else os.path.normpath(path)
        if isinstance(storage, WebStorage):
            return storage, public_part(text)
        if isinstance(storage, FsspecStorage):
            path = storage.strip_protocol(self._root + text.lstrip("/") if self._root else text)
        return storage, path.rstrip("/")

    def _wrap(self, filesystem: Any) -> Storage:
        limits, others = split_limits(self._options)
        if others:
            raise ValueError(
                f"pass filesystem or storage_options, not both: {sorted(others)} belong to the "
                "file system. Only retries and timeouts can be set beside one."
            )
        if isinstance(filesystem, arrow_fs.FileSystem):
            is_local = filesystem.type_name == "local"
        elif hasattr(filesystem, "cat_file"):
            protocol = filesystem.protocol
            is_local = "file" in ([protocol] if isinstance(protocol, str) else protocol)
        else:
            raise TypeError(
                f"filesystem must come from pyarrow.fs or fsspec, not {type(filesystem).__name__}"
            )
        return self._local if is_local else wrap(filesystem, limits)


def _refuse_secrets(scheme: str, text: str) -> None:
    """These would be taken for a file's name, and then be shown in the error that follows."""
    if re.search(r"::\w+://", text):
        raise SourceError(
            "a chained URL cannot be read. Open it with fsspec, and pass filesystem=."
        )
    has_keys = scheme in ("s3", "s3a", "gs", "gcs") and re.match(r"\w+://[^/:]*:.*@", text)
    if has_keys or (scheme not in ("", "file") and is_signed(text)):
        raise SourceError(
            f"a {scheme}:// URL cannot hold keys or a signature. Pass them in storage_options, or "
            "use the signed https:// URL."
        )
