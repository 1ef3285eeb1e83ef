"""The websocket of a kernel of ours.

The stock handler opens ZMQ sockets to one address for as long as it lives, and parses and serialises each message
again for each websocket. Ours keeps its authentication and its filters, and talks to the kernel's router, which
outlives any pod.
"""

import asyncio
import sys
import time
from functools import cache
from itertools import groupby
from typing import Any

from enterprise_gateway.services.kernels.handlers import ZMQChannelsHandler
from jupyter_server.base.zmqhandlers import AuthenticatedZMQStreamHandler
from tornado.iostream import StreamClosedError

from eg_proxies.config.precedence import variable
from eg_proxies.config.settings import MessageLimits
from eg_proxies.gateway.errors import Refused
from eg_proxies.gateway.manager_adapter import adapter_of
from eg_proxies.gateway.size_limit import SizeLimitedProtocol
from eg_proxies.messaging import wire
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.router import MessageRouter
from eg_proxies.model.errors import Refusal
from eg_proxies.model.tasks import log_unexpected


class _KernelWebsocket(ZMQChannelsHandler):
    router: MessageRouter
    limits: MessageLimits
    _joined = False
    _warned = False

    @property
    def key(self) -> str:
        return f"{self.kernel_id}:{self.session.session}"

    async def pre_get(self) -> None:
        AuthenticatedZMQStreamHandler.pre_get(self)
        if not self.router.has_room_for(self.key):
            count = self.router.demand.connections
            message = f"This kernel has {count} websockets, which is max_connections. Close some."
            raise Refused(Refusal(message, 429))

    def get_compression_options(self) -> None:
        """Frames are written as they are, so that all websockets can share them."""

    @property
    def max_message_size(self) -> int:
        ours = self.limits.max_message_size
        return int(super().max_message_size) if ours is None else ours or sys.maxsize

    def get_websocket_protocol(self) -> SizeLimitedProtocol | None:
        stock = super().get_websocket_protocol()
        return SizeLimitedProtocol(stock, self._refused) if stock else None

    def open(self, kernel_id: str) -> None:
        AuthenticatedZMQStreamHandler.open(self)
        self.ws_connection.make_room()
        self.set_nodelay(True)  # or each cell's last messages wait 40 ms for an acknowledgement
        self._protocol, self._joined = self.selected_subprotocol, True
        user_agent, session = self.request.headers.get("User-Agent", ""), self.get_argument("session_id", "")
        self._reader = wire.Reader.of(self._protocol, user_agent, names_session=bool(session))
        # JupyterLab connects twice under one session id. The stock handler may wait for ever for the first.
        stale, self._open_sessions[self.key] = self._open_sessions.get(self.key), self
        self.router.join(self)
        if stale:
            stale.close()

    async def on_message(self, data: str | bytes) -> None:
        """Tornado reads this websocket's next message only after the pause, so a flood gives way to the others."""
        began = time.monotonic()
        try:
            self.router.receive(self, await self._read(data))
        except _IgnoredError as error:
            if not self._warned:
                self.log.warning("eg-proxies ignores a message to kernel %s: %s.", self.kernel_id, error)
            self._warned = True
        except Exception as error:
            log_unexpected(self.log, "routing a notebook's message", error)
        await asyncio.sleep(wire.pause_after(time.monotonic() - began))

    def on_close(self) -> None:
        if self._open_sessions.get(self.key) is self:
            del self._open_sessions[self.key]
        if self._joined:
            self._joined = False
            self.router.leave(self)
        if self.ping_callback:
            self.ping_callback.stop()
        if not self._close_future.done():
            self._close_future.set_result(None)

    def _refused(self, limit: str) -> None:
        self.log.warning(
            "eg-proxies closes a websocket of kernel %s, whose client sent a message above %s. %s raises that.",
            self.kernel_id,
            limit,
            variable("max_message_size"),
        )
        self.on_close()  # at once, so that the kernel's output is kept for the client's return

    # What the router's outbox calls

    @property
    def is_open(self) -> bool:
        return self.ws_connection is not None and not self.ws_connection.is_closing()

    def write_batch(self, messages: list[Message]) -> "asyncio.Future[None]":
        """Straight to the socket's stream, which holds on to a large part and does not copy it."""
        stream = self.ws_connection.stream
        fitted = [each for message in messages for each in self._reader.fit(self._filtered(message))]
        parts = (part for message in fitted for part in wire.encode(message, self._protocol))
        written: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if not fitted:
            written.set_result(None)
        try:
            for is_large, run in groupby(parts, lambda part: len(part) >= wire.LARGE):
                for part in run if is_large else [b"".join(run)]:
                    written = stream.write(part)
        except StreamClosedError:
            pass  # `on_close` follows
        return written

    def disconnect(self) -> None:
        if self.is_open:
            self.log.warning("eg-proxies closes a websocket of kernel %s, which reads nothing.", self.kernel_id)
            self.ws_connection.stream.close()

    async def _read(self, data: str | bytes) -> Message:
        try:
            message = await wire.decode(data, self._protocol)
        except ValueError as error:
            raise _IgnoredError(str(error)) from None
        if (allowed := self.kernel_manager.allowed_message_types) and message.kind not in allowed:
            raise _IgnoredError("its type is not among allowed_message_types")
        return message

    def _filtered(self, message: Message) -> Message:
        if message.kind != "error" or self.kernel_manager.allow_tracebacks:
            return message
        traceback = [self.kernel_manager.traceback_replacement_message]
        return message.with_content({"ename": "ExecutionError", "evalue": "Execution error", "traceback": traceback})


class _IgnoredError(Exception):
    pass


@cache
def take_over_channels() -> None:
    """Change a handler's class once its kernel is known. With replicas, its own request may have revived that."""
    stock = ZMQChannelsHandler.pre_get

    def pre_get(handler: Any) -> Any:
        adapter = adapter_of(handler.kernel_manager.get_kernel(handler.kernel_id))
        if adapter is None:
            return stock(handler)
        handler.__class__ = _KernelWebsocket
        handler.router, handler.limits = adapter.kernel.router, adapter.kernel.settings.limits
        return handler.pre_get()

    ZMQChannelsHandler.pre_get = pre_get
