"""Writes the kernel's changed files as the first part of a save, or as a save of their own."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress
from functools import partial
from typing import Any, Iterator

from eg_proxies.in_kernel import frames
from eg_proxies.in_kernel.files import archive
from eg_proxies.in_kernel.files.changes import Changes
from eg_proxies.in_kernel.files.disk import BYTECODE, ENDS_WITH_POD, Disk, disk_of, files_in, shown
from eg_proxies.in_kernel.frames import Channel, Disconnected, encode
from eg_proxies.in_kernel.parts import FrameWriter
from eg_proxies.in_kernel.reasons import LeftOut, Losses, NoRoom, NotWhole, why_not_saved
from eg_proxies.in_kernel.watchdog import Watchdog

BATCH = 2**18  # bytes of small files that are sent together. A larger file goes in extents.
PART_OVERHEAD = 1024
MOST_OF_TIME = 0.9


class SavedFiles:
    """Making one finds the changes. `write` then reads the files. With no disk, files are no part of the save."""

    def __init__(self, disk: Disk | None, image: str, watchdog: Watchdog, losses: Losses) -> None:
        self._is_on = disk is not None
        self._disk = disk or Disk(b"", frozenset(), 0, 0, False)
        self._image, self._watchdog = image, watchdog
        self._losses, self._own_losses = losses, Losses()
        self._changes = Changes(self._disk)
        self._has_records = False  # whether the folders have been sent
        self._sent = 0  # how many of the files have been
        self._first_names: dict[tuple[int, int], bytes] = {}  # of the files that have several, by inode
        self._unread: dict[bytes, OSError] = {}
        if disk and (error := watchdog.attempt(partial(self._changes.find, self._on_progress))):
            self._changes = Changes(self._disk)
            self.leave_out([archive.ALL], why_not_saved(error, None, None), error)
        self._name_unreadable(self._changes.unreadable)
        self.leave_out(list(map(files_in, self._changes.used_scratch)), ENDS_WITH_POD, LeftOut())
        self._files = self._changes.files
        self._files.sort(key=lambda each: each[0] if each[0] > BATCH else 0)

    @property
    def is_empty(self) -> bool:
        return not self._changes.records

    @property
    def stored_size(self) -> int:
        """An estimate of the part's bytes."""
        if self._changes.are_none:
            return 0
        records = sum(map(len, self._changes.records))
        return PART_OVERHEAD + records + sum(map(self._room_for, self._files))

    def report(self) -> dict[str, Any] | None:
        if not self._is_on:
            return None
        kept = [each for each in self._files if each[1] not in self._unread]
        return {
            "count": self._changes.specials + sum(BYTECODE not in path for _, path in kept),
            "size": sum(size for size, path in kept if path not in self._changes.second_names),
            "has_packages": bool(self._changes.package_folders),
        }

    def remarks(self) -> list[str]:
        """For a trial, which loads nothing and so cannot tell which variables need a file."""
        where = " or ".join(shown(each, 40) for each in self._changes.used_scratch)
        return [f"A variable that needs a file of yours in {where} will not load at a wake."] if where else []

    def closing(self) -> dict[str, Any] | None:
        """For the save's END. A restore of only the files reports these losses, and not the variables'."""
        return self._own_losses.summary() if self._is_on else None

    def leave_out(self, names: list[str], why: str, error: BaseException) -> None:
        for losses in (self._own_losses, self._losses):
            losses.add(names, why, error)

    def fit(self, room: int, why: str) -> None:
        """Leave out the largest files until the rest take no more than that."""
        if (excess := self.stored_size - max(room, 0)) > 0:
            self._files.sort(key=lambda each: each[0])  # a second name stays after the first
            keep = len(self._files)
            while keep and excess > 0:
                keep -= 1
                excess -= self._room_for(self._files[keep])
            self._give_up(keep, excess <= 0, why, NoRoom())

    def write(self, writer: FrameWriter, rest: int | None = None) -> None:
        """Leave time for the `rest` bytes that follow in a save that may fall short. What has been sent is kept.

        The part may be empty. It is by that part that a restart of the sleeping kernel learns of the files' losses.
        """
        if self._changes.are_none:
            return
        try:
            writer.begin({"files": 1, "image": self._image, "part": archive.PART})
        except NoRoom as no_room:
            self._give_up(0, False, str(no_room), no_room)
            return
        share = 1.0
        if rest is not None and not self._losses.must_be_whole:
            share = MOST_OF_TIME * max(0.5, self.stored_size / (self.stored_size + rest))
        error = self._watchdog.attempt(partial(self._send, writer), share)
        self._name_unreadable(self._unread)
        if error:
            self._give_up(self._sent, self._has_records, why_not_saved(error, None, None), error)
        writer.mark(frames.ABORT if error else frames.DONE)

    def _room_for(self, file: tuple[int, bytes]) -> int:
        """A package's file is also listed. Frames and extents add a little."""
        size, path = file
        size = 2 * len(path) if path in self._changes.second_names else size
        return archive.HEAD.size + len(path) * (2 if self._changes.package_folders else 1) + size + size // 2**14 + 32

    def _give_up(self, keep: int, keeps_records: bool, why: str, error: BaseException) -> None:
        lost = [shown(path) for _, path in reversed(self._files[keep:]) if BYTECODE not in path]
        del self._files[keep:]
        if not keeps_records:
            self._changes = Changes(self._disk)
        self.leave_out(lost if keeps_records else [archive.ALL], why, error)

    def _name_unreadable(self, errors: dict[bytes, OSError]) -> None:
        for path, error in errors.items():
            if error.errno != errno.ENOENT:
                self.leave_out([shown(path)], f"it cannot be read: {str(error.strerror).lower()}", error)

    def _on_progress(self) -> None:
        with self._watchdog.moving_bytes():
            pass

    def _send(self, writer: FrameWriter) -> None:
        if folders := self._changes.package_folders:
            from eg_proxies.in_kernel.files.packages import describe

            writer.write(archive.record(archive.PACKAGES, b"", os.stat("/"), describe(self._disk, folders)))
        writer.write(b"".join(self._changes.records))
        self._has_records = True
        batch = bytearray()
        for number, (_, path) in enumerate(self._files):
            try:
                file = os.open(self._disk.root + path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            except OSError as error:
                self._unread[path] = error
                continue
            try:
                status = os.fstat(file)
                kind, body = self._read(file, path, status)
                if len(batch) >= BATCH or kind == archive.LARGE:
                    writer.write(batch)
                    batch, self._sent = bytearray(), number
                if kind == archive.LARGE:
                    writer.write(archive.record(kind, path, status))
                    self._send_extents(writer, file, path, status)
                    self._sent = number + 1
                elif kind:
                    batch += archive.record(kind, path, status, body)
                if status.st_nlink > 1 and path not in self._unread:
                    self._first_names.setdefault((status.st_dev, status.st_ino), path)
            finally:
                os.close(file)
        writer.write(batch)
        self._sent = len(self._files)

    def _read(self, file: int, path: bytes, status: os.stat_result) -> tuple[bytes, bytes]:
        """Return the kind and the body of its record, or no kind if it cannot be read."""
        if status.st_nlink > 1 and (first := self._first_names.get((status.st_dev, status.st_ino))):
            return archive.HARD_LINK, first
        if status.st_size > BATCH:
            return archive.LARGE, b""
        try:
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.ESTALE, "it was replaced during the save")
            return archive.SMALL, os.read(file, status.st_size)
        except OSError as error:
            self._unread[path] = error
            return b"", b""

    def _send_extents(self, writer: FrameWriter, file: int, path: bytes, status: os.stat_result) -> None:
        """A file that grows meanwhile is saved up to its former size."""
        buffer = memoryview(bytearray(frames.MAX_PAYLOAD))
        head, data, size = buffer[: archive.EXTENT.size], buffer[archive.EXTENT.size :], status.st_size
        try:
            for start, end in _data_in(file, status):
                while start < end and (count := os.preadv(file, [data[: end - start]], start)):
                    archive.EXTENT.pack_into(head, 0, start, count)
                    writer.write(buffer[: len(head) + count])
                    start += count
            size = min(size, os.fstat(file).st_size)
        except OSError as error:
            self._unread[path], size = error, archive.UNREADABLE
        writer.write(archive.EXTENT.pack(size, 0))


