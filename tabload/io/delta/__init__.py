"""Delta tables. deltalake reads the log, and tabload reads the files that it names."""

from tabload.io.delta.opening import open_delta

__all__ = ["open_delta"]
