"""Keeps ipykernel 7.0 to 7.3 reading their shell socket.

If a request arrives just as such a kernel sends a reply, it reads nothing more until a peer connects or disconnects
(ipython/ipykernel#1554). On stock, reloading the page does that. Our notebooks share one lasting connection, so a
second one is opened after a reply, and closed a moment later. It carries no message.

No reply gives ipykernel's version. The fault came with subshells, so a kernel that has those is asked for it once.
"""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress

import zmq

from eg_proxies.messaging.message import PROBE_PREFIX, Message

OPEN_FOR = 1.0  # its closing serves for the replies in between

_VERSION = "__import__('ipykernel').__version__"
_MENDED = re.compile(r"'(7\.([4-9]|\d\d+)|[89]|\d\d+)\.")  # the start of a version from 7.4 on, as Python shows it


class ShellNudge:
    """`connect` gives a new socket to the kernel's shell port."""

    def __init__(self, connect: Callable[[], "zmq.Socket[bytes]"], send: Callable[[Message], None]) -> None:
        self._connect = connect
        self._send = send
        self._question = ""  # the id of the request for the version
        self._is_needed = False
        self._socket: zmq.Socket[bytes] | None = None

    def from_kernel(self, message: Message) -> None:
        if message.kind == "kernel_info_reply" and not self._question:
            if "kernel subshells" in str(message.field("supported_features")):
                self._is_needed = True  # unless the answer says otherwise
                self._ask_version()
        elif message.kind == "execute_reply" and message.parent_id == self._question:
            match message.field("user_expressions"):
                case {"version": {"data": {"text/plain": str(version)}}} if _MENDED.match(version):
                    self._is_needed = False
        if self._is_needed and message.channel == "shell" and self._socket is None:
            with suppress(zmq.ZMQError):  # with no file left for it, the reply must still be passed on
                self._socket = self._connect()
                asyncio.get_running_loop().call_later(OPEN_FOR, self.close)

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close(linger=0)
            self._socket = None

    def _ask_version(self) -> None:
        content = {"code": "", "silent": True, "store_history": False, "allow_stdin": False, "stop_on_error": False}
        content["user_expressions"] = {"version": _VERSION}
        question = Message.make("shell", "execute_request", content, prefix=PROBE_PREFIX)
        self._question = question.id
        self._send(question)
