"""The frames on the connection between a kernel and the gateway. Each is a kind, a length and a payload."""

from __future__ import annotations

import json
import select
import socket
import struct
import time
from typing import Any

HEAD = struct.Struct("!cI")
MAX_PAYLOAD = 2**20
MIN_RATE = 20e6  # bytes a second. A save that must be whole, and is at least this quick, never runs out of time.
CLOSING_ROOM = 2**15  # what the frames that end a part and the save may take beyond the room
COMMIT_WAIT = 60.0  # for the gateway to put a complete save's name in the session
KILL_WAIT = 30.0  # after which the kernel carries on, since its gateway must have died

# A save is a sequence of parts, and then END. A part is BEGIN, the DATA of one pickle, and DONE or ABORT.
# END says what the save left out, or is null.
BEGIN, DATA, DONE, ABORT, END = b"b", b"d", b"o", b"a", b"z"
SAVED_KINDS = (BEGIN, DATA, DONE, ABORT, END)
# The kernel gives the size that it expects. The gateway answers with how large the save could be now, how far the
# kernel may go before it asks again, and the reason for leaving out more.
ROOM = b"Q"
REPORT = b"R"  # the kernel says what it has saved or restored
KEEP_WAITING = b"K"  # the save is stored, so the kernel must run nothing more


class Disconnected(BaseException):
    """The gateway has hung up. It is no Exception, so that a value's own pickling code does not catch it."""


def encode(kind: bytes, content: object) -> bytes:
    payload = json.dumps(content).encode()
    return HEAD.pack(kind, len(payload)) + payload


class Channel:
    """The kernel's end."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.waited = 0.0  # seconds spent reading

    def own_time(self) -> float:
        """A clock that stands still while this waits for bytes."""
        return time.monotonic() - self.waited

    def is_closed(self) -> bool:
        """The watchdog's signal may call this from within itself, which a shared poll object would refuse."""
        poller = select.poll()
        poller.register(self._connection, select.POLLRDHUP)
        return bool(poller.poll(0))

    def send(self, data: bytes | memoryview) -> None:
        try:
            self._connection.sendall(data)
        except OSError:
            raise Disconnected from None

    def fill(self, target: memoryview) -> None:
        began = time.monotonic()
        while target:
            try:
                count = self._connection.recv_into(target)
            except OSError:
                count = 0
            if not count:
                raise Disconnected
            target = target[count:]
        self.waited += time.monotonic() - began

    def read(self, size: int) -> bytearray:
        self.fill(memoryview(data := bytearray(size)))
        return data

    def read_head(self) -> tuple[bytes, int]:
        kind, size = HEAD.unpack(self.read(HEAD.size))
        return kind, size

    def read_json(self) -> tuple[bytes, Any]:
        kind, size = self.read_head()
        return kind, json.loads(self.read(size))
