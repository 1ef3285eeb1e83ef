"""A kernel whose threads or processes are at work is not idle."""

from asyncio import sleep

import pytest

from eg_proxies.kernel.work_watch import MOST_PATIENCE, STEPS
from eg_proxies.model.notice import Code
from eg_proxies.runtime.listing import WORK, Listing

from .scenarios import HOUR, SLEEPY, opened, rows, scenario
from .virtual_time import now
from .world import code_of

STEP = HOUR / STEPS


def works(pod, seconds, *, every=0, after=0):
    """For so long, in bursts of ten seconds if `every` is given. Returns when the work ends."""
    start = now() + after
    starts = range(0, seconds, every) if every else None
    pod.kernel.bursts = [(start + at, start + at + 10) for at in starts] if starts else [(start, start + seconds)]
    return pod.kernel.bursts[-1][1]


def warnings(notebook):
    return [each for each in notebook.messages if code_of(each) is Code.IDLE_WARNING]


async def until_it_goes(pod):
    for _ in range(24 * 360):
        if not pod.live:
            return now()
        await sleep(10)
    raise AssertionError("the pod was kept for a day")


@pytest.mark.parametrize("action", ["suspend", "shutdown"])
@pytest.mark.parametrize("every", [0, 900])
@scenario()
async def test_a_job_keeps_its_kernel_with_no_warning_until_a_timeout_after_its_end(world, action, every):
    _, notebook, pod = await opened(world, **SLEEPY | {"idle_action": action})
    end = works(pod, 5 * HOUR, every=every, after=60)
    await sleep(end - now() + HOUR - 301)
    assert (pod.live, warnings(notebook)) == (True, [])
    assert HOUR <= await until_it_goes(pod) - end <= HOUR + max(every, STEP) + 20
    assert len(warnings(notebook)) == 1


@scenario()
async def test_an_idle_kernel_is_looked_at_a_few_times_and_sleeps_on_time(world):
    _, _, pod = await opened(world, **SLEEPY)
    began = now()
    assert await until_it_goes(pod) - began <= HOUR + 20
    assert len(pod.kernel.looks) <= 7


@scenario()
async def test_one_that_its_notebook_keeps_is_looked_at_ever_less_and_again_as_that_closes(world):
    _, notebook, pod = await opened(world, **SLEEPY | {"cull_connected": False})
    await sleep(48 * HOUR)
    assert len(pod.kernel.looks) <= 12
    end = works(pod, HOUR)
    await sleep(60)
    notebook.close()
    assert await until_it_goes(pod) >= end + HOUR


@scenario()
async def test_a_job_that_begins_after_the_warning_takes_it_back(world):
    _, notebook, pod = await opened(world, **SLEEPY)
    end = works(pod, 30, after=HOUR - 100)
    await sleep(HOUR + 10)
    assert (len(warnings(notebook)), notebook.messages[-1].field("data")) == (1, {})
    assert await until_it_goes(pod) >= end + HOUR


@pytest.mark.parametrize(("settings", "code", "at"), [({"max_age": "3h"}, "0", 3), ({"cull_busy": True}, "99999", 1)])
@scenario()
async def test_max_age_and_cull_busy_take_a_kernel_that_computes(world, settings, code, at):
    _, notebook, pod = await opened(world, **SLEEPY | settings)
    began = now()
    works(pod, 20 * HOUR)
    notebook.run(code)
    assert await until_it_goes(pod) - began == pytest.approx(at * HOUR, abs=20)


@scenario(replicas=2, persists=True)
async def test_the_command_and_every_replicas_listing_say_why_it_is_awake(world):
    _, notebook, pod = await opened(world, **SLEEPY)
    works(pod, 5 * HOUR)
    await sleep(2 * HOUR)
    gateway, other = world.gateways
    [own], ([stored], _) = rows(gateway), await Listing(now, other.registry, other.store).rows()
    assert (own["kept_by"], stored["kept_by"], stored["reason"]) == (WORK, WORK, own["reason"])
    shown = notebook.run("%kernel")
    await sleep(5)
    assert "process train was computing" in own["reason"] and "process train was computing" in shown.notices[0]


@pytest.mark.parametrize("down", [0, 2 * HOUR])
@scenario(replicas=2, persists=True)
async def test_a_job_in_bursts_outlives_its_gateways(world, down):
    kernel, _, pod = await opened(world, **SLEEPY)
    world.open(world.gateways[1], kernel.options.kernel_id)
    end = works(pod, 8 * HOUR, every=1000, after=60)
    await sleep(2 * HOUR)
    await world.gateways[1].stop()
    await world.roll(world.gateways[0], down=down)
    assert HOUR <= await until_it_goes(pod) - end <= HOUR + 1020


@scenario()
async def test_a_look_that_gets_no_answer_puts_the_end_off_but_not_for_ever(world):
    kernels = [await opened(world, **SLEEPY | {"idle_action": "shutdown"}) for _ in range(2)]
    (_, _, working), (_, _, silent) = kernels
    began, end = now(), works(working, HOUR, after=HOUR - 200)
    await sleep(HOUR - 100)
    working.kernel.looks_stall_until, silent.kernel.looks_stall_until = now() + 400, now() + 48 * HOUR
    assert await until_it_goes(silent) - began == pytest.approx(HOUR + MOST_PATIENCE, abs=40)
    assert await until_it_goes(working) >= end + HOUR
