import asyncio

import pytest

from eg_proxies.messaging import notices
from eg_proxies.messaging.notices import Outlook
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.notice import Code
from eg_proxies.model.variables import Leftover, Variables
from eg_proxies.saves.store import StoreFailure
from eg_proxies.sessions.record import State

from ..builders import GIB
from ..messaging.ends import Page
from .parts import NO_ROOM, SAVE, SOCKET, WHOLE, asleep, running

pytestmark = pytest.mark.looptime

DIED = Termination(Cause.CRASHED, "It died.")


@pytest.mark.parametrize(
    ("why", "is_used", "stops_cell"),
    [
        (DIED, True, True),
        (DIED, False, False),
        (notices.ASKED_TO_EXIT, True, False),
        (Termination(Cause.RESTARTED, "It was restarted."), True, False),
    ],
)
async def test_only_work_that_was_lost_unasked_stops_a_cell(why, is_used, stops_cell):
    parts = await running()
    if is_used:
        await parts.use()
    parts.steps.stop_pod(why, Outlook.WAITING)
    assert [(each.termination, each.stops_cell, each.memory_limit) for each in parts.record.news] == [
        (why, stops_cell, GIB)
    ]


async def test_a_pod_that_was_restored_holds_work_though_nobody_has_used_it():
    parts = await asleep()
    await parts.steps.wake_pod()
    parts.steps.stop_pod(DIED, Outlook.WAITING)
    assert parts.record.news[-1].stops_cell


@pytest.mark.parametrize(
    ("variables", "is_stopped"),
    [(WHOLE, False), (SOCKET, True), (NO_ROOM, True), (Variables(1, ended=("thread poll",)), True)],
)
async def test_a_job_that_may_lose_nothing_is_stopped_by_any_loss_until_a_restart(variables, is_stopped):
    parts = await asleep(variables, on_state_loss="fail")
    assert bool(parts.record.lost_state) == is_stopped
    parts.steps.begin_anew()
    assert (parts.record.lost_state, parts.record.save) == ("", None)


async def test_a_wake_restores_the_save_and_then_forgets_it_but_keeps_what_did_not_load():
    parts = await asleep(SOCKET)
    parts.saves.results, parts.saves.missing = [Variables(2, left_out=(("model", "ImportError"),))], (4,)
    assert await parts.steps.wake_pod()
    record = parts.record
    assert (record.state, record.save, record.leftovers) == (State.RUNNING, None, (Leftover(SAVE, (4,), ("model",)),))
    assert [name for name, _ in record.variables.left_out] == ["s", "model"]
    assert not any(each.stops_cell for each in record.news)


@pytest.mark.parametrize("is_launch", [True, False])
async def test_a_wake_that_fails_tells_its_cell_and_keeps_the_save_for_the_next(is_launch):
    parts = await asleep()
    parts.launch_errors = [Refusal("No node.", 504, Failure.TIMEOUT)] * is_launch
    parts.saves.results = [*[StoreFailure("it failed")] * (not is_launch), WHOLE]
    cell = (page := Page(parts.router)).send()
    with pytest.raises(Refusal):
        await parts.steps.wake_pod()
    assert (parts.record.state, parts.record.save, await page.codes(cell)) == (State.FAILED, SAVE, [Code.START_FAILED])
    assert parts.current.pods.present() == []
    assert (await parts.steps.wake_pod(), parts.record.variables.is_restored) == (True, True)


async def test_a_save_that_kills_its_kernel_is_kept_aside_and_the_next_pod_starts_empty():
    parts = await asleep()
    asyncio.get_running_loop().call_later(0.5, parts.die)
    assert await parts.steps.wake_pod()
    assert (len(parts.launches), parts.record.leftovers) == (3, (Leftover(SAVE, (), ()),))
    assert (parts.record.news[-1].stops_cell, len(parts.current.pods.present())) == (True, 1)


async def test_an_interrupt_calls_a_wake_off_and_the_kernel_sleeps_on():
    parts = await asleep()
    before = parts.record
    Page(parts.router).send()
    asyncio.get_running_loop().call_later(0.5, lambda: (parts.router.interrupt(), parts.context.changed()))
    assert not await parts.steps.wake_pod()
    assert (parts.record.state, parts.record.since, parts.record.save) == (State.SUSPENDED, before.since, SAVE)
    assert parts.current.pods.present() == []


async def test_no_pod_is_made_while_the_last_is_not_confirmed_gone():
    parts = await running()
    parts.cluster._delete = lambda where, options: parts.cluster.objects[where]
    parts.steps.stop_pod(DIED, Outlook.RESTARTING)
    with pytest.raises(Refusal) as refused:
        await parts.steps.restart_pod()
    assert (refused.value.reason, parts.record.awaits_deletion, len(parts.launches)) == (Failure.STUCK, True, 1)
