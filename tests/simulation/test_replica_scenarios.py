"""Orders of events between replicas and the session store, each written out."""

import asyncio
from asyncio import sleep
from dataclasses import replace

import pytest

from eg_proxies.kube.lock import Holder
from eg_proxies.kube.paths import path
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.sessions.lock import NoLock
from eg_proxies.sessions.record import State
from eg_proxies.sessions.sync import READ_EVERY

from .scenarios import HOUR, SLEEPY, opened, scenario
from .virtual_time import now
from .world import SHARED, run


@scenario(persists=True)
async def test_a_store_that_stalls_holds_up_no_cell(world):
    kernel, notebook, _ = await opened(world)
    restart = asyncio.ensure_future(world.restart(kernel))
    await sleep(0.2)
    world.gateways[0].store.stalled_until = now() + 60
    cell = notebook.run()
    await sleep(8)
    assert (cell.replies, restart.done()) == (["ok"], True)
    await sleep(60)
    assert world.sessions[kernel.options.kernel_id].record.pod_name == cell.pods[0]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("atomic", [True, False])
def test_a_restart_with_no_deletion_timeout_keeps_its_lock_however_long_it_waits(atomic, seed):
    async def story(world):
        world.cluster.is_quick = True
        kernel, _, pod = await opened(world, deletion_timeout="never")
        other = world.open(world.gateways[1], kernel.options.kernel_id)
        pod.stalled_until = now() + 3000
        await world.restart(kernel)
        await sleep(5)
        cell = other.run()
        await sleep(5)
        assert (cell.replies, cell.notices, len(world.cluster.pods)) == (["ok"], [], 2)

    run(story, seed, replicas=2, persists=True, atomic=atomic)


@scenario(replicas=2, persists=True)
async def test_a_replica_whose_lock_ran_out_neither_launches_nor_undoes_what_the_other_did(world):
    first, second = world.gateways
    kernel, notebook, _ = await opened(world, deletion_timeout="never")
    other = world.open(second, kernel.options.kernel_id)
    restart = asyncio.ensure_future(world.restart(kernel))
    while kernel.record.state is not State.STOPPING:  # noqa: ASYNC110
        await sleep(0.001)
    first.network.cut_until = first.store.failing_until = first.calm_since = now() + 600
    await sleep(500)
    other.run()  # which hears of the loss, since the restart was never stored
    await sleep(100)
    theirs = other.run()
    await sleep(100)
    notebook.run()
    await sleep(5)
    ours = notebook.run()
    await sleep(5)
    assert isinstance(restart.exception(), Refusal)
    assert (theirs.replies, ours.replies, ours.pods, len(world.cluster.pods)) == (["ok"], ["ok"], theirs.pods, 2)


@scenario(replicas=2, persists=True)
async def test_a_killed_replicas_notebook_stops_counting(world):
    kernel, notebook, _ = await opened(world, cull_idle_timeout=30, idle_action="suspend")
    world.open(world.gateways[1], kernel.options.kernel_id)
    notebook.close()
    await sleep(600)
    assert (kernel.shown_state, kernel.connections) == (State.RUNNING, 1)
    world.replace(world.gateways[1])
    await sleep(80)
    assert kernel.shown_state is State.SUSPENDED


@pytest.mark.parametrize("by_release", [False, True])
@scenario(persists=True)
async def test_a_sleeping_kernel_that_nobody_asks_for_is_forgotten_after_its_gateway_died(world, by_release):
    kernel, _, _ = await opened(world, **SLEEPY, suspend_timeout=HOUR)
    await sleep(HOUR + 10)
    world.replace(world.gateways[0])
    if by_release:  # which stores no deadline
        world.sessions[kernel.options.kernel_id] = replace(world.sessions[kernel.options.kernel_id], forget_at=None)
    await sleep(30 * 24 * HOUR * by_release + HOUR + 400)
    assert (world.leftovers(), world.history[-1].event) == ([], "forget")
    assert path("namespaces", name=SHARED) in world.cluster.objects


