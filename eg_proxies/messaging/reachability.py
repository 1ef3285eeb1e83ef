"""Whether a pod can be reached. Kubernetes shows a lost node's pods as running for five minutes."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.model.types import Clock

QUIET = 15.0  # a kernel that has said nothing for this long is probed
PAUSE = 2.0  # after a probe that failed
# It counts as unreachable only after both, so that a stall of the gateway's own is not held against it.
LEAST_MISSES = 3
LEAST_SILENCE = 30.0


class Reachability:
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
