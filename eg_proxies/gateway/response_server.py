"""Where launchers report their kernel's ports.

EG accepts these connections one at a time, in a loop that blocks the gateway for 5 ms at each turn.
This serves the same socket, for every kernelspec, and waits for nothing.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from enterprise_gateway.services.processproxies.processproxy import ResponseManager
from tornado.iostream import IOStream
from tornado.tcpserver import TCPServer

from eg_proxies.launch.launcher import Report
from eg_proxies.model.types import Json

LARGEST_RESPONSE = 65_536
READ_TIMEOUT = 10


class ResponseServer(TCPServer):
    def __init__(self) -> None:
        super().__init__(max_buffer_size=LARGEST_RESPONSE, read_chunk_size=4096)
        self._manager = ResponseManager.instance()
        self._ours: dict[str, Any] = {}
        self.address: str = self._manager.response_address
        self._manager._connection_processor.stop()
        self._manager._response_socket.setblocking(False)
        self.add_socket(self._manager._response_socket)

    @contextmanager
    def expected(self, kernel_id: str) -> Iterator[Report]:
        # EG's decoder needs the id in its registry, where any new proxy with that id would replace the entry.
        self._manager.register_event(kernel_id)
        self._ours[kernel_id] = self._manager._response_registry[kernel_id]
        try:
            yield partial(_address, self._ours[kernel_id])
        finally:
            del self._ours[kernel_id]
            self.forget(kernel_id)

    def forget(self, kernel_id: str) -> None:
        if kernel_id not in self._ours:
            self._manager._response_registry.pop(kernel_id, None)

    async def handle_stream(self, stream: IOStream, address: tuple[str, int]) -> None:
        try:
            if payload := await asyncio.wait_for(stream.read_until_close(), READ_TIMEOUT):
                info = self._manager._decode_payload(payload)
                kernel_id = info["kernel_id"]
                (self._ours.get(kernel_id) or self._manager._response_registry[kernel_id]).response = info
        except Exception as error:  # anyone may connect here, and send anything
            self._manager.log.warning("Ignored a kernel's response from %s (%s).", address[0], type(error).__name__)
        finally:
            stream.close()


@cache
def response_server(loop: asyncio.AbstractEventLoop) -> ResponseServer:
    """The socket is the process's, and each event loop may listen on it once."""
    return ResponseServer()


async def _address(response: Any) -> Json:
    await response.wait()
    info: Json = response.response
    ports = {name: int(port) for name, port in info.items() if name.endswith("_port")}
    scheme = info.get("signature_scheme", "hmac-sha256")
    return {"comm_port": 0, **ports, "key": info["key"].encode(), "signature_scheme": scheme, "transport": "tcp"}
