"""What `make test` leaves out to fit in CI's ten minutes, and `make test-all` runs."""

import os

import pytest
from hypothesis import settings

THOROUGH = bool(os.environ.get("TABLOAD_ALL_TESTS"))

#: For a further variant of what another test checks, or a check of the benchmarks themselves.
slow = pytest.mark.skipif(not THOROUGH, reason="left to `make test-all`")


def examples(count):
    """Settings for a property test that tries this many examples, or four times as many."""
    return settings(max_examples=4 * count if THOROUGH else count)
