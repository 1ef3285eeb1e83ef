"""What the gateway itself says to a running pod: memory probes, interrupts, and the first words after a revival."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress

from eg_proxies.config.policy import ResourceLimits
from eg_proxies.messaging import notices
from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.messaging.router import MessageRouter
from eg_proxies.messaging.waiting import until
from eg_proxies.model.types import Json
from eg_proxies.runtime.services import Services

PROBE_EVERY = 1.0
CELL_START_WAIT = 2.0
CELL_SETTLES_IN = 0.1


class KernelControl:
    """It lasts as long as one link."""

    def __init__(self, services: Services, conversation: MessageRouter, link: KernelConnection) -> None:
        self._services = services
        self._conversation = conversation
        self._link = link
        self._greeting: asyncio.Future[None] | None = None
        self._probing: asyncio.Future[None] | None = None
        self._warned = False

    def greet(self, on_heard: Callable[[], None], on_idle: Callable[[Json], None]) -> None:
        """For a pod that another gateway started. It counts as busy until its shell answers."""

        async def greet() -> None:
            await self._link.listen("shell", "control")  # a busy kernel answers only the second
            on_heard()
            reply = await self._link.ask("shell", "kernel_info_request")
            await asyncio.sleep(CELL_SETTLES_IN)  # for the last output of the cells before it
            self._conversation.activity.unproven = False
            on_idle(reply.content)

        self._conversation.activity.unproven = True
        self._greeting = self._services.spawn(greet())

    def watch_memory(self, limit: int, share: float, allowance: ResourceLimits) -> None:
        """While a cell runs. An ipykernel too old to answer is asked only once."""

        async def probe() -> None:
            while True:
                await asyncio.sleep(PROBE_EVERY)
                if not self._conversation.busy:
                    return
                used = (await self._link.ask("control", "usage_request")).field("kernel_memory")
                if isinstance(used, int) and used >= limit * share:
                    self._warned = self._conversation.tell_running_cell(notices.memory_warning(used, limit, allowance))
                    if self._warned:
                        return

        if not self._warned and (self._probing is None or self._probing.done()):
            self._probing = self._services.spawn(probe())

    async def interrupt(self, number: int | None) -> None:
        # A kernel ignores the signal until it has begun the cell, and loses the cell's reply if it comes just then.
        activity = self._conversation.activity
        await until(lambda: activity.running or activity.unproven or not self._conversation.busy, CELL_START_WAIT)
        await asyncio.sleep(max(0, activity.running_since + CELL_SETTLES_IN - self._services.now()))
        if self._conversation.link is not self._link:
            return
        if number is None or not self._link.address["comm_port"]:
            self._link.tell("control", "interrupt_request")
        else:
            await self._link.signal(number)

    def kill(self) -> None:
        """Quicker than SIGTERM, which an image with no init ignores. The deletion does not depend on it."""

        async def kill() -> None:
            with suppress(OSError, asyncio.TimeoutError):
                await self._link.signal(signal.SIGKILL)

        if self._link.heard.is_set() and self._link.address["comm_port"]:
            self._services.spawn(kill())

    def stop(self) -> None:
        for task in (self._greeting, self._probing):
            if task:
                task.cancel()
