"""Orders of events around a save, a restore and `%kernel`."""

from asyncio import sleep

import pytest

from eg_proxies.model.notice import Code
from eg_proxies.model.variables import Shortfall
from eg_proxies.sessions.record import State

from .scenarios import HOUR, SLEEPY, opened, rows, scenario
from .virtual_time import now

SAVING = SLEEPY | {"save_variables": True}


def running_pod(world, kernel):
    [pod] = world.cluster.live[kernel.options.kernel_id]
    return pod


@scenario()
async def test_a_kernel_keeps_its_pod_while_the_store_fails_and_sleeps_afterwards(world):
    [gateway], (kernel, notebook, pod) = world.gateways, await opened(world, **SAVING)
    gateway.save_store.failing_until = now() + 2 * HOUR
    asked = notebook.run("%kernel sleep")
    await sleep(2 * HOUR)
    assert (asked.replies, pod.live) == (["error"], True)
    await sleep(HOUR)
    assert (kernel.shown_state, pod.live) == (State.SUSPENDED, False)
    notebook.run()
    await sleep(10)
    assert running_pod(world, kernel).kernel.variables[:-1] == pod.kernel.variables


@scenario()
async def test_a_drain_waits_for_a_slow_save_only_within_the_grace_period(world):
    kernel, notebook, pod = await opened(world, **SAVING)
    pod.kernel.transfer_time = 200
    world.cluster.evict(pod)
    await sleep(130)
    cell = notebook.run()
    await sleep(10)
    assert (cell.replies, pod.live, world.saves) == (["error"], False, {})
    assert (cell.codes, kernel.record.variables.shortfall) == ([Code.STATE_LOST], Shortfall.TIME)


@scenario()
async def test_a_pod_that_is_evicted_while_it_restores_does_not_cost_the_save(world):
    [gateway], (kernel, notebook, first) = world.gateways, await opened(world, **SAVING)
    await sleep(HOUR + 60)
    gateway.save_store.stalled_until = now() + 20
    cell = notebook.run()
    await sleep(10)
    assert [row["state"] for row in rows(gateway)] == ["restoring"]
    world.cluster.evict(second := running_pod(world, kernel))
    await sleep(100)
    third = running_pod(world, kernel)
    assert (third is second, cell.pods, third.kernel.variables[:-1]) == (False, [third.name], first.kernel.variables)


@pytest.mark.parametrize("moment", ["saving", "restoring"])
@scenario(persists=True)
async def test_a_gateway_that_is_killed_meanwhile_loses_no_variables(world, moment):
    [gateway], (kernel, notebook, first) = world.gateways, await opened(world, **SAVING)
    kept = list(first.kernel.variables)
    if moment == "restoring":
        await sleep(HOUR + 60)
    gateway.save_store.stalled_until = now() + 60
    notebook.run("%kernel sleep" if moment == "saving" else "0")
    await sleep(10)
    assert [row["state"] for row in rows(gateway)] == [moment]
    successor = world.replace(gateway)
    await sleep(60)
    cell = world.open(successor, kernel.options.kernel_id).run()
    await sleep(900)
    assert (cell.replies, running_pod(world, kernel).kernel.variables[:-1], world.saves) == (["ok"], kept, {})


@scenario()
async def test_an_interrupt_calls_a_command_off_and_ends_the_cells_behind_it(world):
    kernel, notebook, pod = await opened(world, **SAVING)
    pod.kernel.transfer_time = 50
    cells = [notebook.run(code) for code in ("%kernel sleep", "0", "%kernel")]
    await sleep(5)
    await kernel.interrupt(None)
    await sleep(100)
    assert [cell.replies for cell in cells] == [["error"], ["aborted"], ["aborted"]]
    assert cells[0].notices == ["The command was interrupted, and nothing has changed."]
    assert (running_pod(world, kernel), world.saves) == (pod, {})


@scenario(replicas=2, persists=True)
async def test_a_loss_is_told_on_a_replica_that_did_not_look_until_after_the_next_sleep(world):
    kernel, notebook, _ = await opened(world, **SAVING)
    other = world.open(world.gateways[1], kernel.options.kernel_id)
    other.run()
    await sleep(1)
    notebook.run("%kernel sleep")
    await sleep(30)
    world.saves.clear()
    world.gateways[1].store.failing_until = now() + 60
    notebook.run()
    notebook.run("%kernel sleep")
    await sleep(100)
    cell = other.run()
    await sleep(10)
    assert cell.codes == [Code.STATE_LOST] and "no longer in its store" in cell.notices[0]


@pytest.mark.parametrize("fault", ["failing_until", "stalled_until"])
@scenario()
async def test_a_store_that_fails_at_a_wake_costs_the_cell_and_not_the_save(world, fault):
    [gateway], (kernel, notebook, first) = world.gateways, await opened(world, **SAVING)
    await sleep(HOUR + 60)
    setattr(gateway.save_store, fault, now() + 200)
    refused = notebook.run()
    await sleep(210)
    assert (refused.replies, refused.codes, len(world.saves)) == (["error"], [Code.START_FAILED], 1)
    notebook.run()
    await sleep(10)
    assert running_pod(world, kernel).kernel.variables[:-1] == first.kernel.variables


@scenario()
async def test_a_drain_does_not_wait_for_the_trial_of_a_command(world):
    kernel, notebook, pod = await opened(world, **SAVING)
    pod.kernel.transfer_time = 18
    shown = notebook.run("%kernel")
    await sleep(1)
    world.cluster.evict(pod)
    await sleep(100)
    assert "Run this command again" in shown.notices[0]
    assert running_pod(world, kernel).kernel.variables == pod.kernel.variables


@pytest.mark.parametrize("restarts", [False, True])
@scenario()
async def test_what_is_said_after_a_move_that_found_no_pod_is_true(world, restarts):
    kernel, notebook, _ = await opened(world, **SAVING)
    world.cluster.may_resize, world.cluster.full_until = False, now() + (20 if restarts else 700)
    move = notebook.run("%kernel memory 4Gi")
    await sleep(10)
    await (world.restart(kernel) if restarts else sleep(700))
    cells = [notebook.run("%kernel"), notebook.run()]
    await sleep(60)
    assert ("Its variables are saved" in move.notices[0]) != restarts
    assert "The limit is 1Gi," in cells[0].notices[0] and "limit of 4Gi" not in str(cells[1].notices)


@scenario()
async def test_a_failed_start_that_speaks_of_a_save_does_not_hide_an_earlier_loss(world):
    [gateway], (kernel, notebook, first) = world.gateways, await opened(world, **SAVING)
    other = world.open(gateway, kernel.options.kernel_id)
    other.run("exit()")
    await sleep(30)
    other.run()
    await sleep(HOUR + 60)
    world.cluster.refusing_until = now() + HOUR
    refused = notebook.run()
    await sleep(HOUR + 60)
    cell = notebook.run()
    await sleep(30)
    assert (first.live, refused.codes, "asked to exit" in refused.notices[0]) == (False, [Code.STATE_LOST], True)
    assert (cell.replies, cell.codes) == (["ok"], [Code.STATE_KEPT])
