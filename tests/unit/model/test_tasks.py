"""What timeouts and races guarantee. The simulation's loop fails a test that spins, or that would wait for ever."""

import asyncio
from asyncio import sleep
from functools import wraps

import anyio
import pytest

from eg_proxies.model.tasks import is_set_within, unless, within

from ...simulation.virtual_time import VirtualLoop, later


def virtual(test):
    @wraps(test)
    def run(**arguments):
        loop = VirtualLoop()
        try:
            loop.run_until_complete(test(**arguments))
        finally:
            loop.close()

    return run


async def fail(delay, error):
    await sleep(delay)
    raise error


async def tidy(done, name="tidied"):
    try:
        await sleep(100)
    finally:
        await sleep(2)
        done.append(name)


ENDING_AFTER_ONE_SECOND = {
    "a timeout": lambda: within(1, sleep(100)),
    "a result": lambda: within(100, sleep(1)),
    "an error": lambda: within(100, fail(1, KeyError())),
    "no event": lambda: is_set_within(asyncio.Event(), 1),
    "a goal": lambda: unless(sleep(1), sleep(100)),
    "an obstacle": lambda: unless(sleep(100), fail(1, KeyError())),
}


@pytest.mark.parametrize("turns", range(8))
@pytest.mark.parametrize("ending", ENDING_AFTER_ONE_SECOND)
@virtual
async def test_a_cancellation_is_kept_in_whichever_turn_of_the_loop_it_meets_the_end(ending, turns):
    task = asyncio.ensure_future(ENDING_AFTER_ONE_SECOND[ending]())
    await sleep(1)
    for _ in range(turns):
        await sleep(0)
    was_running = task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    assert task.cancelled() == was_running
    assert was_running or turns


@virtual
async def test_work_that_times_out_has_cleaned_up_before_asyncios_own_error_is_raised():
    done = []
    with pytest.raises(asyncio.TimeoutError):
        await within(1, tidy(done))
    assert done == ["tidied"]


@virtual
async def test_slack_is_asked_for_once_when_the_timeout_has_passed():
    slack = []
    later(0.5, slack.append, 2)
    assert await within(1, sleep(2.5, "late"), slack.pop) == "late"
    with pytest.raises(asyncio.TimeoutError):
        await within(1, sleep(3.5), lambda: 2)


@virtual
async def test_an_event_is_waited_for_no_longer_than_the_timeout():
    event = asyncio.Event()
    later(2, event.set)
    assert [await is_set_within(event, timeout) for timeout in (0, 1, None, 0)] == [False, False, True, True]


@virtual
async def test_of_errors_that_come_together_the_first_is_raised_alone_and_a_result_beats_them():
    with pytest.raises(KeyError):
        await unless(sleep(100), fail(0, KeyError()), fail(0, ValueError()))
    assert await unless(sleep(0, "result"), fail(0, KeyError())) == "result"
    assert await unless(sleep(2, "result"), sleep(1)) == "result"


@virtual
async def test_the_others_are_cancelled_in_their_order():
    cancelled = []

    async def other(number):
        try:
            await sleep(100)
        finally:
            cancelled.append(number)

    await unless(sleep(1), *map(other, range(20)))
    assert cancelled == list(range(20))


@pytest.mark.parametrize("run", [lambda work: within(50, work), lambda work: unless(sleep(50), work)])
@virtual
async def test_work_cleans_up_undisturbed_inside_a_cancelled_anyio_scope(run):
    done = []
    with anyio.move_on_after(1):
        await run(tidy(done))
        done.append("went on")
    assert done == ["tidied"]
