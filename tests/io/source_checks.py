"""Reading a source in tests, with the contract of `scan` checked on the way."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

import tabload as tl


def read(source, start=0, stop=None, columns=None):
    stop = len(source) if stop is None else stop
    columns = list(source.schema) if columns is None else columns
    schema = {name: source.schema[name] for name in columns}
    frames = list(source.scan(start, stop, columns))
    for frame in frames:
        assert frame.height
        assert list(frame.schema.items()) == list(schema.items())
    assert sum(frame.height for frame in frames) == stop - start
    return pl.concat(frames) if frames else pl.DataFrame(schema=schema)


def values(source, *args, **options):
    return read(source, *args, **options).to_dict(as_series=False)


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def write_numbers(folder, files, rows, **options):
    """Files whose `id` counts the rows, with three columns of random floats and one of words."""
    folder.mkdir(parents=True, exist_ok=True)
    for i in range(files):
        rng = np.random.default_rng(i)
        columns = {"id": np.arange(i * rows, (i + 1) * rows)} | {c: rng.random(rows) for c in "abc"}
        columns["word"] = pa.array(rng.integers(0, 50, rows)).cast(pa.string())
        pq.write_table(
            pa.table(columns), folder / f"{i}.parquet", use_dictionary=["word"], **options
        )
    return [folder / f"{i}.parquet" for i in range(files)]


def assert_same_batches(dataset, expected, **options):
    def epoch(table):
        batches = tl.DataLoader(table, 1000, seed=0, **options)
        return [{name: plain(column) for name, column in batch.items()} for batch in batches]

    def plain(column):
        if isinstance(column, tl.Ragged):
            return plain(column.values), plain(column.offsets)
        return column if isinstance(column, pa.Array) else column.numpy().tobytes()

    batches = epoch(dataset)
    assert batches
    assert batches == epoch(expected)
