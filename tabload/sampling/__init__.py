"""Which rows, in which order, for which rank: pure functions with no I/O.

Saved state counts on these orders, so for a given seed they never change.
"""
