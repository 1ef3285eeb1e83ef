import asyncio

import pytest

from eg_proxies.kernel.events import Expire, Suspend
from eg_proxies.kernel.status_lines import PROGRESS_AFTER
from eg_proxies.messaging import notices
from eg_proxies.model.notice import Code

from ..messaging.ends import Page
from .parts import NO_ROOM, START, WHOLE, asleep, running

pytestmark = pytest.mark.looptime

IDLE = {"cull_idle_timeout": 600, "cull_connected": True}


async def shown(parts, page, after=0):
    """The code of the line that the page shows after that time, if it shows one."""
    await asyncio.sleep(after)
    parts.lines.update(parts.culler.deadline())
    lines = await page.received("display_data", "update_display_data")
    return (await page.codes())[-1] if lines and lines[-1].field("data") else None


async def test_the_warning_is_written_once_and_goes_when_a_cell_is_run():
    parts = await running(**IDLE)
    page = await parts.use()
    assert [await shown(parts, page, after) for after in (299, 1, 100)] == [None, Code.IDLE_WARNING, Code.IDLE_WARNING]
    assert await page.codes(page.cell) == [Code.IDLE_WARNING]
    await parts.use(page)
    assert await shown(parts, page) is None


async def test_the_warning_gives_way_to_what_has_happened():
    parts = await running(**IDLE)
    page = await parts.use()
    lines, parts.saves.results = [await shown(parts, page, 601)], [NO_ROOM, WHOLE]
    for _ in range(2):
        await parts.lifecycle.handle_in_turn(Expire())
        lines.append(await shown(parts, page, 10))
    await parts.steps.wake_pod()
    assert [*lines, await shown(parts, page)] == [Code.IDLE_WARNING, Code.KEPT_AWAKE, Code.ASLEEP, Code.STATE_KEPT]


@pytest.mark.parametrize(
    ("settings", "at"), [({"max_age": 1000}, 1000), ({"max_age": 1000, "max_unsaved_idle": 99}, 700)]
)
async def test_a_kernel_that_is_kept_awake_is_told_when_it_will_sleep_all_the_same(settings, at):
    parts = await running(**IDLE, **settings)
    page = await parts.use()
    await asyncio.sleep(600)
    parts.culler.keep_awake(NO_ROOM)
    assert await shown(parts, page) is Code.KEPT_AWAKE
    [line] = await page.received("display_data")
    assert notices.day_and_time(START + at) in line.field("data")["text/plain"]


async def test_an_operators_suspend_is_shown_unasked():
    parts = await running()
    page = await parts.use()
    await parts.lifecycle.handle_in_turn(Suspend("", False, parts.clock()))
    assert (await shown(parts, page), await page.codes(page.cell)) == (Code.ASLEEP, [Code.ASLEEP])


@pytest.mark.parametrize(("why", "line"), [(notices.GATEWAY_STOPPED, Code.SHUT_DOWN), (notices.SHUT_DOWN, None)])
async def test_an_idle_notebook_is_told_of_its_gateways_stop_but_not_of_its_own_shutdown(why, line):
    parts = await running()
    page = await parts.use()
    parts.steps.end(why)
    assert await shown(parts, page) is line


async def test_a_cell_that_waits_long_gets_a_line_until_it_stops_waiting():
    parts = await asleep()
    (page := Page(parts.router)).send()
    assert [await shown(parts, page, after) for after in (0, PROGRESS_AFTER + 0.5)] == [None, Code.WAITING]
    parts.saves.seconds = 10
    waking = asyncio.ensure_future(parts.steps.wake_pod())
    assert await shown(parts, page, 5) is Code.RESTORING
    await waking
    assert await shown(parts, page) is None


async def test_a_death_during_an_outage_is_named_though_nothing_can_be_done_yet():
    parts = await running()
    page, parts.follower.outage = await parts.use(), "The store is down."
    assert (parts.lines.trouble, await shown(parts, page)) == (None, None)
    parts.die()
    assert await shown(parts, page) is Code.WAITING
    assert parts.current.termination().message in parts.lines.trouble.text


@pytest.mark.parametrize(
    ("language", "settings", "forecast"),
    [
        ("python", {}, "Its variables and files will be saved."),
        ("python", {"save_files": False}, "Its variables will be saved. Background jobs and files outside volumes"),
        ("python", {"save_variables": False, "save_files": False}, "will be gone. This kernel does not save"),
        ("python", {"save_variables": False}, "Its files will be saved. Variables and background jobs will be gone."),
        ("python", {"idle_action": "shutdown"}, "files outside volumes will be gone. Run any cell"),
        ("scala", {}, "files outside volumes will be gone. Only Python and R kernels"),
    ],
)
async def test_the_warning_forecasts_what_the_settings_will_keep(language, settings, forecast):
    parts = await running({"language": language}, **IDLE, **settings)
    page = await parts.use()
    assert await shown(parts, page, 300) is Code.IDLE_WARNING
    [line] = await page.received("display_data")
    assert forecast in line.field("data")["text/plain"]
