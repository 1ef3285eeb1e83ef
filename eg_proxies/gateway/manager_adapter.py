"""Joins one of EG's kernel managers to its Kernel: the manager's calls go in, and the kernel's state comes out."""

import asyncio
import signal
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from datetime import datetime, timezone
from typing import Any

from enterprise_gateway.services.processproxies import k8s

from eg_proxies.gateway.direct_clients import admit_clients_of
from eg_proxies.gateway.errors import as_refusal, as_reply
from eg_proxies.gateway.planning import forget_start, plan_for, relaunch_arguments, unlink
from eg_proxies.gateway.relaunch import Relaunch
from eg_proxies.gateway.runtime import Runtime, library_runtime, rest_if_unused
from eg_proxies.kernel.context import IdleRule, KernelOptions
from eg_proxies.kernel.kernel import Kernel
from eg_proxies.kube.pod import Pod
from eg_proxies.launch.placement import Placement
from eg_proxies.launch.plan import Plan
from eg_proxies.messaging.connection import KERNEL_PORTS
from eg_proxies.model.tasks import is_set_within, log_unexpected
from eg_proxies.sessions.record import KernelRecord, State, StoredSession

_ATTRIBUTE = "_eg_proxies_adapter"  # on the kernel manager, which outlives every proxy
FINISH_WAIT = 10.0


def adapter_of(manager: Any) -> "KernelManagerAdapter | None":
    """None for another proxy's kernel, and for one of ours that has yet to be started."""
    return getattr(manager, _ATTRIBUTE, None)