@scenario(replicas=2, persists=True)
async def test_a_cell_waits_for_another_replicas_slow_wake(world):
    kernel, notebook, _ = await opened(world, **SLEEPY, deletion_timeout=10)
    other = world.open(world.gateways[1], kernel.options.kernel_id)
    await sleep(HOUR + 60)
    world.cluster.quick_start = 20
    first = notebook.run()
    await sleep(1)
    second = other.run()
    await sleep(40)
    assert (first.replies, second.replies, second.pods) == (["ok"], ["ok"], first.pods)


@pytest.mark.parametrize("seed", range(12))
def test_a_restart_that_the_store_was_too_long_down_to_take_keeps_its_pod(seed):
    async def story(world):
        world.cluster.is_quick = True
        kernel, _, _ = await opened(world)
        other = world.gateways[1].kernel(kernel.options.kernel_id)
        await sleep(2)
        restart = asyncio.ensure_future(world.restart(kernel))
        while kernel.record.state is not State.STARTING:  # noqa: ASYNC110
            await sleep(0.001)
        await sleep(0.3)
        for gateway in world.gateways:
            gateway.store.failing_until = now() + 200 + seed * 0.37
        await restart
        await sleep(260)
        assert (kernel.shown_state, other.shown_state, len(world.cluster.pods)) == (State.RUNNING, State.RUNNING, 2)

    run(story, seed, replicas=2, persists=True)


@scenario(persists=True)
async def test_a_long_outage_piles_up_no_tasks(world):
    await opened(world, **SLEEPY | {"cull_idle_timeout": 60})
    world.gateways[0].network.cut_until = world.gateways[0].calm_since = now() + 2 * HOUR
    await sleep(HOUR)
    assert len(asyncio.all_tasks()) < 20


@scenario(persists=True)
async def test_a_bug_on_the_way_to_a_deletion_does_not_stop_it(world):
    kernel, notebook, _ = await opened(world)
    notebook.close()
    kernel.session.read = None
    await world.delete(kernel)
    await sleep(60)
    assert ("TypeError" in world.violations.pop(), world.leftovers()) == (True, [])


async def start_namesake(world, gateway, kernel):
    settings, env = world.specs[kernel.options.kernel_id]
    world.specs[kernel.options.kernel_id] = settings, env | {"KERNEL_ID": kernel.options.kernel_id}
    with pytest.raises(Refusal, match="is in use") as refused:
        await gateway.start(kernel.options.kernel_id)
    assert refused.value.status == 409
    await sleep(60)


@scenario(replicas=2)
async def test_a_start_that_is_refused_a_taken_id_after_an_outage_leaves_that_kernels_pod(world):
    kernel, _, pod = await opened(world)
    world.gateways[1].network.cut_until = now() + 1
    await start_namesake(world, world.gateways[1], kernel)
    assert (pod.live, len(world.cluster.pods)) == (True, 1)


@scenario(replicas=2, persists=True)
async def test_the_id_of_a_kernel_that_sleeps_on_another_replica_is_taken(world):
    kernel, notebook, _ = await opened(world, **SLEEPY)
    await sleep(HOUR + 10)
    await start_namesake(world, world.gateways[1], kernel)
    cell = notebook.run()
    await sleep(5)
    assert (cell.replies, len(world.cluster.pods)) == (["ok"], 2)


@scenario(replicas=2, persists=True, atomic=False, configmaps=False)
async def test_replicas_that_could_have_no_lock_start_no_kernel_until_they_get_the_right(world):
    world.specs["refused"] = world.settings(), {"KERNEL_USERNAME": "ada"}
    for gateway in world.gateways:
        with pytest.raises(NoLock):
            await gateway.start("refused")
    assert (world.cluster.pods, world.sessions) == ({}, {})
    world.cluster.forbids_configmaps = False
    assert await world.start(world.gateways[1])


@scenario(persists=True, atomic=False)
async def test_a_replica_that_has_no_lock_keeps_the_kernels_that_it_finds_and_can_delete_them(world):
    kernel, _, pod = await opened(world)
    await sleep(5)
    world.cluster.forbids_configmaps = True
    notebook = world.open(world.replace(world.gateways[0]), kernel.options.kernel_id)
    with pytest.raises(NoLock):
        await world.restart(notebook.kernel)
    cell = notebook.run()
    await sleep(15)
    assert (cell.replies, cell.pods) == (["ok"], [pod.name])
    await world.delete(notebook.kernel)
    await sleep(60)
    assert (pod.live, world.sessions) == (False, {})


