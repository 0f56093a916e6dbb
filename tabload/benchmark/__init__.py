"""Comparing per-item loading with tabload, on the user's own data."""

from tabload.benchmark.comparison import bench

__all__ = ["bench"]
