"""The process proxy: EG's calls in, the kernel's lifecycle out.

EG builds a new proxy for each pod. Whatever must last longer belongs to the kernel.
"""

import asyncio
import os
import signal
from abc import ABCMeta
from typing import Any

from enterprise_gateway.services.processproxies.k8s import KubernetesProcessProxy
from traitlets import MetaHasTraits

from eg_proxies.config.policy import Policy, ResourceLimits, decide
from eg_proxies.config.precedence import Resolution, resolve
from eg_proxies.config.settings import Settings
from eg_proxies.gateway.env_leak_guard import refuse_borrowed_env
from eg_proxies.gateway.errors import as_refusal, as_reply
from eg_proxies.gateway.managed import ATTRIBUTE
from eg_proxies.gateway.manager_adapter import KernelManagerAdapter
from eg_proxies.gateway.planning import plan_launch
from eg_proxies.gateway.setup import fleet_of, traitlets_config
from eg_proxies.gateway.starts import forget_start, spare_launch_timeout
from eg_proxies.kernel.kernel import Kernel
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json
from eg_proxies.sessions.record import KEY, KernelRecord, read_stored


class _Meta(MetaHasTraits, ABCMeta):
    pass


class ManagedKubernetesProcessProxy(KubernetesProcessProxy, Settings, metaclass=_Meta):
    """A fresh pod for each launch, confirmed deletion, limits, idle suspension and explained deaths."""

    def __init__(self, kernel_manager: Any, proxy_config: Json) -> None:
        self._loop = asyncio.get_event_loop()
        self._fleet = fleet_of(kernel_manager.parent.parent)
        self._termination: asyncio.Future[None] | None = None
        self._resolution = Resolution()
        self._refusal: Refusal | None = None
        try:
            self._resolve(kernel_manager, proxy_config or {})
        except Refusal as refusal:  # a revival must go on all the same
            self._refusal, proxy_config = refusal, {}
        self.response_socket = None  # EG needs it to refuse a bad port_range, before it has set it
        with as_reply(), as_refusal():
            super().__init__(kernel_manager, proxy_config or {})
        self._fleet.services.responses.forget(self.kernel_id)  # until a pod is asked for
        spare_launch_timeout(kernel_manager)

    async def launch_process(self, kernel_cmd: list[str], **kwargs: Any) -> "ManagedKubernetesProcessProxy":
        kernel = self._kernel
        with as_reply():
            try:
                await self._launch(kernel, kernel_cmd, kwargs["env"])
            except Exception as error:
                if isinstance(error, Refusal):
                    self._fleet.services.metrics.launch_failures.labels(error.reason).inc()
                    self.log.warning("eg-proxies could not launch kernel %s: %r", self.kernel_id, str(error))
                if kernel is None:
                    forget_start(self.kernel_manager, self._fleet.is_starting(self.kernel_id))
                raise
        return self

    def terminate_container_resources(self) -> bool | None:
        """Delete this proxy's pod.

        On the event loop it only begins, and `poll` tells when it is confirmed. From another thread it waits,
        and returns False if `deletion_timeout` passes first.
        """
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return asyncio.run_coroutine_threadsafe(self._terminated(), self._loop).result()
        self._terminate()
        return None

    def poll(self) -> bool | None:
        """A kernel with no pod is alive: EG would forget any other."""
        return False if self._termination and self._termination.done() else None

    def kill(self) -> bool | None:
        return self.terminate_container_resources()

    def shutdown_listener(self) -> None:
        self.terminate_container_resources()

    def send_signal(self, signum: int) -> bool | None:
        if signum == signal.SIGKILL:
            return self.kill()
        if signum and self._kernel:
            asyncio.run_coroutine_threadsafe(self._kernel.tenure.signal(signum), self._loop)
        return self.poll()

    def get_process_info(self) -> Json:
        """The stock proxy's keys stay, so that a gateway that is rolled back can revive a running kernel."""
        self._mirror()
        info: Json = super().get_process_info()
        return info | {KEY: self._kernel.snapshot()} if self._kernel else info

    def load_process_info(self, process_info: Json) -> None:
        super().load_process_info(process_info)
        manager, stored = self.kernel_manager, read_stored(process_info)
        seat, request = KernelManagerAdapter(manager), manager._launch_args.get("env", {})
        seat.revived(process_info["comm_port"])
        if KEY not in process_info:
            self._complete(stored, request)
        self._fleet.add(seat, self, stored, revived=True).revive()
        self._fleet.services.sessions.count(self.kernel_id)

    @property
    def _kernel(self) -> Kernel | None:
        return getattr(self.kernel_manager, ATTRIBUTE, None)

    def _resolve(self, manager: Any, kernelspec: Json) -> None:
        config = traitlets_config(
            manager.parent.parent,
            (item.__name__ for item in reversed(type(self).__mro__) if issubclass(item, Settings)),
        )
        self._resolution = resolve(self, kernelspec, config, os.environ)
        for name in self._resolution.shadowed:
            self._fleet.services.warn_once(f"kernelspec {manager.kernel_name} shadows the operator's {name}.")

    async def _launch(self, kernel: Kernel | None, command: list[str], env: dict[str, str]) -> None:
        if kernel is None:
            refuse_borrowed_env(self.kernel_manager)
        if self._refusal:
            raise self._refusal
        plan = plan_launch(
            self, self._resolution, self._fleet.services.site, command, env, kernel.stored if kernel else None
        )
        if kernel:
            await kernel.launch(plan)
        else:
            stored = KernelRecord(user=plan.user, namespace=plan.namespace, first_name=plan.name)
            await self._fleet.add(KernelManagerAdapter(self.kernel_manager), self, stored).start(plan)
        self._mirror()

    def _complete(self, stored: KernelRecord, request: dict[str, str]) -> None:
        """A stock session gets today's idle timeout. Its pod predates any ceiling, which holds from its next."""
        stored.user = request.get("KERNEL_USERNAME", "")
        if hasattr(self, "plural"):
            stored.application = stored.pod_name.removesuffix("-driver")
        try:
            timeout = decide(self, self._resolution, request, self.kernel_manager.cull_idle_timeout).idle_timeout
        except Refusal:
            timeout = self.cull_idle_timeout
        stored.policy = Policy(ResourceLimits(), ResourceLimits(), timeout)

    def _mirror(self) -> None:
        """Fill the stock proxy's attributes, which subclasses and stored sessions use."""
        if kernel := self._kernel:
            stored, address, pod = kernel.stored, kernel.seat.address, kernel.tenure.pod
            self.kernel_pod_name = self.container_name = self.assigned_host = stored.pod_name
            self.kernel_namespace, self.delete_kernel_namespace = stored.namespace, stored.owns_namespace
            self.ip = self.assigned_ip = self.comm_ip = address["ip"]
            self.comm_port = address["comm_port"]
            self.assigned_node_ip = pod.node_ip if pod else None

    def _terminate(self) -> None:
        if self._termination is None and self._kernel:
            self._termination = self._kernel.terminate()

    async def _terminated(self) -> bool | None:
        self._terminate()
        if self._termination:
            await asyncio.wait([self._termination], timeout=self.deletion_timeout or None)
        return None if self._termination is None or self._termination.done() else False
