"""The errors that tabload raises about data, caches, state and workers."""


class TabloadError(Exception):
    """The base of every error below."""


class SourceError(TabloadError):
    """A file cannot be read, or is not what it was when it was opened."""


class SourceNotFoundError(SourceError, FileNotFoundError):
    """A path matches no file."""


class SchemaError(TabloadError):
    """A column is missing, or its type does not suit what was asked of it."""


class StepError(TabloadError):
    """An expression or a `map_batches` function failed, or broke its contract."""


class NullValueError(TabloadError):
    """A null would reach a tensor that cannot hold it."""


class TooLargeError(TabloadError, MemoryError):
    """The work needs more memory than this process may use."""


class CacheError(TabloadError):
    """A disk cache cannot be keyed, written or opened."""


class StateError(TabloadError, ValueError):
    """Saved state does not suit this loader, or ranks disagree about their data."""


class WorkerError(TabloadError, RuntimeError):
    """A worker could not start, died or timed out."""