@scenario(persists=True, atomic=False, configmaps=False, standalone=True)
async def test_a_standalone_gateway_needs_neither_kind_of_lock(world):
    kernel, notebook, pod = await opened(world)
    await world.restart(kernel)
    cell = notebook.run()
    await sleep(5)
    assert (cell.replies, pod.live) == (["ok"], False)


@scenario(persists=True, atomic=False)
async def test_an_api_server_that_is_down_at_start_up_is_no_lack_of_rights(world):
    [gateway] = world.gateways
    gateway.network.cut_until = gateway.calm_since = now() + 100
    world.specs["early"] = world.settings(), {"KERNEL_USERNAME": "ada"}
    with pytest.raises(Refusal) as refused:
        await gateway.start("early")
    assert (type(refused.value), refused.value.reason) == (Refusal, Failure.SESSION)
    await sleep(200)
    kernel, _, _ = await opened(world)
    await world.restart(kernel)
    await sleep(5)
    assert "ConfigMap" in [item["kind"] for item in world.cluster.deletions]


@scenario(replicas=2, persists=True, atomic=False)
async def test_a_slow_write_of_usage_does_not_undo_another_replicas_restart(world):
    first, second = world.gateways
    kernel, _, pod = await opened(world)
    await sleep(5)
    first.store.delays, second.store.delays = [0.002], [5]
    world.open(second, kernel.options.kernel_id)
    await sleep(0.5)
    await world.restart(kernel)
    await sleep(20)
    assert world.sessions[kernel.options.kernel_id].record.pod_name == kernel.record.pod_name != pod.name


@scenario(replicas=2, persists=True, atomic=False)
async def test_a_renewed_config_map_keeps_out_the_other_replica_and_its_sweep(world):
    kernel, notebook, _ = await opened(world, **SLEEPY, wake_timeout=HOUR)
    other = world.open(world.gateways[1], kernel.options.kernel_id)
    await sleep(HOUR + 60)
    world.cluster.quick_start = 900
    first = notebook.run()
    await sleep(1)
    second = other.run()
    await sleep(1000)
    assert (first.replies, second.replies, second.pods, len(world.cluster.pods)) == (["ok"], ["ok"], first.pods, 2)


@pytest.mark.parametrize("standalone", [True, False])
@pytest.mark.parametrize("atomic", [True, False])
def test_sleeping_and_quiet_kernels_cost_the_store_nothing(atomic, standalone):
    async def story(world):
        world.cluster.is_quick = True
        [gateway] = world.gateways
        for timeout in [10, "never"] * 4:
            await world.start(gateway, SHARED, **SLEEPY | {"cull_idle_timeout": timeout})
        await sleep(120)
        before = gateway.store.calls
        await sleep(HOUR)
        sweeps, polls = HOUR // 60, 0 if standalone else HOUR // READ_EVERY
        assert gateway.store.calls - before <= sweeps + polls + 2

    run(story, persists=True, atomic=atomic, standalone=standalone)


@scenario(replicas=2, persists=True)
async def test_the_poll_finds_that_another_replica_has_deleted_a_sleeping_kernel(world):
    kernel, notebook, _ = await opened(world, **SLEEPY)
    notebook.close()
    other = world.gateways[1].kernel(kernel.options.kernel_id)
    await sleep(2 * HOUR)
    await world.delete(kernel)
    await sleep(READ_EVERY + 1)
    assert other.ending


@pytest.mark.parametrize("atomic", [True, False])
def test_a_session_that_still_holds_the_lock_of_a_gateway_that_is_gone_opens(atomic):
    async def story(world):
        world.cluster.is_quick = True
        kernel, _, pod = await opened(world)
        kernel_id, gateway = kernel.options.kernel_id, world.replace(world.gateways[0])
        lock = Holder("token", "elsewhere", "gateway/gone/uid", now() + HOUR)
        world.sessions[kernel_id] = replace(world.sessions[kernel_id], lock=lock)
        await world.restart(gateway.kernel(kernel_id))
        assert not pod.live

    run(story, persists=True, atomic=atomic)
