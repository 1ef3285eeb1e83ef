import asyncio

import pytest

from eg_proxies.kube.pod_cache import GONE_KEPT, PodCache

from ..builders import raw_pod, terminated


@pytest.fixture
def group(api):
    return PodCache(api, "team", "k1", lambda: None)


def test_an_older_reply_does_not_undo_a_newer_event(group):
    group.observe(raw_pod(terminated(1), version=10))
    assert group.observe(raw_pod(version=9)).main.exit_code == 1


def test_a_late_reply_does_not_bring_a_pod_back_even_after_many_executors(group):
    group.observe(raw_pod(), deleted=True)
    for index in range(50):
        group.observe(raw_pod(name=f"executor-{index}", component="worker"), deleted=True)
    assert group.observe(raw_pod(version=2)).gone
    assert len(group.known()) == 1 + GONE_KEPT


@pytest.mark.looptime
async def test_a_pod_made_during_a_read_is_not_taken_for_gone(api, group):
    group.observe(raw_pod(name="old"))
    api.latency = 2
    asyncio.get_running_loop().call_later(1, group.observe, raw_pod(name="new"))
    await group.refresh()
    assert [pod.name for pod in group.present()] == ["new"]


@pytest.mark.looptime
async def test_every_waiter_wakes_at_the_change_or_at_its_timeout(group, looptime):
    asyncio.get_running_loop().call_later(2, group.observe, raw_pod())

    async def woken_at(timeout):
        await group.until(group.present, timeout)
        return float(looptime)

    assert await asyncio.gather(*map(woken_at, (1, 10, 10))) == [1, 2, 2]
