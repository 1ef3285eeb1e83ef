from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from eg_proxies.model.tasks import UNEXPECTED

from .fake_api import FakeApi

# The same examples on every run, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def api():
    api = FakeApi()
    yield api
    api.close()


@pytest.fixture(autouse=True)
def fixed_jitter(monkeypatch):
    """Repeatable waits. Also, looptime 0.7 (the last for Python 3.10) spins on a fraction of a microsecond."""
    monkeypatch.setattr("tenacity.wait.random", SimpleNamespace(random=lambda: 0.5))


@pytest.fixture(autouse=True)
def no_unexpected_error(caplog, request):
    """An exception that the product swallows and logs fails the test that caused it."""
    yield
    expected = request.node.get_closest_marker("logs_unexpected_error")
    lines = [record.getMessage() for record in caplog.get_records("call")]
    assert [line for line in lines if UNEXPECTED in line and not (expected and expected.args[0] in line)] == []
