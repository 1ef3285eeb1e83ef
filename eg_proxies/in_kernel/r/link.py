"""The helper's end of the pipes to R, over which it gives the commands of `commands.R`."""

from __future__ import annotations

import fcntl
import json
import os
import select
import signal
import struct
from contextlib import nullcontext, suppress
from typing import Any, Callable, ContextManager

from eg_proxies.in_kernel.frames import MAX_PAYLOAD
from eg_proxies.in_kernel.reasons import MAX_WORDS, LeftOut
from eg_proxies.in_kernel.watchdog import Watchdog

LIFE_CHECK = 1.0  # seconds. The helper holds both ends of each pipe, so R's death closes none.
SET_PIPE_SIZE = 1031  # which `fcntl` names only from Python 3.10


class RError(Exception):
    """R's own message."""


class Link:
    """One command is under way at a time. R is never cut off in the middle of one, as SIGPIPE would harm it."""

    def __init__(self, kernel: int, incoming: int, outgoing: int) -> None:
        self.kernel = kernel
        self._incoming, self._outgoing = incoming, outgoing
        self._saved, saved_by_r = _pipe()
        os.set_blocking(self._saved, False)
        self.path_for_saved = _path(saved_by_r)
        self._buffer = memoryview(bytearray(MAX_PAYLOAD))
        self._owes_reply = False
        self._unbroken: Callable[[], ContextManager[None]] = nullcontext

    def receive(self) -> Any:
        """R's next line."""
        said = bytearray()
        while not said.endswith(b"\n"):
            self._wait([self._incoming])
            said += os.read(self._incoming, MAX_PAYLOAD)
        return json.loads(said.decode(errors="replace"))

    def send(self, *words: object) -> None:
        payload = json.dumps(words).encode()
        with open(self._outgoing, "wb", closefd=False) as file:
            file.write(struct.pack("!i", len(payload)) + payload)

    def ask(self, *command: object, into: Any = None) -> Any:
        """Return R's result. What R saves meanwhile is written `into` that file, or dropped."""
        self._begin(command)
        return self._finish(into)

    def feed(self, reader: Any, name: str, *arguments: object) -> None:
        """Have R read that file. The command's first argument is the path to read."""
        read_by_r, pipe = _pipe()
        try:
            try:
                os.set_blocking(pipe, False)
                self._begin((name, _path(read_by_r), *arguments))
                while size := reader.readinto(self._buffer):
                    rest = self._buffer[:size]
                    while rest and self._incoming not in self._wait([self._incoming], [pipe]):
                        rest = rest[os.write(pipe, rest) :]
                    if rest:  # R has given up
                        break
            finally:
                os.close(pipe)
            self._finish(None)
        finally:
            os.close(read_by_r)

    def attempt(self, watchdog: Watchdog, work: Callable[[], object], share: float = 1) -> BaseException | None:
        """As the watchdog's, and R is ready for another command afterwards."""
        self._unbroken = watchdog.moving_bytes
        try:
            return watchdog.attempt(work, share)
        finally:
            self._unbroken = nullcontext
            if self._owes_reply:
                os.kill(self.kernel, signal.SIGINT)  # which R takes only in code that is not ours
                with suppress(Exception):
                    self._finish(None)

    def _begin(self, command: tuple[object, ...]) -> None:
        with self._unbroken():
            self._owes_reply = True
            self.send(*command)

    def _finish(self, into: Any) -> Any:
        filled, has_replied = 0, False
        while True:
            try:
                filled += os.readv(self._saved, [self._buffer[filled:]])
            except BlockingIOError:
                if has_replied:
                    break
                has_replied = self._incoming in self._wait([self._incoming, self._saved])
            if filled == len(self._buffer):
                filled = _pass_on(self._buffer, into)
        _pass_on(self._buffer[:filled], into)
        with self._unbroken():
            reply, self._owes_reply = self.receive(), False
        if "error" in reply:
            raise _error(str(reply["error"]), reply.get("kind"))
        return reply.get("value")

    def _wait(self, readable: list[int], writable: list[int] | None = None) -> list[int]:
        while not any(ready := select.select(readable, writable or [], [], LIFE_CHECK)):
            try:
                os.kill(self.kernel, 0)
            except ProcessLookupError:
                os._exit(0)
        return ready[0]


def _pass_on(data: memoryview, file: Any) -> int:
    if file and data:
        file.write(data)
    return 0


def _pipe() -> tuple[int, int]:
    ends = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(ends[0], SET_PIPE_SIZE, MAX_PAYLOAD)
    return ends


def _path(number: int) -> str:
    return f"/proc/{os.getpid()}/fd/{number}"


def _error(message: str, kind: str | None) -> Exception:
    if kind == "left_out":
        return LeftOut(message[:MAX_WORDS])
    if kind == "stackOverflowError":
        return RecursionError()
    return MemoryError() if kind == "memory" else RError(" ".join(message.split())[:MAX_WORDS])
