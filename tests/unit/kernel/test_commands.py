import asyncio
from dataclasses import replace

import pytest

from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.notice import Code
from eg_proxies.model.variables import Files, Leftover, Variables
from eg_proxies.saves.store import SaveLost
from eg_proxies.sessions.record import State

from ..builders import GIB, MIB
from ..messaging.ends import Page
from .parts import NO_ROOM, SAVE, SOCKET, WHOLE, asleep, running

pytestmark = pytest.mark.looptime


async def run(parts, *lines):
    """Returns the cell's outcome, and the notices under it."""
    page = Page(parts.router)
    cell = page.send(code="\n".join(f"%kernel {words}" for words in lines))
    await parts.commands.run_next()
    return *await page.outcomes(cell), await page.codes(cell)


async def test_a_cells_commands_run_in_order_up_to_the_first_that_fails():
    parts = await running()
    outcome = await run(parts, "idle 2h", "memory 2Gi", "", "memory 9Gi", "sleep")
    assert outcome == ("error", [Code.IDLE_TIMEOUT_SET, Code.LIMIT_SET, Code.STATUS, Code.COMMAND_REFUSED])
    assert (parts.culler.rule.timeout, parts.current.memory.limit, parts.record.state) == (7200, 2 * GIB, State.RUNNING)


async def test_none_runs_if_one_is_misspelt():
    parts = await running()
    assert (await run(parts, "memory 2Gi", "slep"), parts.current.memory.limit) == (
        ("error", [Code.COMMAND_REFUSED]),
        GIB,
    )


@pytest.mark.parametrize(
    ("variables", "words", "outcome", "state"),
    [
        (WHOLE, "sleep", ("ok", [Code.ASLEEP]), State.SUSPENDED),
        (NO_ROOM, "sleep", ("error", [Code.KEPT_AWAKE]), State.RUNNING),
        (NO_ROOM, "sleep force", ("ok", [Code.STATE_LOST]), State.SUSPENDED),
    ],
)
async def test_sleep_loses_something_only_with_force(variables, words, outcome, state):
    parts = await running()
    await parts.use()
    parts.saves.results = [variables]
    assert (await run(parts, words), parts.record.state) == (outcome, state)


async def test_an_interrupt_calls_a_sleep_off():
    parts = await running()
    asyncio.get_running_loop().call_later(0.5, lambda: (parts.router.interrupt(), parts.context.changed()))
    assert (await run(parts, "sleep"), parts.record.state) == (("error", [Code.INTERRUPTED]), State.RUNNING)


async def test_a_limit_that_would_end_the_kernel_is_refused():
    parts = await running()
    parts.sockets.used = 500 * MIB
    assert [await run(parts, f"memory {size}") for size in ("512Mi", "600Mi")] == [
        ("error", [Code.COMMAND_REFUSED]),
        ("ok", [Code.LIMIT_SET]),
    ]


async def test_a_lower_limit_that_cannot_be_set_in_place_waits_and_moves_nothing():
    parts = await running()
    parts.cluster.resizes, parts.sockets.used = False, 100 * MIB
    assert await run(parts, "memory 512Mi") == ("ok", [Code.LIMIT_WAITS])
    assert (len(parts.launches), parts.record.adjustments.memory_limit) == (1, 512 * MIB)


@pytest.mark.parametrize(
    ("variables", "outcome", "limit"),
    [(WHOLE, ("ok", [Code.LIMIT_SET]), 2 * GIB), (NO_ROOM, ("error", [Code.LIMIT_WAITS]), GIB)],
)
async def test_a_pod_that_cannot_be_resized_is_left_only_with_a_whole_save(variables, outcome, limit):
    parts = await running()
    parts.cluster.resizes, parts.saves.results = False, [variables]
    assert await run(parts, "memory 2Gi") == outcome
    assert (parts.current.memory.limit, parts.record.adjustments.memory_limit) == (limit, 2 * GIB)


async def test_a_move_that_finds_no_pod_goes_back_to_the_earlier_limit_with_the_save():
    parts = await running()
    parts.cluster.resizes, parts.launch_errors = False, [Refusal("No node.", 504, Failure.TIMEOUT)]
    assert (await run(parts, "memory 2Gi"), parts.record.save) == (("error", [Code.START_FAILED]), SAVE)
    await parts.steps.wake_pod()
    assert parts.current.memory.limit == GIB


async def test_no_command_but_restore_wakes_a_kernel():
    parts = await asleep()
    outcome = await run(parts, "", "memory 2Gi", "idle 2h", "sleep", "restore")
    assert (outcome[0], len(parts.launches)) == ("ok", 1)
    await parts.steps.wake_pod()
    assert (parts.current.memory.limit, parts.culler.rule.timeout) == (2 * GIB, 7200)


async def test_restore_is_an_error_for_as_long_as_something_is_missing():
    parts = await running()
    parts.machine.amend(replace(parts.record, leftovers=(Leftover(SAVE, (1, 2), ("a", "b")),)))
    parts.saves.results, parts.saves.missing = [Variables(1, left_out=(("b", "ImportError"),)), WHOLE], (2,)
    assert (await run(parts, "restore"), parts.record.leftovers) == (
        ("error", [Code.RESTORED]),
        (Leftover(SAVE, (2,), ("b",)),),
    )
    parts.saves.missing = ()
    assert (await run(parts, "restore"), parts.record.leftovers) == (("ok", [Code.RESTORED]), ())


async def answer(parts, words=""):
    page = Page(parts.router)
    page.send(code=f"%kernel {words}")
    await parts.commands.run_next()
    return (await page.received("stream"))[-1].field("text")


async def test_the_status_gives_the_files_and_what_a_sleep_would_end_and_later_what_it_has_ended():
    parts = await running()
    parts.saves.results = [replace(SOCKET, files=Files(2, 5 * 10**6), ended=("thread poll",), remarks=("Hm.",))]
    awake = await answer(parts)
    assert "Variables: 3 variables (1.05 MB) can be saved. Hm.\n" in awake
    assert "Files:     2 files (5 MB) outside volumes can be saved.\n" in awake
    assert "Losses:    These cannot be saved: s (a socket). A sleep would end: thread poll.\n" in awake
    await answer(parts, "sleep")
    lost = "Not kept: s (a socket). Ended with the old pod: thread poll.\n"
    assert f"Files:     Saved 2 files (5 MB).\nLosses:    {lost}" in await answer(parts)
    await parts.steps.wake_pod()
    assert f"Last wake: {lost}" in await answer(parts)


async def test_after_a_damaged_save_restore_says_that_it_is_lost():
    parts = await asleep()
    parts.saves.results = [SaveLost("the save is damaged")]
    await parts.steps.wake_pod()
    text = await answer(parts, "restore")
    assert "the save is damaged" in text and "cannot be restored" in text
