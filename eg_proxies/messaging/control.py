"""What the gateway itself says to a running pod: its first words, probes, interrupts and the kill signal."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from eg_proxies.config.parsing.quantities import MAX_MEMORY
from eg_proxies.in_kernel.close_ports import EXITING_ID
from eg_proxies.in_kernel.pre_stop import STOPPING_ID
from eg_proxies.messaging import notices
from eg_proxies.messaging.connection import SAVING_PREFIX, KernelConnection
from eg_proxies.messaging.debugger import DebugSession
from eg_proxies.messaging.demand import Demand, Traffic
from eg_proxies.messaging.message import PROBE_PREFIX
from eg_proxies.model.changes import Changes
from eg_proxies.model.tasks import Tasks, is_set_within, within
from eg_proxies.model.types import Clock, Json

CELL_PROBE_EVERY = 1.0
CELL_START_WAIT = 2.0
CELL_SETTLES_IN = 0.1
IDLE_ANSWERS_IN = 1.0
INTERRUPT_WAIT = 3.0
REPLAY_WAIT = 15.0
SILENCE = 10.0
RESTART_PREFIX = f"{PROBE_PREFIX}restart-"
RESTART_STORED_IN = 2.0  # by when another replica has put in the session that its restart is due
QUIET = 15.0  # a kernel that has said nothing for this long is probed
PAUSE = 2.0  # after a probe that failed
# It counts as unreachable only after both, so that a stall of the gateway's own is not held against it.
LEAST_MISSES = 3
LEAST_SILENCE = 30.0


class Reachability:
    """Whether a pod can be reached. Kubernetes shows a lost node's pods as running for five minutes."""

    def __init__(self, clock: Clock, connection: KernelConnection, on_change: Callable[[], None]) -> None:
        self._clock = clock
        self._connection = connection
        self._on_change = on_change
        self._time = asyncio.get_event_loop().time  # which is not running yet when a standalone gateway revives kernels
        self._probed_at = self._time()  # when a probe last worked
        self._lost_at = self._since = 0.0

    @property
    def lost_since(self) -> float | None:
        """When a kernel that cannot be reached last answered, in seconds since the epoch."""
        return self._since if self._lost_at > self._answered_at else None

    async def watch(self, is_wanted: Callable[[], bool]) -> None:
        misses = 0
        while misses or is_wanted():
            before = self._answered_at
            await asyncio.sleep(PAUSE if misses else before + QUIET - self._time())
            if self._answered_at == before:
                with suppress(OSError, asyncio.TimeoutError):
                    await self._connection.transport.probe()
                    self._probed_at = self._time()
            was_missed, misses = misses > 0, misses + 1 if self._answered_at == before else 0
            if misses == 1:  # a policy that stops new connections may spare the open ones
                self._connection.tell("shell", "kernel_info_request")
            silence = self._time() - self._answered_at
            if misses >= LEAST_MISSES and silence >= LEAST_SILENCE and self.lost_since is None:
                self._lost_at, self._since = self._time(), self._clock() - silence
            if was_missed:
                self._on_change()

    @property
    def _answered_at(self) -> float:
        return max(self._probed_at, self._connection.heard_at)


