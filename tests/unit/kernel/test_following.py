from dataclasses import replace
from unittest.mock import AsyncMock, Mock

import pytest

from eg_proxies.kernel.following import EndedElsewhere
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.news import News, with_news
from eg_proxies.model.notice import Code
from eg_proxies.sessions.record import State, StoredSession

from .parts import running

pytestmark = pytest.mark.looptime


def theirs(parts, **changes):
    """The session after another replica has seen this pod die."""
    news = with_news((), News(Termination(Cause.CRASHED, "It died."), stops_cell=True))
    return StoredSession(replace(parts.record, news=news, **changes), generation=5, writer="another")


async def test_a_change_that_keeps_the_pod_keeps_its_running_cell():
    parts = await running()
    page, control = await parts.use(finish=False), parts.current.control
    parts.follower.take_up(StoredSession(record := replace(parts.record, launch_timeout=1)))
    assert (parts.record, parts.current.control, await page.outcomes(page.cell)) == (record, control, [None])


@pytest.mark.parametrize("state", [State.RUNNING, State.SUSPENDED, State.ENDED])
async def test_a_pod_that_another_replica_has_left_ends_the_cell_here_with_its_news(state):
    parts = await running()
    page, old = await parts.use(finish=False), parts.current.control
    parts.follower.take_up(theirs(parts, state=state, pod_name="theirs"))
    assert (await page.outcomes(page.cell), await page.codes()) == (["error"], [Code.STATE_LOST])
    assert (old.connection.closed, parts.current.control is not None) == (True, state is State.RUNNING)
    assert not parts.context.session.is_behind


@pytest.mark.parametrize(
    ("state", "is_new_home", "is_kept"),
    [(State.RUNNING, False, True), (State.RUNNING, True, False), (State.SUSPENDED, True, True)],
)
async def test_files_are_not_said_to_be_kept_when_another_replica_restarted_on_a_new_home(state, is_new_home, is_kept):
    parts = await running()
    page = await parts.use(finish=False)
    parts.follower.take_up(theirs(parts, state=state, pod_name="theirs", home="/home/jo", is_new_home=is_new_home))
    assert ("/home/jo" in (await page.text())[0]) == is_kept


def with_store(parts, begin):
    parts.context.session._task = Mock()  # as if it were open
    parts.follower.turns = Mock(begin=begin, patience=30)


async def test_a_turn_that_cannot_be_had_is_an_outage_until_the_next_works():
    parts = await running()
    with_store(parts, AsyncMock(side_effect=[Refusal("The store is down.", 503, Failure.SESSION), True]))
    with pytest.raises(Refusal):
        async with parts.follower.turn():
            pytest.fail("It acted with no turn")
    assert (parts.follower.outage, parts.follower.turns.end.call_count) == ("The store is down.", 1)
    async with parts.follower.turn():
        assert parts.follower.outage == ""


async def test_a_missing_session_was_lost_while_the_pod_runs_and_was_deleted_otherwise():
    parts = await running()
    session, stored = parts.context.session, StoredSession(parts.record)
    with_store(parts, AsyncMock(return_value=False))
    session.follow(stored)
    await parts.follower.begin_turn(30)
    assert not session.saved.is_set()
    session.follow(stored)
    parts.die()
    with pytest.raises(EndedElsewhere):
        await parts.follower.begin_turn(30)
