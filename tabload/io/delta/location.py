"""Where a Delta table is, for tabload's clients and for deltalake's."""

import contextlib
import os
import posixpath
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from tabload.errors import SourceError, SourceNotFoundError
from tabload.io.delta.options import for_deltalake, for_reading
from tabload.io.paths import Found
from tabload.io.remote.options import secrets_in
from tabload.io.urls import Resolver
from tabload.remedies import how_to_open, type_name

_STORES = {
    **dict.fromkeys(("", "file"), "local"),
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "google"),
    **dict.fromkeys(("az", "azure", "abfs", "abfss"), "azure"),
}
# Hadoop writes file:/a for file:///a. An Azure URL may name an account after its container.
_URL = re.compile(r"(?P<scheme>[a-zA-Z][a-zA-Z0-9+.-]+):(?=/)(//[^/@]*@(?P<account>[^/]*))?")


class Location:
    def __init__(self, source: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        if not isinstance(source, str | os.PathLike):
            call = how_to_open(source)
            raise TypeError(
                f"source must be the path or URL of one Delta table, not {type_name(source)}. "
                + (f"Use {call}." if call else "To combine tables, use tl.concat.")
            )
        if not (text := os.fspath(source)):
            raise SourceNotFoundError("the source is empty. Pass a Delta table's folder or URL.")
        scheme, self._account = _scheme_and_account(text)
        if scheme not in _STORES:
            raise SourceError(
                f"a Delta table cannot be read from a {scheme}:// URL. Copy it to a disk, S3, "
                "Google Cloud Storage or Azure."
            )
        self._store, options = _STORES[scheme], for_reading(options)
        self._resolver = Resolver(None, options)
        self.storage, self.root = self._resolver.resolve(text)
        self.shown = self.storage.show(self.root)
        #: The table as deltalake takes it.
        self.url, self.options = self._url(), for_deltalake(self.storage, self._store, options)
        self.secrets = {*secrets_in(options), *secrets_in(self.options)}

    def _url(self) -> str:
        path = os.path.realpath(self.root) if self.storage.local else self.root
        # deltalake decodes it, however it is quoted, and would read another table's log.
        if escape := re.search("%[0-9a-fA-F]{2}", path):
            raise SourceError(
                f"deltalake cannot open {self.shown}, since its path has {escape[0]!r}. If that "
                "stands for a character, write the character. Otherwise rename the folder."
            )
        if self.storage.local:
            return path
        return self.storage.prefix.replace("gcs:", "gs:") + quote(path, safe="/@=")

    def check_access(self) -> None:
        """tabload's client tells of a wrong endpoint or key sooner than deltalake's does."""
        if not self.storage.local:
            with contextlib.suppress(FileNotFoundError):
                self.storage.version(f"{self.root}/_delta_log/_last_checkpoint")

    def find(self, logged: str) -> Found:
        """The file that the log names by a URL: a relative one, except in a shallow clone."""
        scheme, account = _scheme_and_account(logged)
        if not scheme:
            return Found(self.storage, posixpath.join(self.root, unquote(logged)), ())
        # The user's credentials are for the table's own store.
        if (_STORES.get(scheme), account) != (self._store, self._account):
            raise SourceError(
                f"the log of {self.shown} names a {scheme}: file in another store or account. "
                "Read the table that it was cloned from, or make a deep clone."
            )
        url = unquote(logged)
        if self.storage.local:
            url = re.sub("(?i)^file:(//localhost)?/+", "/", url)
        return Found(*self._resolver.resolve(url), ())


def _scheme_and_account(text: str) -> tuple[str, str | None]:
    url = _URL.match(text)
    return (url["scheme"].lower(), url["account"]) if url else ("", None)
