"""Plans the warm pool's pods through a kernel manager and a proxy that EG builds as for a start, and never starts."""

import asyncio
import os
from typing import Any

from eg_proxies.config.precedence import KUBERNETES
from eg_proxies.gateway.errors import as_refusal
from eg_proxies.gateway.planning import inherited_variables, launch_arguments, plan_for, unlink
from eg_proxies.launch.plan import Plan
from eg_proxies.model.errors import Refusal
from eg_proxies.pool.pool_plan import POOL_USER
from eg_proxies.specs.dry_run import is_stock, proxy_stanza
from eg_proxies.specs.gateway_config import GatewayConfig


async def pooled_kernelspecs(app: Any) -> list[str]:
    """Those that the gateway lists, and whose settings ask for a pool."""
    gateway, names = GatewayConfig(app.config, os.environ), []
    for name, item in (await app.kernel_spec_cache.get_all_specs()).items():
        try:
            stanza = proxy_stanza(item["spec"])
        except Refusal:  # which its starts report
            continue
        settings = gateway.settings_for(KUBERNETES, stanza.get("config", {}))
        if settings.kernel.warm_pool and not is_stock(stanza.get("class_name", "")):
            names.append(name)
    return names


async def plan_waiting_pod(app: Any, name: str) -> Plan | None:
    """From the kernelspec as it is now. A site's `launch_process` does not run, as it may act on a real start."""
    shared, specs = app.kernel_manager, app.kernel_spec_manager
    manager = shared.kernel_manager_factory(parent=shared, log=shared.log, kernel_name=name, kernel_spec_manager=specs)
    try:
        try:
            await asyncio.to_thread(getattr, manager, "kernel_spec")
            with as_refusal():
                manager._get_process_proxy()
        except Exception as error:  # reading a kernelspec and importing its class may raise anything
            raise Refusal(f"It cannot be loaded ({type(error).__name__}: {error}).") from None
        proxy = manager.process_proxy
        if not hasattr(proxy, "start_refusal"):
            return None
        proxy.authorized_users, proxy.unauthorized_users = set(), set()  # each claim's own start is checked
        manager.user_overrides = inherited_variables(manager) | {"KERNEL_USERNAME": POOL_USER}
        command, options = launch_arguments(manager, {"env": manager.user_overrides})
        if not proxy.apply_overrides(options["env"]).checked().kernel.warm_pool:
            return None
        return plan_for(proxy, command, options["env"], None)
    finally:
        unlink(manager)
