import gc
import signal

import pytest
from effort import THOROUGH
from hypothesis import HealthCheck, settings

settings.register_profile(
    "tabload",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=160 if THOROUGH else 40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("tabload")

# A shell starts a background job with Ctrl-C ignored, and programs that tests start inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hide the imported libraries from the collector, which would walk them again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()
