"""A restart keeps the files, whatever else happens meanwhile."""

import asyncio
from asyncio import sleep
from contextlib import AsyncExitStack

import pytest

from eg_proxies.kernel.restarter import ANSWER_AFTER, RETRY_TIME, SECOND_PRESS
from eg_proxies.model.errors import Refusal
from eg_proxies.model.notice import Code
from eg_proxies.saves.kernel_saves import SMALL_SAVE
from eg_proxies.sessions.record import State

from .fake_kernel import FakeKernel
from .fake_saves import Value
from .scenarios import HOUR, SLEEPY, banners, opened, scenario
from .virtual_time import later, now

MB = 10**6
FILES = {"rows.csv": 1000, "model.bin": 5 * MB}
REPLICAS = {"replicas": 2, "persists": True}
SLOW = MB // 2  # bytes a second, so that the files take ten seconds each way


async def with_files(world, **settings):
    kernel, notebook, pod = await opened(world, **settings)
    pod.kernel.files = dict(FILES)
    await sleep(1)
    return kernel, notebook, pod


async def ran(notebook, code="0"):
    cell = notebook.run(code)
    for _ in range(3000):
        await sleep(0.2)
        if cell.replies:
            return cell
    raise AssertionError(f"the cell got no reply: {cell.notices}")


async def state_after(notebook):
    """Whether a cell finds earlier variables, and which files. It must run at the first try."""
    cell = await ran(notebook)
    assert cell.replies == ["ok"], cell.notices
    kernel = notebook.world.cluster.pods[cell.pods[0]].kernel
    return len(kernel.variables) > 1, kernel.files, cell.codes


@scenario()
async def test_with_no_file_a_restart_asks_no_store_and_waits_for_no_other_save(world):
    kernel, notebook, _ = await opened(world)
    world.gateways[0].save_store.stalled_until = now() + HOUR
    began = now()
    await world.restart(kernel)
    assert (now() - began < 2, await state_after(notebook), world.counts["put"]) == (True, (False, {}, []), 0)


@scenario()
async def test_large_files_hold_the_next_cell_under_their_progress_and_not_the_request(world):
    kernel, notebook, _ = await with_files(world, on_state_loss="fail")
    world.save_bandwidth, began = SLOW, now()
    await world.restart(kernel)
    assert now() - began == pytest.approx(ANSWER_AFTER, abs=0.1)
    dropped = notebook.run()
    await world.restart(kernel)  # it joins the first
    assert (await state_after(notebook))[:2] == (False, FILES)
    assert (dropped.replies, len(world.pods_of(kernel.options.kernel_id)), world.saves) == (["aborted"], 2, {})
    shown = {text.partition(":")[0] for text in banners(notebook) if " of 5 MB" in text}
    assert shown == {"Saving files", "Restoring files"}


@scenario()
async def test_only_large_files_wait_for_a_place_among_the_saves(world):
    (small, first, _), (large, second, pod) = await with_files(world), await with_files(world)
    pod.kernel.files["large"] = SMALL_SAVE
    queue = world.gateways[0].save_stores.queue
    queue.places = large.settings.gateway.max_concurrent_saves
    async with AsyncExitStack() as others:
        for user in range(queue.places):
            await others.enter_async_context(queue.turn(str(user), is_drain=False))
        await asyncio.gather(world.restart(small), world.restart(large))
        assert (await state_after(first), pod.live) == ((False, FILES, []), True)
    assert (await state_after(second))[:2] == (False, FILES | {"large": SMALL_SAVE})


@scenario(**REPLICAS)
async def test_a_store_that_fails_refuses_once_on_any_replica_and_the_refusal_lapses(world):
    kernel, notebook, pod = await with_files(world)
    for gateway in world.gateways:
        gateway.save_store.failing_until = now() + HOUR
    for _ in range(2):
        with pytest.raises(Refusal, match=r"refused.*store for saved variables failed.*Restart again before"):
            await world.restart(kernel)
        await sleep(SECOND_PRESS + 1)
    assert "Restart the kernel to try again" in (await ran(notebook)).notices[0]
    assert await state_after(notebook) == (True, FILES, [])

    with pytest.raises(Refusal):
        await world.restart(kernel)
    await sleep(2)
    await world.restart(world.gateways[1].kernel(kernel.options.kernel_id))
    await sleep(5)
    assert (await state_after(notebook), pod.live) == ((False, {}, [Code.FILES_LOST]), False)


