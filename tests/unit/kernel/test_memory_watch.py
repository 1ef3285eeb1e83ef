import asyncio

import pytest

from eg_proxies.model.notice import Code

from ..builders import GIB, MIB
from .parts import running

pytestmark = pytest.mark.looptime


async def use_memory(parts, *shares):
    """Have the running cell use each of those shares of 1Gi for a while."""
    for share in shares:
        parts.sockets.used = int(share * GIB)
        parts.memory.update()
        await asyncio.sleep(2.1)


async def test_a_kernel_is_warned_once_and_again_only_after_its_use_has_fallen_well_below():
    parts = await running()
    page = await parts.use(finish=False)
    await use_memory(parts, 0.8)
    assert await page.codes() == []
    await use_memory(parts, 0.91, 0.85, 0.95)
    assert await page.codes() == [Code.MEMORY_WARNING]
    await use_memory(parts, 0.5, 0.97, 0.25)
    assert await page.codes() == [Code.MEMORY_WARNING] * 2
    assert (parts.memory.latest.used, parts.memory.latest.peak, parts.memory.wants_growth) == (
        256 * MIB,
        993 * MIB,
        False,
    )


async def test_growth_is_wanted_once_and_the_warning_comes_only_if_it_has_failed():
    parts = await running(memory_growth=True)
    page = await parts.use(finish=False)
    await use_memory(parts, 0.95)
    assert (parts.memory.wants_growth, await page.codes()) == (True, [])
    parts.memory.growth_was_tried()
    await use_memory(parts, 0.95)
    assert (parts.memory.wants_growth, await page.codes()) == (False, [Code.MEMORY_WARNING])


async def test_a_kernel_at_its_ceiling_is_warned_and_wants_no_growth():
    parts = await running(memory_growth=True, max_memory_limit="1Gi")
    page = await parts.use(finish=False)
    await use_memory(parts, 0.95)
    assert (parts.memory.wants_growth, await page.codes()) == (False, [Code.MEMORY_WARNING])


@pytest.mark.parametrize(("language", "is_busy"), [("r", True), ("python", False)])
async def test_only_a_busy_python_kernel_is_sampled(language, is_busy):
    parts = await running({"language": language})
    await parts.use(finish=not is_busy)
    await use_memory(parts, 0.95)
    assert parts.memory.latest is None
