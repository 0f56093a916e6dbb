"""The Hugging Face Hub. Its own library lists folders, but reads 5 MB or more for any range."""

from __future__ import annotations

import posixpath
import threading
from collections.abc import Mapping
from typing import Any

from tabload.io.file import FileVersion
from tabload.io.remote.filesystems import FsspecStorage
from tabload.io.remote.options import Limits
from tabload.io.remote.storage import Answer
from tabload.io.remote.web import WebClient

_listing = threading.Lock()


def is_hub(filesystem: Any) -> bool:
    return any(kind.__name__ == "HfFileSystem" for kind in type(filesystem).__mro__)


class HubStorage(FsspecStorage):
    def __init__(self, filesystem: Any, limits: Limits, prefix: str = "") -> None:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        super().__init__(filesystem, limits, prefix)
        self._client = WebClient(build_hf_headers(token=filesystem.token), limits)
        self._urls: dict[str, str] = {}

    def _listed_version(self, info: Mapping[str, Any]) -> FileVersion:
        return FileVersion(
            int(info["size"]), str(info.get("blob_id") or info.get("xet_hash") or "")
        )

    def _look_up(self, path: str, tail_bytes: int) -> tuple[FileVersion, Answer | None]:
        """The Hub tells of a file by listing its folder, so the files of one share that."""
        if not self._fs.resolve_path(path).path:
            raise FileNotFoundError(path)  # a whole repository
        with _listing:
            folder = posixpath.dirname(path)
            if folder not in self._listings:
                self._note(folder, self._list(folder))
        return _file_in(self._listings[folder], path), None

    def _version(self, path: str) -> FileVersion:
        return _file_in(self._list(posixpath.dirname(path)), path)

    def _get(self, path: str, start: int, stop: int) -> Answer:
        if path not in self._urls:
            with _listing:  # it may list the folder too
                self._urls[path] = self._fs.url(path)
        return self._client.get(self._urls[path], start, stop)

    def _is_worth_listing(self, folder: str, files: int) -> bool:
        return True


def _file_in(listing: Mapping[str, FileVersion | None], path: str) -> FileVersion:
    if (version := listing.get(posixpath.basename(path))) is None:
        raise FileNotFoundError(path)
    return version