def _data_in(file: int, status: os.stat_result) -> Iterator[tuple[int, int]]:
    """The stretches of a file that are not holes."""
    if status.st_blocks * 512 >= status.st_size:
        yield 0, status.st_size
        return
    end = 0
    try:
        while (start := os.lseek(file, end, os.SEEK_DATA)) < status.st_size:
            end = min(os.lseek(file, start, os.SEEK_HOLE), status.st_size)
            yield start, end
    except OSError as error:
        if error.errno != errno.ENXIO:  # which means that only a hole is left. Some file systems cannot tell.
            yield end, status.st_size


def save_only_files(channel: Channel, kernel: int, seconds: float, image: str, must_be_whole: bool = True) -> None:
    """Write a save of the files of the kernel with that process id, from any process or thread in its container.

    The conversation is that of `save.py`, up to the report. If nothing has changed, the report is all that is sent.
    """
    watchdog, losses = Watchdog(seconds, seconds, 0, channel.is_closed), Losses(must_be_whole=must_be_whole)
    kept = None
    with suppress(Disconnected):
        with suppress(NotWhole):
            files = SavedFiles(disk_of(kernel), image, watchdog, losses)
            if not files.is_empty:
                writer = FrameWriter(channel, watchdog, files.stored_size, earns_time=must_be_whole)
                files.fit(writer.room, writer.why_full)
                files.write(writer)
                writer.mark(frames.END, {**losses.summary(), "files": files.closing()})
            kept = files.report()
        channel.send(encode(frames.REPORT, {"count": 0, "size": 0, "files": kept, **losses.summary()}))
