"""What a client's error means, in words that hold no secret."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import NamedTuple

from tabload.errors import SourceError


class StoreError(SourceError):
    """A store refused a request."""


class StoreUnavailableError(StoreError):
    """A store kept failing for as long as it was tried."""


class Cause(Enum):
    """Each has the start of its message, and its remedy."""

    MISSING = "it does not exist", "Check the path."
    DENIED = "access was denied", "Check the credentials, whether they expired, and their rights."
    REFUSED = "the store refused", "Check the URL, and the region and endpoint in storage_options."
    UNREACHABLE = "there is no connection", "Check the URL or endpoint, and the network."
    THROTTLED = "the store is throttling requests", "To wait longer, raise {limit}."
    PASSING = "the store keeps failing", "To wait longer, raise {limit}."
    UNKNOWN = "the client failed", "Check the URL, or pass filesystem= to use another client."


class Fault(NamedTuple):
    cause: Cause
    detail: str


_BY_STATUS = {
    **dict.fromkeys((404, 410), Cause.MISSING),
    **dict.fromkeys((401, 403, 407), Cause.DENIED),
    **dict.fromkeys((429, 503), Cause.THROTTLED),
    408: Cause.PASSING,
    501: Cause.REFUSED,
}
# Stores' own codes, as they and pyarrow spell them. They say more than a status does.
_BY_CODE = {
    Cause.DENIED: "ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT_MATCH|ExpiredToken"
    "|InvalidToken|PERMISSION_DENIED|UNAUTHENTICATED|NoCredentials",
    Cause.MISSING: "NO_SUCH_(?:BUCKET|KEY)",
    Cause.THROTTLED: "SLOW_DOWN|SlowDown|THROTTLING|SERVICE_UNAVAILABLE|RESOURCE_EXHAUSTED",
    Cause.PASSING: "RequestTimeout|REQUEST_TIMEOUT",
}
_STATUS = re.compile(r"(?:HTTP status|\n *status:) (\d{3})\b")
_NO_CONNECTION = re.compile(
    r"kind: Connect\b|curlCode: (?:6|7|35|60)\b|Connection refused|Cannot connect to host"
    r"|Could not connect|Couldn't connect|gaierror|CERTIFICATE_VERIFY|Network is unreachable"
    r"|\bConnect(?:ionRefused)?Error\b"
)
_NETWORK = re.compile(
    r"Connect|Disconnect|Timeout|TimedOut|Payload|Protocol|Incomplete|ClientOSError|ReadError"
    r"|HttpError"
)
_LASTING = (errno.ELOOP, errno.ENAMETOOLONG, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EEXIST)
_MISUSE = (ValueError, TypeError, NotImplementedError, IsADirectoryError, NotADirectoryError)


def diagnose(error: BaseException, secrets: Iterable[str] = ()) -> Fault:
    chain = list(_causes(error))
    # Without the paths, which are the user's text and may hold any of the words above.
    text = "\n".join(f"{type(one).__name__}: {one}" for one in chain)
    words = re.sub(r"""\S*/\S*|'[^'\n]*'|path: ".*""", " ", text.replace("</", " "))
    statuses = [*map(_status, chain), *map(int, _STATUS.findall(words))]
    status = next(filter(None, statuses), None)
    said = re.findall(r"<(?:Code|Message)>([^<]*)", text.partition("Debug source")[0])[:2]
    if status:
        detail = ": ".join([f"HTTP {status}", *said])  # the rest of a body can quote the request
    else:
        detail = str(error).strip().partition("\n")[0] or type(error).__name__
    return Fault(_cause(error, words, status), redact(detail, secrets)[:300].rstrip("."))


def _cause(error: BaseException, words: str, status: int | None) -> Cause:
    for cause, codes in _BY_CODE.items():
        if re.search(rf"(?m)(?:^|AWS Error |<Code>|occurred \(|Status[(=])(?:{codes})", words):
            return cause
    if status:
        return _BY_STATUS.get(status, Cause.PASSING if status >= 500 else Cause.REFUSED)
    if _NO_CONNECTION.search(words):
        return Cause.UNREACHABLE
    # fsspec's HTTP calls every failure a missing file, and only its cause tells.
    if isinstance(error, FileNotFoundError):
        return Cause.PASSING if _NETWORK.search(words.partition("\n")[2]) else Cause.MISSING
    if isinstance(error, PermissionError):
        return Cause.DENIED
    if isinstance(error, _MISUSE) or getattr(error, "errno", None) in _LASTING:
        return Cause.REFUSED
    return Cause.PASSING if isinstance(error, OSError) or _NETWORK.search(words) else Cause.UNKNOWN


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is not None:
            yield error
            error = error.__cause__


def _status(error: BaseException) -> int | None:
    """An HTTP status of failure, wherever urllib, aiohttp, httpx or botocore keeps it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    else:
        found = [vars(error).get(name) for name in ("status", "code")]
        found.append(getattr(response, "status_code", None))
    return next((code for code in found if isinstance(code, int) and 300 <= code < 600), None)


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """The text without these secrets, or the passwords and queries of its URLs."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    text = re.sub(r"""\?[^\s'"]*=[^\s'"]*""", "", text)
    for secret in sorted(secrets, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return text
