import asyncio

import pytest

from eg_proxies.kube.deletion import GRACE, REREAD_EVERY, PodDeletion, confirmed
from eg_proxies.kube.pod import read_pod
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.kube.retries import persistently

from ..builders import RUNNING, raw_pod, terminated
from ..fake_api import DOWN

pytestmark = pytest.mark.looptime

HELD = ["example.com/hold"]


@pytest.fixture
def group(api):
    return PodCache(api, "team", "k1", lambda: None)


def at(seconds, action):
    asyncio.get_running_loop().call_later(seconds, action)


async def confirm(deletion):
    await asyncio.wait_for(persistently()(deletion.confirm), 60)


async def test_it_is_confirmed_the_moment_the_pod_goes(api, group, looptime):
    group.observe(api.put_pod())
    at(0.25, lambda: group.observe(api.remove_pod(), deleted=True))
    await confirm(PodDeletion(group))
    assert (api.graces, looptime) == ([GRACE], 0.25)


@pytest.mark.parametrize("finalizers", [[], HELD])
async def test_it_is_confirmed_the_moment_the_kubelet_reports_the_pod_stopped(api, group, looptime, finalizers):
    group.observe(api.put_pod(finalizers=finalizers))
    at(1, lambda: group.observe(api.put_pod(terminated(143), deleting=True, finalizers=finalizers)))
    await confirm(PodDeletion(group))
    assert (bool(api.objects), looptime) == (bool(finalizers), 1)


@pytest.mark.parametrize(
    "pod",
    [{}, {"finalizers": HELD}, {"phase": "Failed"}, {"state": terminated(137), "sidecar": RUNNING}],
)
async def test_a_pod_that_may_still_run_is_never_confirmed_or_forced(api, group, pod):
    group.observe(api.put_pod(**pod))
    deletion = PodDeletion(group)
    with pytest.raises(asyncio.TimeoutError):
        await confirm(deletion)
    assert (api.graces, [pod.name for pod in deletion.remaining()]) == ([GRACE], ["jo-1"])
    assert len(api.calls) <= 1 + 60 / REREAD_EVERY


@pytest.mark.parametrize("finalizers", [[], HELD])
async def test_force_gives_up_on_the_kubelet(api, group, finalizers):
    group.observe(api.put_pod(finalizers=finalizers))
    deletion = PodDeletion(group)
    await deletion.request()
    await deletion.force()
    assert (api.graces, deletion.remaining()) == ([GRACE, 0], [])


async def test_a_silent_watch_only_delays_it(api, group, looptime):
    group.observe(api.put_pod())
    at(1, api.remove_pod)
    await confirm(PodDeletion(group))
    assert looptime == REREAD_EVERY


async def test_a_pod_that_is_already_gone_counts_at_the_first_attempt(group, looptime):
    group.observe(raw_pod())
    await PodDeletion(group).confirm()
    assert (group.present(), looptime) == ([], 0)


async def test_another_pod_of_the_same_name_is_left_alone(api, group):
    group.observe(raw_pod())
    namesake = raw_pod(kernel_id="k2")
    namesake["metadata"]["uid"] = "another"
    api.put("/api/v1/namespaces/team/pods/jo-1", namesake)
    await confirm(PodDeletion(group))
    assert (len(api.objects), api.graces) == (1, [])


async def test_an_executor_that_the_watch_has_not_reported_is_waited_for(api, group, looptime):
    group.observe(api.put_pod(terminated(0), phase="Succeeded"))
    api.put_pod(name="executor", component="worker")
    at(2, lambda: group.observe(api.remove_pod("executor"), deleted=True))
    await confirm(PodDeletion(group))
    assert (api.graces, looptime) == ([0, GRACE], 2)


async def test_only_the_doomed_go(api, group):
    group.observe(api.put_pod(terminated(0), phase="Succeeded"))
    api.put_pod(name="successor")
    await confirm(PodDeletion(group, lambda pod: pod.name == "jo-1"))
    assert [(pod.name, pod.deleting) for pod in group.present()] == [("successor", False)]


async def test_the_reply_to_a_delete_that_lost_a_race_has_no_version(api, group, looptime, monkeypatch):
    group.observe(api.put_pod())
    reply = raw_pod(deleting=True)
    del reply["metadata"]["resourceVersion"]
    monkeypatch.setattr(api, "_delete", lambda *_: reply)
    at(1, lambda: group.observe(api.remove_pod(), deleted=True))
    await confirm(PodDeletion(group))
    assert (group.present(), looptime) == ([], 1)


async def test_it_carries_on_through_an_outage_and_lost_replies(api, group, looptime):
    group.observe(api.put_pod())
    api.refuse = lambda method, where: DOWN if looptime < 20 else None
    api.lost_replies = 2
    at(40, lambda: group.observe(api.remove_pod(), deleted=True))
    await confirm(PodDeletion(group))
    assert (api.graces, looptime) == ([GRACE] * 3, 40)


@pytest.mark.parametrize("phase", ["Running", "Failed"])
def test_a_finalizer_does_not_hold_up_a_pod_that_kubernetes_gave_up_with_its_node(phase):
    raw = raw_pod(deleting=True, finalizers=HELD, phase=phase)
    raw["metadata"]["deletionGracePeriodSeconds"] = 0
    assert confirmed(read_pod(raw)) == (phase == "Failed")
