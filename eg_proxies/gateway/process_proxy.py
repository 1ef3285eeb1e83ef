"""The process proxy: what EG and a site's subclass see of a kernel. There is a new proxy for each pod."""

import asyncio
import os
import signal
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from enterprise_gateway.services.processproxies.crd import CustomResourceProcessProxy
from enterprise_gateway.services.processproxies.k8s import KubernetesProcessProxy
from enterprise_gateway.services.processproxies.spark_operator import SparkOperatorProcessProxy

from eg_proxies.config.policy import Policy, ResourceLimits, decide
from eg_proxies.config.precedence import Settings, resolve, traitlets_values, variable
from eg_proxies.config.settings import KERNELSPEC_SETTINGS
from eg_proxies.gateway.access_guard import AccessGuard
from eg_proxies.gateway.errors import as_refusal, as_reply
from eg_proxies.gateway.manager_adapter import KernelManagerAdapter, adapter_of
from eg_proxies.gateway.planning import before_capturing_overrides, plan_for, unlink
from eg_proxies.gateway.setup import runtime_for
from eg_proxies.kube.pod import Pod
from eg_proxies.messaging.notices import refusal_with_help
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import is_set_within
from eg_proxies.model.types import Json
from eg_proxies.sessions.record import KEY, KernelRecord, State, StoredSession, StoreError, our_part, read_session

# A subclass that has one of these attributes means to change a setting, and must learn that it does not.
# Add none: a subclass may use the name of any other setting for itself.
_REFUSED_ATTRIBUTES = (
    *("deletion_timeout", "on_deletion_timeout", "wake_timeout", "breaker_threshold", "breaker_cooldown"),
    *("memory_request", "memory_limit", "max_memory_limit", "memory_warning", "cpu_request", "cpu_limit"),
    *("max_cpu_limit", "cull_idle_timeout", "max_cull_idle_timeout", "cull_connected", "cull_busy", "cull_warning"),
    *("max_age", "idle_action", "suspend_timeout", "priority_class", "scheduler_name", "node_selector"),
    *("tolerations", "labels", "annotations", "seccomp_profile", "cluster_assigns_ids", "max_pending_launches"),
    *("max_queued_launches", "history_path", "history_limit", "keep_kernels_on_exit", "orphan_grace", "installation"),
    *("max_output_size", "max_output_backlog", "max_offline_output", "max_message_size", "max_waiting_messages"),
    *("max_waiting_size", "max_connections"),
)


