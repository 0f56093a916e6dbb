"""One set of storage options, for tabload's client and for deltalake's."""

import math
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from tabload.errors import SourceError
from tabload.io.remote.filesystems import ArrowStorage, FsspecStorage
from tabload.io.remote.objects import CLIENT_OPTIONS, ObjectStorage
from tabload.io.remote.options import split_limits
from tabload.io.remote.s3 import in_polars_names
from tabload.io.storage import Storage

_FOR_WRITING = re.compile(
    r"(?i)(aws_s3_|mount_)?allow_unsafe_rename|aws_s3_locking_provider|delta_dynamo_\w+"
)
# deltalake needs a number. Its own is 10, which would end before `retry_timeout`.
_MOST_RETRIES = 100


def for_reading(options: Mapping[str, Any]) -> dict[str, Any]:
    """Without deltalake's options for writing, so that one dict serves for both."""
    return {key: value for key, value in options.items() if not _FOR_WRITING.fullmatch(str(key))}


def for_deltalake(storage: Storage, store: str, given: Mapping[str, Any]) -> dict[str, str]:
    """Options with which deltalake reaches what `storage` reaches."""
    if storage.local:
        return {}
    limits, others = split_limits(given)
    options: dict[str, Any] | None = others
    if isinstance(storage, ObjectStorage):  # the same client, whose region and keys are settled
        options = storage.settings()
    elif store == "s3":
        options = in_polars_names("s3", others)
        if options is not None and isinstance(storage, ArrowStorage):
            options["region"] = storage.region  # the bucket's own, which deltalake does not ask for
        if options and "endpoint" in options:
            endpoint, scheme = options["endpoint"], options.pop("scheme", "https")
            options["endpoint"] = endpoint if "://" in endpoint else f"{scheme}://{endpoint}"
            options["allow_http"] = options["endpoint"].startswith("http:")
    elif isinstance(storage, FsspecStorage) and others.keys() - {"account_name"}:
        options = None
    if options is None:
        raise SourceError(
            f"some of the storage options {sorted(others)} are only fsspec's, and deltalake cannot "
            "read the log with them. Use polars' names, such as aws_endpoint_url."
        )
    if store == "s3":  # deltalake's own part of the client knows only these spellings
        names = {"endpoint": "endpoint_url", "token": "session_token"}
        options = {
            key if key in CLIENT_OPTIONS else f"aws_{names.get(key, key)}": value
            for key, value in options.items()
            if key != "aws_endpoint_url_s3"
        }
    times = {
        "timeout": limits.timeout,
        "connect_timeout": limits.connect_timeout,
        "retry_timeout": min(limits.retry_timeout, timedelta(days=1).total_seconds()),
    }
    options |= {name: timedelta(seconds=seconds) for name, seconds in times.items()}
    options["max_retries"] = int(min(limits.max_retries, _MOST_RETRIES))
    return {key: _as_text(value) for key, value in options.items() if value is not None}


def _as_text(value: Any) -> str:
    if isinstance(value, timedelta):
        return f"{math.ceil(value.total_seconds() * 1000)}ms"
    return str(value).lower() if isinstance(value, bool) else str(value)
