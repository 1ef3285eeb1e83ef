"""Streams a notebook's variables to the gateway, or only reports what would be saved."""

from __future__ import annotations

import pickle
import time
from functools import partial
from typing import Any

from IPython import get_ipython

from eg_proxies.in_kernel import frames
from eg_proxies.in_kernel.environment import AFTER_VARIABLES, BEFORE_VARIABLES, Item
from eg_proxies.in_kernel.frames import Channel, encode
from eg_proxies.in_kernel.pickling import PROTOCOL
from eg_proxies.in_kernel.reasons import NoRoom, why_not_saved
from eg_proxies.in_kernel.session import connected, report
from eg_proxies.in_kernel.survey import Part, Survey
from eg_proxies.in_kernel.watchdog import Watchdog

PATIENCE = 10.0
KILL_WAIT = 30.0  # after which the kernel carries on, since its gateway must have died
PART_OVERHEAD = 512  # bytes for a part's frames, and for the names of its classes, which each part repeats


class FrameWriter:
    """The pickler's file. It never sends more than `room`, in which it leaves enough to end the save."""

    def __init__(self, channel: Channel, watchdog: Watchdog, room: int, why_full: str) -> None:
        self._channel = channel
        self._watchdog = watchdog
        self._room = room - PART_OVERHEAD
        self._why_full = why_full
        self.size = 0

    def mark(self, kind: bytes, content: object = None) -> None:
        self._send(encode(kind, content))

    def write(self, data: Any) -> None:
        whole = memoryview(data).cast("B")
        if self.size + len(whole) > self._room:
            raise NoRoom(self._why_full)
        for start in range(0, len(whole), frames.LARGEST):
            piece = whole[start : start + frames.LARGEST]
            with self._watchdog.moving_bytes():
                self._send(frames.HEAD.pack(frames.DATA, len(piece)))
                self._send(piece)

    def _send(self, data: bytes | memoryview) -> None:
        self._channel.send(data)
        self.size += len(data)


def main(descriptor: int, token: str, seconds: float, memory_limit: int, is_trial: bool) -> None:
    with connected(descriptor, token, 2 * seconds) as channel:
        watchdog = Watchdog(seconds, min(PATIENCE, seconds / 4), memory_limit, channel.is_closed)
        with watchdog.running():
            with watchdog.refusing_large_allocations():
                _save(get_ipython(), channel, watchdog, is_trial)
            # A cell that ran between the save and the end of the pod would be lost without a word.
            if not is_trial and channel.read_json()[0] == frames.KEEP_WAITING:
                time.sleep(KILL_WAIT)


def _save(shell: Any, channel: Channel, watchdog: Watchdog, is_trial: bool) -> None:
    left_out: dict[str, str] = {}
    before, after = (_pickled(shell, items, watchdog, left_out) for items in (BEFORE_VARIABLES, AFTER_VARIABLES))
    survey = Survey(shell, watchdog)
    values = sum(each.size for each in survey.kept)
    # Frames take a little, and so do references between parts.
    overhead = (
        sum(map(len, before.values())) + PART_OVERHEAD * (len(survey.parts) + len(before) + len(after)) + values // 1000
    )
    channel.send(encode(frames.ROOM, values + overhead + sum(map(len, after.values()))))
    room, why_full = channel.read_json()[1]
    survey.fit(room - overhead, why_full)

    size = min(room, sum(each.size for each in survey.kept))
    if not is_trial:
        writer = FrameWriter(channel, watchdog, room, why_full)
        _write_items(writer, before, left_out)
        for part in survey.parts:
            _write_part(writer, survey, part)
        _write_items(writer, after, left_out)
        writer.mark(frames.END)
        size = writer.size
    left_out = {**{name: each.why_left_out for each in survey.variables for name in each.names}, **left_out}
    count = sum(len(each.names) for each in survey.kept if not each.is_import)
    report(channel, count, size, {name: why for name, why in left_out.items() if why}, lacked_room=survey.lacked_room)


def _pickled(shell: Any, items: dict[str, Item], watchdog: Watchdog, left_out: dict[str, str]) -> dict[str, bytes]:
    pickles = {}

    def read(name: str) -> None:
        pickles[name] = pickle.dumps(items[name].read(shell), PROTOCOL)

    for name in items:
        if error := watchdog.attempt(partial(read, name)):
            left_out[name] = why_not_saved(error, None, None)
    return pickles


def _write_items(writer: FrameWriter, pickles: dict[str, bytes], left_out: dict[str, str]) -> None:
    for name, data in pickles.items():
        writer.mark(frames.BEGIN, {"item": name})
        try:
            writer.write(data)
        except NoRoom as error:
            left_out[name] = str(error)
        writer.mark(frames.ABORT if name in left_out else frames.DONE)


def _write_part(writer: FrameWriter, survey: Survey, part: Part) -> None:
    if part.users & survey.kept_bits:
        writer.mark(frames.BEGIN, part.header)
        writer.mark(frames.DONE if survey.dump(part, writer) else frames.ABORT)
