"""Cells that one gateway sent to the pod, and that the next has to answer."""

import asyncio

import pytest

from eg_proxies.messaging.inherited import JUST_JOINED, RECONNECT_WAIT
from eg_proxies.model.news import Heard
from eg_proxies.model.notice import Code

from .ends import Page, lose_pod, setting

pytestmark = pytest.mark.looptime

OUTPUTS = {
    "busy": ("status", {"execution_state": "busy"}),
    "input": ("execute_input", {}),
    "error": ("error", {"ename": "ValueError", "evalue": "no", "traceback": []}),
    "idle": ("status", {"execution_state": "idle"}),
}


def roll(old):
    """Replace the gateway. The pod runs on, and the page has reconnected."""
    router, pod, page = setting()
    pod.control.greet_adopted_pod(was_busy=True)
    router.follow(Heard(), old.hand_over())
    return router, pod, page


def inherit_cell(**content):
    old, _, page = setting()
    cell = page.send(**content)
    return (*roll(old), cell)


def publish(pod, cell, outputs):
    for kind, content in map(OUTPUTS.get, outputs.split()):
        pod.say(cell, kind, **content)


@pytest.mark.parametrize(
    ("outputs", "silent", "status", "error"),
    [
        ("idle", False, "ok", None),
        ("error idle", False, "error", "ValueError"),
        ("busy input idle", False, "ok", None),
        ("busy input error idle", False, "error", "ValueError"),
        ("busy idle", False, "aborted", None),
        ("busy idle", True, "error", "OutcomeUnknown"),  # it publishes the same whether it runs or is aborted
    ],
)
async def test_the_reply_follows_what_the_kernel_publishes(outputs, silent, status, error):
    router, pod, page, cell = inherit_cell(silent=silent)
    await asyncio.sleep(2 * JUST_JOINED)
    assert (await page.outcomes(cell), router.answered_cells) == ([None], set())
    publish(pod, cell, outputs)
    [reply] = await page.received("execute_reply", under=cell)
    assert (reply.field("status"), reply.field("ename")) == (status, error)
    assert (await page.codes(), router.answered_cells) == ([], {cell.id})


async def test_a_cell_that_ends_just_as_the_gateway_begins_to_listen_has_an_unknown_outcome():
    _, pod, page, cell = inherit_cell()
    publish(pod, cell, "idle")
    assert (await page.outcomes(cell), await page.codes(cell)) == (["error"], [Code.OUTCOME_UNKNOWN])


async def test_a_cell_that_ended_between_two_gateways_has_an_unknown_outcome():
    router, pod, page, cell = inherit_cell()
    pod.send = pod.finish
    await asyncio.sleep(1)
    assert (await page.outcomes(cell), await page.codes(cell)) == (["error"], [Code.OUTCOME_UNKNOWN])
    assert not router.demand.busy


async def test_a_cell_whose_pod_dies_is_told_why():
    router, _, page, cell = inherit_cell()
    lose_pod(router)
    assert (await page.outcomes(cell), await page.codes(cell)) == (["error"], [Code.STATE_LOST])


async def test_a_page_that_reconnects_later_gets_the_reply_once_even_if_another_came_first():
    router, pod, page, cell = inherit_cell()
    router.leave(page)
    publish(pod, cell, "error idle")
    assert router.answered_cells == set()
    await asyncio.sleep(RECONNECT_WAIT / 2)
    other, back = Page(router, "other"), Page(router)
    assert [await each.outcomes(cell) for each in (other, back)] == [["error"], ["error"]]
    router.leave(back)
    assert await Page(router).outcomes(cell) == [None]
    await asyncio.sleep(RECONNECT_WAIT)
    assert await Page(router, "much later").outcomes(cell) == [None]


async def test_a_cell_that_outlasts_two_gateways_is_answered_by_the_third():
    second, _, _, cell = inherit_cell()
    _, pod, page = roll(second)
    publish(pod, cell, "error idle")
    assert await page.outcomes(cell) == ["error"]


async def test_a_cell_that_has_had_its_reply_gets_only_its_closing_status():
    old, pod, page = setting()
    pod.say(cell := page.send(), "execute_reply", "shell", status="ok")
    _, pod, page = roll(old)
    pod.send = pod.finish
    await asyncio.sleep(1)
    assert (await page.outcomes(cell), await page.codes(), await page.statuses(cell)) == ([None], [], ["idle"])
