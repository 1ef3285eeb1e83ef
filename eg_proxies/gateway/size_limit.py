"""Ends a websocket whose client sends too large a message, in a way that lets the client read why.

Tornado writes its close frame and closes the socket at once. The rest of the message is still arriving, so Linux resets
the connection, and the client never sees the frame. Here that rest is read and thrown away first.
"""

import asyncio
import struct
from collections.abc import Callable
from contextlib import suppress

from tornado.websocket import WebSocketProtocol13

from eg_proxies.config.parsing.quantities import MIB, memory_text
from eg_proxies.model.tasks import within

MESSAGE_TOO_BIG = 1009
# The discarding ends when the client hangs up, or sends nothing for QUIET seconds, and after LONGEST_DISCARD at most.
QUIET = 5.0
LONGEST_DISCARD = 60.0
_CLOSE_FRAME = 0x8


class _TooLargeError(Exception):
    pass


class SizeLimitedProtocol(WebSocketProtocol13):
    """`on_refused` is told the limit as the close frame is sent. Nothing is passed on or written after that."""

    def __init__(self, stock: WebSocketProtocol13, on_refused: Callable[[str], None]) -> None:
        super().__init__(stock.handler, stock.mask_outgoing, stock.params)
        self._on_refused = on_refused

    def make_room(self) -> None:
        """The stream has a limit of its own, 100 MiB, and it may read a little past the end of a message."""
        self.stream.max_buffer_size = max(self.stream.max_buffer_size, self.params.max_message_size + MIB)

    def close(self, code: int | None = None, reason: str | None = None) -> None:
        if code == MESSAGE_TOO_BIG and not self.client_terminated:  # or else Tornado is echoing the client's own code
            raise _TooLargeError
        super().close(code, reason)

    async def _receive_frame(self) -> None:
        try:
            await super()._receive_frame()
        except _TooLargeError:
            await self._refuse()

    async def _refuse(self) -> None:
        limit = f"max_message_size={memory_text(self.params.max_message_size)}"
        # A close frame has room for 123 bytes of text.
        reason = f"Message above {limit}. Send less at once, or ask the gateway's operator to raise it."
        self.server_terminated, self._fragmented_message_buffer = True, None
        self._on_refused(limit)
        self._write_frame(True, _CLOSE_FRAME, struct.pack(">H", MESSAGE_TOO_BIG) + reason.encode())
        with suppress(asyncio.TimeoutError):
            await within(LONGEST_DISCARD, self._discard())
        self._abort()

    async def _discard(self) -> None:
        """Each piece takes its own turn of the event loop. Tornado handles the error that a hang-up raises."""

        async def read() -> None:
            await self.stream.read_bytes(MIB, partial=True)

        while True:
            await within(QUIET, read())
