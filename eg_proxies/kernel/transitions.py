"""How a kernel moves from one pod to the next, or to none. Each public method runs as one operation."""

import asyncio
from contextlib import suppress

from eg_proxies.gateway.manager_adapter import KernelManagerAdapter
from eg_proxies.kernel.crash_loop import CrashLoop
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.idleness import Deadline
from eg_proxies.messaging import notices
from eg_proxies.messaging.notices import Notice
from eg_proxies.model.causes import WOKEN, Cause, Termination
from eg_proxies.model.errors import Refusal
from eg_proxies.runtime.services import Services
from eg_proxies.sessions.record import PODLESS, KernelRecord, State
from eg_proxies.sessions.sync import SessionSync

CLEANUP_WAIT = 1.5  # JupyterLab gives up 2 s after the launch timeout that it sends
STRAY_WAIT = 30.0

_RESTARTED = Termination(Cause.RESTARTED, "This kernel was restarted.")
_TERMINATED = Termination(Cause.SHUTDOWN, "This kernel's pod was terminated by the gateway.")


class Transitions:
    def __init__(
        self,
        services: Services,
        seat: KernelManagerAdapter,
        stored: KernelRecord,
        tenure: CurrentPod,
        sharing: SessionSync,
    ) -> None:
        self._services = services
        self._seat = seat
        self._stored = stored
        self._tenure = tenure
        self._sharing = sharing
        self._room = tenure.conversation
        self._crashes = CrashLoop()
        self.reason = ""  # for the kernel model

    def untold(self) -> Notice | None:
        ending, self._stored.untold = self._stored.untold, None
        return self.notice(ending) if ending else None

    def notice(self, ending: Termination) -> Notice:
        if ending.cause is Cause.CULLED:
            return notices.woken(ending, self._services.now() - self._tenure.idle_since)
        if ending.cause in (Cause.LAUNCH_FAILED, Cause.OVER_CEILING):
            return notices.retrying(ending)
        return notices.died(ending, self._tenure.memory, self._crashes.count if self._crashes.stopped else 0)

    async def restart(self) -> None:
        began, asleep = self._services.now(), self._stored.state is State.SUSPENDED
        self._crashes, self._stored.untold = CrashLoop(), None
        self._tenure.end(self._tenure.ending() or _RESTARTED, None)
        try:
            await (self.wake() if asleep else self._replace())
        finally:
            self._room.voice.status("idle")
        if not asleep:
            self._services.metrics.restart_seconds.observe(self._services.now() - began)

    async def wake(self) -> None:
        if self._stored.state is State.RUNNING:
            return
        began, asleep = self._services.now(), self._stored.state is State.SUSPENDED
        self._room.hold()
        await self._replace()
        if self._crashes.stopped:
            self._crashes = CrashLoop()
        if asleep:
            self._services.metrics.wakes.inc()
            self._services.metrics.wake_seconds.observe(self._services.now() - began)
            self._tenure.record("wake", WOKEN, "This kernel was woken.", self._tenure.pod)

    async def terminate(self) -> None:
        self._tenure.end(_TERMINATED, notices.stopped(_TERMINATED))
        await self._give_up_pod(State.SUSPENDED)

    async def reconcile(self) -> None:
        """Act on what the pods show."""
        if ending := self._tenure.ending():
            await self._recover(ending)
        elif ending := self._tenure.excess():
            self._stored.untold = None if self._tenure.end(ending, notices.stopped(ending)) else ending
            self.reason = ending.message
            await self._give_up_pod(State.FAILED)
        elif self._tenure.has_strays():
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._tenure.lodging.remove_strays(), STRAY_WAIT)

    async def expire(self, deadline: Deadline) -> None:
        """It may leave the kernel ended."""
        if self._stored.state in PODLESS:
            message = "This kernel was forgotten after its suspend_timeout."
            self._tenure.record("forget", Cause.CULLED.value, message, None)
            await self._rest(State.ENDED)
            return
        suspend = self._tenure.settings.idle_action == "suspend"
        ending = self._stored.untold = notices.culled(deadline, suspend)
        self._tenure.end(ending, notices.stopped(ending), "suspend" if suspend else "end")
        if suspend:
            await self._give_up_pod(State.SUSPENDED)
            return
        await self._vacate()
        if self._room.has_waiting_cell:  # it came as the culler fired, and gets a new pod
            await self._rest(State.SUSPENDED)
        else:
            self._room.tell_notebooks(Notice(ending.message))
            await self._rest(State.ENDED)

    async def _recover(self, ending: Termination) -> None:
        began = self._services.now()
        delay = self._crashes.died(began - self._stored.since)
        self._stored.untold = None if self._tenure.end(ending, self.notice(ending)) else ending
        self.reason = ending.message
        if self._room.has_waiting_cell and (notice := self.untold()):
            self._room.tell_waiting_cell(notice)
        if self._crashes.stopped:
            self.reason = f"It died {self._crashes.count} times in a row soon after starting. {ending.message}"
            await self._give_up_pod(State.FAILED)
        elif not (self._room.audience and self._seat.autorestart):
            await self._give_up_pod(State.SUSPENDED)
        else:
            if not self._room.has_waiting_cell:  # JupyterLab drops every cell that it has sent when it reads this
                self._room.voice.status("restarting")
            await self._replace(delay)
            self._services.metrics.restart_seconds.observe(self._services.now() - began)
            self._room.voice.status("idle")

    async def _replace(self, delay: float = 0) -> None:
        """A new pod, once the old one is confirmed gone. Only a Refusal comes out of it."""
        try:
            self._stored.state = State.STOPPING
            await asyncio.gather(self._tenure.lodging.vacated(self._tenure.settings), asyncio.sleep(delay))
            await self._seat.relaunch()
        except Refusal as refusal:
            await self._fail(refusal)
            raise
        except Exception as error:
            self._services.log.exception("eg-proxies could not restart kernel %s.", self._seat.kernel_id)
            unexpected = Refusal(f"Unexpected {type(error).__name__}. The gateway's log has more.", 500)
            await self._fail(unexpected)
            raise unexpected from None
        await self._sharing.save()

    async def _fail(self, refusal: Refusal) -> None:
        if refusal.reason != "stuck":
            with suppress(Refusal):
                await self._tenure.lodging.vacated(self._tenure.settings, CLEANUP_WAIT)
        told = self._room.fail_waiting_cells(notices.start_failed(str(refusal)))
        before = self._stored.untold
        death = f"{before.message}\n" if before and before.cause is not Cause.LAUNCH_FAILED else ""
        self._stored.untold = (
            None if told else Termination(Cause.LAUNCH_FAILED, f"{death}The restart failed: {refusal}")
        )
        await self._rest(State.FAILED)

    async def _give_up_pod(self, state: State) -> None:
        if state is State.SUSPENDED:
            self._services.metrics.suspends.inc()
        await self._vacate()
        await self._rest(state)

    async def _vacate(self) -> None:
        self._room.resume()
        with suppress(Refusal):  # the deletion goes on, and a wake waits for it again
            await self._tenure.lodging.vacated(self._tenure.settings)

    async def _rest(self, state: State) -> None:
        self._stored.state, self._stored.since = state, self._services.now()
        await self._sharing.save()
