import asyncio

import pytest

from eg_proxies.model.changes import CalledOff, Changes

pytestmark = pytest.mark.looptime


async def work(steps):
    try:
        await asyncio.sleep(10)
        steps.append("finished")
        return "result"
    finally:
        await asyncio.sleep(1)
        steps.append("cleaned up")


async def test_a_wait_ends_at_once_at_the_change_or_at_its_timeout(looptime):
    changes, state = Changes(), []
    assert (await changes.until(lambda: True, 5), await changes.until(lambda: state, 5), looptime) == (True, False, 5)
    asyncio.get_running_loop().call_later(1, lambda: (state.append(1), changes.notify(), state.clear()))
    assert (await changes.until(lambda: state, None), looptime) == (True, 6)


async def test_a_condition_is_not_checked_once_its_wait_is_over():
    changes, checks = Changes(), []
    await changes.until(lambda: checks.append(1), 1)
    assert await changes.unless(lambda: checks.append(1), work([])) == "result"
    checks.clear()
    changes.notify()
    assert checks == []


async def test_work_that_is_unwanted_from_the_start_never_begins():
    with pytest.raises(CalledOff):
        await Changes().unless(lambda: True, work(steps := []))
    assert steps == []


@pytest.mark.parametrize("error", [CalledOff, asyncio.CancelledError])
async def test_work_that_is_called_off_or_cancelled_has_cleaned_up_before_its_caller_goes_on(error):
    changes, steps, is_unwanted = Changes(), [], False
    task = asyncio.ensure_future(changes.unless(lambda: is_unwanted, work(steps)))
    await asyncio.sleep(5)
    is_unwanted = error is CalledOff or not task.cancel()
    changes.notify()
    await asyncio.sleep(0.5)
    changes.notify()
    with pytest.raises(error):
        await task
    assert steps == ["cleaned up"]


async def test_the_works_own_error_is_raised():
    async def fail():
        raise LookupError

    with pytest.raises(LookupError):
        await Changes().unless(lambda: False, fail())