class KernelManagerAdapter:
    kernel: Kernel

    def __init__(self, manager: Any, runtime: Runtime) -> None:
        self._manager = manager
        self.runtime = runtime
        self._in_gateway = runtime.guard is not None
        self.relaunch: Relaunch | None = None
        spec, shared = manager.kernel_spec, manager.parent
        number = signal.Signals.__members__.get(spec.env.get("EG_ALTERNATE_SIGINT", ""), signal.SIGINT)
        self._options = KernelOptions(
            kernel_id=manager.kernel_id,
            kernelspec=manager.kernel_name,
            language=spec.language.lower(),
            interrupt_signal=None if spec.interrupt_mode == "message" else number,
            autorestart=self._in_gateway and manager.autorestart,
            can_wake=self._in_gateway,
            buffers_offline=self._in_gateway and manager.parent.buffer_offline_messages,
            gateway_namespace=k8s.enterprise_gateway_namespace,
            gateway_culler=IdleRule(shared.cull_idle_timeout, shared.cull_connected, shared.cull_busy)
            if self._in_gateway
            else IdleRule(),
        )

    # From EG to the kernel

    async def start(self, proxy: Any, command: list[str], env: dict[str, str]) -> None:
        manager, registry, kernel_id = self._manager, self.runtime.registry, self._options.kernel_id
        try:
            plan = plan_for(proxy, command, env, None)
            if self.runtime.limits:
                self.runtime.limits.check_start(plan.user)
            await registry.require_lock(plan.timeout)
            record = KernelRecord(user=plan.user, namespace=plan.placement.namespace, first_name=plan.name)
            self._take_over(registry.add(self._options, plan.settings, record, self))
            if self.runtime.store:
                self.runtime.store.keep(kernel_id, self._first_session(proxy, plan.user))
            await self.kernel.start(plan)
        except Exception:
            namesake = registry.kernels.get(kernel_id)
            forget_start(manager, has_namesake=bool(namesake and not namesake.ending and not namesake.record.since))
            await self._rest()
            if not self._in_gateway:  # the program may try again with this manager
                vars(manager).pop(_ATTRIBUTE, None)
            raise

    def revive(self, proxy: Any, stored: StoredSession) -> None:
        # EG restores the shared manager's launch arguments, which this kernel's manager cannot use.
        arguments = self._manager._launch_args
        self._manager._launch_args = {name: arguments[name] for name in ("env", "kernel_headers") if name in arguments}
        self._take_over(self.runtime.registry.revive(self._options, proxy.settings, stored, self))

    async def restart(self, *_: object, **__: object) -> None:
        if not self._in_gateway and self.kernel.ending:  # a program may restart a kernel that has died
            await self.shutdown()
            await self._manager.start_kernel(**self._manager._launch_args)
        else:
            await self._kernel_on_this_loop().restart()

    async def interrupt(self) -> None:
        with as_reply():
            await self._kernel_on_this_loop().interrupt(self._options.interrupt_signal)

    async def shutdown(self, *_: object, **__: object) -> None:
        manager = self._manager
        await self._kernel_on_this_loop().shutdown()
        await self._rest()
        self.kernel_ended()
        if not self._in_gateway:
            manager.kernel = None
            vars(manager).pop(_ATTRIBUTE, None)

    def publish(self) -> None:
        """Fill in what the kernel model reads."""
        kernel, manager = self.kernel, self._manager
        starting = kernel.record.state in (State.QUEUED, State.STARTING)
        manager.execution_state = "starting" if starting else "busy" if kernel.busy else "idle"
        manager.last_activity = datetime.fromtimestamp(kernel.last_active, timezone.utc)
        manager.reason = kernel.reason
        manager.parent._kernel_connections[self._options.kernel_id] = kernel.connections

    # From the kernel to EG

    def check_launch(self, placement: Placement) -> None:
        if self.runtime.limits:
            self.runtime.limits.check_wake(self.kernel.record)
        proxy = self._manager.process_proxy
        proxy.configured_settings().checked()
        if not proxy.is_extended:  # a site's `launch_process` may supply what the kernelspec lacks
            with self._as_at_launch():
                command, options = relaunch_arguments(self._manager)
            plan_for(proxy, command, options["env"], placement).checked()

    @asynccontextmanager
    async def launching(self, placement: Placement) -> AsyncIterator[Plan]:
        limits = self.runtime.limits
        with limits.place_for(self._options.kernel_id) if limits else nullcontext():
            async with self._relaunching(placement) as plan:
                yield plan

    @asynccontextmanager
    async def _relaunching(self, placement: Placement) -> AsyncIterator[Plan]:
        manager = self._manager
        with as_refusal():
            manager._get_process_proxy()  # each pod has a proxy of its own
            command, options = relaunch_arguments(manager)
        proxy = manager.kernel = manager.process_proxy
        self.relaunch = Relaunch(placement)
        try:
            async with self.relaunch.around(proxy.launch_process(command, **options)) as plan:
                yield plan
        finally:
            self.relaunch = None
        if self.runtime.store:
            self.runtime.store.keep_process_info(self._options.kernel_id, proxy.get_process_info())

    def pod_attached(self, record: KernelRecord, pod: Pod | None) -> None:
        for name in KERNEL_PORTS:  # only a port of 0 is replaced
            setattr(self._manager, name, 0)
        self._manager.load_connection_info(record.address)
        self._manager.process_proxy.pod_attached(record, pod)

    def pod_stopping(self, deleted: "asyncio.Future[None]") -> None:
        proxy = self._manager.process_proxy
        try:
            proxy.pod_stopping()
        except Exception as error:  # the deletion goes ahead without a site's part of it
            log_unexpected(self._manager.log, "calling the proxy's terminate_container_resources", error)
        gone = proxy.pod_gone

        def confirm(_: object) -> None:
            # A program that finds its kernel dead stops its event loop, so it must not find that out too early.
            if self._in_gateway or not self.kernel.ending:
                gone.set()

        deleted.add_done_callback(confirm)

    def kernel_ended(self) -> None:
        manager, kernel_id = self._manager, self._options.kernel_id
        if not self._in_gateway:
            if manager.process_proxy:
                manager.process_proxy.pod_gone.set()
        elif manager.parent._kernels.get(kernel_id) is manager:
            manager.parent.remove_kernel(kernel_id)
            manager.parent._kernel_connections.pop(kernel_id, None)
            manager.parent._kernel_ports.pop(kernel_id, None)
            manager.kernel, proxy = None, manager.process_proxy
            manager.cleanup_resources()
            manager.process_proxy = proxy  # the deletion may still be going on
            unlink(manager)

    def _take_over(self, kernel: Kernel) -> None:
        manager, self.kernel = self._manager, kernel
        setattr(manager, _ATTRIBUTE, self)
        manager.autorestart = False  # or EG would poll every 3 s, and drop a kernel that nobody is watching
        manager.restart_kernel = self.restart
        manager.shutdown_kernel = self.shutdown
        manager.interrupt_kernel = self.interrupt
        manager._connect_control_socket = lambda: None
        admit_clients_of(manager)

    def _first_session(self, proxy: Any, user: str) -> dict[str, Any]:
        """As EG would write it, once the start has succeeded and on the event loop."""
        return {
            "kernel_id": self._options.kernel_id,
            "username": user,
            "kernel_name": self._options.kernelspec,
            "launch_args": {"kernel_name": self._options.kernelspec, **self._manager._launch_args},
            "process_info": proxy.get_process_info(),
        }

    @contextmanager
    def _as_at_launch(self) -> Iterator[None]:
        """jupyter_client refuses to prepare a launch while the manager holds a pod's address."""
        address, self._manager.ip = self._manager.ip, "0.0.0.0"
        try:
            yield
        finally:
            self._manager.ip = address

    def _kernel_on_this_loop(self) -> Kernel:
        """A program's earlier event loop has taken the kernel's tasks with it, so the kernel is taken up afresh."""
        if not self._in_gateway and self.runtime.loop is not asyncio.get_running_loop() and not self.kernel.ending:
            earlier, self.runtime = self.kernel, library_runtime(self._manager)
            earlier.current.hand_over()
            self.kernel = self.runtime.registry.revive(self._options, earlier.settings, earlier.snapshot(), self)
        return self.kernel

    async def _rest(self) -> None:
        if not self._in_gateway:
            if adapter_of(self._manager) is self:
                await is_set_within(self.kernel.finished, FINISH_WAIT)
            await rest_if_unused(self.runtime)