class ManagedKubernetesProcessProxy(KubernetesProcessProxy):
    """A fresh pod for each launch, confirmed deletion, limits, idle suspension and explained deaths.

    A subclass reads a setting with `setting`, and changes a kernel's settings in `override_settings`.
    """

    def __init__(self, kernel_manager: Any, proxy_config: Json) -> None:
        adapter = adapter_of(kernel_manager)
        self._runtime = adapter.runtime if adapter else runtime_for(kernel_manager)
        self.start_refusal: Refusal | None = None  # from a guard, raised later, where a failed start is cleaned up
        self._has_pod = False  # one whose deletion has not begun
        self.pod_gone = asyncio.Event()
        self.settings = self._configured = self._resolve(kernel_manager, proxy_config or {})
        self.response_socket = None  # EG needs it to refuse a bad port_range, before it has set it
        try:
            with as_refusal():
                super().__init__(kernel_manager, {} if self.settings.problem else proxy_config or {})
        except Refusal as refusal:  # its launches are refused, but a kernel that runs must still be revived
            self.settings = self._configured = self.settings.with_problem(str(refusal))
            with as_reply(), as_refusal():
                super().__init__(kernel_manager, {})
        self._runtime.responses.forget(self.kernel_id)  # until a pod is asked for
        before_capturing_overrides(kernel_manager, self._check_env)

    def __getattr__(self, name: str) -> Any:
        advice = f' Read it with self.setting("{name}").' if name in _REFUSED_ATTRIBUTES else ""
        raise AttributeError(f"{type(self).__name__} has no attribute {name}.{advice}")

    # For a site's subclass

    def setting(self, name: str) -> Any:
        """A setting's value, in bytes, cores or seconds. It includes the overrides once the launch has been planned."""
        return self.settings.value(name)

    def override_settings(self, env: Mapping[str, str]) -> Mapping[str, object]:
        """Return the settings that this kernel gets in place of its kernelspec's, written as they would be there.

        `env` has the start's variables over the kernelspec's. This runs on the event loop whenever a pod is planned,
        and when a gateway takes a kernel over. So it must be quick, and must act on nothing.
        """
        return {}

    # What EG calls, and a site may extend

    async def launch_process(self, kernel_cmd: list[str], **kwargs: Any) -> "ManagedKubernetesProcessProxy":
        adapter = adapter_of(self.kernel_manager)
        with as_reply():
            try:
                if adapter and (relaunch := adapter.relaunch):
                    await relaunch.hand_over(plan_for(self, kernel_cmd, kwargs["env"], relaunch.placement))
                else:
                    await KernelManagerAdapter(self.kernel_manager, self._runtime).start(
                        self, kernel_cmd, kwargs["env"]
                    )
            except Refusal as refusal:
                self._runtime.metrics.launch_failures.labels(refusal.reason.value).inc()
                self.log.warning("eg-proxies could not launch kernel %s: %r", self.kernel_id, str(refusal))
                if not adapter:  # the kernel records its own failed wakes and restarts
                    who = self.kernel_id, self.kernel_manager.kernel_name, kwargs["env"]
                    self._runtime.start_refused(*who, refusal)
                if adapter or not (help_message := self.settings.kernel.help_message):
                    raise  # a notebook's notice gets the help as it is shown
                raise Refusal(refusal_with_help(refusal, help_message), refusal.status, refusal.reason) from None
        return self

    def terminate_container_resources(self) -> bool | None:
        """Delete this proxy's pod.

        On the event loop it only begins, and `poll` tells when it is confirmed. From another thread it waits,
        and returns False if `deletion_timeout` passes first.
        """
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return self._wait_off_the_loop()
        self._ask_to_stop()
        return None

    def poll(self) -> bool | None:
        """False once this proxy's pod is confirmed gone. A revived kernel with no pod is alive, or EG would drop it."""
        return False if self.pod_gone.is_set() else None

    def kill(self) -> bool | None:
        return self.terminate_container_resources()

    def shutdown_listener(self) -> None:
        self.terminate_container_resources()

    def send_signal(self, signum: int) -> bool | None:
        if signum == signal.SIGKILL:
            return self.kill()
        if signum and (adapter := adapter_of(self.kernel_manager)):
            asyncio.run_coroutine_threadsafe(adapter.kernel.current.interrupt(signum), adapter.runtime.loop)
        return self.poll()

    def get_process_info(self) -> Json:
        info: Json = super().get_process_info()
        adapter = adapter_of(self.kernel_manager)
        return info | {KEY: our_part(adapter.kernel.snapshot())} if adapter else info

    def load_process_info(self, process_info: Json) -> None:
        """It must not raise, which would stop a standalone gateway. `poll` tells EG which kernels not to list."""
        manager, store = self.kernel_manager, self._runtime.store
        assert store
        try:
            connection_info = manager.get_connection_info() | {"ip": process_info.get("ip")}  # which EG has reset
            stored = read_session({"process_info": process_info, "connection_info": connection_info})
            super().load_process_info(process_info)
            if self.kernel_id not in self._runtime.registry.kernels:  # or else it is still being deleted
                self._override_for_revival()
                stored = stored if KEY in process_info else self._completed(stored)
                KernelManagerAdapter(manager, self._runtime).revive(self, stored)
                store.revived(self.kernel_id, counts=stored.record.state is not State.ENDED)
        except (StoreError, Refusal) as error:
            store.leave_out(self.kernel_id, str(error).rstrip("."))
        if (adapter := adapter_of(manager)) is None or adapter.kernel.ending:
            self.pod_gone.set()
            unlink(manager)

    # What the adapter calls

    @property
    def guard(self) -> AccessGuard | None:
        """None in a program that is no gateway."""
        return self._runtime.guard

    @property
    def is_extended(self) -> bool:
        return type(self).launch_process is not ManagedKubernetesProcessProxy.launch_process

    def configured_settings(self) -> Settings:
        """The settings before any override. An attribute that is named after one is their `problem`."""
        for name in (name for name in _REFUSED_ATTRIBUTES if hasattr(self, name)):
            remedy = "Return it from override_settings" if name in KERNELSPEC_SETTINGS else f"Set {variable(name)}"
            problem = f"{type(self).__name__} has the attribute {name}, which sets nothing. {remedy} in its place."
            return self._configured.with_problem(problem)
        return self._configured

    def apply_overrides(self, env: Mapping[str, str]) -> Settings:
        """Work out the settings of a kernel with these variables. Raises a Refusal."""
        self.settings, where = self.configured_settings(), f"{type(self).__name__}.override_settings"
        try:
            with as_refusal():
                overrides = {**self.override_settings(dict(env))}
        except Refusal:
            raise
        except Exception as error:  # a site's code may raise anything, and its text may hold credentials
            self.log.exception("eg-proxies got no settings from %s.", where)
            why = f"{where} failed with {type(error).__name__}, which the gateway's log shows. Tell an operator."
            raise Refusal(why, 500, Failure.REFUSED) from None
        self.settings = self.settings.overridden(overrides, where)
        return self.settings

    def pod_attached(self, record: KernelRecord, pod: Pod | None) -> None:
        """Fill the stock proxy's attributes, which subclasses use."""
        self._has_pod, self.pod_gone = True, asyncio.Event()
        self.kernel_pod_name = self.container_name = self.assigned_host = record.pod_name
        self.kernel_namespace, self.delete_kernel_namespace = record.namespace, record.owns_namespace
        self.ip = self.assigned_ip = self.comm_ip = record.address["ip"]
        self.comm_port = record.address["comm_port"]
        self.assigned_node_ip = pod.node_ip if pod else None

    def pod_stopping(self) -> None:
        """The kernel has begun the deletion. A site's part of it runs now, unless that is what asked for it."""
        if self._has_pod:
            self._has_pod = False
            self.terminate_container_resources()

    def _ask_to_stop(self) -> None:
        if self._has_pod and self.kernel_manager.process_proxy is self and (adapter := adapter_of(self.kernel_manager)):
            self._has_pod = False
            adapter.kernel.stop_pod()

    def _wait_off_the_loop(self) -> bool | None:
        async def stop() -> bool | None:
            self._ask_to_stop()
            timeout = self.settings.kernel.deletion_timeout or None
            return None if not self.kernel_pod_name or await is_set_within(self.pod_gone, timeout) else False

        loop = self._runtime.loop
        if loop.is_running():
            return asyncio.run_coroutine_threadsafe(stop(), loop).result()
        return loop.run_until_complete(stop())  # a program's own, between its calls

    def _resolve(self, manager: Any, kernelspec: Json) -> Settings:
        ours = [each for each in reversed(type(self).__mro__) if issubclass(each, ManagedKubernetesProcessProxy)]
        settings = resolve(kernelspec, traitlets_values(manager.config, [each.__name__ for each in ours]), os.environ)
        for name in settings.shadowed:
            self._runtime.warn_once(f"kernelspec {manager.kernel_name} shadows the operator's {name}.")
        return settings

    def _override_for_revival(self) -> None:
        """Apply the overrides to a kernel that exists, which no mistake in them may cost."""
        manager, warn = self.kernel_manager, self._runtime.warn_once
        kernels = f"the revived kernels of kernelspec {manager.kernel_name}"
        try:
            self.apply_overrides(manager.kernel_spec.env | manager._launch_args.get("env", {}))
        except Refusal as refusal:
            self.settings = self.settings.cautious()
            warn(f"{kernels} lack their overrides until their next pods. {refusal}")
        if problem := self.settings.problem:
            warn(f"{kernels} get no new pods until it is mended and the gateway is restarted. {problem}")

    def _check_env(self, env: dict[str, str] | None) -> None:
        if self.guard and adapter_of(self.kernel_manager) is None:
            try:
                self.guard.check_if_missed(self.kernel_manager, env)
            except Refusal as refusal:
                self.start_refusal = refusal

    def _completed(self, stored: StoredSession) -> StoredSession:
        """A stock session gets today's idle timeout. Its pod predates any ceiling, which holds from its next."""
        manager, record = self.kernel_manager, stored.record
        request = manager._launch_args.get("env", {})
        try:
            timeout = decide(self.settings, request, manager.cull_idle_timeout).idle_timeout
        except Refusal:
            timeout = self.settings.kernel.cull_idle_timeout
        record = replace(
            record,
            since=self._runtime.clock(),
            user=request.get("KERNEL_USERNAME", ""),
            application=record.pod_name.removesuffix("-driver") if isinstance(self, CustomResourceProcessProxy) else "",
            policy=Policy(ResourceLimits(), ResourceLimits(), timeout),
        )
        return replace(stored, record=record)


class ManagedSparkOperatorProcessProxy(ManagedKubernetesProcessProxy, SparkOperatorProcessProxy):
    """The same lifecycle, with a fresh SparkApplication for each launch, and confirmed deletion of it and its pods."""
