"""Pods whose root is a temporary folder, and a save of one's files that is restored into another."""

import json
import os
import shutil
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

from eg_proxies.in_kernel import frames
from eg_proxies.in_kernel.files.disk import Disk
from eg_proxies.in_kernel.files.saving import SavedFiles
from eg_proxies.in_kernel.files.unpacking import Unpacker
from eg_proxies.in_kernel.parts import FrameReader, FrameWriter
from eg_proxies.in_kernel.reasons import Losses
from eg_proxies.in_kernel.watchdog import Watchdog

NOBODY = 65534


@contextmanager
def scratch():
    """A folder, in which the test is not root: permissions bind a kernel's user."""
    folder, user = Path(tempfile.mkdtemp()), os.geteuid()
    os.chown(folder, user or NOBODY, -1)
    os.seteuid(user or NOBODY)
    try:
        yield folder
    finally:
        os.seteuid(user)
        for parent, folders, _ in os.walk(folder):
            for each in (Path(parent, name) for name in folders):
                each.is_symlink() or each.chmod(0o700)
        shutil.rmtree(folder)


def write(root, files):
    for path, content in files.items():
        (file := root / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)


def described(root):
    """All that a restore promises about each path."""
    found, names = {}, {}
    for path in sorted(root.rglob("*")):
        status, name = path.lstat(), str(path.relative_to(root))
        content = path.readlink() if path.is_symlink() else None
        if stat.S_ISREG(status.st_mode):
            content = path.read_bytes(), names.setdefault(status.st_ino, name)
        found[name] = stat.filemode(status.st_mode), status.st_mtime_ns, content
    return found


class Wire(frames.Channel):
    """A gateway that keeps the frames, and grants that much room."""

    def __init__(self, room=2**40, sent=b""):
        self.room, self.sent, self._unread = room, bytearray(), bytearray(sent)

    def is_closed(self):
        return False

    def send(self, data):
        if data[:1] == frames.ROOM and bytes(data[frames.HEAD.size :]).isdigit():
            self._unread += frames.encode(frames.ROOM, [self.room, self.room, "no room"])
        else:
            self.sent += data

    def fill(self, target):
        target[:] = self._unread[: len(target)]
        del self._unread[: len(target)]


class Pod:
    """`image` and `entrypoint` are files, or a function that makes them."""

    def __init__(self, folder, image=None, entrypoint=None, mounts=(), scratch=()):
        self.root, self._clock = Path(tempfile.mkdtemp(dir=folder)), folder / "clock"
        times = []
        for step in (image or {}, entrypoint or {}):
            step(self.root) if callable(step) else write(self.root, step)
            times.append(self._next_tick())
        mounts, scratch = (frozenset(map(os.fsencode, each)) for each in ([*mounts, *scratch], scratch))
        self.disk = Disk(bytes(self.root), mounts, *times, is_overlay=False, scratch=scratch)

    def _next_tick(self):
        self._clock.touch()
        before = self._clock.stat().st_ctime_ns
        while self._clock.stat().st_ctime_ns == before:
            self._clock.touch()
        return self._clock.stat().st_ctime_ns

    def save(self, room=2**40, must_be_whole=False, meanwhile=lambda: None):
        """Return the frames. `report` and `lost` then say what they hold."""
        wire, watchdog, losses = Wire(room), Watchdog(60, 60, 0, bool), Losses(must_be_whole=must_be_whole)
        files = SavedFiles(self.disk, "image", watchdog, losses)
        writer = FrameWriter(wire, watchdog, files.stored_size, earns_time=False)
        files.fit(writer.room, writer.why_full)
        self.estimate = files.stored_size
        meanwhile()
        files.write(writer)
        self.report, self.lost = files.report(), dict(losses.summary()["left_out"])
        return bytes(wire.sent)

    def restore(self, saved, is_same_image=True, is_late=False):
        losses = Losses()
        self.files = Unpacker(self.disk, losses, is_same_image=is_same_image, is_late=is_late)
        if saved:
            wire = Wire(sent=saved)
            assert wire.read_json()[0] == frames.BEGIN
            self.files.unpack(FrameReader(wire, Watchdog(60, 60, 0, bool)))
        self.lost = dict(losses.summary()["left_out"])
        return self

    def texts(self):
        return {name: each[2][0].decode() for name, each in described(self.root).items() if each[0][0] == "-"}


def conda(name, version, files):
    listed = json.dumps({"files": list(files)})
    return {f"conda/conda-meta/{name}-{version}-h0.json": listed} | {f"conda/{k}": v for k, v in files.items()}
