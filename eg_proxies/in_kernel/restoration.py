"""The steps of a restore that are the same for every language. It needs no IPython."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from eg_proxies.in_kernel import frames
from eg_proxies.in_kernel.frames import Channel, Disconnected, encode
from eg_proxies.in_kernel.parts import FrameReader
from eg_proxies.in_kernel.reasons import Losses
from eg_proxies.in_kernel.session import connected
from eg_proxies.in_kernel.watchdog import Watchdog

if TYPE_CHECKING:
    from eg_proxies.in_kernel.files.unpacking import Unpacker

PATIENCE = 30.0  # a node that has just pulled the image may take long over one large library


class Restoration(ABC):
    """Reads a save's parts in turn, restores the files, and writes the report. A subclass loads the other parts.

    `only` is None for a first restore. For a late one it has the numbers of the parts to load, or none for all.
    `kernel` is a process id, and `image` is the id of the new pod's, or empty.
    """

    _channel: Channel
    _watchdog: Watchdog

    def __init__(self, kernel: int, save: str, only: list[int] | None, image: str, only_files: bool) -> None:
        self._kernel, self._save, self._image, self._only_files = kernel, save, image, only_files
        self._is_late, self._only = only is not None, set(only or ())
        self._files: Unpacker | None = None
        self._missing: set[int] = set()
        self._losses = Losses()

    @abstractmethod
    def _read_part(self, header: dict[str, Any], reader: FrameReader) -> None:
        """Load that part if it is wanted, and skip the rest of it."""

    @abstractmethod
    def _undo(self) -> None:
        """Unbind what was loaded, or the next attempt would find those names in use."""

    @abstractmethod
    def _finish(self) -> tuple[int, int, list[str]]:
        """Returns the count and the size of the variables that were loaded, and sentences for the user."""

    def _is_bound(self, name: str) -> bool:
        """A late restore does not report the loss of a name that is known to be bound again."""
        return False

    def run(self, token: str, seconds: float, memory_limit: int) -> None:
        """`seconds` is for the kernel's own work. The time for which it waits for the bytes does not count."""
        with connected(token, seconds) as self._channel:
            patience = min(PATIENCE, seconds / 4)
            self._watchdog = Watchdog(seconds, patience, memory_limit, self._channel.is_closed, self._channel.own_time)
            with self._watchdog.running():
                report = self._report(self._read_parts())
            self._channel.send(encode(frames.REPORT, report))

    def _is_asked_for(self, header: dict[str, Any]) -> bool:
        return not self._only or (serves(header, self._only) if "shared" in header else header["part"] in self._only)

    def _read_parts(self) -> dict[str, Any]:
        """Returns what the save says at its end."""
        position = 0
        try:
            while (frame := self._channel.read_json())[0] == frames.BEGIN:
                read = self._read_files if "files" in frame[1] else self._read_part
                read({"part": position, **frame[1]}, FrameReader(self._channel, self._watchdog))
                position += 1
        except Disconnected:
            self._undo()
            raise
        return frame[1] or {}

    def _read_files(self, header: dict[str, Any], reader: FrameReader) -> None:
        """No code of the user's can hang in this, so it takes as long as the disk needs."""
        began = self._channel.own_time()
        if self._is_asked_for(header):
            self._files = self._unpack(reader, bool(self._image) and header["image"] == self._image)
            if self._files.is_missing:
                self._missing.add(header["part"])
        reader.skip_rest()
        self._watchdog.extend(self._channel.own_time() - began)

    def _unpack(self, reader: FrameReader, is_same_image: bool) -> Unpacker:
        from eg_proxies.in_kernel.files.disk import disk_of
        from eg_proxies.in_kernel.files.unpacking import Unpacker

        disk = disk_of(self._kernel, with_memory=not self._only_files)
        files = Unpacker(disk, self._losses, is_same_image=is_same_image, is_late=self._is_late)
        files.unpack(reader)
        return files

    def _report(self, end: dict[str, Any]) -> dict[str, Any]:
        count, size, remarks = self._finish()
        files, at_load = self._files, self._losses.summary()
        no_files = {"count": 0, "size": 0, "has_packages": False} if end.get("files") else None
        at_save = (end.get("files") if self._only_files else end) or Losses().summary()
        earlier = [pair for pair in at_save["left_out"] if not (self._is_late and self._is_bound(pair[0]))]
        return {
            "count": count,
            "size": size,
            "missing": sorted(self._missing),
            "files": files.report() if files else no_files,
            "ended": [] if self._is_late or self._only_files else end.get("ended", []),
            "remarks": (files.remarks() if files else []) + remarks,
            "left_out": earlier + at_load["left_out"],
            "unnamed": at_save["unnamed"] + at_load["unnamed"],
            "shortfall": at_load["shortfall"] or at_save["shortfall"],
        }


def serves(header: dict[str, Any], parts: set[int]) -> bool:
    """Whether one of those parts needs that shared part. One that does not list its users may serve any."""
    return not parts.isdisjoint(header.get("users", parts))
