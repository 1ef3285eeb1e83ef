"""One kernel across all its pods: takes what the gateway, the notebooks and the pods ask for, and puts it in order.

Every change of state happens inside an operation. Between operations, `_settle` looks for the next one.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial

from eg_proxies.config.settings import Settings
from eg_proxies.config.variables import redacted
from eg_proxies.gateway.managed import View
from eg_proxies.gateway.manager_adapter import KernelManagerAdapter
from eg_proxies.kernel.culler import Culler
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.events import Operations, outcome
from eg_proxies.kernel.idleness import Deadline, Usage, next_deadline
from eg_proxies.kernel.transitions import CLEANUP_WAIT, Transitions
from eg_proxies.launch.launcher import Launch
from eg_proxies.launch.plan import Plan
from eg_proxies.messaging import notices
from eg_proxies.messaging.notices import Notice
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json
from eg_proxies.runtime.services import Services
from eg_proxies.sessions.following import follow
from eg_proxies.sessions.record import PODLESS, KernelRecord, State
from eg_proxies.sessions.sync import SessionSync

PATIENCE = 30.0
PAUSE_AFTER_ERROR = 2.0

SHUT_DOWN = Termination(Cause.SHUTDOWN, "This kernel was shut down.")
GATEWAY_STOPPED = Termination(Cause.SHUTDOWN, "This kernel was shut down because its gateway stopped.")
CULLED_BY_GATEWAY = Termination(Cause.CULLED, "This kernel was shut down by the gateway's own culler.")


class Kernel:
    def __init__(
        self,
        services: Services,
        seat: KernelManagerAdapter,
        settings: Settings,
        stored: KernelRecord,
        on_gone: Callable[[], object],
    ) -> None:
        self._services = services
        self._on_gone = on_gone
        self.seat = seat
        self.settings = settings
        self.stored = stored
        self.tenure = CurrentPod(services, seat, stored, self, self._check)
        self.room = self.tenure.conversation
        self._lodging = self.tenure.lodging
        self._sharing = SessionSync(services, seat, stored, partial(self._stop, None, with_claims=False))
        self._operations = Operations(services.log, self._settle)
        self._culler = Culler(services.now, self.deadline, self._warn, lambda: self._operate(self._expire))
        self._moves = Transitions(services, seat, stored, self.tenure, self._sharing)
        self._restart: asyncio.Future[None] | None = None
        self._end: asyncio.Future[None] | None = None
        seat.hand_to(self)

    @property
    def ending(self) -> bool:
        return self._end is not None

    # What the gateway asks for

    async def start(self, plan: Plan) -> None:
        async def start() -> None:
            try:
                await self.launch(plan)
            except BaseException:
                self._stop(None, with_claims=True, cancel=False)
                raise
            self._lodging.claims.clear()

        try:
            await outcome(self._operations.add(start))
        except Exception:
            await asyncio.wait([self._stop(None, with_claims=True)], timeout=CLEANUP_WAIT)
            raise

    async def launch(self, plan: Plan) -> None:
        """Within an operation, which EG's `launch_process` has brought here."""
        self.settings, self.stored.launch_timeout, self.stored.policy = plan.settings, plan.timeout, plan.policy
        launch = Launch(self._services, self._lodging, self.stored, plan, self.seat.kernelspec, self._sharing.save)
        try:
            self.tenure.begin(await launch.run(self.tenure.record_end))
        except Refusal as refusal:
            refusal.args = (redacted(str(refusal), plan.env),)
            if pod := launch.lookout.pod:
                self.tenure.record_end(Termination(Cause.LAUNCH_FAILED, str(refusal)), pod)
            raise
        except asyncio.CancelledError:
            if pod := launch.lookout.pod:
                self.tenure.record_end(SHUT_DOWN, pod)
            raise

    async def restart(self) -> None:
        if self._end:
            raise Refusal("The kernel is being shut down.", 409)
        if self._restart is None or self._restart.done():  # a second press joins the first
            self.room.hold()
            self._restart = self._operate(self._moves.restart)
        await outcome(self._restart)

    async def interrupt(self) -> None:
        self.room.fail_waiting_cells(Notice("The cell was interrupted before it began.", "KeyboardInterrupt"))
        await self.tenure.interrupt()

    async def shutdown(self, *, culled: bool) -> None:
        end = self._stop(CULLED_BY_GATEWAY if culled else SHUT_DOWN, with_claims=not culled)
        await asyncio.wait([end], timeout=self.settings.deletion_timeout or None)

    async def close(self) -> None:
        """The gateway is stopping."""
        if self.settings.keep_kernels_on_exit and self._sharing.on and self.seat.registered and not self._end:
            # After any operation in progress, since the next gateway must not find half a restart.
            self._end = self._operations.add(self._sharing.save_use)
            await self._end
            self.tenure.let_go(None)
        else:
            await asyncio.wait([self._stop(GATEWAY_STOPPED, with_claims=False)])

    def leave_gateway(self) -> None:
        """Spare it EG's own shutdown, which would wait again. A kernel that was kept keeps its session."""
        self.seat.leave()
        if self.stored.state is State.ENDED:
            self.seat.delete_session()

    def terminate(self) -> "asyncio.Future[None]":
        """Delete the pod. If no operation of ours asked for that, the kernel is left suspended."""

        async def confirmed() -> None:
            await asyncio.wait([self._operate(self._moves.terminate)])
            await self._lodging.vacate(self.settings)

        if self.stored.state is State.RUNNING:
            return self._services.spawn(confirmed())
        return self._lodging.vacate(self.settings)

    def view(self) -> View:
        state = "busy" if self.room.busy else "idle"
        if self.stored.state in (State.QUEUED, State.STARTING):
            state = "starting"
        own_timeout = self.stored.policy and self.stored.policy.idle_timeout is not None
        reason = self._moves.reason or (self.stored.untold.message if self.stored.untold else "")
        return View(state, self.room.activity.last_active, reason, not (own_timeout or self._operations))

    def snapshot(self) -> Json:
        self.stored.last_active = self.room.activity.last_active
        if not self.room.activity.unproven:
            self.stored.busy = self.room.busy
        return self.stored.to_json()

    def deadline(self) -> Deadline | None:
        stored, keep = self.stored, self.settings.suspend_timeout
        if stored.state in PODLESS:
            return Deadline(stored.since + keep, None, keep, False) if keep and not self.room.busy else None
        if stored.state is not State.RUNNING:
            return None
        usage = Usage(stored.since, self.room.activity.last_active, self.room.busy, self.room.audience.alone_since)
        return next_deadline(usage, stored.policy.idle_timeout if stored.policy else None, self.settings)

    def revive(self) -> None:
        self.tenure.adopt()
        if self.stored.state is State.ENDED:  # its gateway was killed while shutting it down
            self._operate(partial(asyncio.sleep, 0))
        asyncio.get_event_loop().call_soon(self._settle)

    # What the conversation asks for

    def kernel_info(self) -> Json:
        return self.stored.kernel_info

    def untold(self) -> Notice | None:
        return self._moves.untold()

    def wanted(self) -> None:
        if self._end:
            self.room.fail_waiting_cells(notices.stopped(SHUT_DOWN))
            self.room.resume()
        else:
            self._operate(self._moves.wake)

    def usage_changed(self) -> None:
        if not (self._operations or self._end):
            self._culler.rearm()
            self._sharing.save_use_soon()
            self.tenure.watch_memory()

    def heard(self) -> None:
        self._settle()

    # Between operations

    def _settle(self) -> None:
        self._check()
        if not self._operations:
            self.room.resume()

    def _check(self) -> None:
        if self._operations or self._end:
            return
        if ending := self.tenure.ending():
            self.room.hold()
        if ending or self.tenure.excess() or self.tenure.has_strays():
            self._operate(self._moves.reconcile)

    def _warn(self, deadline: Deadline, left: float) -> None:
        self.room.tell_notebooks(notices.cull_warning(deadline, left, self.settings.idle_action == "suspend"))

    # Operations

    def _operate(self, work: Callable[[], Awaitable[None]]) -> "asyncio.Future[None]":
        async def run() -> None:
            async with AsyncExitStack() as turn:
                try:
                    if self._end:
                        raise Refusal("The kernel is being shut down.", 409)
                    if await self._catch_up(turn, self.settings.deletion_timeout or PATIENCE):
                        self._moves.reason = ""
                        await work()
                except Refusal as refusal:
                    self._moves.reason = str(refusal)
                    if self.room.link is None:
                        self.room.fail_waiting_cells(notices.start_failed(str(refusal)))
                    raise
                except Exception:
                    await asyncio.sleep(PAUSE_AFTER_ERROR)  # whatever asked for this will ask again
                    raise

        self._culler.stop()
        return self._operations.add(run)

    async def _catch_up(self, turn: AsyncExitStack, patience: float) -> bool:
        """Follow what another replica has done. False if it has ended this kernel."""
        if not self._sharing.on:
            return True
        session = await turn.enter_async_context(
            self._sharing.turn(self.settings, self.stored.launch_timeout, patience)
        )
        if session:
            follow(session, self.stored, self.seat, self.tenure, self._moves.notice)
        await self.tenure.verify(patience)
        # A session that is missing while its pod runs was lost, and not deleted.
        if self.stored.state is State.ENDED or (session is None and (self.tenure.ending() or not self.stored.pod_uid)):
            self._stop(None, with_claims=False, cancel=False)
            return False
        if session is None:
            await self._sharing.save()
        return True

    async def _expire(self) -> None:
        if deadline := self._culler.due():
            await self._moves.expire(deadline)
        if self.stored.state is State.ENDED:
            self._stop(None, with_claims=False, cancel=False)

    def _stop(self, ending: Termination | None, *, with_claims: bool, cancel: bool = True) -> "asyncio.Future[None]":
        if self._end is None:
            if cancel:
                self._operations.cancel()
            self._end = self._operations.add(partial(self._finish, ending, with_claims=with_claims))
        return self._end

    async def _finish(self, ending: Termination | None, *, with_claims: bool) -> None:
        self._culler.stop()
        self._sharing.stop()
        with_claims |= not self.stored.since  # it never ran, so they hold nothing
        async with AsyncExitStack() as turn:
            if self.seat.registered:
                try:
                    await self._catch_up(turn, min(5, (self.settings.deletion_timeout or PATIENCE) / 2))
                except Exception:  # a DELETE works whatever else does not, but another replica may have made a pod
                    self._lodging.occupied = self._lodging.doubtful = True
            if ending and self.stored.state in PODLESS:
                self.tenure.record("forget", ending.cause.value, ending.message, None)
            self.tenure.end(ending or SHUT_DOWN, notices.stopped(ending or SHUT_DOWN))
            self.stored.state = State.ENDED
            self.room.fail_waiting_cells(notices.stopped(ending or SHUT_DOWN))
            self.room.resume()
            self.room.voice.status("dead")
            dismantling = self._services.spawn(self._lodging.dismantle(self.settings, with_claims=with_claims))
            dismantling.add_done_callback(lambda _: self._on_gone())
            await self._sharing.save()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._lodging.cleared.wait(), self.settings.deletion_timeout or None)
        self._services.spawn(self.seat.give_up())
