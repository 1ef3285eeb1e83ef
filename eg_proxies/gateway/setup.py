"""Joins the program that we are loaded into, once: at start-up, at the first revival or at the first launch."""

import asyncio
import os
from functools import cache, partial
from typing import Any

from jupyter_client.localinterfaces import local_ips

from eg_proxies.config.precedence import (
    Settings,
    needing_our_manager,
    resolve,
    resolve_access,
    traitlets_values,
    unknown_variables,
)
from eg_proxies.gateway.access_guard import AccessGuard
from eg_proxies.gateway.gate import Gate
from eg_proxies.gateway.hooks import (
    before_exit,
    hook_kernel_manager,
    hook_restart_route,
    hook_revival,
)
from eg_proxies.gateway.kernel_limits import KernelLimits
from eg_proxies.gateway.kernelspecs import OfferedKernelspecs
from eg_proxies.gateway.pool_planning import plan_waiting_pod, pooled_kernelspecs
from eg_proxies.gateway.routes import add_routes
from eg_proxies.gateway.runtime import Runtime, library_runtime
from eg_proxies.gateway.session_store import GatewaySessionStore
from eg_proxies.gateway.sigterm import handle_sigterm_on_loop
from eg_proxies.gateway.websocket import take_over_channels

_USE_OUR_MANAGER = "Set kernel_manager_class to eg_proxies.ManagedMappingKernelManager."


def runtime_for(manager: Any) -> Runtime:
    """A kernel manager with no gateway above it is one that a program such as nbclient uses as a library."""
    app = getattr(manager.parent, "parent", None)
    return join_gateway(app) if hasattr(app, "kernel_session_manager") else library_runtime(manager)


def _joins_at_start_up(app: Any) -> bool:
    return getattr(app.kernel_manager, "joins_at_start_up", False)


def _access_settings(app: Any) -> Settings:
    """Only our kernel manager reads `access_secret`, since by now the event loop runs and must not wait for it."""
    settings = resolve_access(traitlets_values(app.config), os.environ)
    if settings.access.access_secret and not _joins_at_start_up(app):
        return settings.with_problem(f"access_secret is read only when the gateway starts. {_USE_OUR_MANAGER}")
    return settings


@cache
def join_gateway(app: Any) -> Runtime:
    store = GatewaySessionStore(app) if app.kernel_session_manager.enable_persistence else None
    gate = Gate(app, _access_settings(app), store)
    access = AccessGuard(app, gate)
    operator = resolve({}, traitlets_values(app.config), os.environ)
    runtime = Runtime(app.log, operator, lambda: f"{app.ip}:{app.port}", store, access, partial(plan_waiting_pod, app))
    for warning in filter(None, [*unknown_variables(os.environ), operator.problem]):
        runtime.warn_once(warning)
    runtime.registry.start_sweep()

    if _joins_at_start_up(app):
        OfferedKernelspecs(app, runtime.warn_once).install()
        runtime.tasks.spawn(_fill_pools(app, runtime))
    else:
        runtime.warn_once(f"{needing_our_manager(os.environ)} {_USE_OUR_MANAGER}")
    access.install(app.log, runtime.metrics, partial(runtime.start_refused, ""))
    runtime.limits = KernelLimits(app, runtime.registry.kernels, operator.gateway)
    hook_kernel_manager(app.kernel_manager, store)
    if store:
        hook_revival(app.kernel_manager, store)
    hook_restart_route()
    runtime.stock_namespaces.install()
    take_over_channels()
    before_exit(app, runtime.registry.close)
    # In standalone mode, EG revives its sessions before it builds its web application and sets its signal handler.
    asyncio.get_event_loop().call_soon(gate.install)
    asyncio.get_event_loop().call_soon(add_routes, app, runtime)
    asyncio.get_event_loop().call_soon(handle_sigterm_on_loop, app)
    local_ips()  # jupyter_client runs a program to find them, and would do so on the event loop at the first launch
    return runtime


async def _fill_pools(app: Any, runtime: Runtime) -> None:
    for name in await pooled_kernelspecs(app):
        runtime.registry.pools.keep(name)
