"""One kernel's place in the gateway: its kernel manager, with restart and shutdown handed to us."""

import asyncio
import signal
from typing import Any

from eg_proxies.gateway.errors import as_refusal, as_reply
from eg_proxies.gateway.managed import ATTRIBUTE, Managed
from eg_proxies.gateway.starts import unlink
from eg_proxies.model.types import Json

KERNEL_PORTS = ("shell_port", "iopub_port", "stdin_port", "hb_port", "control_port")


class KernelManagerAdapter:
    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._shared = manager.parent
        self._comm_port = 0
        self._leaving = False
        self.kernel_id: str = manager.kernel_id
        self.kernelspec: str = manager.kernel_name
        self.language: str = manager.kernel_spec.language.lower()
        self.autorestart: bool = manager.autorestart
        self.buffers_offline: bool = self._shared.buffer_offline_messages
        self.culling = False  # set while the gateway's own culler has this kernel in hand

    def hand_to(self, kernel: Managed) -> None:
        manager = self._manager

        async def restart_kernel(*_: object, **__: object) -> None:
            await kernel.restart()

        async def interrupt_kernel() -> None:
            with as_reply():
                await kernel.interrupt()

        async def shutdown_kernel(*_: object, **__: object) -> None:
            self._leaving = True
            await kernel.shutdown(culled=self.culling)
            if manager.kernel:
                manager.kernel, proxy = None, manager.process_proxy
                manager.cleanup_resources()
                manager.process_proxy = proxy  # the deletion may still be going on
            asyncio.get_running_loop().call_soon(self._release)

        setattr(manager, ATTRIBUTE, kernel)
        manager.eg_proxies_seat = self
        manager.autorestart = False  # or EG would poll every 3 s, and drop a kernel that nobody is watching
        manager.restart_kernel = restart_kernel
        manager.shutdown_kernel = shutdown_kernel
        manager.interrupt_kernel = interrupt_kernel
        manager._connect_control_socket = lambda: None

    @property
    def registered(self) -> bool:
        """False until its first start has succeeded."""
        return self._shared._kernels.get(self.kernel_id) is self._manager

    @property
    def interrupt_signal(self) -> int | None:
        """None for a kernel that wants a message."""
        spec = self._manager.kernel_spec
        if spec.interrupt_mode == "message":
            return None
        return signal.Signals.__members__.get(spec.env.get("EG_ALTERNATE_SIGINT", ""), signal.SIGINT)

    @property
    def address(self) -> Json:
        return self.connection_info() | {"comm_port": self._comm_port}

    @address.setter
    def address(self, address: Json) -> None:
        for name in KERNEL_PORTS:  # only a port of 0 is replaced
            setattr(self._manager, name, 0)
        self._manager.load_connection_info(address)
        self._comm_port = address["comm_port"]

    def connection_info(self) -> Json:
        info: Json = self._manager.get_connection_info()
        return info

    def process_info(self) -> Json:
        info: Json = self._manager.process_proxy.get_process_info()
        return info

    def revived(self, comm_port: int) -> None:
        """EG restores the shared manager's launch arguments, which this kernel's manager cannot use."""
        self._comm_port = comm_port
        arguments = self._manager._launch_args
        self._manager._launch_args = {name: arguments[name] for name in ("env", "kernel_headers") if name in arguments}

    async def relaunch(self) -> None:
        """As on any restart, EG builds a new proxy and calls its `launch_process`."""
        with as_refusal():
            await self._manager.start_kernel(**self._manager._launch_args)

    def terminate(self) -> None:
        """Each pod's deletion begins in the proxy's own method, which a site's subclass may extend."""
        try:
            self._manager.process_proxy.terminate_container_resources()
        except Exception:  # the deletion goes ahead without it
            self._manager.log.exception("terminate_container_resources failed for kernel %s.", self.kernel_id)

    async def give_up(self) -> None:
        """Take a kernel that has ended by itself out of the gateway."""
        if self.registered and not self._leaving:
            await self._shared.shutdown_kernel(self.kernel_id)

    def leave(self) -> None:
        """Take it out of this gateway only: its session stays in the store."""
        self._leaving = True
        self._shared._kernels.pop(self.kernel_id, None)

    def delete_session(self) -> None:
        self._shared.parent.kernel_session_manager.delete_session(self.kernel_id)

    def _release(self) -> None:
        self._shared._kernel_connections.pop(self.kernel_id, None)
        self._shared._kernel_ports.pop(self.kernel_id, None)
        unlink(self._manager)
