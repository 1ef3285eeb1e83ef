"""Puts a save's files back, as the kernel's user.

No path is ever followed through a symlink or into a mount: an entry is written only into a folder whose own record has
shown it to be a real one. An existing file is replaced and not overwritten, since a process may have it mapped.
"""

from __future__ import annotations

import errno
import io
import os
import stat
from contextlib import suppress
from typing import Any, Callable, NamedTuple

from eg_proxies.in_kernel.files import archive
from eg_proxies.in_kernel.files.disk import BYTECODE, DEVICES, ENDS_WITH_POD, SHARED_MEMORY, Disk, files_in, shown
from eg_proxies.in_kernel.reasons import LeftOut, Losses, why_not_loaded

MAX_LISTED = 3
MOUNTED = "a volume is mounted there now"
IN_THE_WAY = "the new pod has something else there"

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class _Entry(NamedTuple):
    kind: bytes
    mode: int
    owner: tuple[int, int]
    time: int
    path: bytes
    body: bytes


class _Cut(Exception):
    """The archive stops here. The save has named what it lacks."""


class Unpacker:
    """A late restore, into a kernel that is in use, leaves alone whatever has changed since that kernel began."""

    def __init__(self, disk: Disk, losses: Losses, *, is_same_image: bool, is_late: bool) -> None:
        self._disk, self._losses = disk, losses
        self._is_same_image, self._is_late = is_same_image, is_late
        self._owner = os.geteuid(), os.getegid()
        self._spare_name = b"/.restoring-" + os.urandom(8).hex().encode()
        self._real = {DEVICES} & disk.mounts  # the folders that may be written into. This one leads to /dev/shm.
        self._refused: dict[bytes, BaseException] = {}  # the paths that were not restored, and why
        self._skipped: set[bytes] = set()  # of packages and volumes that have been named
        self._to_finish: list[_Entry] = []  # folders, whose mode and time are set once they are full
        self._expected: list[bytes] = []  # what the save took for the image's own, in folders that the image lacks
        self._extra: list[bytes] = []  # what another image has, and the kernel had not
        self._linked: set[int] = set()  # the image's files of several names, which look new once one name has gone
        self.written: set[bytes] = set()
        self.removed: set[bytes] = set()
        self.count = self.size = 0
        self.has_packages = False
        self.is_missing = False  # whether another attempt could bring more

    def report(self) -> dict[str, Any]:
        return {"count": self.count, "size": self.size, "has_packages": self.has_packages}

    def remarks(self) -> list[str]:
        extra = sorted(shown(os.path.basename(path), 30) for path in self._extra if self._status(path))
        if not extra:
            return []
        more = f" and {len(extra) - MAX_LISTED} more" if len(extra) > MAX_LISTED else ""
        listed = ", ".join(extra[:MAX_LISTED]) + more
        return [f"The image is not known to be the same, so removals were not repeated. It has {listed}."]

    def unpack(self, source: io.RawIOBase) -> None:
        self._source = io.BufferedReader(source, 2**16)
        try:
            with suppress(_Cut):
                while True:
                    self._restore(self._next_entry())
        except Exception as error:  # which must not cost the variables
            self.is_missing = True
            self._losses.add([archive.ALL], why_not_loaded(error), error)
        finally:
            self._source.detach()
            for entry in reversed(self._to_finish):
                self._finish(entry)
        for path in self._expected:
            if not self._status(path):
                self._losses.add([shown(path)], "it was older than the kernel, and the new pod lacks it", LeftOut())

    def _read(self, size: int) -> bytes:
        if len(data := self._source.read(size)) < size:
            raise _Cut
        return data

    def _next_entry(self) -> _Entry:
        kind, mode, user, group, seconds, nanoseconds, path_size, size = archive.HEAD.unpack(
            self._read(archive.HEAD.size)
        )
        return _Entry(kind, mode, (user, group), seconds * 10**9 + nanoseconds, self._read(path_size), self._read(size))

    def _restore(self, entry: _Entry) -> None:
        if entry.kind == archive.PACKAGES:
            self._fit_packages(entry.body)
            return
        path, folder = entry.path, entry.path.rpartition(b"/")[0]
        is_folder = entry.kind in (archive.FOLDER, archive.ANCESTOR)
        self._has_extents = entry.kind == archive.LARGE
        try:
            if path in self._skipped or folder in self._skipped:
                self._skipped.add(path)
            elif path and folder not in self._real:
                raise self._refused.get(folder) or LeftOut("its folder could not be read")
            elif path == SHARED_MEMORY and path in self._disk.scratch:  # as at a restart
                self._skipped.add(path)
                self._losses.add([files_in(path)], ENDS_WITH_POD, LeftOut())
            elif path in self._disk.mounts:
                raise LeftOut(MOUNTED)
            elif is_folder:
                self._restore_folder(entry)
            else:
                self._restore_file(entry, folder)
        except (OSError, LeftOut) as error:
            self._refused[path] = error.with_traceback(None)
            is_empty = entry.body == archive.listing([], [])  # any other folder is named by what it held
            if (not is_folder or (is_empty and isinstance(error, OSError))) and BYTECODE not in path:
                self._name(path, "it cannot be written", error)
        while self._has_extents:
            self._next_extent()

    def _name(self, path: bytes, failure: str, error: OSError | LeftOut) -> None:
        self.is_missing |= isinstance(error, OSError)
        why = f"{failure}: {str(error.strerror).lower()}" if isinstance(error, OSError) else str(error)
        self._losses.add([shown(path)], why, error)

    def _fit_packages(self, body: bytes) -> None:
        self.has_packages = True
        if self._is_same_image:
            return
        from eg_proxies.in_kernel.files.packages import plan

        replaced, self._skipped, lost = plan(self._disk, body)
        for name, why in lost.items():
            self._losses.add([f"package {name}"], why, LeftOut())
        folders = {os.path.dirname(path) for path in replaced}
        own = {each for each in folders if self._is_own_folder(each)}
        self._remove_from_image([path for path in replaced if os.path.dirname(path) in own])
        for folder in sorted(own, reverse=True):
            while b"-packages/" in folder and self._remove_if_empty(folder):
                folder = os.path.dirname(folder)

    def _is_own_folder(self, folder: bytes) -> bool:
        """Whether the way to it has no symlink and no mount."""
        full = self._disk.root + folder
        is_mounted = any((folder + b"/").startswith(each + b"/") for each in self._disk.mounts)
        return not is_mounted and os.path.realpath(full) == full

    def _remove_if_empty(self, folder: bytes) -> bool:
        with suppress(OSError):
            if set(os.listdir(self._disk.root + folder)) <= {BYTECODE}:
                self._remove(self._tree(folder, lambda *_: True))
                return True
        return False

    def _restore_folder(self, entry: _Entry) -> None:
        full, status = self._disk.root + entry.path, self._status(entry.path)
        is_changed = entry.kind == archive.FOLDER
        if status and not stat.S_ISDIR(status.st_mode):
            if not (is_changed and self._is_same_image) or self._is_newer_work(status):
                raise LeftOut(IN_THE_WAY)
            os.unlink(full)
            status = None
        if status is None:
            os.mkdir(full, 0o700)
        elif status.st_uid == self._owner[0] and ~status.st_mode & 0o700:
            os.chmod(full, status.st_mode | 0o700)
        self._real.add(entry.path)
        keeps_its_own = status and (not is_changed or self._is_newer_work(status))
        self._to_finish.append(_with_attributes(entry, status) if status and keeps_its_own else entry)
        if is_changed:
            self._apply_listing(entry.path, *archive.names_in(entry.body), was_there=bool(status))

    def _finish(self, folder: _Entry) -> None:
        with suppress(OSError):  # it belongs to another user, so the kernel has not set these
            status = os.stat(full := self._disk.root + folder.path + b"/")
            if _with_attributes(folder, status) != folder:
                self._set_attributes(full, folder)

    def _apply_listing(self, folder: bytes, changed: set[bytes], others: set[bytes], *, was_there: bool) -> None:
        if not was_there:
            self._expected += (folder + b"/" + name for name in sorted(others))
        elif os.access(self._disk.root + folder + b"/", os.R_OK | os.W_OK, effective_ids=True):
            names = set(os.listdir(self._disk.root + folder + b"/")) - changed - others - {BYTECODE}
            paths = [folder + b"/" + name for name in names if not self._disk.is_ignored(folder, name)]
            if self._is_same_image:
                self._remove_from_image(paths)
            else:
                self._extra += (path for path in paths if self._tree(path, self._is_from_image))

    def _is_from_image(self, path: bytes, status: os.stat_result) -> bool:
        """Bytecode goes with its source, although the new kernel may have written it."""
        return status.st_ctime_ns < self._disk.container_began or status.st_ino in self._linked or BYTECODE in path

    def _is_newer_work(self, status: os.stat_result) -> bool:
        return self._is_late and status.st_ctime_ns >= self._disk.kernel_began

    def _remove_from_image(self, paths: list[bytes]) -> None:
        for path in paths:
            try:
                self._remove(self._tree(path, self._is_from_image))
            except OSError as error:
                self._name(path, "it cannot be removed again", error)

    def _tree(self, path: bytes, may_go: Callable[[bytes, os.stat_result], bool]) -> list[bytes]:
        """What may go of that path, from the inside out. A folder may if all in it do."""
        status = None if path in self._disk.mounts else self._status(path)
        if status is None or not stat.S_ISDIR(status.st_mode):
            return [path] if status and may_go(path, status) else []
        try:
            inner = [path + b"/" + name for name in os.listdir(self._disk.root + path)]
        except OSError:
            return []
        below = [each for child in inner for each in self._tree(child, may_go)]
        return [*below, path] if set(inner) <= set(below) and (inner or may_go(path, status)) else below

    def _remove(self, paths: list[bytes]) -> None:
        for path in paths:
            full = self._disk.root + path
            remove = os.rmdir if stat.S_ISDIR(os.lstat(full).st_mode) else os.unlink
            try:
                remove(full)
            except PermissionError:
                os.chmod(os.path.dirname(full), os.lstat(os.path.dirname(full)).st_mode | 0o700)
                remove(full)
            self.removed.add(path)

    def _restore_file(self, entry: _Entry, folder: bytes) -> None:
        if entry.kind == archive.HARD_LINK and entry.body not in self.written:
            raise self._refused.get(entry.body) or LeftOut("it is a link to a file that was not restored")
        full = self._disk.root + entry.path
        try:
            size = self._make(full, entry)
        except FileExistsError:
            status = self._status(entry.path)
            if not status or self._is_newer_work(status):
                self._skipped.add(entry.path)
                return
            if entry.path.startswith(SHARED_MEMORY + b"/"):  # where it may be another container's
                raise LeftOut(IN_THE_WAY) from None
            size = self._replace(full, self._disk.root + folder + self._spare_name, entry, status)
        if size != archive.UNREADABLE:
            self.written.add(entry.path)
            self.count, self.size = self.count + (BYTECODE not in entry.path), self.size + size

    def _replace(self, full: bytes, spare: bytes, entry: _Entry, status: os.stat_result) -> int:
        if stat.S_ISDIR(status.st_mode):
            tree = self._tree(entry.path, lambda _, each: not self._is_newer_work(each))
            if not self._is_same_image or entry.path not in tree:
                raise LeftOut(IN_THE_WAY)
            self._remove(tree)
        elif entry.kind in (archive.SMALL, archive.LARGE) and self._is_stuck(full, status):
            return self._fill(os.open(full, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW), entry)
        if (size := self._make(spare, entry)) != archive.UNREADABLE:
            try:
                os.rename(spare, full)
            except OSError:
                os.unlink(spare)
                raise
        return size

    def _is_stuck(self, full: bytes, status: os.stat_result) -> bool:
        """Whether it is a file that this user cannot replace, and so must have written in place."""
        folder = os.path.dirname(full)
        parent = os.stat(folder)
        is_guarded = parent.st_mode & stat.S_ISVTX and self._owner[0] not in (0, status.st_uid, parent.st_uid)
        return stat.S_ISREG(status.st_mode) and bool(is_guarded or not os.access(folder, os.W_OK, effective_ids=True))

    def _make(self, full: bytes, entry: _Entry) -> int:
        """Make it whole or not at all, and return its size. Raises FileExistsError before it has read anything."""
        if entry.kind == archive.HARD_LINK:
            os.link(self._disk.root + entry.body, full, follow_symlinks=False)
        elif entry.kind == archive.SYMLINK:
            os.symlink(entry.body, full)
            with suppress(OSError):
                os.lchown(full, *entry.owner)
            os.utime(full, ns=(entry.time, entry.time), follow_symlinks=False)
        elif entry.kind == archive.FIFO:
            os.mkfifo(full, 0o600)
            self._set_attributes(full, entry)
        else:
            file, size = os.open(full, _NEW_FILE, 0o600), archive.UNREADABLE
            try:
                return (size := self._fill(file, entry))
            finally:
                if size == archive.UNREADABLE:
                    os.unlink(full)
        return 0

    def _fill(self, file: int, entry: _Entry) -> int:
        """Write the content, close the file, and return how many bytes it took."""
        try:
            size = _write(file, entry.body, 0)
            while self._has_extents:
                offset, data = self._next_extent()
                if offset == archive.UNREADABLE:
                    return archive.UNREADABLE
                size += _write(file, data, offset)
                if not data:
                    os.ftruncate(file, offset)
            with suppress(PermissionError):
                self._set_attributes(file, entry)
            return size
        finally:
            os.close(file)

    def _next_extent(self) -> tuple[int, bytes]:
        offset, size = archive.EXTENT.unpack(self._read(archive.EXTENT.size))
        self._has_extents = bool(size)
        return offset, self._read(size)

    def _set_attributes(self, target: int | bytes, entry: _Entry) -> None:
        if entry.owner != self._owner:
            with suppress(OSError):
                os.chown(target, entry.owner[0] if self._owner[0] == 0 else -1, entry.owner[1])
        os.chmod(target, entry.mode)
        os.utime(target, ns=(entry.time, entry.time))

    def _status(self, path: bytes) -> os.stat_result | None:
        try:
            status = os.lstat(self._disk.root + (path or b"/"))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EACCES):
                return None
            raise
        if status.st_nlink > 1 and stat.S_ISREG(status.st_mode) and status.st_ctime_ns < self._disk.container_began:
            self._linked.add(status.st_ino)
        return status


def _with_attributes(entry: _Entry, status: os.stat_result) -> _Entry:
    return entry._replace(mode=status.st_mode & 0o7777, owner=(status.st_uid, status.st_gid), time=status.st_mtime_ns)


def _write(file: int, data: bytes, offset: int) -> int:
    done = 0
    while done < len(data):
        done += os.pwrite(file, memoryview(data)[done:] if done else data, offset + done)
    return done
