"""The websocket of a kernel of ours.

The stock handler opens ZMQ sockets to one address for as long as it lives. Ours keeps its authentication,
wire formats and rate limits, and talks to the kernel's conversation, which outlives any pod.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from enterprise_gateway.services.kernels.handlers import ZMQChannelsHandler
from jupyter_client.session import DELIM
from jupyter_server.base.zmqhandlers import AuthenticatedZMQStreamHandler
from tornado.websocket import WebSocketClosedError

from eg_proxies.gateway.managed import Room, managed
from eg_proxies.messaging.message import Message


class _Stream:
    """As much of a ZMQStream as the stock handler uses."""

    def __init__(self, channel: str, on_send: Callable[[Message], None]) -> None:
        self.channel = channel
        self._on_send = on_send

    def send_multipart(self, parts: list[bytes], *_: object, **__: object) -> None:
        if self.channel != "iopub":
            self._on_send(Message.read(self.channel, [bytes(part) for part in parts[2:]]))

    def closed(self) -> bool:
        return False


class _Channels(ZMQChannelsHandler):
    room: Room

    @property
    def key(self) -> str:
        return str(self.session_key)

    async def pre_get(self) -> None:
        AuthenticatedZMQStreamHandler.pre_get(self)
        self.session.key = b""  # the link signs, with the key of whichever pod there is by then

    def open(self, kernel_id: str) -> None:
        AuthenticatedZMQStreamHandler.open(self)
        # JupyterLab connects twice under one session id. The stock handler may wait for ever for the first.
        self.session_key = f"{kernel_id}:{self.session.session}"
        if stale := self._open_sessions.get(self.session_key):
            stale.close()
            stale.on_close()
        self._open_sessions[self.session_key] = self
        self.kernel_manager.notify_connect(kernel_id)
        self.channels = {name: _Stream(name, self._sent) for name in ("iopub", "shell", "control", "stdin")}
        self.room.join(self)

    def on_close(self) -> None:
        if self._open_sessions.get(self.session_key) is self:
            del self._open_sessions[self.session_key]
        if self.channels:
            self.channels = {}
            self.kernel_manager.notify_disconnect(self.kernel_id)
            self.room.leave(self)
        if not self._close_future.done():
            self._close_future.set_result(None)

    def deliver(self, message: Message) -> None:
        if self.channels and self.ws_connection:
            try:
                self._on_zmq_reply(self.channels[message.channel], [DELIM, b"", *message.frames])
            except WebSocketClosedError:
                pass
            except Exception as error:  # one notebook's trouble must not reach the others, or a restart
                self.log.warning("eg-proxies could not deliver a message (%s).", type(error).__name__)

    def _sent(self, message: Message) -> None:
        self.room.receive(self, message)


@cache
def take_over_channels() -> None:
    """Change a handler's class once its kernel is known. With replicas, its own request may have revived that."""
    stock = ZMQChannelsHandler.pre_get

    def pre_get(handler: Any) -> Any:
        kernel = managed(handler.kernel_manager.get_kernel(handler.kernel_id))
        if kernel is None:
            return stock(handler)
        handler.__class__ = _Channels
        handler.room = kernel.room
        return handler.pre_get()

    ZMQChannelsHandler.pre_get = pre_get
