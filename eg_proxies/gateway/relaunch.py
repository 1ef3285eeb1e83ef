"""Lets a site's `launch_process` run around a launch that the kernel carries out by itself.

The method runs in a task of its own. When it reaches ours, that hands over the plan, and waits for the outcome.
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from eg_proxies.gateway.errors import as_refusal
from eg_proxies.launch.placement import Placement
from eg_proxies.launch.plan import Plan
from eg_proxies.model.errors import Failure, Refusal


class Relaunch:
    def __init__(self, placement: Placement) -> None:
        loop = asyncio.get_running_loop()
        self.placement = placement
        self._plan: asyncio.Future[Plan] = loop.create_future()
        self._outcome: asyncio.Future[Exception | None] = loop.create_future()

    async def hand_over(self, plan: Plan) -> None:
        """The proxy's side. It raises what the launch raised."""
        if not self._plan.done():
            self._plan.set_result(plan)
        if error := await asyncio.shield(self._outcome):
            raise error

    @asynccontextmanager
    async def around(self, launch_process: Coroutine[Any, Any, object]) -> AsyncIterator[Plan]:
        """The kernel's side."""
        method = asyncio.ensure_future(launch_process)
        try:
            either: list[asyncio.Future[Any]] = [self._plan, method]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not self._plan.done():
                with as_refusal():
                    await method
                raise Refusal("The process proxy's launch_process did not call its base class's.", 500, Failure.REFUSED)
            try:
                yield self._plan.result()
            except Exception as error:
                self._outcome.set_result(error)
                await asyncio.gather(method, return_exceptions=True)
                raise
            self._outcome.set_result(None)
            with as_refusal():
                await method
        finally:
            method.cancel()
