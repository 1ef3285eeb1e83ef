"""What all the parts of one kernel share, and what the kernel knows of the program that it lives in.

A kernel's state is of three kinds:

- What is stored is its `KernelRecord`. Only `StateMachine` replaces that, and only while the kernel's queue handles an
  event, so there is one writer.
- What lasts as long as one pod is in `CurrentPod`, in the router and in `MemoryWatch`.
- What lasts as long as one operation, such as the phase of a save, is in the part that carries it out.

Each part takes a `Context` and the few parts below it. A test builds one with no cluster and no session store.
"""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from logging import Logger
from typing import Protocol

from eg_proxies.config.precedence import Settings
from eg_proxies.kernel.events import EventQueue
from eg_proxies.kernel.states import StateMachine
from eg_proxies.kube.pod import Pod
from eg_proxies.launch.placement import Placement
from eg_proxies.launch.plan import Plan
from eg_proxies.messaging.demand import Demand
from eg_proxies.messaging.router import MessageRouter
from eg_proxies.model.changes import Changes
from eg_proxies.model.tasks import Tasks
from eg_proxies.model.types import Clock
from eg_proxies.sessions.record import KernelRecord
from eg_proxies.sessions.sync import SessionSync
from eg_proxies.telemetry.recorder import Recorder


@dataclass(frozen=True, slots=True)
class IdleRule:
    timeout: float = 0  # 0 is never
    culls_connected: bool = False
    culls_busy: bool = False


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
    gateway_culler: IdleRule = IdleRule()  # for a kernel with no idle timeout of its own

    @property
    def is_python(self) -> bool:
        return self.language == "python"


class Host(Protocol):
    """The program around a kernel. It is asked for plans and told what has happened, and must not call back."""

    def check_launch(self, placement: Placement) -> None:
        """Raise the Refusal that the next launch is sure to meet, while the running pod can still be spared."""

    def launching(self, placement: Placement) -> AbstractAsyncContextManager[Plan]:
        """Yield the next launch's plan. The launch happens inside the block."""

    def pod_attached(self, record: KernelRecord, pod: Pod | None) -> None: ...
    def pod_stopping(self, deleted: "asyncio.Future[None]") -> None:
        """The attached pod's deletion has begun. `deleted` is done once that is confirmed."""

    def kernel_ended(self) -> None: ...


@dataclass(slots=True)
class Context:
    log: Logger
    clock: Clock
    tasks: Tasks
    options: KernelOptions
    settings: Settings  # those of its latest launch
    host: Host
    recorder: Recorder
    machine: StateMachine
    events: EventQueue
    router: MessageRouter
    session: SessionSync
    changed: Callable[[], None]  # has the kernel derive again all that follows from its state

    @property
    def record(self) -> KernelRecord:
        return self.machine.record

    @property
    def demand(self) -> Demand:
        return self.router.demand

    @property
    def changes(self) -> Changes:
        return self.router.changes

    @property
    def last_active(self) -> float:
        """On any replica."""
        stored = self.session.latest
        return max(self.demand.last_active, stored.last_active if stored else 0)

    @property
    def connections(self) -> int:
        """On all replicas."""
        return self.demand.connections + self.session.connections_elsewhere
