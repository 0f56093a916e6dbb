"""What `version=` asks for."""

from datetime import UTC, date, datetime, time
from numbers import Integral

#: A commit's number, an instant, or None for the latest.
Version = int | datetime | None

_FORMS = 'a commit\'s number from 0 up, a datetime, a date, or text such as "2025-01-31T12:00:00Z"'


def parse_version(version: object) -> Version:
    """A time without a zone is in UTC, so that every machine reads the same snapshot."""
    if version is None:
        return None
    if isinstance(version, Integral) and not isinstance(version, bool):
        if not 0 <= int(version) < 2**63:
            raise ValueError(f"version must be {_FORMS}, not {version}")
        return int(version)
    if isinstance(version, str):
        try:
            version = datetime.fromisoformat(version)
        except ValueError:
            raise ValueError(f"version must be {_FORMS}, not {version!r}") from None
    if not isinstance(version, date):
        raise TypeError(f"version must be {_FORMS}, not {type(version).__name__}")
    instant = version if isinstance(version, datetime) else datetime.combine(version, time())
    return instant.replace(tzinfo=UTC) if instant.tzinfo is None else instant.astimezone(UTC)