class KernelControl:
    """It lasts as long as one connection. `MessageRouter.attach` makes it."""

    def __init__(
        self,
        clock: Clock,
        tasks: Tasks,
        traffic: Traffic,
        debugger: DebugSession,
        connection: KernelConnection,
        changes: Changes,
        on_change: Callable[[], None],
    ) -> None:
        self._clock = clock
        self._tasks = tasks
        self._traffic = traffic
        self._activity, self._demand = traffic.activity, Demand(traffic)
        self._debugger = debugger
        self._changes = changes
        self._on_change = on_change
        self._running: dict[str, asyncio.Task[None]] = {}
        self._measured: tuple[int, float] | None = None  # its memory when idle, and its last activity before that
        self.connection = connection
        self.reachability = Reachability(clock, connection, on_change)
        self.kernel_info: Json = {}  # of a pod that another gateway started
        self.ready = False  # for the notebooks' messages
        self.is_saved_elsewhere = False  # another replica is saving its variables just now
        self.stopping_since: float | None = None  # when its preStop hook ran
        self.is_exiting = False  # as the kernel itself has said
        self._has_word_of_restart = False
        connection.on_probe = self._heard_probe

    @property
    def idle_memory(self) -> int | None:
        """What the kernel used after its last activity, unless it has been active since."""
        measured, demand = self._measured, self._demand
        return measured[0] if measured and measured[1] == demand.last_active and not demand.busy else None

    def greet_new_pod(self) -> None:
        self._activity.touch()
        self.ready = not self._debugger.started
        if not self.ready:
            self._start("greeting", self._get_ready)

    def greet_adopted_pod(self, *, was_busy: bool, close_ports: Callable[[], Awaitable[None]] | None = None) -> None:
        """Another gateway started it. It counts as busy until its shell answers, unless nothing of it answers.

        If its ports are open, they are closed before any cell, or else as soon as it has no cell left. The closing
        needs the shell, and cuts the connections. A running cell's prompts and output must pass meanwhile.
        """
        activity, connection = self._activity, self.connection

        async def is_idle() -> bool:
            with suppress(asyncio.TimeoutError):
                await within(IDLE_ANSWERS_IN, connection.ask("shell", "kernel_info_request"))
                return True
            return False

        async def greet() -> None:
            await connection.listen("shell", "control")  # a busy kernel answers only the second
            activity.presumed_busy = True
            close = close_ports if close_ports and not await connection.transport.has_keeper() else None
            if close and not self._traffic.inherited.running and await is_idle():
                await close()
                close = None
            await self._get_ready()
            reply = await self._pass_earlier_cells()
            if close:
                while self._demand.has_sent_cell:
                    await self._pass_earlier_cells()
                self.ready = False
                self._on_change()
                await close()
                self.ready = True
            activity.presumed_busy, self.kernel_info = False, reply
            self._on_change()

        async def doubt() -> None:
            if not await is_set_within(self.connection.heard, SILENCE):
                activity.presumed_busy = was_busy
                self._on_change()

        activity.presumed_busy = True
        self._traffic.inherited.listen()
        self._start("greeting", greet)
        self._start("doubt", doubt)

    def watch(self) -> None:
        """Start whichever probes the open notebooks and the running cells call for."""
        demand, traffic = self._demand, self._traffic

        def has_anyone_to_tell() -> bool:
            return bool(demand.connections or demand.busy)

        if has_anyone_to_tell():
            self._start("reachability", lambda: self.reachability.watch(has_anyone_to_tell))
        if demand.busy and (traffic.sent.cells or traffic.inherited.running):
            self._start("cells", self._watch_cells)

    def watch_memory(self, every: float, on_measured: Callable[[int], None]) -> None:
        """Sample it while a cell runs, and once after."""

        async def probe() -> None:
            busy = True
            while busy or self._demand.busy:
                await asyncio.sleep(every)
                busy = self._demand.busy
                await self.sample_memory(on_measured)

        self._start("memory", probe)

    def sample_memory(self, on_measured: Callable[[int], None]) -> "asyncio.Task[None]":
        """One request at a time, so an ipykernel too old to answer is asked only once."""

        async def sample() -> None:
            busy, last_active = self._demand.busy, self._demand.last_active
            if (used := await self.memory_used()) is not None:
                self._measured = None if busy else (used, last_active)
                on_measured(used)

        return self._start("sample", sample)

    async def memory_used(self) -> int | None:
        """Ask the kernel. A user's code can make the reply say anything."""
        used = (await self.connection.ask("control", "usage_request")).field("kernel_memory")
        return used if isinstance(used, int) and 0 <= used <= MAX_MEMORY else None

    async def interrupt(self, number: int | None) -> None:
        """Send that signal, or with no number a message. Raises OSError or asyncio.TimeoutError."""
        # A kernel ignores the signal until it has begun the cell, and loses the cell's reply if it comes just then.
        activity = self._activity
        await self._changes.until(
            lambda: activity.running or activity.presumed_busy or not self._demand.busy, CELL_START_WAIT
        )
        await asyncio.sleep(max(0, activity.running_since + CELL_SETTLES_IN - self._clock()))
        if self.connection.closed:
            return
        if number is None or not self.connection.address["comm_port"]:
            self.connection.tell("control", "interrupt_request")
            return
        try:
            await self.connection.transport.signal(number)
        except ConnectionError:  # any stray connection ends a launcher's listener. Not every kernel knows the message.
            if not self.connection.closed:
                asking = self._start("interrupt", self._ask_to_interrupt)
                if not (await asyncio.wait([asking], timeout=INTERRUPT_WAIT))[0]:
                    asking.cancel()
                    raise

    def give_word_of_restart(self) -> None:
        """Have the other replicas read the session soon. The kernel repeats a request's id in a status for all."""
        self.connection.tell("control", "kernel_info_request", RESTART_PREFIX)

    def take_word_of_restart(self) -> bool:
        has_word, self._has_word_of_restart = self._has_word_of_restart, False
        return has_word

    def kill(self) -> None:
        self._tasks.spawn(self.connection.kill())

    def close(self) -> None:
        for task in self._running.values():
            task.cancel()
        self.connection.close()

    def _start(self, name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> "asyncio.Task[None]":
        """Begin that work, unless it is still running."""
        if name not in self._running or self._running[name].done():
            self._running[name] = self._tasks.spawn(work())
        return self._running[name]

    async def _ask_to_interrupt(self) -> None:
        await self.connection.ask("control", "interrupt_request")

    async def _watch_cells(self) -> None:
        """A kernel ignores some cells, such as a repeated one. Its reply to a later request shows that it has."""
        sent, inherited = self._traffic.sent, self._traffic.inherited
        await asyncio.sleep(CELL_PROBE_EVERY)
        while sent.cells or inherited.running:
            if not self._activity.running:
                count = sent.count
                await self._pass_earlier_cells()
                sent.settle(count)
                self._on_change()
            await asyncio.sleep(CELL_PROBE_EVERY)

    async def _pass_earlier_cells(self) -> Json:
        """Wait until the shell has got past all that was sent before, and return the kernel's info."""
        inherited = self._traffic.inherited
        earlier = inherited.owed()
        reply = await self.connection.ask("shell", "kernel_info_request")
        await asyncio.sleep(CELL_SETTLES_IN)  # for the last output of the cells before it
        inherited.end_all(notices.OUTCOME_UNKNOWN, earlier)
        return reply.content

    def _heard_probe(self, request_id: str) -> None:
        async def await_save() -> None:
            """If the other replica goes on to stop the pod, this gets no answer."""
            await self.connection.ask("shell", "kernel_info_request")
            await asyncio.sleep(CELL_SETTLES_IN)  # a save is two requests, and this may have come between them
            await self.connection.ask("shell", "kernel_info_request")
            self.is_saved_elsewhere = False
            self._on_change()

        async def await_restart() -> None:
            await asyncio.sleep(RESTART_STORED_IN)
            self._has_word_of_restart = True
            self._on_change()

        if request_id.startswith(RESTART_PREFIX):
            self._start("restart", await_restart)
        elif request_id == STOPPING_ID:
            self.stopping_since = self.stopping_since or self._clock()
            self._on_change()
        elif request_id == EXITING_ID:
            self.is_exiting = True
            self._on_change()
        elif request_id.startswith(SAVING_PREFIX) and not request_id.startswith(self.connection.saving_prefix):
            self.is_saved_elsewhere = True
            self._start("saving", await_save)
            self._on_change()

    async def _get_ready(self) -> None:
        if self._debugger.started:
            with suppress(asyncio.TimeoutError):
                await within(REPLAY_WAIT, self._debugger.replay(self.connection))
            self._activity.touch()
        self.ready = True
        self._on_change()
