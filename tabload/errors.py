"""The errors that tabload raises about data, caches, state and workers.

A bad argument is a `TypeError` or `ValueError`, and the user's own exceptions keep their type.
"""


class TabloadError(Exception):
    """The base of every error in `tl.errors`.

    Examples:
        >>> try:
        ...     tl.scan_parquet("nowhere")
        ... except tl.TabloadError as error:
        ...     print(type(error).__name__)
        SourceNotFoundError
    """


class SourceError(TabloadError):
    """A file is unreadable or has changed since it was opened, or its store keeps failing.

    Examples:
        >>> tl.scan_parquet("data/README.md")
        Traceback (most recent call last):
        tabload.errors.SourceError: ...
    """


class SourceNotFoundError(SourceError, FileNotFoundError):
    """A path matches no file.

    Examples:
        >>> tl.scan_parquet("data/*.parquay")
        Traceback (most recent call last):
        tabload.errors.SourceNotFoundError: ...
    """


class SchemaError(TabloadError):
    """A column is missing, or its type does not suit what was asked of it.

    Examples:
        >>> tl.from_dict({"age": [31]}).select("aeg")
        Traceback (most recent call last):
        tabload.errors.SchemaError: there is no column 'aeg'. The columns are 'age'.
    """


class StepError(TabloadError):
    """An expression or a `map_batches` function failed, or broke its contract.

    Examples:
        >>> tl.from_dict({"a": [300]}).select(pl.col("a").cast(pl.Int8))[:]
        Traceback (most recent call last):
        tabload.errors.StepError: an expression failed...
    """


class NullValueError(TabloadError):
    """A null would reach an integer or bool tensor, which cannot hold it.

    Examples:
        >>> tl.from_dict({"a": [1, None]})[:]
        Traceback (most recent call last):
        tabload.errors.NullValueError: column 'a' (int64) has nulls...
    """


class TooLargeError(TabloadError, MemoryError):
    """The work needs more memory than this process may use.

    Examples:
        >>> flights = tl.scan_parquet("data/flights")
        >>> len(flights.with_columns(pl.lit(None, pl.Array(pl.Float64, 10**8))).cache())
        Traceback (most recent call last):
        tabload.errors.TooLargeError: holding this table in memory needs about ...
    """


class CacheError(TabloadError):
    """A disk cache cannot be keyed, written or opened.

    Examples:
        >>> tl.open_cache("data")
        Traceback (most recent call last):
        tabload.errors.CacheError: ...
    """


class StateError(TabloadError, ValueError):
    """Saved state does not suit this loader, or ranks disagree about their data.

    Examples:
        >>> state = tl.DataLoader(tl.from_dict({"a": [1, 2]})).state_dict()
        >>> tl.DataLoader(tl.from_dict({"a": [1, 2, 3]})).load_state_dict(state)
        Traceback (most recent call last):
        tabload.errors.StateError: ...
    """


class WorkerError(TabloadError, RuntimeError):
    """A worker could not start, died or timed out.

    Examples:
        >>> import time
        >>> ds = tl.from_dict({"a": [1]})
        >>> list(tl.DataLoader(ds, timeout=0.01, transform=lambda batch: time.sleep(0.2)))
        Traceback (most recent call last):
        tabload.errors.WorkerError: ...
    """
