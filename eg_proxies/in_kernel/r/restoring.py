"""Loads a save into an R kernel, one part after another. A late restore changes no bound name, and no setting."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

from eg_proxies.in_kernel import frames
from eg_proxies.in_kernel.files.disk import disk_of
from eg_proxies.in_kernel.files.unpacking import Unpacker
from eg_proxies.in_kernel.frames import Channel, Disconnected, encode
from eg_proxies.in_kernel.parts import FrameReader
from eg_proxies.in_kernel.r.link import Link, RError
from eg_proxies.in_kernel.r.saving import count_of
from eg_proxies.in_kernel.reasons import Losses, why_not_loaded
from eg_proxies.in_kernel.session import connected
from eg_proxies.in_kernel.watchdog import Watchdog

PATIENCE = 30.0


class Restoration:
    """`only` is None for a first restore. For a late one it has the numbers of the parts to load, or none for all."""

    def __init__(
        self,
        link: Link,
        channel: Channel,
        watchdog: Watchdog,
        save: str,
        only: list[int] | None,
        image: str,
        only_files: bool,
    ) -> None:
        self._image, self._only_files = image, only_files
        self._files: Unpacker | None = None
        self._link = link
        self._channel = channel
        self._watchdog = watchdog
        self._save = save
        self._is_late, self._only = only is not None, set(only or ())
        self._held = set(link.ask("begin_restore", save))
        self._shared: list[dict[str, Any]] = []  # the header of each such part that R has
        self._count = self._size = 0
        self._missing: set[int] = set()
        self._losses = Losses()

    def run(self) -> dict[str, Any]:
        """Load what is wanted, and return the report."""
        try:
            while (frame := self._channel.read_json())[0] == frames.BEGIN:
                self._read_part(frame[1])
        except Disconnected:
            self._link.ask("undo_restore")  # or the next attempt would find these names in use
            raise
        needed = (header["shared"] for header in self._shared if _serves(header, self._missing))
        if error := self._link.attempt(self._watchdog, partial(self._link.ask, "end_restore", self._save, *needed)):
            self._losses.add(["the S4 classes and methods"], _why(error), error)
        remarks = [] if self._is_late else self._finish_waking()
        end, files = frame[1], self._files
        no_files = {"count": 0, "size": 0, "has_packages": False} if end.get("files") else None
        at_save, at_load = (end.get("files") if self._only_files else end) or Losses().summary(), self._losses.summary()
        return {
            "count": self._count,
            "size": self._size,
            "missing": sorted(self._missing),
            "files": files.report() if files else no_files,
            "remarks": (files.remarks() if files else []) + remarks,
            "ended": [] if self._is_late or self._only_files else end.get("ended"),
            "left_out": at_save["left_out"] + at_load["left_out"],
            "unnamed": at_save["unnamed"] + at_load["unnamed"],
            "shortfall": at_load["shortfall"] or at_save["shortfall"],
        }

    def _read_part(self, header: dict[str, Any]) -> None:
        reader = FrameReader(self._channel, self._watchdog)
        if "files" in header:
            self._restore_files(header, reader)
            return
        command = () if self._only_files else self._command_for(header)
        error = self._link.attempt(self._watchdog, partial(self._link.feed, reader, *command)) if command else None
        is_whole = reader.skip_rest()
        if "shared" in header:
            if command or header["shared"] in self._held:  # R gives the error of one that failed to each that needs it
                self._shared.append(header)
        elif error and is_whole:
            self._losses.add(header.get("names") or [header["label"]], _why(error), error)
            if _can_wait(header):
                self._missing.add(header["part"])
        if command and is_whole and not error:
            self._count, self._size = self._count + count_of(header), self._size + reader.size

    def _restore_files(self, header: dict[str, Any], reader: FrameReader) -> None:
        began = time.monotonic() - self._channel.waited
        if not self._only or header["part"] in self._only:
            is_same_image = bool(self._image) and header["image"] == self._image
            disk = disk_of(self._link.kernel)
            self._files = Unpacker(disk, self._losses, is_same_image=is_same_image, is_late=self._is_late)
            self._files.unpack(reader)
            if self._files.is_missing:
                self._missing.add(header["part"])
        reader.skip_rest()
        self._watchdog.extend(time.monotonic() - self._channel.waited - began)

    def _command_for(self, header: dict[str, Any]) -> tuple[Any, ...]:
        """Empty for a part that is not wanted."""
        if "shared" in header:
            is_wanted = header["shared"] not in self._held and (not self._only or _serves(header, self._only))
            return ("load_shared", header["shared"]) if is_wanted else ()
        if self._is_late and not (_can_wait(header) and (not self._only or header["part"] in self._only)):
            return ()
        return ("load_variable", self._is_late) if "names" in header else ("load_setting", header["item"])

    def _finish_waking(self) -> list[str]:
        """Run what the notebook's user has asked for after a restart or a sleep. Returns sentences for them."""
        command, what = ("catch_up_with_files", "R's start-up") if self._only_files else ("on_wake", "on_wake()")
        remarks: list[str] = []
        if error := self._link.attempt(self._watchdog, lambda: remarks.extend(self._link.ask(command) or ())):
            return [f"{what} failed: {error}" if isinstance(error, RError) else f"{what} hung, and was stopped."]
        return remarks


def _can_wait(header: dict[str, Any]) -> bool:
    """Whether `%kernel restore` can bring it, as it can a variable or an attached package."""
    return bool(header.get("can_wait", True))


def _serves(header: dict[str, Any], parts: set[int]) -> bool:
    return not parts.isdisjoint(header.get("users", parts))


def _why(error: BaseException) -> str:
    return f"loading it failed: {error}" if isinstance(error, RError) else why_not_loaded(error)


def restore(
    link: Link,
    token: str,
    seconds: float,
    memory_limit: int,
    save: str,
    only: list[int] | None,
    image: str,
    only_files: bool,
) -> None:
    with connected(token, seconds) as channel:
        patience = min(PATIENCE, seconds / 4)
        watchdog = Watchdog(seconds, patience, 0, channel.is_closed, lambda: time.monotonic() - channel.waited)
        with watchdog.running():
            report = Restoration(link, channel, watchdog, save, only, image, only_files).run()
        channel.send(encode(frames.REPORT, report))
