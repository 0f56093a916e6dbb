"""Keeping tabload's insides out of the traceback of a mistake such as a misspelt column."""

import traceback
from types import TracebackType

from tabload.errors import SchemaError

_OWN_MODULES = ("tabload.", "concurrent.futures.", "contextlib.")


class brief:
    """A `SchemaError` that leaves this context seems to come from the function that called."""

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: object, frames: TracebackType | None) -> None:
        if isinstance(error, SchemaError):
            shorten(error)


def shorten(error: SchemaError) -> None:
    """Drop its frames, unless one is the user's and so says where the mistake is."""
    frames = traceback.walk_tb(error.__traceback__)
    modules = (f"{frame.f_globals.get('__name__')}." for frame, _ in frames)
    if all(module.startswith(_OWN_MODULES) for module in modules):
        error.__traceback__ = None
