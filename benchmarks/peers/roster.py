"""Who is measured, and how each is set up."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.peers import builtin, encoders, libraries
from benchmarks.peers.columns import Case, Epochs

SHUFFLES = {
    "uniform": "every order of rows is possible",
    "window": "blocks in random order, rows mixed within a buffer",
    "batch order": "the same batches every epoch, in random order",
    "none": "file order",
}
LIMIT = "copy"


@dataclass(frozen=True)
class Peer:
    label: str
    shuffle: str
    set_up: Callable[[Case], Epochs]
    about: str
    module: str | None = None  # from the `peers` extra; imported before the clock starts
    warm_up: Callable[[Case], None] | None = None  # in the whole job, run before the clock starts


PEERS = {
    "tabload-disk": Peer(
        "tabload, disk cache", "uniform", builtin.tabload_disk, "`.cache(directory)`, mapped"
    ),
    "tabload-memory": Peer(
        "tabload, memory cache", "uniform", builtin.tabload_memory, "`.cache()`"
    ),
    "tabload-window": Peer(
        "tabload, streamed", "window", builtin.tabload_window, "decodes Parquet every epoch"
    ),
    "torch": Peer(
        "torch per item",
        "uniform",
        partial(builtin.per_item, workers=0),
        "indexed and collated with NumPy",
    ),
    "torch-workers": Peer(
        "torch per item, 2 workers",
        "uniform",
        partial(builtin.per_item, workers=2),
        "the same, in workers forked each epoch",
    ),
    "batch-sampler": Peer(
        "torch BatchSampler",
        "uniform",
        builtin.batch_sampler,
        "`sampler=BatchSampler(...)` and `index_select`",
    ),
    "index-select": Peer(
        "index_select by hand",
        "uniform",
        builtin.index_select,
        "`randperm`, then a gather for each batch (Arrow's `take` for lists)",
    ),
    "index-select-split": Peer(
        "index_select + split by hand",
        "uniform",
        builtin.index_select_split,
        "the same, gathering 4 MB at a time and splitting it into views",
    ),
    "pyarrow": Peer(
        "pyarrow loop",
        "none",
        builtin.pyarrow_loop,
        "decodes Parquet every epoch, 65,536 rows at a time, and splits them into views",
    ),
    "polars": Peer("polars to_torch", "uniform", builtin.polars_to_torch, "a gather, `to_torch`"),
    "huggingface": Peer(
        "Hugging Face datasets",
        "uniform",
        libraries.hugging_face,
        "Arrow format, indexed by the batch",
        "datasets",
    ),
    "ray": Peer(
        "Ray Data",
        "window",
        libraries.ray_data,
        "in the object store; Arrow format, random block order and a local shuffle "
        "of up to 250,000 rows; set-up includes starting Ray",
        "ray.data",
    ),
    "lance": Peer(
        "Lance, take",
        "uniform",
        libraries.lance_take,
        "in its format on disk; `take` on a thread for each core",
        "lance",
    ),
    "lance-batches": Peer(
        "Lance, batch sampler",
        "batch order",
        libraries.lance_batches,
        "the same files; `ShardedBatchSampler(randomize=True)`",
        "lance",
    ),
    "tensordict": Peer(
        "tensordict",
        "uniform",
        libraries.tensordict,
        "`index_select` through `apply`",
        "tensordict",
    ),
    "nodes": Peer(
        "torchdata.nodes",
        "uniform",
        libraries.torchdata_nodes,
        "`index_select` in a `ParallelMapper`, 16,384 rows to a task",
        "torchdata.nodes",
    ),
    "spdl": Peer(
        "SPDL",
        "uniform",
        libraries.spdl,
        "`index_select` in a threaded pipeline, 16,384 rows to a task",
        "spdl.pipeline",
    ),
    LIMIT: Peer(
        "sequential copy (the limit)",
        "none",
        builtin.sequential_copy,
        "not a loader: copies the same bytes into one reused 4 MB buffer, whatever the batch size",
    ),
}

JOB_PEERS = {
    "tabload-disk": Peer(
        "tabload, disk cache", "uniform", encoders.tabload_disk, "`.cache(directory)`"
    ),
    "tabload-memory": Peer(
        "tabload, memory cache", "uniform", encoders.tabload_memory, "`.cache()`"
    ),
    "tabload-window": Peer(
        "tabload, streamed",
        "window",
        encoders.tabload_window,
        "decodes and encodes Parquet every epoch",
    ),
    "polars": Peer(
        "polars, Enum",
        "uniform",
        encoders.polars_enum,
        "a streaming `collect_all` to fit, then a second scan with `Enum` casts",
    ),
    "polars-categorical": Peer(
        "polars, Categorical",
        "uniform",
        encoders.polars_categorical,
        "one scan into `Categorical` columns, which are counted and renumbered",
    ),
    "duckdb": Peer(
        "DuckDB",
        "uniform",
        encoders.duckdb_joins,
        "a table of codes for each column, then one query that joins them",
        "duckdb",
    ),
    "ray": Peer(
        "Ray Data",
        "uniform",
        encoders.ray_data,
        "a materialised block for each file; `map_batches` to count, then to encode. "
        "Starting Ray and its workers is not timed, but their memory is counted",
        "ray.data",
        encoders.warm_ray,
    ),
}
