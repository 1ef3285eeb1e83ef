from eg_proxies.kube.api import LATENCY_KEPT, Timeouts
from eg_proxies.kube.paths import path

POD, LOCK = path("pods", "team", "jo-1"), path("configmaps", "team", "lock")


def test_each_retry_waits_longer_up_to_the_api_servers_own_limit():
    timeouts, waits = Timeouts(lambda: 0), []
    for _ in range(5):
        waits.append(timeouts.of("DELETE", POD))
        timeouts.expired("DELETE", POD, waits[-1])
    assert waits == [4, 12, 36, 60, 60]
    timeouts.answered("DELETE", POD, 0.01)
    assert timeouts.of("DELETE", POD) == 4


def test_quick_replies_to_other_calls_do_not_shorten_it():
    timeouts = Timeouts(lambda: 0)
    timeouts.expired("DELETE", POD, 4)
    timeouts.expired("GET", path("pods"), 4)
    for method, where in [("DELETE", LOCK), ("GET", POD), ("GET", path("rolebindings", "pods")), ("GET", "/version")]:
        timeouts.answered(method, where, 0.01)
    assert timeouts.of("DELETE", path("pods", "other", "jo-2")) == timeouts.of("GET", path("pods", "team")) == 12


def test_a_slow_reply_lengthens_every_timeout_for_a_while():
    now = [0]
    timeouts = Timeouts(lambda: now[0])
    timeouts.answered("GET", POD, 10)
    timeouts.answered("GET", POD, 0.01)
    assert timeouts.of("DELETE", LOCK) == 20
    now[0] = LATENCY_KEPT
    assert timeouts.of("DELETE", LOCK) == 4
