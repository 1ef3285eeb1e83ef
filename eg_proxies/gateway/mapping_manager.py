"""An optional `kernel_manager_class`."""

import asyncio
from typing import Any

from enterprise_gateway.services.kernels.remotemanager import RemoteMappingKernelManager

from eg_proxies.gateway.setup import fleet_of


class ManagedMappingKernelManager(RemoteMappingKernelManager):
    """Starts our routes and the sweep for orphans with the gateway, and not at its first launch."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        asyncio.get_event_loop().call_soon(fleet_of, self.parent)
