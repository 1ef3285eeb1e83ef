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
from eg_proxies.in_kernel.reasons import Losses, NoRoom, NotWhole, why_not_saved
from eg_proxies.in_kernel.session import connected
from eg_proxies.in_kernel.survey import Part, Survey
from eg_proxies.in_kernel.watchdog import Watchdog

PATIENCE = 10.0
KILL_WAIT = 30.0  # after which the kernel carries on, since its gateway must have died
PART_OVERHEAD = 96  # bytes for a part's frames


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


def main(token: str, seconds: float, memory_limit: int, is_trial: bool, must_be_whole: bool) -> None:
    with connected(token, seconds) as channel:
        watchdog = Watchdog(seconds, min(PATIENCE, seconds / 4), memory_limit, channel.is_closed)
        losses = Losses(must_be_whole=must_be_whole)
        with watchdog.running():
            try:
                with watchdog.refusing_large_allocations():
                    count, size = _save(get_ipython(), channel, watchdog, losses, is_trial)
            except NotWhole:
                channel.send(encode(frames.REPORT, {"count": 0, "size": 0, **losses.summary()}))
                return
            channel.send(encode(frames.REPORT, {"count": count, "size": size, **losses.summary()}))
            # A cell that ran between the save and the end of the pod would be lost without a word.
            if not is_trial and channel.read_json()[0] == frames.KEEP_WAITING:
                time.sleep(KILL_WAIT)


def _save(shell: Any, channel: Channel, watchdog: Watchdog, losses: Losses, is_trial: bool) -> tuple[int, int]:
    """Return how many variables were kept, and their size."""
    before, after = (_pickled(shell, items, watchdog, losses) for items in (BEFORE_VARIABLES, AFTER_VARIABLES))
    survey = Survey(shell, watchdog, losses)
    overhead = sum(map(len, before.values())) + PART_OVERHEAD * (len(survey.parts) + len(before) + len(after))
    expected = survey.size + overhead + sum(map(len, after.values()))
    writer = FrameWriter(channel, watchdog, expected, earns_time=losses.must_be_whole)
    survey.fit(writer.room - overhead, writer.why_full)
    if not is_trial:
        _write_items(writer, before, losses)
        for part in survey.parts:
            _write_part(writer, survey, part)
        _write_items(writer, after, losses)
        writer.mark(frames.END, losses.summary())
    return sum(len(each.names) for each in survey.kept if not each.is_import), survey.size


def _pickled(shell: Any, items: dict[str, Item], watchdog: Watchdog, losses: Losses) -> dict[str, bytes]:
    pickles = {}

    def read(name: str) -> None:
        pickles[name] = pickle.dumps(items[name].read(shell), PROTOCOL)

    for name in items:
        if error := watchdog.attempt(partial(read, name)):
            losses.add([name], why_not_saved(error, None, None), error)
    return pickles


def _write_items(writer: FrameWriter, pickles: dict[str, bytes], losses: Losses) -> None:
    for name, data in pickles.items():
        began = writer.size
        try:
            writer.begin({"item": name})
            writer.write(data)
            writer.mark(frames.DONE)
        except NoRoom as error:
            losses.add([name], str(error), error)
            if writer.size > began:
                writer.mark(frames.ABORT)


def _write_part(writer: FrameWriter, survey: Survey, part: Part) -> None:
    if part.users & survey.kept_bits:
        try:
            writer.begin(part.header)
        except NoRoom as error:
            survey.leave_out(part.users, str(error), error)
        else:
            writer.mark(frames.DONE if survey.dump(part, writer) else frames.ABORT)
