"""Takes this replica's turn at a kernel, and brings the kernel up to date with what other gateways have done to it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from eg_proxies.kernel.context import Context
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.launch.cleaner import PodCleaner
from eg_proxies.launch.footprint import Footprint
from eg_proxies.messaging.notices import Outlook
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.sessions.record import State, StoredSession
from eg_proxies.sessions.turns import NoTurn, Turns

MAX_WAIT_ON_ONE_LOCK = 300.0


class EndedElsewhere(Refusal):
    def __init__(self) -> None:
        super().__init__("Another replica of the gateway has shut this kernel down.", 409, Failure.CANCELLED)


class Follower:
    def __init__(self, context: Context, current: CurrentPod, cleaner: PodCleaner, turns: Turns) -> None:
        self._context = context
        self._current = current
        self._cleaner = cleaner
        self.turns = turns
        self.outage = ""  # why the last turn could not be had, unless another replica was at work

    @property
    def deletion_wait(self) -> float:
        """How long a turn allows for a pod's deletion."""
        return self._cleaner.timeout or MAX_WAIT_ON_ONE_LOCK

    def take_up(self, stored: StoredSession) -> None:
        """Follow the record of another gateway, at a revival or at the beginning of a turn."""
        context, theirs = self._context, stored.record
        before = context.record
        context.machine.follow(theirs)
        context.session.follow(stored)
        if before.state is theirs.state is State.RUNNING and before.pod_name == theirs.pod_name:
            return
        outlooks = {State.RUNNING: Outlook.RESTARTED, State.ENDED: Outlook.ENDED}
        self._current.detach(theirs.news, outlooks.get(theirs.state, Outlook.WAITING))
        context.router.take_over(theirs.kernel_info, context.clock() if stored.busy else stored.last_active)
        self._cleaner.track(Footprint(theirs.pod_name, True, theirs.application, theirs.has_companions))
        self._current.adopt(was_busy=stored.busy)
        if theirs.state is State.RUNNING:
            context.host.pod_attached(theirs, self._current.pod)

    @asynccontextmanager
    async def turn(self, patience: float | None = None) -> AsyncIterator[None]:
        """Lock the kernel for the block, and catch up first. Raises EndedElsewhere, or a Refusal for the session."""
        try:
            await self.begin_turn(patience or self.turns.patience)
            yield
        finally:
            self.turns.end()

    async def begin_turn(self, patience: float) -> None:
        """The same, where `turns.end` must follow."""
        context, session = self._context, self._context.session
        if not session.is_open:
            return
        try:
            is_stored = await self.turns.begin(self.deletion_wait + context.record.launch_timeout, patience)
            if session.is_behind and session.latest:
                self.take_up(session.latest)
            await self._read_pods(patience)
        except Refusal as refusal:
            self.outage = "" if isinstance(refusal, NoTurn) and refusal.is_held else str(refusal)
            raise
        self.outage = ""
        if not is_stored and session.latest:
            if context.record.state is not State.RUNNING or self._current.termination():
                raise EndedElsewhere
            session.store_again()  # a session that is missing while its pod runs was lost, and not deleted
        if session.ended_elsewhere or context.record.state is State.ENDED:
            raise EndedElsewhere

    async def _read_pods(self, patience: float) -> None:
        try:
            await self._current.read_pods(patience)
        except asyncio.TimeoutError:
            raise Refusal("The Kubernetes API server cannot be reached.", 503, Failure.SESSION) from None
