import asyncio

import pytest

from eg_proxies.kube.pod_cache import GONE_KEPT, PodCache

from ..builders import raw_pod, terminated


@pytest.fixture
def cache(api):
    return PodCache(api, "team", "k1", lambda: None)


def test_an_older_reply_does_not_undo_a_newer_event(cache):
    cache.observe(raw_pod(terminated(1), version=10))
    assert cache.observe(raw_pod(version=9)).main.exit_code == 1


def test_a_forgotten_version_lets_one_lower_version_in(cache):
    cache.observe(raw_pod(version=100))
    cache.forget_versions()
    assert cache.observe(raw_pod(terminated(1), version=10)).main.exit_code == 1
    assert cache.observe(raw_pod(version=9)).main.exit_code == 1


def test_forgetting_versions_reports_no_false_change_and_brings_no_pod_back(api):
    changes = []
    cache = PodCache(api, "team", "k1", lambda: changes.append(1))
    cache.observe(raw_pod())
    cache.observe(raw_pod(name="old"), deleted=True)
    cache.forget_versions()
    cache.observe(raw_pod())
    assert (cache.observe(raw_pod(name="old")).gone, len(changes)) == (True, 2)


def test_a_late_reply_does_not_bring_a_pod_back_even_after_many_executors(cache):
    cache.observe(raw_pod(), deleted=True)
    for index in range(50):
        cache.observe(raw_pod(name=f"executor-{index}", component="worker"), deleted=True)
    assert cache.observe(raw_pod(version=2)).gone
    assert len(cache.known()) == 1 + GONE_KEPT


@pytest.mark.looptime
async def test_a_pod_made_during_a_read_is_not_taken_for_gone(api, cache):
    cache.observe(raw_pod(name="old"))
    api.latency = 2
    asyncio.get_running_loop().call_later(1, cache.observe, raw_pod(name="new"))
    await cache.refresh()
    assert [pod.name for pod in cache.present()] == ["new"]


@pytest.mark.looptime
async def test_every_waiter_wakes_at_the_change_or_at_its_timeout(cache, looptime):
    asyncio.get_running_loop().call_later(2, cache.observe, raw_pod())

    async def woken_at(timeout):
        await cache.until(cache.present, timeout)
        return float(looptime)

    assert await asyncio.gather(*map(woken_at, (1, 10, 10))) == [1, 2, 2]
