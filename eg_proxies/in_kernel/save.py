"""Streams a notebook's variables to the gateway, or only reports what would be saved."""

from __future__ import annotations

import time
from typing import Any

from IPython import get_ipython

from eg_proxies.in_kernel import frames
from eg_proxies.in_kernel.environment import read_settings
from eg_proxies.in_kernel.frames import Channel, encode
from eg_proxies.in_kernel.parts import FrameWriter
from eg_proxies.in_kernel.reasons import Losses, NoRoom, NotWhole
from eg_proxies.in_kernel.session import connected
from eg_proxies.in_kernel.survey import Part, Survey
from eg_proxies.in_kernel.watchdog import Watchdog

PATIENCE = 10.0
KILL_WAIT = 30.0  # after which the kernel carries on, since its gateway must have died
PART_OVERHEAD = 96  # bytes for a part's frames


def main(token: str, seconds: float, memory_limit: int, is_trial: bool, must_be_whole: bool, image: str | None) -> None:
    """`image` identifies the pod's image, and is empty if that is not known. With None, no file is saved."""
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
    survey = Survey(shell, read_settings(shell, watchdog, losses), watchdog, losses)
    overhead = PART_OVERHEAD * len(survey.parts)
    writer = FrameWriter(channel, watchdog, survey.size + overhead, earns_time=losses.must_be_whole)
    survey.fit(writer.room - overhead, writer.why_full)
    if not is_trial:
        for part in survey.parts:
            _write_part(writer, survey, part)
        writer.mark(frames.END, losses.summary())
    return sum(len(each.names) for each in survey.kept if not (each.is_import or each.setting)), survey.size


def _write_part(writer: FrameWriter, survey: Survey, part: Part) -> None:
    if part.users & survey.kept_bits:
        try:
            writer.begin(part.header)
        except NoRoom as error:
            survey.leave_out(part.users, str(error), error)
        else:
            writer.mark(frames.DONE if survey.dump(part, writer) else frames.ABORT)
