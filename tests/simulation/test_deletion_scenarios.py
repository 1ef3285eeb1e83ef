"""Pods that have to go at an awkward moment, or that will not."""

from asyncio import sleep

from eg_proxies.kube.api import ApiError
from eg_proxies.sessions.record import State

from .scenarios import HOUR, SLEEPY, opened, rows, scenario
from .virtual_time import now


@scenario()
async def test_a_pod_that_is_evicted_while_it_restores_does_not_sit_out_its_grace_period(world):
    [gateway], (kernel, notebook, _) = world.gateways, await opened(world, **SLEEPY, save_variables=True)
    await sleep(HOUR + 60)
    gateway.save_store.stalled_until = now() + 15
    cell = notebook.run()
    await sleep(10)
    assert [row["state"] for row in rows(gateway)] == ["restoring"]
    [evicted] = world.cluster.live[kernel.options.kernel_id]
    world.cluster.evict(evicted)
    await sleep(0.5)
    assert not evicted.live
    await sleep(10)
    assert cell.replies == ["ok"]


@scenario()
async def test_a_stray_pod_that_cannot_be_deleted_is_reported_once_and_holds_nothing_up(world):
    cluster, (kernel, notebook, pod) = world.cluster, await opened(world, cull_idle_timeout=HOUR, cull_connected=True)
    where, own, handle, asked = f"{pod.where}-stray", cluster.objects[pod.where], cluster.handle, []

    def refuse(caller, method, target, *rest):
        if (method, target) == ("DELETE", where):
            asked.append(now())
            raise ApiError(403, "a webhook protects it")
        return handle(caller, method, target, *rest)

    cluster.handle = refuse
    cluster.put(where, own | {"metadata": own["metadata"] | {"name": f"{pod.name}-stray", "uid": "stray"}})
    await sleep(60)
    command, cell = notebook.run("%kernel"), notebook.run()
    await sleep(10)
    assert (command.replies, cell.replies, kernel.shown_state) == (["ok"], ["ok"], State.RUNNING)
    assert "a webhook protects it" in kernel.reason
    assert sum("a webhook protects it" in line for line in world.log.lines) == 1
    assert 1 < len(asked) < 50

    await sleep(HOUR + 60)
    assert not pod.live
    cluster.handle = handle
    await sleep(10)
    assert (where in cluster.objects, kernel.cleaner.stuck_reason) == (False, "")
