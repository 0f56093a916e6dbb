"""The storage options that every store takes: how long to wait, and how often to try again."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any

from tabload.errors import SourceError

_UNITS = {"ms": 1e-3, "millis": 1e-3, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60}
_UNITS |= {"millisecond": 1e-3, "msec": 1e-3, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600}
_SPELLINGS = {"request_timeout": "read_timeout", "retries": "max_retries"}
# These tune parts of polars that tabload does not use.
_IGNORED = re.compile(r"file_cache_ttl|rate_(read|write)_(init|floor|ceiling)")
_SECRET = re.compile(r"(?i)secret|token|passw|key|sas|signature$|auth|cookie|connection_string")


@dataclass(frozen=True)
class Limits:
    """Times are in seconds."""

    max_retries: float = math.inf
    retry_timeout: float = 300  # from a request's first failure
    retry_init_backoff: float = 0.1
    retry_max_backoff: float = 8
    retry_base_multiplier: float = 2
    timeout: float = 300  # for a whole request
    connect_timeout: float = 5
    read_timeout: float = 10  # without a byte


_NAMES = [field.name for field in fields(Limits)]


def split_limits(options: Mapping[str, Any]) -> tuple[Limits, dict[str, Any]]:
    """The limits among these options, and the other options."""
    limits, others = {}, {}
    for key, value in options.items():
        name = re.sub(r"^(aws|google|azure)_", "", str(key).lower())
        name = _SPELLINGS.get(name, name)
        if name.removesuffix("_ms") not in _NAMES:
            if not _IGNORED.fullmatch(name):
                others[key] = value
        elif value is not None:
            number = _number(key, value, is_time=name.endswith(("timeout", "backoff")))
            limits[name.removesuffix("_ms")] = number / (1000 if name.endswith("_ms") else 1)
    for name in ("timeout", "connect_timeout", "read_timeout"):
        if not 0 < limits.get(name, 1) < math.inf:
            raise ValueError(f"the storage option {name!r} must be above zero, and finite.")
    return Limits(**limits), others


def _number(key: str, value: Any, *, is_time: bool) -> float:
    number = math.nan
    try:
        number = value.total_seconds() if isinstance(value, timedelta) else float(value)
    except (TypeError, ValueError):
        parts = re.findall(r"(\d+(?:\.\d+)?) *([a-z]+) *", str(value))
        if is_time and parts and "".join(map("".join, parts)) == str(value).replace(" ", ""):
            units = (_UNITS.get(unit) or _UNITS.get(unit[:-1], math.nan) for _, unit in parts)
            number = sum(float(n) * unit for (n, _), unit in zip(parts, units, strict=True))
    if not number >= 0:
        wanted = 'seconds, or a time such as "5s" or "2m"' if is_time else "a number from 0 up"
        raise ValueError(f"the storage option {key!r} must be {wanted}, not {value!r}.")
    return number


def is_true(value: Any) -> bool:
    return str(value).lower() in ("true", "1", "yes", "on")


def unknown_option(key: str, scheme: str, known: Collection[str]) -> SourceError:
    close = difflib.get_close_matches(key.lower(), [*known, *_NAMES], 1)
    remedy = f"Did you mean {close[0]!r}?" if close else "Use polars' or fsspec's name for it."
    return SourceError(f"{scheme}:// URLs have no storage option {key!r}. {remedy}")


def secrets_in(options: Mapping[str, Any], is_secret: bool = False) -> Iterator[str]:
    for key, value in options.items():
        hidden = is_secret or bool(_SECRET.search(str(key)))
        if isinstance(value, Mapping):
            yield from secrets_in(value, hidden or "headers" in str(key))
        elif hidden and isinstance(value, str) and len(value) > 3:
            yield from {value, value.split()[-1]} if value.strip() else ()  # "Bearer ..."
