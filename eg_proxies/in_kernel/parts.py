"""Writes and reads the parts of a save as files, over the connection to the gateway. It needs no IPython."""

from __future__ import annotations

import io
from typing import Any

from eg_proxies.in_kernel import frames
from eg_proxies.in_kernel.frames import Channel, encode
from eg_proxies.in_kernel.reasons import NoRoom
from eg_proxies.in_kernel.watchdog import Watchdog


class FrameWriter:
    """The pickler's file. It asks the gateway for room as the bytes come, since `expected` is only an estimate."""

    def __init__(self, channel: Channel, watchdog: Watchdog, expected: int, *, earns_time: bool) -> None:
        self._earns_time = earns_time
        self._channel = channel
        self._watchdog = watchdog
        self._expected = expected
        self.size = 0
        self._ask()

    def begin(self, header: dict[str, Any]) -> None:
        frame = encode(frames.BEGIN, header)
        self._make_room(len(frame), len(frame))
        self._send(frame)

    def mark(self, kind: bytes, content: object = None) -> None:
        self._send(encode(kind, content))

    def write(self, data: Any) -> None:
        whole = memoryview(data).cast("B")
        for start in range(0, len(whole), frames.MAX_PAYLOAD):
            piece = whole[start : start + frames.MAX_PAYLOAD]
            self._make_room(frames.HEAD.size + len(piece), frames.HEAD.size + len(whole) - start)
            with self._watchdog.moving_bytes():
                self._send(frames.HEAD.pack(frames.DATA, len(piece)))
                self._send(piece)
                if self._earns_time:
                    self._watchdog.extend(len(piece) / frames.MIN_RATE)

    def _make_room(self, now: int, in_all: int) -> None:
        if self.size + now > self._granted or self.size + in_all > self.room:
            with self._watchdog.moving_bytes():
                self._expected = max(self._expected, self.size + in_all)
                self._ask()
            if self.size + in_all > self.room:
                raise NoRoom(self.why_full)

    def _ask(self) -> None:
        self._channel.send(encode(frames.ROOM, self._expected))
        self.room, self._granted, self.why_full = self._channel.read_json()[1]

    def _send(self, data: bytes | memoryview) -> None:
        self._channel.send(data)
        self.size += len(data)


class FrameReader(io.RawIOBase):
    """The pickle of one part."""

    def __init__(self, channel: Channel, watchdog: Watchdog) -> None:
        self._channel = channel
        self._watchdog = watchdog
        self._left = 0  # of the frame that is being read
        self._ending = b""
        self.size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        with self._watchdog.moving_bytes():
            while not (self._left or self._ending):
                self._next_frame()
            count = min(self._left, len(target))
            self._channel.fill(memoryview(target)[:count])
            self._left -= count
        return count

    def skip_rest(self) -> bool:
        """Read to the part's end, and return whether it was written whole. If not, the save names its variables."""
        while not self._ending:
            self._channel.read(self._left)
            self._next_frame()
        return self._ending == frames.DONE

    def _next_frame(self) -> None:
        kind, self._left = self._channel.read_head()
        if kind == frames.DATA:
            self.size += self._left
        else:
            self._channel.read(self._left)
            self._left, self._ending = 0, kind
