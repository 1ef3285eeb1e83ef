"""An operator's suspend and stop against what users do meanwhile, and what the usage counts over hours."""

import asyncio
from asyncio import sleep
from types import SimpleNamespace

import pytest

from eg_proxies.model.errors import Refusal
from eg_proxies.runtime.listing import Listing
from eg_proxies.sessions.record import State
from eg_proxies.telemetry.usage import GroupBy, UsageQuery, add_up

from .scenarios import HOUR, SLEEPY, banners, opened, scenario
from .virtual_time import now

SAVING = {"save_variables": True}
MIB = 2**20


def totals(world):
    return SimpleNamespace(**add_up(world.usage, UsageQuery(0, now(), GroupBy.USER, now()))["total"])


async def listed(gateway):
    return await Listing(now, gateway.registry, gateway.store).rows()


@scenario()
async def test_a_cell_that_arrives_during_the_save_calls_the_suspend_off(world):
    kernel, notebook, pod = await opened(world, **SAVING)
    pod.kernel.transfer_time = 10
    suspending = asyncio.ensure_future(kernel.suspend("Why", force=False))
    await sleep(3)
    cell = notebook.run()
    with pytest.raises(Refusal, match="was used"):
        await suspending
    await sleep(30)
    assert (cell.replies, cell.pods, world.history, world.saves) == (["ok"], [pod.name], [], {})


@scenario()
async def test_a_save_that_fails_keeps_the_pod_unless_forced(world):
    [gateway], (kernel, notebook, pod) = world.gateways, await opened(world, **SAVING)
    gateway.save_store.failing_until = now() + HOUR
    with pytest.raises(Refusal, match=r"could not be saved.*The kernel still runs"):
        await kernel.suspend("", force=False)
    cell = notebook.run()
    await sleep(5)
    assert (cell.replies, cell.notices, cell.pods) == (["ok"], [], [pod.name])
    assert (await kernel.suspend("", force=True)).failure
    assert not pod.live
    assert "are gone" in banners(notebook)[-1]


@scenario()
async def test_a_pod_that_stays_is_not_reported_as_gone(world):
    kernel, _, pod = await opened(world)
    pod.stalled_until = now() + 100
    with pytest.raises(Refusal, match="not confirmed gone"):
        await kernel.suspend("", force=False)
    await sleep(200)
    assert (kernel.shown_state, kernel.reason) == (State.SUSPENDED, "")


@pytest.mark.parametrize("is_stop", [False, True])
@scenario(replicas=2, persists=True)
async def test_a_notebook_on_another_replica_reads_the_message(world, is_stop):
    kernel, notebook, _ = await opened(world, **SAVING)
    other = world.gateways[1].kernel(kernel.options.kernel_id)
    await other.until_known()
    world.deleted.add(kernel.options.kernel_id)
    await (other.stop("Back at 3") if is_stop else other.suspend("Back at 3", force=False))
    await sleep(20)
    what = "shut this kernel down" if is_stop else "suspended this kernel"
    assert banners(notebook)[-1].startswith(f"An operator {what}: Back at 3.")
    assert [record.cause for record in world.history] == ["operator"]


@scenario(replicas=2, persists=True)
async def test_so_does_that_of_a_sleeping_kernel_which_has_no_pod_to_give_the_news(world):
    kernel, notebook, _ = await opened(world, **SLEEPY)
    await sleep(2 * HOUR)
    await world.delete(world.gateways[1].kernel(kernel.options.kernel_id), by_operator=True)
    await sleep(20)
    assert (banners(notebook)[-1].startswith("An operator shut this kernel down."), world.sessions) == (True, {})


@scenario()
async def test_a_notebook_that_was_closed_reads_the_message_at_its_next_cell(world):
    kernel, notebook, _ = await opened(world, **SAVING)
    notebook.close()
    await kernel.suspend("Back at 3!", force=False)
    cell = world.open(world.gateways[0], kernel.options.kernel_id).run()
    await sleep(10)
    assert cell.notices[0].startswith("An operator suspended this kernel: Back at 3!\nRestored 1 variable")


@scenario()
async def test_sampling_is_no_activity(world):
    [gateway], (kernel, _, pod) = world.gateways, await opened(world, **SLEEPY, memory_growth=True)
    await sleep(5)
    for minute in range(59):
        pod.kernel.memory = (900 - minute) * MIB
        [row], _ = await listed(gateway)
        await sleep(60)
    assert (row["memory_used"], row["memory_peak"], row["limit"]) == (842 * MIB, 900 * MIB, 1024 * MIB)
    await sleep(60)
    [row], _ = await listed(gateway)
    await sleep(60)
    assert (kernel.shown_state, row["memory_used"]) == (State.SUSPENDED, None)


