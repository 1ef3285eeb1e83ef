"""Loads a save into an R kernel, one part after another. A late restore changes no bound name, and no setting."""

from __future__ import annotations

from functools import partial
from typing import Any

from eg_proxies.in_kernel.parts import FrameReader
from eg_proxies.in_kernel.r.link import Link, RError
from eg_proxies.in_kernel.r.saving import count_of
from eg_proxies.in_kernel.reasons import why_not_loaded
from eg_proxies.in_kernel.restoration import Restoration, serves


class _RRestoration(Restoration):
    def __init__(self, link: Link, save: str, only: list[int] | None, image: str, only_files: bool) -> None:
        super().__init__(link.kernel, save, only, image, only_files)
        self._link = link
        self._held = set(link.ask("begin_restore", save))
        self._shared: list[dict[str, Any]] = []  # the header of each such part that R has
        self._count = self._size = 0

    def _undo(self) -> None:
        self._link.ask("undo_restore")

    def _finish(self) -> tuple[int, int, list[str]]:
        needed = (header["shared"] for header in self._shared if serves(header, self._missing))
        if error := self._link.attempt(self._watchdog, partial(self._link.ask, "end_restore", self._save, *needed)):
            self._losses.add(["the S4 classes and methods"], _why(error), error)
        return self._count, self._size, [] if self._is_late else self._finish_waking()

    def _read_part(self, header: dict[str, Any], reader: FrameReader) -> None:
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

    def _command_for(self, header: dict[str, Any]) -> tuple[Any, ...]:
        """Empty for a part that is not wanted."""
        if "shared" in header:
            is_wanted = header["shared"] not in self._held and self._is_asked_for(header)
            return ("load_shared", header["shared"]) if is_wanted else ()
        if self._is_late and not (_can_wait(header) and self._is_asked_for(header)):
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
    """The watchdog gets no memory limit, since it would measure the helper and not R."""
    _RRestoration(link, save, only, image, only_files).run(token, seconds, 0)
