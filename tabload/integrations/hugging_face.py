"""Hugging Face's datasets as sources, and the state that its iterables and tokenizers keep."""

import copy
import sys
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np

from tabload.integrations.versions import warn_if_untested
from tabload.io.arrow_rows import ArrowRowsSource
from tabload.table import Source


def dataset_source(data: Any) -> Source | None:
    """The rows and columns that a `datasets.Dataset` shows. None for other libraries' objects."""
    if (datasets := sys.modules.get("datasets")) is None or not hasattr(datasets, "DatasetDict"):
        return None  # a user's own module may have that name
    if isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
        splits = list(map(str, data))
        raise TypeError(
            f"from_arrow takes one split, but this {type(data).__name__} has {splits}. Pick one, "
            f"as in tl.from_arrow(dataset[{next(iter(splits), 'train')!r}])."
        )
    if isinstance(data, datasets.IterableDataset):
        raise TypeError(
            "from_arrow cannot take an IterableDataset, whose rows have no numbers. Load it "
            'without streaming=True, stream its files with tl.scan_parquet("hf://datasets/..."), '
            "or give it to tl.DataLoader as it is."
        )
    if not isinstance(data, datasets.Dataset):
        return None
    shown = data.format
    if shown["type"] == "custom":
        raise ValueError(
            "this Dataset has a transform (with_transform), which tabload would not run. Apply it "
            "with dataset.map, or remove it with dataset.with_format(None)."
        )
    chosen = data.column_names if shown["output_all_columns"] else shown["columns"]
    # `data.data` has every row: a split, shuffle, filter or select only changes these indices.
    indices = data._indices
    rows = None if indices is None else indices.column(0).to_numpy().astype(np.int64)
    blocks = chain.from_iterable(getattr(data.data, "blocks", [[data.data]]))
    return ArrowRowsSource(
        data.data,
        [name for name in data.column_names if name in chosen],
        rows,
        is_mapped=all(isinstance(block, datasets.table.MemoryMappedTable) for block in blocks),
    )


def begin_epoch(datasets: Iterable[Any], resuming: bool) -> None:
    """Make those that have a loaded position use it, or else forget it.

    Left alone, they keep it for good, and use it whenever their epoch is the one that it names.
    """
    for dataset in datasets:
        if position := vars(dataset).get("_starting_state_dict"):
            warn_if_untested("datasets")
            if resuming:
                restore_epoch(dataset, position)
            else:
                dataset._starting_state_dict = None


def restore_epoch(dataset: Any, state: Mapping[str, Any]) -> None:
    if (
        hasattr(dataset, "_starting_state_dict")
        and state.get("epoch", dataset.epoch) != dataset.epoch
    ):
        dataset.set_epoch(state["epoch"])


def without_call_state(value: object, state: dict[str, Any]) -> dict[str, Any]:
    """An instance's state, without what a Hugging Face tokenizer keeps from its last call.

    Each call sets truncation and padding anew from its arguments, so they decide no later output.
    """
    if (
        not type(value).__module__.startswith("transformers.")
        or "deprecation_warnings" not in state
    ):
        return state
    state = state | {"deprecation_warnings": {}}
    backend: Any = state.get("_tokenizer")
    if getattr(backend, "truncation", None) or getattr(backend, "padding", None):
        state["_tokenizer"] = backend = copy.deepcopy(backend)
        backend.no_truncation()
        backend.no_padding()
    return state
