"""The few inner loops: in C where the extension was built, else their NumPy fallback."""

import importlib
import multiprocessing
import warnings

from tabload.kernels import fallback, key_fallback
from tabload.kernels.fallback import ROUNDS, Fields, span_positions, splitmix

__all__ = [
    "NATIVE",
    "ROUNDS",
    "Fields",
    "concat",
    "gather",
    "gather_runs",
    "gather_spans",
    "hash_keys",
    "interleave",
    "permute",
    "shift",
    "span_positions",
    "splitmix",
    "table_add",
    "table_find",
    "table_items",
    "table_new",
    "weave",
]

_chosen, _for_keys = fallback, key_fallback
try:
    _chosen = _for_keys = importlib.import_module("tabload.kernels._native")
except ImportError:
    if multiprocessing.current_process().name == "MainProcess":
        warnings.warn(
            "tabload's C kernels are not built, so it is using slower NumPy ones with the same "
            "results. Install a C compiler and reinstall tabload to get full speed.",
            RuntimeWarning,
            stacklevel=2,
        )

NATIVE = _chosen is not fallback
gather = _chosen.gather
gather_runs = _chosen.gather_runs
gather_spans = _chosen.gather_spans
interleave = _chosen.interleave
concat = _chosen.concat
permute = _chosen.permute
shift = _chosen.shift
weave = _chosen.weave
hash_keys = _for_keys.hash_keys
table_add = _for_keys.table_add
table_find = _for_keys.table_find
table_items = _for_keys.table_items
table_new = _for_keys.table_new
