import asyncio
from itertools import pairwise

import pytest

from eg_proxies.kernel.context import IdleRule
from eg_proxies.kernel.culler import FIRST_RETRY, MAX_RETRY, RECONNECT_ALLOWANCE, Deadline

from ..messaging.ends import Page
from .parts import NO_ROOM, START, asleep, running

pytestmark = pytest.mark.looptime


async def kernel(*, is_busy=False, is_open=False, options=None, **settings):
    """It started at START and last worked 100 s later, which is now."""
    parts = await running(options, **{"cull_idle_timeout": 3600} | settings)
    await asyncio.sleep(99)
    page = await parts.use(finish=not is_busy)
    if not is_open:
        page.disconnect()
    return parts


@pytest.mark.parametrize(
    "case", [{}, {"is_open": True, "cull_connected": True}, {"is_busy": True, "cull_busy": True}, {"max_age": "2h"}]
)
async def test_an_idle_kernel_is_due_a_timeout_after_its_last_work(case):
    assert (await kernel(**case)).culler.deadline() == Deadline(START + 3700, START + 3400, 3600)


@pytest.mark.parametrize(("closed", "due"), [(2000, 3700), (9000, 9000 + RECONNECT_ALLOWANCE)])
async def test_a_notebook_that_closes_has_only_a_moment_to_reconnect(closed, due):
    parts = await kernel()
    page = Page(parts.router)
    await asyncio.sleep(closed - 100)
    page.disconnect()
    assert parts.culler.deadline().at == START + due


@pytest.mark.parametrize(
    "case",
    [
        {"cull_idle_timeout": 0},
        {"cull_idle_timeout": None},
        {"is_open": True},
        {"is_busy": True},
        {"is_busy": True, "cull_connected": True},
        {"is_busy": True, "cull_busy": True, "is_open": True},
    ],
)
async def test_a_kernel_that_is_exempt_goes_only_by_age(case):
    assert (await kernel(**case)).culler.deadline() is None
    parts = await kernel(**case, max_age="1d")
    at = parts.record.since + 86400
    assert parts.culler.deadline() == Deadline(at, at - 300, 86400, by_age=True, is_forced=True)


async def test_age_counts_from_the_start_and_wins_when_it_is_sooner():
    deadline = (await kernel(max_age="1h")).culler.deadline()
    assert (deadline.at, deadline.by_age) == (START + 3600, True)


async def test_the_warning_comes_at_most_half_the_timeout_before():
    assert (await kernel(cull_idle_timeout=60)).culler.deadline().warn_at == START + 130
    assert (await kernel(cull_warning="off")).culler.deadline().warn_at is None


@pytest.mark.parametrize(("own", "limit"), [(None, 600), (60, None), (0, None)])
async def test_the_gateways_whole_rule_applies_only_to_a_kernel_with_no_timeout_of_its_own(own, limit):
    options = {"gateway_culler": IdleRule(600, culls_connected=True)}
    deadline = (await kernel(is_open=True, options=options, cull_idle_timeout=own)).culler.deadline()
    assert (deadline and deadline.limit) == limit


async def failed_tries(parts, count):
    """The deadlines that follow that many saves which fall short, each at its own deadline."""
    deadlines = [parts.culler.deadline()]
    for _ in range(count):
        await asyncio.sleep(deadlines[-1].at - parts.clock())
        parts.culler.keep_awake(NO_ROOM)
        deadlines.append(parts.culler.deadline())
    return deadlines[1:]


async def test_tries_back_off_and_by_default_none_is_ever_forced():
    parts = await kernel()
    times = [START + 3700, *(each.at for each in await failed_tries(parts, 50))]
    pauses = [later - earlier for earlier, later in pairwise(times)]
    assert (pauses[:3], pauses[-1]) == ([FIRST_RETRY, 2 * FIRST_RETRY, 4 * FIRST_RETRY], MAX_RETRY)
    assert not parts.culler.deadline().is_forced


async def test_work_ends_the_back_off():
    parts = await kernel()
    await failed_tries(parts, 3)
    (await parts.use()).disconnect()
    assert (parts.culler.kept_awake, parts.culler.deadline().at) == (None, parts.clock() + 3600)
    [retry] = await failed_tries(parts, 1)
    assert retry.at == parts.clock() + FIRST_RETRY


async def test_max_unsaved_idle_counts_from_the_first_try_that_fell_short():
    deadlines = await failed_tries(await kernel(max_unsaved_idle=20), 3)
    assert [(each.at - START - 3700, each.is_forced) for each in deadlines] == [(5, False), (15, False), (20, True)]


async def test_max_age_ends_the_tries():
    deadlines = await failed_tries(await kernel(max_age=3720), 3)
    assert [(each.at - START, each.is_forced) for each in deadlines] == [(3705, False), (3715, False), (3720, True)]


async def test_a_sleeping_kernel_is_forgotten_in_time_unless_a_cell_waits():
    parts = await asleep(suspend_timeout="1d")
    assert parts.culler.deadline() == Deadline(parts.record.since + 86400, None, 86400)
    Page(parts.router).send()
    assert parts.culler.deadline() is None


async def test_the_timer_fires_for_the_warning_and_for_the_deadline():
    parts, fired = await kernel(), []
    parts.context.changed = lambda: fired.append(
        (round(parts.clock() - START), parts.culler.update() == parts.culler.due())
    )
    parts.culler.update()
    await asyncio.sleep(9000)
    assert fired == [(3400, False), (3700, True)]
