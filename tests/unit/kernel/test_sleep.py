import asyncio

import pytest

from eg_proxies.kernel.sleep import KeptPod
from eg_proxies.messaging import notices
from eg_proxies.model.changes import CalledOff
from eg_proxies.model.variables import Shortfall
from eg_proxies.saves.store import StoreFailure
from eg_proxies.sessions.record import State

from ..builders import GIB
from ..messaging.ends import Page
from .parts import NO_MEMORY, NO_ROOM, SAVE, SOCKET, WHOLE, running

pytestmark = pytest.mark.looptime

WHY = notices.culled(60, by_age=False, suspend=True)


async def used(*results, **settings):
    parts = await running(**settings)
    await parts.use()
    parts.saves.results = list(results)
    return parts


async def give_up(parts, *, force=False, is_unwanted=bool):
    await parts.sleep.give_up_pod(WHY, force=force, is_unwanted=is_unwanted)


def is_untouched(parts):
    record = parts.record
    return (record.state, record.save, record.news, parts.sockets.signals) == (State.RUNNING, None, (), [])


@pytest.mark.parametrize("variables", [WHOLE, SOCKET])
async def test_a_whole_save_gives_the_pod_up_and_stops_no_cell(variables):
    parts = await used(variables)
    await give_up(parts)
    [news] = parts.record.news
    assert (parts.record.state, parts.record.save) == (State.STOPPING, SAVE)
    assert (news.variables, news.stops_cell) == (variables, False)


@pytest.mark.parametrize(
    ("result", "settings", "save"),
    [(NO_ROOM, {}, SAVE), (StoreFailure("it failed"), {}, None), (WHOLE, {"save_variables": False}, None)],
)
async def test_anything_less_keeps_the_pod_unless_it_is_forced(result, settings, save):
    parts = await used(result, **settings)
    with pytest.raises(KeptPod):
        await give_up(parts)
    assert is_untouched(parts)
    await give_up(parts, force=True)
    assert (parts.record.state, parts.record.save, parts.record.news[-1].stops_cell) == (State.STOPPING, save, True)


async def test_a_save_that_the_session_does_not_name_keeps_the_pod():
    parts = await used(WHOLE)
    parts.context.session.saved.clear()
    with pytest.raises(KeptPod) as kept:
        await give_up(parts)
    assert (kept.value.variables.shortfall, is_untouched(parts)) == (Shortfall.SESSION, True)


async def test_a_save_that_lacks_memory_borrows_some():
    parts = await used(NO_MEMORY, WHOLE)
    await give_up(parts)
    assert ([each.memory_limit for each in parts.saves.subjects], parts.record.variables) == ([GIB, 2 * GIB], WHOLE)
    await parts.steps.wake_pod()
    assert parts.current.memory.limit == GIB


@pytest.mark.parametrize(("resizes", "tries"), [(True, 3), (False, 1)])
async def test_where_no_loan_helps_the_pod_is_kept_or_with_force_what_fits_is_saved(resizes, tries):
    parts = await used(NO_MEMORY)
    parts.cluster.resizes = resizes
    with pytest.raises(KeptPod):
        await give_up(parts)
    assert (len(parts.saves.subjects), is_untouched(parts)) == (tries, True)
    await give_up(parts, force=True)
    assert (parts.record.save, parts.record.variables) == (SAVE, NO_MEMORY)


@pytest.mark.parametrize("by_drain", [False, True])
async def test_it_is_called_off_by_its_caller_or_by_a_drain(by_drain):
    parts = await used(WHOLE)
    asyncio.get_running_loop().call_later(0.5, parts.drain if by_drain else Page(parts.router, "back").send)
    with pytest.raises(CalledOff):
        await give_up(parts, force=True, is_unwanted=lambda: parts.context.demand.busy)
    assert (is_untouched(parts), parts.saver.phase) == (True, None)
