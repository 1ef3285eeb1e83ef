"""Finds what the kernel has changed on its disk, without reading any file."""

from __future__ import annotations

import os
import stat
from collections import deque
from contextlib import suppress
from typing import Callable, Iterator

from eg_proxies.in_kernel.files import archive
from eg_proxies.in_kernel.files.disk import BYTECODE, DEVICES, SHARED_MEMORY, Disk, is_scaffolding


class _Folder:
    def __init__(self, path: bytes, status: os.stat_result, parent: _Folder | None) -> None:
        self.path, self.status, self.parent = path, status, parent
        self.is_recorded = False
        self.sources: set[bytes] = set()  # the changed modules in it


class Changes:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._user = os.geteuid()
        self._linked: set[tuple[int, int]] = set()
        self.records: list[bytes] = []  # of all but regular files
        self.files: list[tuple[int, bytes]] = []  # each regular file's bytes on the disk, and its path
        self.second_names: set[bytes] = set()  # hard links to an earlier one of those
        self.specials = 0  # how many symlinks and FIFOs there are
        self.unreadable: dict[bytes, OSError] = {}
        self.package_folders: list[bytes] = []  # the changed ones in which pip, conda and R list what they installed
        self.used_scratch: list[bytes] = []  # the mounts that end with the pod, and in which the kernel has made a file

    @property
    def are_none(self) -> bool:
        """Whether there is nothing to save, and nothing to name as lost."""
        return not (self.records or self.unreadable or self.used_scratch)

    def find(self, on_progress: Callable[[], object]) -> None:
        disk = self._disk
        starts = [root := self._folder(b"", None)]
        if DEVICES in disk.mounts and SHARED_MEMORY not in disk.mounts:
            with suppress(FileNotFoundError):
                starts.append(self._folder(SHARED_MEMORY, root))
        deque(self._walk(starts, on_progress), 0)
        self.used_scratch = [mount for mount in sorted(disk.scratch) if self._has_file_in(mount, on_progress)]

    def _has_file_in(self, mount: bytes, on_progress: Callable[[], object]) -> bool:
        within = Changes(self._disk._replace(is_overlay=False))
        with suppress(OSError):  # it lies where the kernel's user cannot go
            return any(within.files or within.specials for _ in within._walk([self._folder(mount, None)], on_progress))
        return False

    def _folder(self, path: bytes, parent: _Folder | None) -> _Folder:
        return _Folder(path, os.stat(self._disk.root + (path or b"/")), parent)

    def _walk(self, pending: list[_Folder], on_progress: Callable[[], object]) -> Iterator[None]:
        """Yield after each folder."""
        while pending:
            folder = pending.pop()
            try:
                pending += self._look_into(folder, on_progress)
            except (FileNotFoundError, NotADirectoryError):
                pass  # it has just gone
            except OSError as error:
                if folder.status.st_ctime_ns >= self._disk.kernel_began:
                    self.unreadable[folder.path] = error
            yield

    def _look_into(self, folder: _Folder, on_progress: Callable[[], object]) -> list[_Folder]:
        """Return the folders in it that may hold a change."""
        disk, began, untouched = self._disk, self._disk.kernel_began, self._disk.untouched_before
        prefix, is_bytecode = folder.path + b"/", folder.path.endswith(b"/" + BYTECODE)
        changed: list[bytes] = []
        others: list[bytes] = []
        below, found = [], []
        descriptor = os.open(disk.root + prefix, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for number, name in enumerate(os.listdir(disk.root + prefix)):
                if not number % 1024:
                    on_progress()
                path = prefix + name
                if path in disk.mounts or disk.is_ignored(folder.path, name):
                    continue
                if is_bytecode and folder.parent and name.partition(b".")[0] + b".py" not in folder.parent.sources:
                    continue
                try:
                    status = os.lstat(name, dir_fd=descriptor)
                except FileNotFoundError:
                    continue
                is_folder, is_changed = stat.S_ISDIR(status.st_mode), status.st_ctime_ns >= began
                (changed if is_changed else others).append(name)
                if is_folder and status.st_ctime_ns >= untouched:
                    below.append(_Folder(path, status, folder))
                elif is_changed and not is_folder:
                    found += self._note(path, status)
        finally:
            os.close(descriptor)
        folder.sources = {name for name in changed if name.endswith(b".py")}
        if folder.status.st_ctime_ns >= began and not is_scaffolding(folder.path):
            self._record(folder, archive.FOLDER, archive.listing(changed, others))
            is_from_r = folder.path.endswith(b"/Meta") and b"package.rds" in changed
            if is_from_r or folder.path.endswith((b"/site-packages", b"/dist-packages", b"/conda-meta")):
                self.package_folders.append(folder.path)
        elif found:
            self._record(folder, archive.ANCESTOR)
        self.records += filter(None, found)
        return below

    def _note(self, path: bytes, status: os.stat_result) -> list[bytes]:
        """Return its record if it is saved, which for a regular file is still empty."""
        mode = status.st_mode
        if stat.S_ISREG(mode):
            is_own = status.st_uid == self._user and mode & stat.S_IRUSR
            if not (is_own or os.access(self._disk.root + path, os.R_OK, effective_ids=True)):
                self.unreadable[path] = PermissionError(13, "Permission denied")
                return []
            size = status.st_size if status.st_size < 2**20 else min(status.st_size, status.st_blocks * 512)
            if status.st_nlink > 1:
                if (status.st_dev, status.st_ino) in self._linked:
                    self.second_names.add(path)
                self._linked.add((status.st_dev, status.st_ino))
            self.files.append((size, path))
            return [b""]
        if stat.S_ISLNK(mode):
            try:
                made = archive.record(archive.SYMLINK, path, status, os.readlink(self._disk.root + path))
            except OSError:  # it has just been replaced
                return []
        elif stat.S_ISFIFO(mode):
            made = archive.record(archive.FIFO, path, status)
        else:
            return []
        self.specials += 1
        return [made]

    def _record(self, folder: _Folder, kind: bytes, body: bytes = b"") -> None:
        missing, parent = [], folder.parent
        while parent and not parent.is_recorded:
            missing.append(archive.record(archive.ANCESTOR, parent.path, parent.status))
            parent.is_recorded, parent = True, parent.parent
        self.records += [*reversed(missing), archive.record(kind, folder.path, folder.status, body)]
        folder.is_recorded = True
