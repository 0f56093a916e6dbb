"""Stores that are reached through a pyarrow or an fsspec file system."""

from __future__ import annotations

import contextlib
import posixpath
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
from pyarrow import fs as arrow_fs

from tabload.io.file import FileVersion
from tabload.io.remote.faults import redact
from tabload.io.remote.options import Limits, secrets_in
from tabload.io.remote.storage import Answer, Listing, RemoteStorage
from tabload.io.threads import LruCache

_VERSION_KEYS = ("ETag", "etag", "generation", "sha", "mtime", "LastModified", "last_modified")
_turns: weakref.WeakKeyDictionary[Any, threading.Lock] = weakref.WeakKeyDictionary()


class ArrowStorage(RemoteStorage):
    def __init__(
        self,
        filesystem: arrow_fs.FileSystem,
        limits: Limits,
        prefix: str = "",
        secrets: Iterable[str] = (),
    ) -> None:
        super().__init__(limits, secrets)
        self._fs, self.prefix, self.name = filesystem, prefix, filesystem.type_name
        self.region: str | None = getattr(filesystem, "region", None)
        if filesystem.type_name == "s3":
            options = filesystem.__reduce__()[1][0]
            self.name += f" {redact(options.get('endpoint_override') or '')}"
        # Opening a file costs a request.
        self._opened: LruCache[pa.NativeFile] = LruCache(64)

    def _list(self, folder: str) -> Listing:
        infos = self._fs.get_file_info(arrow_fs.FileSelector(folder))
        # These have no ETag, so each file is asked for its own.
        names: Listing = {info.base_name: FileVersion(info.size or 0, "") for info in infos}
        return names | {i.base_name: None for i in infos if i.type == arrow_fs.FileType.Directory}

    def _version(self, path: str) -> FileVersion:
        self._opened.take(path)
        try:
            file = self._fs.open_input_file(path)
        except FileNotFoundError:
            raise
        except OSError:
            if self._fs.get_file_info(path).type == arrow_fs.FileType.File:
                raise
            raise FileNotFoundError(path) from None
        self._opened.put(path, file)
        size, headers = file.size(), file.metadata()
        tag = next((headers[key] for key in _VERSION_KEYS if key in headers), None)
        return FileVersion(size, str(tag or self._fs.get_file_info(path).mtime_ns or ""))

    def _get(self, path: str, start: int, stop: int) -> Answer:
        file = self._opened.get(path)
        if file is None or file.size() < stop:
            self._opened.take(path)
            self._opened.put(path, file := self._fs.open_input_file(path))
        return Answer([file.read_at(stop - start, start)])

    def _put(self, path: str, data: bytes) -> None:
        if self._fs.type_name not in ("s3", "gcs", "abfs"):  # which need no folders
            self._fs.create_dir(posixpath.dirname(path))
        with self._fs.open_output_stream(path, compression=None) as file:
            file.write(data)

    def listed_versions(self, paths: Iterable[str]) -> dict[str, FileVersion | None]:
        return {}


class FsspecStorage(RemoteStorage):
    def __init__(self, filesystem: Any, limits: Limits, prefix: str = "") -> None:
        options = dict(filesystem.storage_options)
        super().__init__(limits, secrets_in(options))
        self._fs, self.prefix = filesystem, prefix
        self._is_serial = _has_one_handle(filesystem)
        options |= options.get("client_kwargs") or {}
        places = ("endpoint_url", "host", "account_name", "fo", "path")
        self.name = redact(
            " ".join([type(filesystem).__name__, *(str(options.get(k, "")) for k in places)])
        )

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        with self._turns if self._is_serial else contextlib.nullcontext():
            return getattr(self._fs, method)(*arguments, **options)

    @property
    def _turns(self) -> threading.Lock:
        """The file system's, since tables may share one."""
        return _turns.setdefault(self._fs, threading.Lock())

    def strip_protocol(self, url: str) -> str:
        return str(self._fs._strip_protocol(url))

    def _list(self, folder: str) -> Listing:
        if folder.startswith(("http://", "https://")):
            return {}  # fsspec would take a page's links for files
        self._fs.invalidate_cache(folder)
        names: Listing = {}
        for info in self._call("ls", folder, detail=True):
            path = info["name"].rstrip("/")
            if path.strip("/") != folder.strip("/"):
                name = path.rpartition("/")[2]
                is_folder = info["type"] == "directory" or names.get(name, True) is None
                names[name] = None if is_folder else self._listed_version(info)
        return names

    def _listed_version(self, info: Mapping[str, Any]) -> FileVersion:
        """Only an ETag is sure to read the same in a listing as for the file alone."""
        return FileVersion(int(info["size"] or 0), str(info.get("ETag") or info.get("etag") or ""))

    def _version(self, path: str) -> FileVersion:
        self._fs.invalidate_cache(path)  # fsspec answers from old listings
        info = self._call("info", path)
        if info["type"] == "directory":
            raise FileNotFoundError(path)
        keys = (*_VERSION_KEYS, "Last-Modified", "updated", "created")
        return FileVersion(int(info["size"]), next((str(info[k]) for k in keys if info.get(k)), ""))

    def _get(self, path: str, start: int, stop: int) -> Answer:
        data = bytes(self._call("cat_file", path, start=start, end=stop))
        # A plain web server ignores the range and sends everything.
        return Answer([data[start:stop] if len(data) > stop - start else data])

    def _put(self, path: str, data: bytes) -> None:
        try:
            self._fs.pipe_file(path, data)
        except FileNotFoundError:
            with contextlib.suppress(OSError):
                self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
            self._fs.pipe_file(path, data)


def _has_one_handle(filesystem: Any) -> bool:
    """Whether its reads share an archive's position or one connection, and so must take turns."""
    while filesystem is not None:
        kinds = {kind.__name__ for kind in type(filesystem).__mro__}
        if kinds & {"AbstractArchiveFileSystem", "FTPFileSystem", "SFTPFileSystem"}:
            return True
        filesystem = vars(filesystem).get("fs")  # a wrapper's
    return False
