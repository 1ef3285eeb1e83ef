"""Loads a save that the gateway streams, one part after another, into a kernel that has run no cell yet."""

from __future__ import annotations

import io
import pickle
from functools import partial
from types import ModuleType
from typing import Any

from IPython import get_ipython

from eg_proxies.in_kernel import frames
from eg_proxies.in_kernel.environment import AFTER_VARIABLES, BEFORE_VARIABLES
from eg_proxies.in_kernel.frames import Channel
from eg_proxies.in_kernel.module_objects import live_object
from eg_proxies.in_kernel.reasons import LeftOut, why_not_loaded
from eg_proxies.in_kernel.session import connected, report
from eg_proxies.in_kernel.watchdog import Watchdog

PATIENCE = 30.0  # a node that has just pulled the image may take long over one large library


class FrameReader(io.RawIOBase):
    """The pickle of one part."""

    def __init__(self, channel: Channel, watchdog: Watchdog) -> None:
        self._channel = channel
        self._watchdog = watchdog
        self._left = 0  # of the frame that is being read
        self._ending = b""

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
        """Returns whether the part was written to its end. If not, the save's report has named its variables."""
        while not self._ending:
            self._channel.read(self._left)
            self._next_frame()
        return self._ending == frames.DONE

    def _next_frame(self) -> None:
        kind, self._left = self._channel.read_head()
        if kind != frames.DATA:
            self._channel.read(self._left)
            self._left, self._ending = 0, kind


class Restoration:
    def __init__(self, shell: Any, channel: Channel, watchdog: Watchdog) -> None:
        self._shell = shell
        self._channel = channel
        self._watchdog = watchdog
        self._shared: dict[int, Any] = {}
        self._lost: dict[range, str] = {}  # the numbers of each shared part that did not load, and why
        self.count = 0
        self.left_out: dict[str, str] = {}

    def read_part(self, header: dict[str, Any]) -> None:
        reader = FrameReader(self._channel, self._watchdog)
        error = self._watchdog.attempt(partial(self._load, header, reader))
        if reader.skip_rest() and error:
            why = why_not_loaded(error)
            if "shared" in header:
                self._lost[range(*header["shared"])] = why
            else:
                self.left_out.update(dict.fromkeys(header.get("names") or [header["item"]], why))

    def _load(self, header: dict[str, Any], reader: FrameReader) -> None:
        class Unpickler(pickle.Unpickler):
            persistent_load = self._resolve

        value = Unpickler(io.BufferedReader(reader)).load()
        if "shared" in header:
            self._shared.update(enumerate(value, header["shared"][0]))
        elif "item" in header:
            {**BEFORE_VARIABLES, **AFTER_VARIABLES}[header["item"]].write(self._shell, value)
        else:
            self._shell.user_ns.update(dict.fromkeys(header["names"], value))
            self.count += 0 if type(value) is ModuleType else len(header["names"])

    def _resolve(self, reference: int | str) -> Any:
        if isinstance(reference, str):
            return live_object(self._shell, reference)
        if reference not in self._shared:
            raise LeftOut(next(why for numbers, why in self._lost.items() if reference in numbers))
        return self._shared[reference]


def main(descriptor: int, token: str, seconds: float, memory_limit: int) -> None:
    """If the save ends early, the gateway replaces this pod, so nothing needs to be undone."""
    with connected(descriptor, token, 2 * seconds) as channel:
        watchdog = Watchdog(seconds, min(PATIENCE, seconds / 4), memory_limit, channel.is_closed)
        restoration = Restoration(get_ipython(), channel, watchdog)
        with watchdog.running():
            while (frame := channel.read_json())[0] == frames.BEGIN:
                restoration.read_part(frame[1])
        report(channel, restoration.count, 0, restoration.left_out)
