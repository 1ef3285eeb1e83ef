import asyncio
import signal
from dataclasses import replace
from unittest.mock import AsyncMock

import pytest

from eg_proxies.kernel.saver import Saved
from eg_proxies.kernel.states import Phase
from eg_proxies.messaging.notices import Outlook
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.notice import Code
from eg_proxies.model.variables import Leftover, Shortfall
from eg_proxies.saves.store import SaveLost, StoreFailure

from .parts import SAVE, START, WHOLE, running

pytestmark = pytest.mark.looptime

WHY = Termination(Cause.OPERATOR, "An operator suspended this kernel.")


async def save(parts):
    async with parts.saver.admitted():
        assert parts.saver.phase is Phase.SAVING
        return await parts.saver.save(WHY, must_be_whole=True, commit=AsyncMock())


@pytest.mark.parametrize(
    ("options", "settings"),
    [({"language": "r"}, {}), ({"can_wake": False}, {}), ({}, {"save_variables": False, "save_files": False})],
)
async def test_a_kernel_that_saves_nothing_is_neither_tried_nor_rescued(options, settings):
    parts = await running(options, **settings)
    assert (await parts.saver.trial()).failure
    parts.drain()
    assert (await parts.saver.rescued(parts.current.termination()), parts.saves.subjects) == (Saved(), [])


async def test_a_running_cell_is_told_and_interrupted_first():
    parts = await running()
    page = await parts.use(finish=False)
    assert await save(parts) == replace(WHOLE, cell_was_interrupted=True)
    assert (await page.codes(page.cell), parts.sockets.signals) == ([Code.INTERRUPTING], [signal.SIGINT])
    assert parts.saver.phase is None


async def test_a_cell_that_does_not_stop_fails_the_save_in_half_its_time():
    parts = await running(save_timeout=21)
    page, parts.sockets.ignores_interrupts = await parts.use(finish=False), True
    began, variables = parts.clock(), await save(parts)
    assert (variables.shortfall, parts.clock() - began, parts.saves.subjects) == (Shortfall.KERNEL, 10.5, [])
    assert await page.codes(page.cell) == [Code.INTERRUPTING]


async def test_a_rescue_has_only_the_grace_that_is_left_and_tries_the_store_again():
    parts = await running()
    await parts.use()
    parts.saves.results = [StoreFailure("it failed"), WHOLE]
    parts.drain(30)
    await asyncio.sleep(20)
    assert await parts.saver.rescued(parts.current.termination()) == Saved(WHOLE, SAVE)
    await asyncio.sleep(1)
    assert ([each.seconds for each in parts.saves.subjects], parts.sockets.signals) == ([8, 6], [signal.SIGKILL])


async def test_a_rescue_ends_with_its_pod():
    parts = await running()
    parts.saves.seconds = 20
    parts.drain()
    asyncio.get_running_loop().call_later(5, parts.die)
    saved = await parts.saver.rescued(parts.current.termination())
    assert (saved.save, bool(saved.variables.failure), parts.clock()) == (None, True, START + 5)


async def test_a_rescue_that_no_record_names_is_discarded_when_the_kernel_leaves_its_pod():
    parts = await running()
    parts.drain()
    await parts.saver.rescued(parts.current.termination())
    parts.steps.stop_pod(WHY, Outlook.WAITING)
    parts.saver.update()
    parts.saves.discard.assert_called_once_with(SAVE)


@pytest.mark.parametrize(("error", "is_kept"), [(StoreFailure("it failed"), True), (SaveLost("it is missing"), False)])
async def test_a_leftover_is_given_up_only_if_no_later_try_could_load_it(error, is_kept):
    parts, leftover = await running(), Leftover(SAVE, (2,), ("big",))
    parts.saves.results = [error]
    restored = await parts.saver.restore_leftover(leftover)
    assert (restored.leftover, bool(restored.variables.failure)) == (leftover if is_kept else None, True)
