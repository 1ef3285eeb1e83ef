"""What a kernel knows of the program that it lives in. `gateway/manager_adapter.py` provides it for EG."""

import asyncio
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from eg_proxies.kube.pod import Pod
from eg_proxies.launch.placement import Placement
from eg_proxies.launch.plan import Plan
from eg_proxies.sessions.record import KernelRecord


@dataclass(frozen=True, slots=True)
class KernelOptions:
    kernel_id: str
    kernelspec: str
    language: str
    interrupt_signal: int | None  # None for a kernel that wants a message
    autorestart: bool
    can_wake: bool  # False if its client talks to the pod directly, so that no cell would bring a new one
    buffers_offline: bool
    gateway_namespace: str = "default"
    gateway_idle_timeout: float = 0  # of the gateway's own culler
    gateway_culls_connected: bool = False

    @property
    def is_python(self) -> bool:
        return self.language == "python"


class Host(Protocol):
    """The kernel only asks it for plans and tells it what has happened. No method may call the kernel back."""

    def check_launch(self, placement: Placement) -> None:
        """Raises the Refusal that the next launch is sure to meet, while the running pod can still be spared."""

    def launching(self, placement: Placement) -> AbstractAsyncContextManager[Plan]:
        """Yields the next launch's plan. The launch happens inside the block."""

    def pod_attached(self, record: KernelRecord, pod: Pod | None) -> None: ...
    def pod_stopping(self, deleted: "asyncio.Future[None]") -> None:
        """The attached pod's deletion has begun. `deleted` is done once that is confirmed."""

    def kernel_ended(self) -> None: ...
