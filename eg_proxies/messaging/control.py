"""What the gateway itself says to a running pod: its first words, probes, interrupts and the kill signal."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from eg_proxies.config.parsing.quantities import MAX_MEMORY
from eg_proxies.in_kernel.pre_stop import STOPPING_ID
from eg_proxies.messaging.connection import SAVING_PREFIX, KernelConnection
from eg_proxies.messaging.reachability import Reachability
from eg_proxies.messaging.router import MessageRouter
from eg_proxies.model.tasks import Tasks, is_set_within, poll_until, within
from eg_proxies.model.types import Clock

PROBE_EVERY = 1.0
CELL_START_WAIT = 2.0
CELL_SETTLES_IN = 0.1
REPLAY_WAIT = 15.0
SILENCE = 10.0


class KernelControl:
    """It lasts as long as one connection."""

    def __init__(
        self,
        clock: Clock,
        tasks: Tasks,
        router: MessageRouter,
        connection: KernelConnection,
        on_change: Callable[[], None],
    ) -> None:
        self._clock = clock
        self._tasks = tasks
        self._router = router
        self.connection = connection
        self._on_change = on_change
        self._running: dict[str, asyncio.Task[None]] = {}
        self._measured: tuple[int, float] | None = None  # its memory when idle, and its last activity before that
        self.reachability = Reachability(clock, connection, on_change)
        self.ready = False  # for the notebooks' messages
        self.pod_is_stopping = False  # as its preStop hook says
        connection.on_probe = self._heard_probe

    @property
    def idle_memory(self) -> int | None:
        """What the kernel used after its last activity, unless it has been active since."""
        measured, router = self._measured, self._router
        return measured[0] if measured and measured[1] == router.activity.last_active and not router.busy else None

    def greet_new_pod(self) -> None:
        self.ready = not self._router.debugger.started
        if not self.ready:
            self._running["greeting"] = self._tasks.spawn(self._get_ready())

    def greet_adopted_pod(self, *, was_busy: bool) -> None:
        """Another gateway started it. It counts as busy until its shell answers, unless nothing of it answers."""
        activity = self._router.activity

        async def greet() -> None:
            await self.connection.listen("shell", "control")  # a busy kernel answers only the second
            activity.presumed_busy = True
            await self._get_ready()
            reply = await self.connection.ask("shell", "kernel_info_request")
            await asyncio.sleep(CELL_SETTLES_IN)  # for the last output of the cells before it
            activity.presumed_busy, self._router.kernel_info = False, reply.content
            self._on_change()

        async def doubt() -> None:
            if not await is_set_within(self.connection.heard, SILENCE):
                activity.presumed_busy = was_busy
                self._on_change()

        activity.presumed_busy = True
        self._running |= {"greeting": self._tasks.spawn(greet()), "doubt": self._tasks.spawn(doubt())}

    def watch_cells(self) -> None:
        """A kernel ignores some cells, such as a repeated one. Its reply to a later request shows that it has."""

        async def probe() -> None:
            await asyncio.sleep(PROBE_EVERY)
            while self._router.sent.cells:
                if not self._router.activity.running:
                    count = self._router.sent.count
                    await self.connection.ask("shell", "kernel_info_request")
                    self._router.sent.settle(count)
                    self._on_change()
                await asyncio.sleep(PROBE_EVERY)

        if self._router.sent.cells and not self._is_running("cells"):
            self._running["cells"] = self._tasks.spawn(probe())

    def watch_reachability(self) -> None:
        """For as long as there is anyone to tell."""

        def is_wanted() -> bool:
            return bool(self._router.clients or self._router.busy)

        if is_wanted() and not self._is_running("reachability"):
            self._running["reachability"] = self._tasks.spawn(self.reachability.watch(is_wanted))

    def watch_memory(self, every: float, on_measured: Callable[[int], None]) -> None:
        """While a cell runs, and once after."""

        async def probe() -> None:
            busy = True
            while busy or self._router.busy:
                await asyncio.sleep(every)
                busy = self._router.busy
                await self.sample_memory(on_measured)

        if not self._is_running("memory"):
            self._running["memory"] = self._tasks.spawn(probe())

    def sample_memory(self, on_measured: Callable[[int], None]) -> "asyncio.Task[None]":
        """One request at a time, so an ipykernel too old to answer is asked only once."""

        async def sample() -> None:
            busy, last_active = self._router.busy, self._router.activity.last_active
            if (used := await self.memory_used()) is not None:
                self._measured = None if busy else (used, last_active)
                on_measured(used)

        if not self._is_running("sample"):
            self._running["sample"] = self._tasks.spawn(sample())
        return self._running["sample"]

    async def memory_used(self) -> int | None:
        """A user's code can make the reply say anything."""
        used = (await self.connection.ask("control", "usage_request")).field("kernel_memory")
        return used if isinstance(used, int) and 0 <= used <= MAX_MEMORY else None

    async def interrupt(self, number: int | None) -> None:
        """With no signal's number, it is a message. Raises OSError or asyncio.TimeoutError."""
        # A kernel ignores the signal until it has begun the cell, and loses the cell's reply if it comes just then.
        activity = self._router.activity
        await poll_until(lambda: activity.running or activity.presumed_busy or not self._router.busy, CELL_START_WAIT)
        await asyncio.sleep(max(0, activity.running_since + CELL_SETTLES_IN - self._clock()))
        if self.connection.closed:
            return
        if number is None or not self.connection.address["comm_port"]:
            self.connection.tell("control", "interrupt_request")
        else:
            await self.connection.transport.signal(number)

    def kill(self) -> None:
        self._tasks.spawn(self.connection.kill())

    def stop(self) -> None:
        for task in self._running.values():
            task.cancel()

    def _heard_probe(self, request_id: str) -> None:
        async def await_save() -> None:
            """Another replica is saving. If it goes on to stop the pod, this gets no answer."""
            await self.connection.ask("shell", "kernel_info_request")
            await asyncio.sleep(CELL_SETTLES_IN)  # a save is two requests, and this may have come between them
            await self.connection.ask("shell", "kernel_info_request")
            self.ready = True
            self._on_change()

        is_others_save = request_id.startswith(SAVING_PREFIX) and not request_id.startswith(
            self.connection.saving_prefix
        )
        if request_id == STOPPING_ID:
            self.pod_is_stopping = True
            self._on_change()
        elif is_others_save and self.ready:
            self.ready, self._running["saving"] = False, self._tasks.spawn(await_save())
            self._on_change()

    def _is_running(self, name: str) -> bool:
        return name in self._running and not self._running[name].done()

    async def _get_ready(self) -> None:
        if self._router.debugger.started:
            with suppress(asyncio.TimeoutError):
                await within(REPLAY_WAIT, self._router.debugger.replay(self.connection))
            self._router.activity.touch()
        self.ready = True
        self._on_change()