@scenario(replicas=2, persists=True)
async def test_a_replica_lists_what_it_has_not_loaded_and_says_when_it_cannot(world):
    (_, notebook, pod), other = await opened(world), world.gateways[1]
    pod.kernel.memory = 300 * MIB
    notebook.run("100")
    await sleep(5)
    [row], trouble = await listed(other)
    assert (row["busy"], row["memory_used"], row["pod"], trouble) == (True, 300 * MIB, pod.name, "")
    assert not other.registry.kernels
    other.store.failing_until = now() + 10
    rows, trouble = await listed(other)
    assert (rows, bool(trouble)) == ([], True)


@scenario(replicas=2, persists=True)
async def test_a_day_with_a_resize_a_sleep_and_a_killed_gateway_is_counted_once(world):
    kernel, notebook, _ = await opened(world, **SLEEPY, **SAVING, memory_request="512Mi", max_memory_limit="4Gi")
    kernel_id = kernel.options.kernel_id
    world.gateways[1].kernel(kernel_id)
    await sleep(HOUR / 2)
    notebook.run("%kernel memory 2Gi")
    await sleep(4 * HOUR)  # one awake, and three asleep
    notebook.run()
    await sleep(HOUR / 4)
    for gateway in list(world.gateways):
        world.replace(gateway)
    await sleep(HOUR / 4)
    await world.delete(world.gateways[0].kernel(kernel_id))
    await sleep(HOUR)
    found = totals(world)
    assert [found.pod_hours, found.gib_hours_limit, found.gib_hours_requested, found.hours_asleep] == pytest.approx(
        [2, 0.5 + 2 * 1.5, 0.5 * 0.5 + 1.5 * 1.5, 3], abs=0.01
    )


@scenario()
async def test_a_pod_that_is_killed_at_its_limit_has_that_as_its_peak(world):
    _, notebook, pod = await opened(world)
    notebook.run("100")
    await sleep(5)
    world.cluster.run_out_of_memory(pod)
    await sleep(100)
    assert (totals(world).oom_deaths, totals(world).memory_peak, totals(world).pods_measured) == (1, 1024 * MIB, 2)


@scenario(persists=True)
async def test_a_pod_that_dies_while_no_gateway_watches_counts_only_until_then(world):
    kernel, _, pod = await opened(world)
    await sleep(HOUR)
    successor = world.replace(world.gateways[0])
    successor.network.cut_until = now() + 10 * HOUR
    world.cluster.run_out_of_memory(pod)
    await sleep(10 * HOUR)
    successor.kernel(kernel.options.kernel_id)
    await sleep(300)
    assert (totals(world).pod_hours, totals(world).oom_deaths) == (pytest.approx(1, abs=0.01), 1)


@scenario(replicas=2, persists=True)
async def test_a_replica_that_has_yet_to_follow_a_wake_does_not_call_the_kernel_idle(world):
    kernel, notebook, _ = await opened(world, **SLEEPY, **SAVING)
    await sleep(13 * HOUR)
    first, second = world.gateways
    lagging = second.kernel(kernel.options.kernel_id)
    await sleep(1)
    first.save_store.stalled_until = now() + 60
    notebook.run()
    for pause in (3, 30):
        await sleep(pause)
        row = await Listing(now, second.registry, second.store).fresh_row(lagging)
        assert (row["state"], row["idle"] < 60) == ("starting", True)


@scenario()
async def test_an_absurd_reply_is_no_sample(world):
    _, _, pod = await opened(world)
    pod.kernel.memory = 2**63
    [row], _ = await listed(world.gateways[0])
    assert row["memory_used"] is None


@scenario()
async def test_the_message_is_read_even_if_an_earlier_death_has_yet_to_be_told(world):
    kernel, notebook, pod = await opened(world, **SAVING)
    world.cluster.run_out_of_memory(pod)
    await sleep(30)
    await kernel.suspend("Why", force=False)
    cell = notebook.run()
    await sleep(10)
    assert ("Out of memory" in cell.notices[0], cell.notices[0].count("suspended this kernel: Why.")) == (True, 1)
