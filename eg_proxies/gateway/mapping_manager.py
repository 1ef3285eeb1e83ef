"""An optional `kernel_manager_class`."""

import asyncio
import os
import sys
from typing import Any

from enterprise_gateway.services.kernels.remotemanager import RemoteMappingKernelManager

from eg_proxies.gateway import process_proxy  # noqa: F401 (or the first launch would import it on the loop)
from eg_proxies.gateway.setup import join_gateway
from eg_proxies.model.errors import Refusal
from eg_proxies.specs.access_secret import with_secret


class ManagedMappingKernelManager(RemoteMappingKernelManager):
    """Starts our routes, guards, sweep and pools with the gateway, and not at its first launch. Flavours need it."""

    joins_at_start_up = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._load_secret()  # before the gateway listens
        asyncio.get_event_loop().call_soon(self._join_or_exit)
        self.start_kernel_from_session = self._join_then_revive

    def _load_secret(self) -> None:
        """Take the key and the admin token from `access_secret`, or exit, since with no key anyone would be let in."""
        try:
            os.environ.update(with_secret(self.parent.config, os.environ))
        except Refusal as refusal:
            sys.exit(f"eg-proxies stops the gateway: {refusal}")

    def _join_or_exit(self) -> None:
        try:
            join_gateway(self.parent)
        except Exception:  # which the event loop would only log, and then serve everyone with no guard
            self.log.exception("eg-proxies could not be loaded.")
            sys.exit("eg-proxies stops the gateway, which would be unguarded.")

    def _join_then_revive(self, **session: Any) -> Any:
        """In standalone mode, the first revival comes before the event loop runs. Joining replaces this with a hook."""
        join_gateway(self.parent)
        return self.start_kernel_from_session(**session)
