"""Reading saved state, including that of releases in which ruled-out partitions counted."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tabload.dataset.source import TableSource, counting_every_file
from tabload.errors import StateError, TabloadError
from tabload.loader.config import LoaderConfig
from tabload.loader.position import Position, from_state


def read_state(config: LoaderConfig, state: Mapping[str, Any]) -> Position:
    data, order = config.source.identity(), config.requests.describe(config)
    try:
        return from_state(state, data, order)
    except StateError:
        with contextlib.suppress(TabloadError):  # the first error is the one to show
            if isinstance(state, Mapping):
                return _read_older(config, state, data, order)
        raise


def _read_older(config: LoaderConfig, state: Mapping[str, Any], data: str, order: str) -> Position:
    source = config.source
    if isinstance(source, TableSource) and state.get("order") != order:
        # The size of a window came from an estimate of a row's size, in all the files.
        older = replace(config, source=TableSource(table := source.as_released()))
        order = config.requests.describe(older)
        try:
            position = from_state(state, data, order)  # saved since such a state was loaded
        except StateError:
            position = from_state(state, older.source.identity(), order)
        source.grouped = table
        return position
    with counting_every_file():
        return from_state(state, source.identity(), order)
