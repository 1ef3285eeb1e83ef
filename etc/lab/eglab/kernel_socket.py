"""A kernel websocket, in both of Jupyter's wire formats. Receiving a message and parsing it are separate steps.

websocket-client shakes hands and sends. Frames are read here through one buffer, because that library makes three
system calls for a small frame and reads a large one 16 KiB at a time, which would show in the benchmarks.
"""

import json
import socket
import struct
import uuid
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timezone
from itertools import accumulate, pairwise
from typing import NamedTuple

import websocket
from websocket import ABNF

from .kube import Json

V1 = "v1.kernel.websocket.jupyter.org"

_PARTS = ("header", "parent_header", "metadata", "content")


class Frame(NamedTuple):
    data: bytes
    binary: bool


class KernelSocket:
    """Without `v1` it speaks JSON, as jupyter_server does to a gateway. `patience` limits each wait for data."""

    def __init__(
        self,
        url: str,
        session_id: str,
        headers: dict[str, str] | None = None,
        *,
        v1: bool = False,
        patience: float | None = None,
    ) -> None:
        self._session_id, self._v1 = session_id, v1
        # The handshake fails if the server does not accept the subprotocol.
        self._socket = websocket.create_connection(
            f"{url}?session_id={session_id}", header=headers or {}, timeout=90, subprotocols=[V1] if v1 else None
        )
        self._socket.settimeout(patience)
        assert self._socket.sock
        self._stream = self._socket.sock.makefile("rb", 2**18)

    def header(self, msg_type: str) -> Json:
        return {
            "msg_id": uuid.uuid4().hex,
            "msg_type": msg_type,
            "session": self._session_id,
            "username": "",
            "date": datetime.now(timezone.utc).isoformat(),
            "version": "5.3",
        }

    def send(
        self,
        header: Json,
        content: Json,
        channel: str = "shell",
        parent: Json | None = None,
        buffers: Sequence[bytes] = (),
    ) -> None:
        message = {"header": header, "parent_header": parent or {}, "metadata": {}, "content": content}
        if self._v1:
            parts = [channel.encode(), *(json.dumps(message[name]).encode() for name in _PARTS), *buffers]
            offsets = list(accumulate(map(len, parts), initial=8 * (len(parts) + 2)))
            self._socket.send_binary(struct.pack(f"<{len(offsets) + 1}Q", len(offsets), *offsets) + b"".join(parts))
        elif buffers:
            parts = [json.dumps(message | {"channel": channel}).encode(), *buffers]
            offsets = list(accumulate(map(len, parts[:-1]), initial=4 * (len(parts) + 1)))
            self._socket.send_binary(struct.pack(f"!{len(offsets) + 1}I", len(offsets), *offsets) + b"".join(parts))
        else:
            self._socket.send(json.dumps(message | {"channel": channel, "buffers": []}))

    def receive(self) -> Frame | None:
        """The next whole message, unparsed, or None once the server has closed the websocket."""
        fragments: list[bytes] = []
        binary = False
        while True:
            flags, length = self._read(2)
            if length >= 126:  # the real length follows. A server never masks, so the top bit is clear.
                length = int.from_bytes(self._read(2 if length == 126 else 8), "big")
            opcode, data = flags & 0x0F, self._read(length)
            if opcode == ABNF.OPCODE_CLOSE:
                self.hang_up()
                return None
            if opcode == ABNF.OPCODE_PING:
                self._socket.pong(data)
            elif opcode != ABNF.OPCODE_PONG:
                binary = binary or opcode == ABNF.OPCODE_BINARY
                fragments.append(data)
                if flags & 0x80:  # the last fragment
                    return Frame(b"".join(fragments), binary)

    def _read(self, length: int) -> bytes:
        data = self._stream.read(length)
        if len(data) < length:
            raise ConnectionResetError("The websocket ended with no close frame")
        return data

    def decode(self, frame: Frame) -> Json:
        data = frame.data
        if self._v1:
            assert frame.binary, f"A text frame arrived on a {V1} websocket: {data[:200]!r}"
            offsets = struct.unpack_from(f"<{int.from_bytes(data[:8], 'little')}Q", data, 8)
            channel, *parts = (data[start:end] for start, end in pairwise(offsets))
            parsed = dict(zip(_PARTS, map(json.loads, parts[:4]), strict=True))
            return parsed | {"channel": channel.decode(), "buffers": parts[4:]}
        buffers: list[bytes] = []
        if frame.binary:
            offsets = struct.unpack_from(f"!{int.from_bytes(data[:4], 'big')}I", data, 4)
            data, *buffers = (data[start:end] for start, end in pairwise([*offsets, len(data)]))
        message: Json = json.loads(data)
        return message | {"buffers": buffers}

    def hang_up(self) -> None:
        """Say goodbye, and end a `receive` that another thread is waiting in."""
        with suppress(websocket.WebSocketException, OSError):
            if self._socket.connected:
                self._socket.send_close()
        with suppress(OSError):
            if self._socket.sock:
                self._socket.sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._stream.close()
        self._socket.shutdown()  # type: ignore[no-untyped-call]
