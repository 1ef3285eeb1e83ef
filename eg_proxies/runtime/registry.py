"""All the kernels of ours in one gateway, from the first launch until the gateway exits."""

import asyncio
from functools import partial

from eg_proxies.config.settings import Settings
from eg_proxies.gateway.manager_adapter import KernelManagerAdapter
from eg_proxies.gateway.routes import Sources
from eg_proxies.kernel.kernel import Kernel
from eg_proxies.model.errors import Refusal
from eg_proxies.runtime.orphans import Sweeper
from eg_proxies.runtime.services import Services
from eg_proxies.runtime.status import kernel_rows, metrics_page
from eg_proxies.sessions.record import KernelRecord

EXIT_WAIT = 18.0  # with the API threads' own timeouts, this stays inside the chart's 30 s of grace


class KernelRegistry:
    def __init__(self, services: Services) -> None:
        self.services = services
        self._kernels: dict[str, Kernel] = {}
        self._sweepers: dict[str, Sweeper] = {}
        self._closing = False
        self._include(services.operator)

    def sources(self) -> Sources:
        kernels, services = self._kernels.values(), self.services
        return Sources(
            partial(metrics_page, services, kernels), partial(kernel_rows, services, kernels), services.history
        )

    def add(
        self, seat: KernelManagerAdapter, settings: Settings, stored: KernelRecord, *, revived: bool = False
    ) -> Kernel:
        kernel_id = seat.kernel_id
        if self._closing:
            raise Refusal("The gateway is stopping. Try again in a moment.", 503, "cancelled")
        if kernel_id in self._kernels and not revived:
            raise Refusal(f"KERNEL_ID={kernel_id} is in use, by a kernel that is starting or being removed.", 409)
        self._include(settings)
        kernel = Kernel(self.services, seat, settings, stored, partial(self._kernels.pop, kernel_id, None))
        self._kernels[kernel_id] = kernel
        return kernel

    def is_starting(self, kernel_id: str) -> bool:
        kernel = self._kernels.get(kernel_id)
        return kernel is not None and not (kernel.ending or kernel.seat.registered)

    async def close(self) -> None:
        """Start every deletion at once, those of launches in flight too."""
        self._closing = True
        if closing := {asyncio.ensure_future(kernel.close()): kernel for kernel in self._kernels.values()}:
            _, late = await asyncio.wait(closing, timeout=EXIT_WAIT)
            if late:
                self.services.log.warning("eg-proxies exits with %d deletions unconfirmed.", len(late))
            for kernel in closing.values():
                kernel.leave_gateway()
        await self.services.history.flush(2)
        self.services.close()

    def _include(self, settings: Settings) -> None:
        self.services.history.include(settings)
        name = self.services.installation(settings)
        if name not in self._sweepers:
            self._sweepers[name] = Sweeper(self.services, settings, self._kernels, self._namespaces)
        self._sweepers[name].follow(settings)

    def _namespaces(self) -> set[str]:
        return {self.services.site.namespace, *(kernel.stored.namespace for kernel in self._kernels.values())}
