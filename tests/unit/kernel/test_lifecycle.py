import asyncio

import pytest

from eg_proxies.kernel.events import Delete, Expire, Reconcile, Restart, Suspend, Wake
from eg_proxies.kernel.lifecycle import EARLY_DEATH, MAX_EARLY_DEATHS
from eg_proxies.messaging import notices
from eg_proxies.model.causes import Cause
from eg_proxies.model.errors import Refusal
from eg_proxies.sessions.record import State

from ..messaging.ends import Page
from .parts import NO_ROOM, SAVE, WHOLE, asleep, running

pytestmark = pytest.mark.looptime


async def die(parts, after=1):
    """Returns the pause before the next pod, or None if there is none."""
    await asyncio.sleep(after)
    parts.die()
    died = parts.clock()
    await parts.lifecycle.handle_in_turn(Reconcile())
    return parts.launches[-1] - died if parts.record.state is State.RUNNING else None


async def watched(**settings):
    parts = await running(**settings)
    return parts, await parts.use()


async def test_quick_deaths_back_off_and_then_stop_until_a_cell_comes():
    parts, page = await watched()
    assert [await die(parts) for _ in range(MAX_EARLY_DEATHS)] == [0, 0.5, 1, 2, None]
    assert parts.record.state is State.FAILED
    page.send(silent=True)
    await parts.lifecycle.handle_in_turn(Wake())
    assert await die(parts) == 0


async def test_a_kernel_that_lived_a_while_starts_the_count_again():
    parts, _ = await watched()
    assert [await die(parts, after) for after in (1, 1, 1, 1, EARLY_DEATH, 1, 1)] == [0, 0.5, 1, 2, 0, 0, 0.5]


async def test_a_kernel_that_nobody_watches_gets_no_new_pod():
    parts = await running()
    assert (await die(parts), parts.record.state) == (None, State.SUSPENDED)


async def test_a_drain_moves_the_variables_and_no_notebook_is_told_of_a_restart():
    parts, page = await watched()
    parts.drain()
    await parts.lifecycle.handle_in_turn(Reconcile())
    assert (parts.record.pod_name, parts.record.variables.is_restored) == ("jo-2", True)
    assert "restarting" not in await page.statuses(None)


async def test_a_restart_drops_the_save_and_the_news():
    parts = await asleep(NO_ROOM)
    await parts.lifecycle.handle_in_turn(Restart())
    assert (parts.record.state, parts.record.saves, len(parts.saves.subjects)) == (State.RUNNING, (), 1)
    assert [each.termination.cause for each in parts.record.news] == [Cause.RESTARTED]


async def test_a_restart_that_is_sure_to_fail_spares_the_running_pod():
    parts = await running()
    before, parts.context.host.check_launch.side_effect = parts.record, Refusal("No such kernelspec.")
    with pytest.raises(Refusal):
        await parts.lifecycle.handle_in_turn(Restart())
    assert parts.record == before


@pytest.mark.parametrize(
    ("settings", "state"),
    [
        ({}, State.RUNNING),
        ({"max_age": 60}, State.SUSPENDED),
        ({"save_variables": False}, State.SUSPENDED),
        ({"idle_action": "shutdown"}, State.ENDED),
    ],
)
async def test_an_idle_kernel_whose_save_falls_short_loses_nothing_unless_its_settings_ask_for_that(settings, state):
    parts = await running(cull_idle_timeout=60, **settings)
    parts.saves.results = [NO_ROOM]
    await asyncio.sleep(61)
    await parts.lifecycle.handle_in_turn(Expire())
    await asyncio.sleep(1)
    assert (parts.record.state, bool(parts.culler.kept_awake)) == (state, state is State.RUNNING)
    assert parts.handled == [Delete()] * (state is State.ENDED)


@pytest.mark.parametrize(("is_answered", "state"), [(False, State.SUSPENDED), (True, State.RUNNING)])
async def test_the_cell_whose_prompt_an_idle_sleep_closes_does_not_call_that_sleep_off(is_answered, state):
    parts = await running(cull_idle_timeout=60, cull_connected=True)
    page = await parts.use(finish=False)
    parts.sockets.ask(page.cell)
    await asyncio.sleep(61)
    parts.sockets.ignores_interrupts = True
    asyncio.get_running_loop().call_later(1.5, parts.sockets.finish)
    if is_answered:
        asyncio.get_running_loop().call_later(0.5, page.send, "input_reply", "stdin")
    await parts.lifecycle.handle_in_turn(Expire())
    assert (parts.record.state, bool(parts.record.save)) == (state, not is_answered)


async def test_a_cell_that_comes_during_an_idle_save_keeps_the_pod():
    parts = await running(cull_idle_timeout=60, cull_connected=True)
    await asyncio.sleep(61)
    asyncio.get_running_loop().call_later(0.5, Page(parts.router).send)
    await parts.lifecycle.handle_in_turn(Expire())
    assert (parts.record.state, parts.record.save, parts.culler.kept_awake) == (State.RUNNING, None, None)


@pytest.mark.parametrize(("is_busy", "variables", "status"), [(True, WHOLE, 409), (False, NO_ROOM, 500)])
async def test_an_operator_needs_force_to_interrupt_a_cell_or_to_lose_a_variable(is_busy, variables, status):
    parts = await running()
    parts.saves.results = [variables]
    await parts.use(finish=not is_busy)
    with pytest.raises(Refusal) as refused:
        await parts.lifecycle.handle_in_turn(Suspend("", False, parts.clock()))
    assert (refused.value.status, parts.record.state, parts.sockets.signals) == (status, State.RUNNING, [])
    await parts.lifecycle.handle_in_turn(Suspend("", True, parts.clock()))
    assert (parts.record.state, parts.record.save) == (State.SUSPENDED, SAVE)


@pytest.mark.parametrize(
    ("why", "is_dead"), [(notices.SHUT_DOWN, True), (notices.by_operator("stopped it", ""), False)]
)
async def test_a_deletion_takes_the_pod_and_only_an_operators_leaves_a_notebook_its_kernel(why, is_dead):
    parts, page = await watched()
    await parts.lifecycle.delete(Delete(why))
    assert (parts.record.state, parts.cluster.objects, parts.lifecycle.cleared.is_set()) == (State.ENDED, {}, True)
    assert ("dead" in await page.statuses(None), parts.lifecycle.has_last_words) == (is_dead, not is_dead)
