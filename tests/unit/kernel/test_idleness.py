import pytest

from eg_proxies.kernel.idleness import RECONNECT_ALLOWANCE, Deadline, Usage, next_deadline

from ..builders import settings as settings_of


def deadline(timeout=3600, *, busy=False, alone_since=0, **settings):
    """Of a kernel that started at 0 and last worked at 100."""
    return next_deadline(Usage(0, 100, busy, alone_since), timeout, settings_of(**settings))


@pytest.mark.parametrize(
    ("kernel", "at"),
    [
        ({}, 3700),
        ({"alone_since": 2000}, 3700),
        ({"alone_since": 9000}, 9000 + RECONNECT_ALLOWANCE),
        ({"alone_since": None, "cull_connected": True}, 3700),
        ({"busy": True, "cull_busy": True}, 3700),
        ({"max_age": "2h"}, 3700),
    ],
)
def test_an_idle_kernel_is_culled(kernel, at):
    assert deadline(**kernel) == Deadline(at, at - 300, 3600, by_age=False)


@pytest.mark.parametrize(
    "kernel",
    [
        {"timeout": 0},
        {"timeout": None},
        {"alone_since": None},
        {"busy": True},
        {"busy": True, "cull_connected": True},
        {"busy": True, "cull_busy": True, "alone_since": None},
    ],
)
def test_a_kernel_that_is_exempt_goes_only_by_age(kernel):
    assert deadline(**kernel) is None
    assert deadline(**kernel, max_age="1d") == Deadline(86400, 86100, 86400, by_age=True)


def test_age_counts_from_the_start_and_wins_when_it_is_sooner():
    assert deadline(max_age="1h") == Deadline(3600, 3300, 3600, by_age=True)


def test_the_warning_comes_at_most_half_the_timeout_before():
    assert deadline(60).warn_at == 130
    assert deadline(cull_warning="off").warn_at is None
