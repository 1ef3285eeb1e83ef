"""What one kernel has in the cluster, and how it is taken away again.

Each removal runs in the background until it is confirmed. Callers only decide how long to wait for it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from eg_proxies.config.parsing.durations import duration_label
from eg_proxies.config.settings import Settings
from eg_proxies.kube.api import ApiError
from eg_proxies.kube.deletion import PodDeletion
from eg_proxies.kube.namespaces import remove_namespace
from eg_proxies.kube.objects import remove_application, remove_claims, remove_companions
from eg_proxies.kube.pod import Pod
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.kube.retries import MAX_REFUSALS, persistently
from eg_proxies.launch.admission import Ticket
from eg_proxies.launch.script import Script
from eg_proxies.model.errors import Refusal
from eg_proxies.runtime.services import Services
from eg_proxies.sessions.record import KernelRecord

LATE_CREATE = 5.0  # how long after the API server answers again a create that we gave up on may still land
FORCE_TIME = 5.0


class PodCleaner:
    def __init__(self, services: Services, kernel_id: str, stored: KernelRecord, on_change: Callable[[], None]) -> None:
        self._services = services
        self._kernel_id = kernel_id
        self._stored = stored
        self.group = PodCache(services.api, stored.namespace, kernel_id, on_change)
        services.feed.add(self.group)

        # A launch notes here whatever it may have left.
        self.occupied = False
        self.doubtful = False  # a create's outcome is unknown
        self.ticket: Ticket | None = None
        self.script: Script | None = None
        self.calls: set[asyncio.Future[Any]] = set()  # creates in flight, which cannot be called back
        self.claims: list[tuple[str, str, str]] = []  # those that a first start made, until it succeeds

        self.cleared = asyncio.Event()  # the kernel is over, and nothing of it is known to be left
        self._teardown: asyncio.Future[None] | None = None
        self._requested = asyncio.Event()
        self._only: set[str] | None = None
        self._deletion = PodDeletion(self.group)
        self._trouble = ""

    @property
    def vacating(self) -> bool:
        return self._teardown is not None and not self._teardown.done()

    def vacate(self, settings: Settings) -> "asyncio.Future[None]":
        self._only = None
        if self._teardown is None or self._teardown.done():
            self._requested.clear()
            self._deletion = PodDeletion(self.group, self._doomed)
            self._teardown = self._services.spawn(self._tear_down(settings))
        return self._teardown

    async def vacated(self, settings: Settings, timeout: float | None = None) -> None:
        """Raises a Refusal that names the stuck pod. Its deletion goes on."""
        if timeout is None and settings.deletion_timeout:
            timeout = settings.deletion_timeout + (FORCE_TIME if settings.on_deletion_timeout == "force" else 0)
        teardown = self.vacate(settings)
        await asyncio.wait([teardown], timeout=timeout)
        if teardown.done():
            return teardown.result()  # one that broke has confirmed nothing
        self._only = {pod.uid for pod in self.group.known()}  # a later pod may be another replica's
        stuck = self._deletion.remaining()
        what = f"Pod {stuck[0].name}" if stuck else f"Pod {self._stored.pod_name}"
        why = self._trouble or (f"node {stuck[0].node} has not reported it stopped" if stuck else "no answer")
        after = duration_label(settings.deletion_timeout)
        raise Refusal(f"{what} is not confirmed gone after {after} ({why}), so no second pod is started.", 504, "stuck")

    async def remove_strays(self) -> None:
        """Such as the pod of a create that we had given up on."""
        strays = {pod.uid for pod in self.strays()}
        await persistently(when=lambda _: True)(PodDeletion(self.group, lambda pod: pod.uid in strays).request)

    def strays(self) -> list[Pod]:
        ours = self._stored.pod_uid
        others = (pod for pod in self.group.present() if not pod.deleting and pod.uid != ours)
        return [pod for pod in others if pod.is_kernel or not ours]

    async def dismantle(self, settings: Settings, *, with_claims: bool) -> None:
        """The kernel is over. `with_claims` lets volume claims go with a namespace that we made."""
        while True:
            teardown = self.vacate(settings)
            await self._requested.wait()
            if self._stored.owns_namespace:
                await self._keep_trying(lambda: self._remove_namespace(with_claims))
            await teardown
            if self.claims:
                await self._keep_trying(self._remove_claims)
            self.cleared.set()
            if not self.doubtful:
                break
            await asyncio.sleep(LATE_CREATE)
            self.occupied, self.doubtful = True, False
        with suppress(OSError):
            (self._services.site.pod_templates / f"kpt_{self._kernel_id}").unlink()
        self._services.feed.remove(self.group)

    def release_ticket(self) -> None:
        if self.ticket:
            self._services.admission.leave(self.ticket)
            self.ticket = None

    def _doomed(self, pod: Pod) -> bool:
        return self._only is None or pod.uid in self._only

    async def _tear_down(self, settings: Settings) -> None:
        if self.script:
            self.doubtful |= self.script.running
            await self.script.kill()
            self.script = None
        if self.calls:
            await asyncio.wait(self.calls)
        if self.occupied:
            began = self._services.now()
            await self._remove_pods(settings)
            self._services.metrics.deletion_seconds.observe(self._services.now() - began)
        self._requested.set()
        self.occupied = False
        self.release_ticket()
        if self._stored.has_companions:
            api, namespace = self._services.api, self._stored.namespace
            await self._keep_trying(lambda: remove_companions(api, namespace, self._kernel_id))
            self._stored.has_companions = False

    async def _remove_pods(self, settings: Settings) -> None:
        await self._keep_trying(self._deletion.request)
        self._requested.set()
        force = settings.on_deletion_timeout == "force" and settings.deletion_timeout
        try:
            await asyncio.wait_for(self._confirm(), force or None)
        except asyncio.TimeoutError:
            for pod in self._deletion.remaining():
                self._services.log.warning("eg-proxies forces pod %s away. Its processes may still run.", pod.name)
            await self._keep_trying(self._deletion.force)

    async def _confirm(self) -> None:
        if name := self._stored.application:  # first, or its operator could make more pods
            api, namespace = self._services.api, self._stored.namespace
            await self._keep_trying(lambda: remove_application(api, namespace, name))
            self._stored.application = ""
        await self._keep_trying(self._deletion.confirm)

    async def _remove_namespace(self, with_claims: bool) -> None:
        name = self._stored.namespace
        if why := await remove_namespace(self._services.api, name, self._kernel_id, with_claims=with_claims):
            self._services.log.warning("eg-proxies keeps namespace %s of kernel %s: %s.", name, self._kernel_id, why)

    async def _remove_claims(self) -> None:
        if not await remove_claims(self._services.api, self._stored.namespace, self._kernel_id, self.claims):
            self._services.log.info("eg-proxies keeps kernel %s's volume claim, which is in use.", self._kernel_id)

    async def _keep_trying(self, call: Callable[[], Awaitable[object]]) -> None:
        """A refusal ends it only if no pod is at stake, as in a namespace where we never had rights."""
        doubted = 0  # how many more refusals may be an outage's last effects

        async def attempt() -> None:
            try:
                await call()
            except ApiError:
                raise
            except Exception as error:  # such as a reply that cannot be read, which is as good as none
                words = f"unexpected {type(error).__name__}"
                if words != self._trouble:
                    self._services.log.exception("eg-proxies met an unexpected error, and tries again.")
                raise ApiError(0, words) from None

        def worth_repeating(error: ApiError) -> bool:
            nonlocal doubted
            doubted = MAX_REFUSALS if error.retryable else doubted - 1
            return doubted > 0 or bool(self._deletion.remaining())

        def note(error: ApiError) -> None:
            self._trouble = str(error)

        try:
            await persistently(note, worth_repeating)(attempt)
        except ApiError as error:
            self._services.log.warning("eg-proxies could not clean up after kernel %s: %s", self._kernel_id, error)
        self._trouble = ""
