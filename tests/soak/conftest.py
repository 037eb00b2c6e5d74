"""Long runs against real servers, outside the default run: `pytest tests/soak -s`, which also shows their figures."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--soak-scale", type=float, default=1, help="multiplies the requests and cycles of each soak test")


@pytest.fixture
def scaled(request):
    return lambda count: max(2, round(count * request.config.getoption("--soak-scale")))