@scenario()
async def test_a_page_that_may_be_jupyterlab_hears_a_refusal_from_its_next_cell_and_not_from_the_request(world):
    kernel, notebook, pod = await with_files(world, max_save_size="1Mi")
    world.open(world.gateways[0], kernel.options.kernel_id)
    for _ in range(2):
        await world.restart(kernel)
        await sleep(5)
    assert ((await ran(notebook)).codes, pod.live) == ([Code.RESTART_REFUSED], True)
    await world.restart(kernel)
    assert await state_after(notebook) == (False, {"rows.csv": 1000}, [Code.FILES_LOST])


@pytest.mark.parametrize("is_waiting", [True, False])
@scenario()
async def test_cells_that_were_meant_for_a_new_kernel_get_a_refusal_that_comes_late(world, is_waiting):
    kernel, notebook, pod = await with_files(world)
    world.gateways[0].save_store.stalled_until = now() + HOUR
    await world.restart(kernel)
    if not is_waiting:
        await sleep(200)
        await world.restart(kernel)  # nobody has heard of the refusal, so this is a first press too
        await sleep(200)
    first, second = notebook.run(), notebook.run()
    await sleep(200)
    assert (first.replies, first.codes, second.replies) == (["error"], [Code.RESTART_REFUSED], ["aborted"])
    assert (first.pods, second.pods, pod.live, pod.kernel.pauses) == ([], [], True, 0)

    began = now()
    await world.restart(kernel)
    assert (await state_after(notebook), now() - began < RETRY_TIME + 5) == ((False, {}, [Code.FILES_LOST]), True)


@pytest.mark.parametrize("is_killed", [True, False])
@pytest.mark.parametrize("after", [0.1, 5.9, 6.1, 6.3, 6.6, 7.5, 12, 17.2])
@scenario(persists=True)
async def test_a_restart_that_was_answered_is_finished_by_the_next_gateway(world, after, is_killed):
    kernel, notebook, _ = await with_files(world)
    world.save_bandwidth = SLOW
    await world.restart(kernel)
    await sleep(after)
    if is_killed:
        notebook.reconnect(world.replace(world.gateways[0]))
    else:
        await world.roll(world.gateways[0])
    await sleep(300)
    assert (await state_after(notebook))[:2] == (False, FILES)


@pytest.mark.parametrize("after", [0.02, 0.07, 0.1, 0.13, 0.16, 0.2, 0.3, 0.6, 1])
@scenario(persists=True)
async def test_a_gateway_that_is_killed_before_it_answers_costs_no_file(world, after):
    kernel, notebook, _ = await with_files(world)
    world.gateways[0].tasks.spawn(world.restart(kernel))
    await sleep(after)
    notebook.reconnect(world.replace(world.gateways[0]))
    await sleep(300)
    assert (await state_after(notebook))[1] == FILES


@scenario(**REPLICAS)
async def test_another_replica_holds_its_cells_and_joins_the_restart(world):
    kernel, _, _ = await with_files(world)
    other = world.open(world.gateways[1], kernel.options.kernel_id)
    world.save_bandwidth = SLOW
    await world.restart(kernel)
    await world.restart(other.kernel)
    assert (await state_after(other))[:2] == (False, FILES)
    assert len(world.pods_of(kernel.options.kernel_id)) == 2


@scenario()
async def test_the_files_outlast_a_launch_that_fails(world):
    kernel, notebook, _ = await with_files(world)
    world.cluster.refusing_until = now() + 60
    for _ in range(2):
        with pytest.raises(Refusal):
            await world.restart(kernel)
    assert "Your files are still saved" in (await ran(notebook)).notices[0]
    await sleep(60)
    assert (await state_after(notebook))[:2] == (False, FILES)


@pytest.mark.parametrize("hangs", [True, False])
@pytest.mark.parametrize("drain_after", [-3, -0.01, 0.01, 5])
@scenario(persists=True)
async def test_a_restart_of_a_pod_that_is_drained_keeps_its_files(world, drain_after, hangs):
    kernel, notebook, pod = await with_files(world)
    world.save_bandwidth, pod.kernel.hangs = SLOW, hangs
    notebook.run("9999")
    later(5 + drain_after, world.cluster.evict, pod)
    await sleep(5)
    await world.restart(kernel)
    assert (await state_after(notebook))[:2] == (False, FILES)


@pytest.mark.parametrize("how", ["drain", "drain, found by the next gateway", "force"])
@scenario(persists=True)
async def test_a_kernel_that_hangs_loses_only_its_variables_with_its_pod(world, how):
    kernel, notebook, pod = await with_files(world)
    pod.kernel.hangs = True
    notebook.run("9999")
    await sleep(1)
    if how == "force":
        world.excuse(kernel)
        await kernel.suspend("", force=True)
    else:
        world.gateways[0].store.failing_until = now() + HOUR * ("next" in how)
        world.cluster.evict(pod)
    await sleep(60)
    if "next" in how:
        notebook.reconnect(world.replace(world.gateways[0]))
        assert (await ran(notebook)).codes == [Code.STATE_LOST]
    await sleep(60)
    assert (await state_after(notebook))[:2] == (False, FILES)


