"""Rows laid out for gathering, in memory or mapped from disk."""
