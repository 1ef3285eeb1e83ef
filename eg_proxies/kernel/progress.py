"""Keeps the line under a kernel's waiting cells true."""

import asyncio
from collections.abc import Callable

from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.saver import Saver
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.launch.failures import progress_of
from eg_proxies.launch.launcher import Launch
from eg_proxies.messaging import notices
from eg_proxies.messaging.router import MessageRouter

FIRST_AFTER = 2.0  # a quicker wake needs no line
EVERY = 1.0  # a place in the queue changes with no event of this kernel's


class Progress:
    def __init__(
        self,
        router: MessageRouter,
        current: CurrentPod,
        pods: PodCache,
        saver: Saver,
        launch: Callable[[], Launch | None],
    ) -> None:
        self._router = router
        self._current = current
        self._pods = pods
        self._saver = saver
        self._launch = launch
        self._timer: asyncio.TimerHandle | None = None

    def update(self) -> None:
        if (
            self._router.holds_cell
            or self._router.commands.running
            or (self._current.unreachable and self._router.sent.cells)
        ):
            self._timer = self._timer or asyncio.get_running_loop().call_later(FIRST_AFTER, self._show)
        elif self._timer:
            self._timer.cancel()
            self._timer = None
            self._router.progress.remove()

    def _show(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(EVERY, self._show)
        text = self._current.unreachable or self._saver.progress or self._awaited()
        self._router.progress.show(text, self._router.waiting_cells(with_sent=bool(self._current.unreachable)))

    def _awaited(self) -> str:
        """With no launch of this gateway's, the pods still show what another replica's has come to."""
        if self._current.connection and not self._current.termination():
            return "Waiting for the kernel."
        if (launch := self._launch()) and (words := launch.progress()):
            return notices.waiting(words)
        pods = [pod for pod in self._pods.present() if pod.is_kernel]
        return notices.waiting(progress_of(pods[-1]) if pods else "Starting the kernel")
