"""Streams a notebook's files and variables to the gateway, or only reports what would be saved."""

from __future__ import annotations

import ctypes
import os
from contextlib import closing
from typing import Any

from IPython import get_ipython

from eg_proxies.in_kernel import frames
from eg_proxies.in_kernel.conversation import PART_OVERHEAD, kept_for_variables, save_and_report
from eg_proxies.in_kernel.environment import read_settings
from eg_proxies.in_kernel.files.disk import disk_of
from eg_proxies.in_kernel.files.open_files import flush_open_files
from eg_proxies.in_kernel.files.saving import SavedFiles
from eg_proxies.in_kernel.frames import Channel
from eg_proxies.in_kernel.graph import Failure
from eg_proxies.in_kernel.parts import FrameWriter
from eg_proxies.in_kernel.reasons import LeftOut, Losses, NoRoom, why_not_saved
from eg_proxies.in_kernel.session import connected
from eg_proxies.in_kernel.survey import Part, Survey
from eg_proxies.in_kernel.watchdog import Watchdog
from eg_proxies.in_kernel.work_ended import ending_with_pod

PATIENCE = 10.0


def main(token: str, seconds: float, memory_limit: int, is_trial: bool, must_be_whole: bool, image: str | None) -> None:
    """`image` identifies the pod's image, and is empty if that is not known. With None, no file is saved."""
    with connected(token, seconds) as channel:
        watchdog = Watchdog(seconds, min(PATIENCE, seconds / 4), memory_limit, channel.is_closed)
        losses = Losses(must_be_whole=must_be_whole)

        def save() -> dict[str, Any]:
            with watchdog.refusing_large_allocations():
                return _save(get_ipython(), channel, watchdog, losses, is_trial, image)

        with watchdog.running():
            save_and_report(channel, losses, is_trial, save)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc would keep what the survey has freed
        trim(0)


def _save(
    shell: Any, channel: Channel, watchdog: Watchdog, losses: Losses, is_trial: bool, image: str | None
) -> dict[str, Any]:
    """Return what was kept, for the report."""
    ended = ending_with_pod()
    if not is_trial and (error := watchdog.attempt(flush_open_files)):  # those on volumes too
        losses.add(["the open files"], why_not_saved(error, None, None), error)
    disk = None if image is None else disk_of(os.getpid(), with_memory=True)
    files = SavedFiles(disk, image or "", watchdog, losses)
    with closing(Survey(shell, read_settings(shell, watchdog, losses), watchdog, losses)) as survey:
        if is_trial:
            survey.rehearse()
        overhead = PART_OVERHEAD * len(survey.parts)
        expected = files.stored_size + survey.size + overhead
        writer = FrameWriter(channel, watchdog, expected, earns_time=losses.must_be_whole)
        for_variables = min(survey.size, kept_for_variables((each.size for each in survey.kept), writer.room))
        files.fit(writer.room - overhead - for_variables, writer.why_full)
        survey.fit(writer.room - overhead - files.stored_size, writer.why_full)
        for names, words in survey.kept_in_part:
            losses.add(names, words, LeftOut(words))
        if not is_trial:
            files.write(writer, rest=survey.size)
            for part in survey.parts:
                _write_part(writer, survey, part)
            writer.mark(frames.END, {**losses.summary(), "files": files.closing(), "ended": ended})
        size = survey.size_of_variables
    count = sum(len(each.names) for each in survey.kept if not (each.is_import or each.setting))
    remarks = [*_about_untried(survey.untried), *files.remarks()] if is_trial and count else []
    return {"count": count, "size": size, "files": files.report(), "ended": ended, "remarks": remarks}


def _about_untried(names: list[str]) -> list[str]:
    listed = ", ".join([*names[:5], "and more"] if names[5:] else names)
    return [f"Only a wake can show whether these load, since your own code loads them: {listed}."] if names else []


def _write_part(writer: FrameWriter, survey: Survey, part: Part) -> None:
    if part.is_kept:
        try:
            writer.begin(part.header)
        except NoRoom as error:
            survey.leave_out(part, Failure(error, None))
        else:
            writer.mark(frames.DONE if survey.dump(part, writer) else frames.ABORT)
