import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    # pytest-benchmark times nothing under the project's default --dist, even if there are no workers.
    if not config.getoption("numprocesses"):
        config.option.dist = "no"
