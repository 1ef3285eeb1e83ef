"""Builds the core from the gateway's own configuration. This is the one place where its parts are put together."""

import asyncio
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from logging import Logger
from pathlib import Path
from typing import Any

from enterprise_gateway.services.processproxies import k8s

from eg_proxies.config.precedence import Settings, resolve, traitlets_values
from eg_proxies.gateway.access_guard import AccessGuard
from eg_proxies.gateway.kernel_limits import KernelLimits
from eg_proxies.gateway.response_server import response_server
from eg_proxies.gateway.session_store import GatewaySessionStore
from eg_proxies.gateway.stock_namespaces import StockNamespaces
from eg_proxies.kube.api import Api
from eg_proxies.kube.gateways import ThisGateway
from eg_proxies.kube.spot_notices import SpotNotices
from eg_proxies.launch.admission import Admission
from eg_proxies.launch.breaker import Breaker
from eg_proxies.launch.launcher import Launcher
from eg_proxies.messaging.zmq_transport import ZmqTransport
from eg_proxies.model.errors import Refusal
from eg_proxies.model.tasks import Tasks, warning_once
from eg_proxies.model.types import Clock
from eg_proxies.pool.pool import Planner
from eg_proxies.runtime.gauges import Gauges
from eg_proxies.runtime.registry import KernelRegistry
from eg_proxies.saves.stores import SaveStores, default_location
from eg_proxies.telemetry.history import History, history_file
from eg_proxies.telemetry.metrics import Metrics
from eg_proxies.telemetry.records import FailureEvent

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_runtimes: dict[asyncio.AbstractEventLoop, "Runtime"] = {}


class Runtime:
    """`endpoint` tells this process from others on its host. A program that is no gateway has no guard and no pool."""

    def __init__(
        self,
        log: Logger,
        operator: Settings,
        endpoint: Callable[[], str],
        store: GatewaySessionStore | None,
        guard: AccessGuard | None,
        planner: Planner | None = None,
    ) -> None:
        epoch, host = time.time() - time.monotonic(), socket.gethostname()
        self.clock: Clock = lambda: epoch + time.monotonic()  # which does not jump
        self.started = self.clock()
        self.loop = asyncio.get_event_loop()
        self.store = store
        self.guard = guard
        self.limits: KernelLimits | None = None  # a gateway's, once it is joined
        self.responses = response_server(self.loop)
        self.metrics = Metrics()
        file, limit = history_file(operator.gateway.history_path), operator.gateway.history_limit
        self.history = History(log, file, limit, self.metrics.history_failures.inc)
        self.warn_once = warning_once(log)

        api, ip = Api(), self.responses.address.rpartition(":")[0]
        pod = (
            (_OWN_NAMESPACE.read_text().strip(), os.environ.get("HOSTNAME", host)) if _OWN_NAMESPACE.exists() else None
        )
        self.tasks = Tasks(log)
        gateway = ThisGateway(api, lambda: f"{host}/{ip}/{endpoint()}", pod, persists=store is not None)
        self.stock_namespaces = StockNamespaces(api, gateway, self.tasks)
        launcher = Launcher(
            clock=self.clock,
            tasks=self.tasks,
            metrics=self.metrics,
            gateway=gateway,
            admission=Admission(),
            breaker=Breaker(self.clock, self.metrics.breaker_trips.inc),
            callbacks=self.responses,
            connect=partial(ZmqTransport, log, operator.limits.max_output_size),
            cluster_role=k8s.kernel_cluster_role,
            spot_notices=SpotNotices(api, log, self.clock, self.tasks),
            warn_once=self.warn_once,
        )
        namespace = k8s.enterprise_gateway_namespace
        saves = SaveStores(log, launcher.tasks, default_location(store.root if store else None))
        self.registry = KernelRegistry(
            log, operator, api, launcher, self.history, store, saves, namespace, self._finished, planner
        )
        if store:
            store.on_kept = self._flush
        self.metrics.registry.register(Gauges(self.registry, launcher.admission, launcher.breaker))

    def start_refused(self, kernel_id: str, kernelspec: str, env: object, why: Refusal) -> None:
        user = env.get("KERNEL_USERNAME", "") if isinstance(env, dict) else ""
        self.registry.recorder(kernel_id, user, kernelspec).failed(FailureEvent.REFUSED, why)

    def _flush(self, kernel_id: str) -> None:
        if kernel := self.registry.kernels.get(kernel_id):
            kernel.session.flush()

    def _finished(self, kernel_id: str) -> None:
        if self.store:
            self.store.forget(kernel_id)
        with suppress(OSError):  # EG's Spark script leaves a file for each kernel
            Path(k8s.kpt_dir, f"kpt_{kernel_id}").unlink()


def library_runtime(manager: Any) -> Runtime:
    """The runtime of a program that uses EG's `RemoteKernelManager` with no gateway, and talks to the kernel itself.

    Such a program runs its event loop only during its own calls, and may use a new loop for each.
    """
    loop = asyncio.get_event_loop()
    for closed in [each for each in _runtimes if each.is_closed()]:
        del _runtimes[closed]
    if loop not in _runtimes:
        operator = resolve({}, traitlets_values(manager.config), os.environ)
        _runtimes[loop] = Runtime(manager.log, operator, lambda: f"process:{os.getpid()}", None, None)
    return _runtimes[loop]


async def rest_if_unused(runtime: Runtime) -> None:
    """The loop may never run again, so the history is written now, and the watch is ended."""
    if not runtime.registry.kernels and _runtimes.get(runtime.loop) is runtime:
        del _runtimes[runtime.loop]
        await runtime.registry.close()
