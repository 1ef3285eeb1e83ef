"""How the router takes a cell with `%kernel` lines. The test stands in for the kernel that carries them out."""

import asyncio

import pytest

from eg_proxies.messaging import command_notices
from eg_proxies.messaging.notices import Outlook
from eg_proxies.model.notice import Code

from .ends import Pod, lose_pod, setting

pytestmark = pytest.mark.looptime

MIXED = "# A comment\n%kernel memory 2Gi\n%kernel idle 1h\nx = 1"


def carry_out(router, failure=None):
    assert router.demand.command_is_due
    cell = router.begin_command()
    router.tell_command_news(Outlook.RESTARTED)
    router.end_command(failure)
    return [line.words for line in cell.commands]


async def test_the_code_of_a_cell_runs_after_its_commands_as_that_same_cell():
    router, pod, page = setting()
    cell, behind = page.send(code=MIXED, allow_stdin=True), page.send(code="y")
    assert pod.got == []
    assert carry_out(router) == ["memory 2Gi", "idle 1h"]
    assert [(each.id, each.field("code")) for each in pod.got] == [
        (cell.id, "# A comment\n\n\nx = 1"),
        (behind.id, "y"),
    ]
    assert pod.got[0].field("allow_stdin")
    pod.begin(cell)
    pod.finish(cell, status="ok")
    assert (await page.outcomes(cell), await page.statuses(cell)) == (["ok"], ["busy", "idle"])


@pytest.mark.parametrize(("stop_on_error", "outcome"), [(True, "aborted"), (False, None)])
async def test_a_command_that_fails_keeps_its_cells_code_from_running(stop_on_error, outcome):
    router, pod, page = setting()
    cell, behind = page.send(code=MIXED, stop_on_error=stop_on_error), page.send(code="y")
    carry_out(router, command_notices.CALLED_OFF)
    assert (await page.outcomes(cell, behind), pod.got) == (["error", outcome], [] if outcome else [behind])


async def test_a_command_waits_for_the_cells_before_it_and_is_aborted_by_their_error():
    router, pod, page = setting()
    first, command = page.send(code="1 / 0"), page.send(code="%kernel memory 2Gi")
    assert (router.demand.command_is_due, router.take_early_command()) == (False, command)
    pod.finish(first, status="error")
    assert (await page.outcomes(command), router.demand.has_commands) == (["aborted"], False)


async def test_a_command_runs_after_a_loss_which_still_stops_the_code():
    router, _, page = setting()
    lose_pod(router, stops_cell=True)
    pod, command = Pod(router), page.send(code="%kernel memory 2Gi")
    carry_out(router)
    mixed = page.send(code=MIXED)
    carry_out(router)
    await asyncio.sleep(1)
    assert (await page.outcomes(command, mixed), pod.got) == (["ok", "error"], [])
    assert await page.codes(command) == [Code.STATE_LOST]


async def test_a_command_has_the_number_of_the_last_cell_and_never_0():
    router, pod, page = setting()

    async def number():
        cell = page.send(code="%kernel")
        carry_out(router)
        return (await page.received("execute_reply", under=cell))[0].field("execution_count")

    assert await number() == 1
    pod.finish(page.send(), execution_count=7)
    assert await number() == 7
    router.begin_anew()
    assert await number() == 1
