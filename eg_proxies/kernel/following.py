"""Brings a kernel up to date with what another gateway has done to it."""

import asyncio
from dataclasses import dataclass

from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.host import Host
from eg_proxies.kernel.states import StateMachine
from eg_proxies.kernel.transitions import SHUT_DOWN
from eg_proxies.launch.cleaner import PodCleaner
from eg_proxies.launch.footprint import Footprint
from eg_proxies.messaging import notices
from eg_proxies.messaging.notices import Notice, Outlook
from eg_proxies.messaging.router import MessageRouter
from eg_proxies.model.causes import PLANNED, Cause
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.types import Clock
from eg_proxies.sessions.record import KernelRecord, State, StoredSession
from eg_proxies.sessions.sync import SessionSync
from eg_proxies.sessions.turns import Turns


@dataclass(frozen=True)
class Follower:
    clock: Clock
    host: Host
    machine: StateMachine
    router: MessageRouter
    current: CurrentPod
    cleaner: PodCleaner
    session: SessionSync
    turns: Turns

    @property
    def record(self) -> KernelRecord:
        return self.machine.record

    def take_up(self, stored: StoredSession) -> None:
        """Follow the record of another gateway, at a revival or at the beginning of a turn."""
        before, theirs = self.record, stored.record
        self.machine.follow(theirs)
        self.session.follow(stored)
        if before.state is theirs.state is State.RUNNING and before.pod_name == theirs.pod_name:
            return
        is_news = before.state is State.RUNNING or theirs.termination != before.termination
        why = stored.untold or theirs.termination if is_news else None
        self.current.detach(why, self._notice(theirs))
        if theirs.losses != before.losses and theirs.last_loss and theirs.last_loss != theirs.termination:
            self.router.pages.announce_to_open_pages(theirs.last_loss)
        if not stored.untold:
            self.router.pages.mark_told(None)
        self.router.kernel_info = theirs.kernel_info
        self.router.activity.last_active = self.clock() if stored.busy else stored.last_active
        self.cleaner.track(Footprint(theirs.pod_name, True, theirs.application, theirs.has_companions))
        self.current.adopt(was_busy=stored.busy)
        if theirs.state is State.RUNNING:
            self.host.pod_attached(theirs, self.current.pod)

    async def begin_turn(self, seconds: float, patience: float) -> bool:
        """Lock the kernel, and catch up with other replicas. Returns False if one of them has ended the kernel."""
        if not self.session.is_open:
            return True
        is_stored = await self.turns.begin(seconds + self.record.launch_timeout, patience)
        if self.session.is_behind and self.session.latest:
            self.take_up(self.session.latest)
        try:
            await self.current.read_pods(patience)
        except asyncio.TimeoutError:
            raise Refusal("The Kubernetes API server cannot be reached.", 503, Failure.SESSION) from None
        if not is_stored and self.session.latest:
            if self.record.state is not State.RUNNING or self.current.termination():
                return False
            self.session.store_again()  # a session that is missing while its pod runs was lost, and not deleted
        return not (self.session.ended_elsewhere or self.record.state is State.ENDED)

    def _notice(self, theirs: KernelRecord) -> Notice | None:
        """For a cell that was running here when another replica ended its pod."""
        why = theirs.termination
        if theirs.state is State.ENDED or (why and why.cause in (*PLANNED, Cause.SHUTDOWN, Cause.OVER_CEILING)):
            return notices.stopped(why or SHUT_DOWN, theirs.home)
        if why is None or why.cause is Cause.RESTARTED:
            return None
        if theirs.state is State.RUNNING:
            return notices.pod_ended(why, Outlook.RESTARTED, self.current.memory, theirs.kept_home)
        return notices.pod_ended(why, Outlook.WAITING, self.current.memory, theirs.home)