@pytest.mark.parametrize("files", [FILES, {}])
@scenario()
async def test_a_sleeping_kernel_keeps_its_save_only_for_its_files_and_reads_no_variable(world, files):
    kernel, notebook, pod = await opened(world)
    pod.kernel.files, pod.kernel.save_size = dict(files), 30 * MB
    await ran(notebook, "%kernel sleep")
    world.save_bandwidth, began = MB, now()
    await world.restart(kernel)
    assert (await state_after(notebook))[:2] == (False, files)
    assert (now() - began < (12 if files else 2), world.saves) == (True, {})


@scenario()
async def test_files_that_cannot_be_restored_refuse_once_and_then_wait_for_the_command(world):
    kernel, notebook, _ = await with_files(world)
    await ran(notebook, "%kernel sleep")
    world.gateways[0].save_store.failing_until = now() + 60
    with pytest.raises(Refusal, match=r"files could not be restored.*To start without them"):
        await world.restart(kernel)
    await world.restart(kernel)
    assert "%kernel restore" in (await ran(notebook)).notices[0]
    assert (await state_after(notebook))[1] == {}
    await world.restart(kernel)
    await sleep(60)
    await ran(notebook, "%kernel restore")
    assert ((await state_after(notebook))[:2], world.saves) == ((False, FILES), {})


@scenario()
async def test_variables_that_crash_their_new_pod_do_not_take_the_files_along(world, monkeypatch):
    kernel, notebook, _ = await with_files(world)
    await ran(notebook, "%kernel sleep")
    world.excuse(kernel)
    monkeypatch.setattr(world.cluster, "on_restore", lambda pod, cells: cells and world.cluster.run_out_of_memory(pod))
    assert (await ran(notebook)).codes == [Code.STATE_LOST]
    assert ((await state_after(notebook))[:2], len(kernel.record.leftovers)) == ((False, FILES), 1)


@scenario()
async def test_exit_keeps_the_files_and_a_death_that_a_restart_follows_is_still_told(world):
    kernel, notebook, _ = await with_files(world)
    await ran(notebook, "exit()")
    assert (await state_after(notebook))[:2] == (False, FILES)
    world.cluster.run_out_of_memory(world.cluster.live[kernel.options.kernel_id][0])
    await sleep(10)
    await world.restart(kernel)
    assert await state_after(notebook) == (False, {}, [Code.FILES_LOST])


@scenario()
async def test_a_kernel_that_saves_no_variables_sleeps_only_with_its_files(world):
    kernel, notebook, pod = await with_files(world, **SLEEPY, save_variables=False)
    pod.kernel.values["frame"] = Value(MB)
    world.gateways[0].save_store.failing_until = now() + 2 * HOUR
    await sleep(1.5 * HOUR)
    assert "The files could not be saved" in kernel.not_asleep.why
    await sleep(2 * HOUR)
    assert (kernel.shown_state, (await ran(notebook)).codes) == (State.SUSPENDED, [Code.STATE_LOST])
    assert (await state_after(notebook))[:2] == (False, FILES)


@pytest.mark.parametrize("case", ["no keeper", "switched off", "cut off"])
@scenario()
async def test_a_restart_that_could_save_nothing_is_not_refused(world, case, monkeypatch):
    monkeypatch.setattr(FakeKernel, "declines_closing", "not ipykernel" if case == "no keeper" else None)
    kernel, notebook, pod = await with_files(world, save_files=case != "switched off")
    if case == "cut off":
        world.cluster.cut_off(pod, HOUR)
        await sleep(120)
        later(5, world.cluster.give_up, pod)
    world.excuse(kernel)
    await world.restart(kernel)
    assert await state_after(notebook) == (False, {}, [Code.FILES_LOST] * (case == "cut off"))


@pytest.mark.parametrize(
    ("imports", "has_packages", "claims"), [("json", True, 0), ("json", False, 1), (None, True, 1)]
)
@scenario(pool=1)
async def test_packages_are_not_restored_into_a_warm_pod_that_has_imported_others(world, imports, has_packages, claims):
    world.pool["warm_imports"] = imports
    await sleep(120)
    kernel, notebook, pod = await with_files(world, warm_imports=imports)
    await sleep(60)
    pod.kernel.has_packages, before = has_packages, world.counts["claimed"]
    await world.restart(kernel)
    assert ((await state_after(notebook))[1], before, world.counts["claimed"] - before) == (FILES, 1, claims)
