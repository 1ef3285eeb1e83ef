"""Keeps ipykernel 7.0 to 7.3 reading their shell socket.

If a request arrives just as such a kernel sends a reply, it reads nothing more until a peer connects or disconnects
(ipython/ipykernel#1554). On stock, reloading the page does that. Our notebooks share one lasting connection, so a
second one is opened after a reply, and closed a moment later. It carries no message.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import zmq

from eg_proxies.messaging.message import Message

OPEN_FOR = 1.0  # its closing serves for the replies in between


class ShellNudge:
    """`connect` gives a new socket to the kernel's shell port."""

    def __init__(self, connect: Callable[[], "zmq.Socket[bytes]"]) -> None:
        self._connect = connect
        self._is_needed = False
        self._socket: zmq.Socket[bytes] | None = None

    def from_kernel(self, message: Message) -> None:
        if message.kind == "kernel_info_reply":
            # The reply does not give ipykernel's version, but the fault came with subshells.
            self._is_needed = "kernel subshells" in str(message.field("supported_features"))
        if self._is_needed and message.channel == "shell" and self._socket is None:
            with suppress(zmq.ZMQError):  # with no file left for it, the reply must still be passed on
                self._socket = self._connect()
                asyncio.get_running_loop().call_later(OPEN_FOR, self.close)

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close(linger=0)
            self._socket = None
