"""Pods that have to go at an awkward moment, or that will not."""

from asyncio import sleep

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
