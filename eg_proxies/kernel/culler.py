"""One kernel's timer: it warns once before a deadline, and fires at it. Nothing polls."""

import asyncio
from collections.abc import Callable

from eg_proxies.kernel.idleness import Deadline


class Culler:
    """Activity only moves a deadline later, so the timer is left to fire and look again. `rearm` is for the rest."""

    def __init__(
        self,
        clock: Callable[[], float],
        deadline: Callable[[], Deadline | None],
        warn: Callable[[Deadline, float], None],
        expire: Callable[[], object],
    ) -> None:
        self._clock = clock
        self._deadline = deadline
        self._warn = warn
        self._expire = expire
        self._timer: asyncio.TimerHandle | None = None
        self._warned: Deadline | None = None

    def due(self) -> Deadline | None:
        deadline = self._deadline()
        return deadline if deadline and deadline.at <= self._clock() else None

    def rearm(self) -> None:
        self.stop()
        if deadline := self._deadline():
            at = deadline.warn_at if deadline.warn_at is not None and deadline != self._warned else deadline.at
            self._timer = asyncio.get_event_loop().call_later(max(0.001, at - self._clock()), self._fire)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _fire(self) -> None:
        deadline, now = self._deadline(), self._clock()
        if deadline and deadline.at <= now:
            self._expire()
            return
        if deadline and deadline.warn_at is not None and deadline.warn_at <= now and deadline != self._warned:
            self._warned = deadline
            self._warn(deadline, deadline.at - now)
        self.rearm()
