import dask
import pytest


@pytest.fixture(autouse=True)
def three_threads():
    """The same number of blocks of ratings on every machine."""
    with dask.config.set(num_workers=3):
        yield
