"""Joins a running gateway, once: at start-up, at the first revival or at the first launch."""

import asyncio
import os
from collections.abc import Iterable
from functools import cache
from typing import Any

from eg_proxies.config.precedence import resolve, unknown_variables
from eg_proxies.config.settings import Settings
from eg_proxies.gateway.config import read_site
from eg_proxies.gateway.hooks import before_exit, hook_kernel_manager
from eg_proxies.gateway.routes import add_routes
from eg_proxies.gateway.session_store import Sessions
from eg_proxies.gateway.websocket import take_over_channels
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json
from eg_proxies.runtime.registry import KernelRegistry
from eg_proxies.runtime.services import Services


def traitlets_config(app: Any, sections: Iterable[str]) -> Json:
    """Later sections win."""
    return {name: value for section in sections for name, value in app.config.get(section, {}).items()}


@cache
def fleet_of(app: Any) -> KernelRegistry:
    operator, warnings = Settings(), unknown_variables(os.environ)
    try:
        resolve(operator, {}, traitlets_config(app, ["ManagedKubernetesProcessProxy"]), os.environ)
    except Refusal as refusal:  # each launch is refused in the same words
        operator.orphan_grace = 0
        warnings.append(str(refusal))
    fleet = KernelRegistry(Services(read_site(app), Sessions(app), app.log, operator))
    for warning in warnings:
        fleet.services.warn_once(warning)
    hook_kernel_manager(app.kernel_manager, fleet.services.sessions)
    take_over_channels()
    before_exit(app, fleet.close)
    # In standalone mode, EG revives its sessions before it builds its web application.
    asyncio.get_event_loop().call_soon(add_routes, app, fleet.sources())
    return fleet
