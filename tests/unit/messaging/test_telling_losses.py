"""No cell runs in a kernel that has lost work until its page has been told."""

import asyncio

import pytest

from eg_proxies.messaging.router import BURST_GAP, MAX_BURST, Mode
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.news import MAX_PAGES
from eg_proxies.model.notice import Code

from .ends import Page, Pod, lose_pod, setting

pytestmark = pytest.mark.looptime

LOST = [Code.STATE_LOST]


def after_loss():
    """The page had run a cell, and the kernel has a new pod."""
    router, pod, page = setting()
    pod.finish(page.send())
    return router, lose_work(router), page


def lose_work(router):
    lose_pod(router, stops_cell=True)
    return Pod(router)


async def run(pod, page, **content):
    """Send a cell, and return whether it reached the pod, and the notices under it."""
    cell = page.send(**content)
    await asyncio.sleep(2 * BURST_GAP)
    if has_run := cell in pod.got:
        pod.finish(cell)
    return has_run, await page.codes(cell)


@pytest.mark.parametrize("is_asleep", [False, True])
async def test_a_loss_stops_a_whole_run_all_and_the_cell_after_it_runs(is_asleep):
    router, pod, page = after_loss()
    if is_asleep:
        lose_pod(router, Termination(Cause.CULLED, "It slept."))
    cells = []
    for code in ("1", "2", "%kernel", "4"):
        cells.append(page.send(code=code))
        pod = Pod(router) if is_asleep and code == "1" else pod
        await asyncio.sleep(BURST_GAP / 2)
    await asyncio.sleep(BURST_GAP)
    assert (await page.outcomes(*cells), pod.got) == (["error", "aborted", "aborted", "aborted"], [])
    assert (await page.codes(), await page.statuses(cells[0])) == (LOST, ["busy", "idle"])
    assert await run(pod, page) == (True, [])


async def test_each_page_is_stopped_once_and_aborts_only_its_own_cells():
    router, pod, page = setting()
    pod.finish((console := Page(router, "console")).send("kernel_info_request"))
    pod = lose_work(router)
    first, other, second = page.send(), console.send(), page.send()
    await asyncio.sleep(2 * BURST_GAP)
    assert (await page.outcomes(first, second), await console.outcomes(other)) == (["error", "aborted"], ["error"])
    assert [await run(pod, each) for each in (page, console, Page(router, "opened since"))] == [(True, [])] * 3


async def test_a_page_whose_running_cell_died_has_been_told():
    router, pod, page = setting()
    pod.begin(cell := page.send())
    pod = lose_work(router)
    assert (await page.codes(cell), await run(pod, page)) == (LOST, (True, []))


async def test_a_page_that_was_closed_as_its_cell_died_has_not_been_told():
    router, pod, page = setting()
    pod.begin(page.send())
    router.leave(page)
    pod = lose_work(router)
    assert await run(pod, Page(router)) == (False, LOST)


async def test_without_stop_on_error_only_the_first_cell_is_stopped():
    _, pod, page = after_loss()
    cells = [page.send(stop_on_error=False) for _ in range(3)]
    await asyncio.sleep(2 * BURST_GAP)
    assert (await page.outcomes(*cells), pod.got) == (["error", None, None], cells[1:])


async def test_a_silent_request_runs_and_leaves_the_news_for_a_cell():
    _, pod, page = after_loss()
    assert [await run(pod, page, silent=True), await run(pod, page)] == [(True, []), (False, LOST)]


async def test_cells_that_keep_coming_do_not_put_the_answer_off_for_ever():
    _, _, page = after_loss()
    first = page.send()
    for _ in range(round(3 * MAX_BURST / BURST_GAP)):
        await asyncio.sleep(BURST_GAP / 2)
        page.send()
    assert await page.outcomes(first) == ["error"]


@pytest.mark.parametrize("stops_cell", [False, True])
async def test_a_hidden_request_is_told_once_and_a_persons_next_cell_is_told_again(stops_cell):
    router, _, page = setting()
    lose_pod(router, stops_cell=stops_cell)
    pod, told = Pod(router), (not stops_cell, LOST)
    results = [await run(pod, page, store_history=by_person) for by_person in (False, False, True, True)]
    assert results == [told, (True, []), told, (True, [])]


async def test_a_program_with_a_new_session_for_each_hidden_request_is_stopped_once():
    router, pod, page = after_loss()
    results = [await run(pod, page, header={"session": str(n)}, store_history=False) for n in range(2 * MAX_PAGES)]
    assert results == [(False, LOST), *[(True, [])] * (2 * MAX_PAGES - 1)]
    assert [await run(pod, each) for each in (Page(router, "other"), page)] == [(False, LOST)] * 2


async def test_a_page_in_use_hears_of_a_loss_however_many_others_have_come_and_gone():
    router, pod, page = setting()
    for number in range(2 * MAX_PAGES):
        await run(pod, page)
        await run(pod, page, header={"session": f"reload {number}"})
    pod = lose_work(router)
    assert [await run(pod, each) for each in (Page(router, "other"), page, page)] == [
        (False, LOST),
        (False, LOST),
        (True, []),
    ]


async def test_what_a_page_has_heard_on_one_gateway_counts_on_the_next():
    first, pod, page = after_loss()
    await run(pod, page)
    second, _, page = setting()
    second.follow(first.heard, ())
    assert await run(lose_work(second), page) == (True, [])
    assert await run(lose_work(second), page) == (False, LOST)


async def test_a_restart_from_another_tab_is_named_under_the_cell_that_it_ends_and_stops_no_other():
    router, pod, page = setting()
    pod.begin(running := page.send())
    queued = page.send()
    lose_pod(router, Termination(Cause.RESTARTED, "It was restarted."))
    assert (await page.codes(running), await page.codes(queued)) == ([Code.RESTARTED], [])
    assert await page.outcomes(running, queued) == ["aborted", "aborted"]
    assert await run(Pod(router), page) == (True, [])


async def test_a_cell_that_wakes_the_kernel_goes_busy_once():
    router, _, page = setting()
    lose_pod(router)
    cell = page.send()
    assert await page.statuses(cell) == ["busy"]
    pod = Pod(router)
    pod.begin(cell)
    pod.finish(cell)
    assert await page.statuses(cell) == ["busy", "idle"]


@pytest.mark.parametrize(("stop_on_error", "outcome"), [(True, "aborted"), (False, None)])
async def test_a_cell_that_waits_in_the_gateway_behind_one_that_dies_is_aborted_with_it(stop_on_error, outcome):
    """It was sent before its page had heard, as while a lost node's pod did not answer."""
    router, pod, page = setting()
    pod.begin(running := page.send(stop_on_error=stop_on_error))
    router.set_mode(Mode.HOLD)
    behind, others = page.send(), (console := Page(router, "console")).send()
    pod = lose_work(router)
    await asyncio.sleep(2 * BURST_GAP)
    assert (await page.outcomes(running, behind), pod.got) == (["error", outcome], [] if outcome else [behind])
    assert await console.codes(others) == LOST
