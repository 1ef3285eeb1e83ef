"""Orders of events that matter, each written out, on the simulation's cluster and clock."""

import asyncio
from asyncio import sleep

import pytest

from eg_proxies.sessions.record import State

from .scenarios import HOUR, SLEEPY, banners, opened, rows, scenario
from .virtual_time import now


def statuses(notebook):
    return [each.execution_state for each in notebook.messages if each.kind == "status"]


# A pod that will not die


@pytest.mark.parametrize(("trigger", "state"), [("eviction", "failed"), ("cull", "stopping"), ("delete", "stopping")])
@scenario()
async def test_a_stuck_pod_is_logged_listed_and_counted_until_it_goes(world, trigger, state):
    [gateway], (kernel, _, pod) = world.gateways, await opened(world, **SLEEPY | {"cull_idle_timeout": 60})
    pod.stalled_until = now() + 1000
    if trigger == "eviction":
        world.cluster.evict(pod)
    elif trigger == "delete":
        await world.delete(kernel)
    await sleep(600)
    [row] = rows(gateway)
    assert (row["state"], row["pod"], row["stuck"], gateway.gauge("eg_proxies_stuck_pods")) == (
        state,
        pod.name,
        True,
        1,
    )
    assert row["reason"].startswith(f"Pod {pod.name} is not confirmed gone after 30 s")
    assert sum(pod.name in line and "It is stuck" in line for line in world.log.lines) == 1
    await sleep(410)
    assert gateway.gauge("eg_proxies_stuck_pods") == 0
    assert [row["state"] for row in rows(gateway)] == {"eviction": ["running"], "cull": ["suspended"], "delete": []}[
        trigger
    ]


@scenario(persists=True)
async def test_the_next_gateway_carries_on_with_a_deletion_that_is_stuck(world):
    kernel, _, pod = await opened(world)
    pod.stalled_until = now() + 2000
    await world.delete(kernel)
    successor = world.replace(world.gateways[0])
    await sleep(600)
    assert [(row["pod"], row["stuck"]) for row in rows(successor)] == [(pod.name, True)]
    await sleep(1500)
    assert world.leftovers() == []


@pytest.mark.parametrize("running", [True, False])
@scenario()
async def test_nobody_is_told_of_a_restart_that_has_not_happened(world, running):
    kernel, notebook, pod = await opened(world, save_variables=False)
    cell = running and notebook.run("600")
    await sleep(1)
    pod.stalled_until = now() + 100
    world.cluster.evict(pod)
    await sleep(40)
    assert (kernel.shown_state, statuses(notebook)[-1]) == (State.FAILED, "idle")
    assert not cell or ["is being restarted" in text for text in cell.notices] == [True]
    await sleep(70)
    later = notebook.run()
    await sleep(5)
    assert (later.replies, "not confirmed gone" in later.notices[0], kernel.reason) == (
        ["ok" if running else "error"],
        True,
        "",
    )


# Idleness


@scenario()
async def test_the_warning_goes_with_a_cell_and_otherwise_turns_into_asleep_since(world):
    kernel, notebook, _ = await opened(world, **SLEEPY)
    await sleep(HOUR - 301)
    assert banners(notebook) == []
    await sleep(2)
    notebook.run()
    await sleep(HOUR - 1)
    assert kernel.shown_state is State.RUNNING
    await sleep(3)
    assert (kernel.shown_state, kernel.reason) == (State.SUSPENDED, "")
    cell = notebook.run()
    await sleep(5)
    first, removed, second, _, asleep, *_, last = banners(notebook)
    assert ("suspended in 5 min" in first, "suspended in 5 min" in second, "asleep since" in asleep) == (True,) * 3
    assert (removed, last, cell.replies, len(cell.notices)) == ("", "", ["ok"], 1)


@pytest.mark.parametrize(("cull_busy", "state"), [(False, State.RUNNING), (True, State.SUSPENDED)])
@scenario()
async def test_a_cell_that_prints_nothing_keeps_its_kernel_unless_cull_busy_is_on(world, cull_busy, state):
    kernel, notebook, _ = await opened(world, **SLEEPY | {"cull_idle_timeout": 60}, cull_busy=cull_busy)
    notebook.run("300")
    await sleep(200)
    assert kernel.shown_state is state


@scenario()
async def test_the_settings_of_the_latest_launch_hold(world):
    kernel, _, _ = await opened(world)
    settings, env = world.specs[kernel.options.kernel_id]
    world.specs[kernel.options.kernel_id] = settings.overridden({"max_age": 60, "idle_action": "suspend"}, "test"), env
    await world.restart(kernel)
    await sleep(70)
    assert kernel.shown_state is State.SUSPENDED


@scenario()
async def test_a_cell_that_the_kernel_ignores_does_not_keep_it(world):
    kernel, notebook, pod = await opened(world, **SLEEPY, save_variables=False)  # or it would ignore the save too
    receive = pod.kernel.receive
    pod.kernel.receive = lambda transport, request: request.is_cell or receive(transport, request)
    notebook.run()
    await sleep(HOUR + 10)
    assert kernel.shown_state is State.SUSPENDED


@pytest.mark.parametrize(
    ("settings", "code", "why"),
    [({}, "0", "no timeout"), (SLEEPY, "60", "a running cell"), ({"cull_idle_timeout": 5}, "0", "an open notebook")],
)
@scenario()
async def test_the_listing_says_why_a_kernel_is_not_culled(world, settings, code, why):
    _, notebook, _ = await opened(world, **settings)
    notebook.run(code)
    await sleep(10)
    assert [(row["kept_by"], row["time_left"]) for row in rows(world.gateways[0])] == [(why, None)]


@pytest.mark.parametrize("settings", [{"max_age": 120, "idle_action": "suspend"}, SLEEPY | {"cull_idle_timeout": 120}])
@scenario(persists=True)
async def test_a_revived_kernel_whose_pod_never_answers_is_culled(world, settings):
    kernel, _, pod = await opened(world, **settings, save_variables=False)
    await sleep(2)
    pod.kernel.receive = lambda *_: None
    revived = world.replace(world.gateways[0]).kernel(kernel.options.kernel_id)
    await sleep(125)
    assert revived.shown_state is State.SUSPENDED


@scenario()
async def test_a_silent_request_wakes_a_kernel_and_leaves_the_notice_for_a_person(world):
    kernel, notebook, pod = await opened(world)
    notebook.close()
    world.cluster.run_out_of_memory(pod)
    await sleep(5)
    notebook = world.open(world.gateways[0], kernel.options.kernel_id)
    silent = notebook.run(silent=True)
    await sleep(5)
    cell = notebook.run()
    await sleep(1)
    assert (silent.replies, silent.notices, cell.notices[0][:13]) == (["ok"], [], "Out of memory")


@scenario()
async def test_the_cell_after_exit_runs_at_once_in_a_fresh_pod(world):
    kernel, notebook, pod = await opened(world)
    for _ in range(7):  # which is no crash loop
        notebook.run("exit()")
        await sleep(0.01)
        cell = notebook.run()
        await sleep(3)
        assert (cell.replies, "asked to exit" in cell.notices[0]) == (["ok"], True)
    assert (pod.live, "restarting" in statuses(notebook), kernel.reason) == (False, False, "")


@scenario()
async def test_a_restart_during_a_delete_is_a_conflict(world):
    kernel, _, _ = await opened(world)
    before, _, after = await asyncio.gather(
        world.restart(kernel), world.delete(kernel), world.restart(kernel), return_exceptions=True
    )
    assert (before.status, after.status) == (409, 409)
