import pytest
from loopback import serving


@pytest.fixture
def server(tmp_path):
    """Serves `tmp_path`, whose folders are its buckets."""
    with serving(tmp_path) as server:
        yield server
