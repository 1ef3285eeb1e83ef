"""Writes out what a process's open files still hold in memory. They stay open, since a save may be called off."""

from __future__ import annotations

import fcntl
import gc
import io
import os
import stat
import struct
import sys
import zlib
from contextlib import suppress
from itertools import compress, repeat
from typing import Any

# They buffer for a file, and have no base class of `io`. A module that is not imported has no objects.
_WRAPPERS = (("zipfile", "ZipFile"), ("logging.handlers", "MemoryHandler"))


def open_for_writing(process: int) -> set[int]:
    """The numbers of that process's files that may need a flush. With none, `flush_open_files` has nothing to do."""
    found = set()
    with suppress(OSError):
        for number in map(int, os.listdir(f"/proc/{process}/fd")):
            with suppress(OSError):
                link = f"/proc/{process}/fd/{number}"
                is_writable = number > 2 and os.lstat(link).st_mode & stat.S_IWUSR  # the link has the file's access
                if is_writable and stat.S_ISREG(os.stat(link).st_mode) and "/history.sqlite" not in os.readlink(link):
                    found.add(number)
    return found


def flush_open_files() -> None:
    """Flush this process's files, from any thread. A memory map needs nothing, as reading a file sees its pages."""
    if not (numbers := open_for_writing(os.getpid())):
        return
    wrappers = (getattr(sys.modules[name], kind) for name, kind in _WRAPPERS if name in sys.modules)
    kinds: Any = (io.IOBase.__base__, *wrappers)
    if is_frozen := gc.get_freeze_count() > 0:  # which hides objects from the list
        gc.unfreeze()
    everything = gc.get_objects()
    found = list(compress(everything, map(issubclass, map(type, everything), repeat(kinds))))
    del everything
    if is_frozen:
        gc.freeze()
    for step in (_flush, _end_stream, _flush):
        for each in found:
            with suppress(Exception):  # it is closed, or read-only, or its own disk is full
                step(each, numbers)


def _flush(each: Any, numbers: set[int]) -> None:
    """A pipe or a socket is left alone, since flushing one can block."""
    stream = each.target.stream if type(each).__name__ == "MemoryHandler" else each
    if stream.fileno() in numbers:
        each.flush()


def _end_stream(each: Any, numbers: set[int]) -> None:
    """Give a compressed file the ending without which it cannot be read, in a way that lets writing go on."""
    module = next((kind.__module__ for kind in type(each).__mro__ if kind.__module__ in _ENDINGS), "")
    file = getattr(each, _ENDINGS[module][0])
    if file.fileno() in numbers and file.writable():
        file.flush()
        _ENDINGS[module][1](each, file)
        file.flush()


def _end_gzip(each: Any, file: Any) -> None:
    """The ending lies beyond the file's position, so whatever is written next takes its place."""
    ending = each.compress.copy().flush(zlib.Z_FINISH) + struct.pack("<II", each.crc, each.size % 2**32)
    fcntl.fcntl(file.fileno(), fcntl.F_SETFL, fcntl.fcntl(file.fileno(), fcntl.F_GETFL) & ~os.O_APPEND)
    os.pwrite(file.fileno(), ending, file.tell())


def _end_zip(each: Any, file: Any) -> None:
    """The next member is written over the directory."""
    if each._didModify and each._seekable and not each._writing:
        with each._lock:
            file.seek(each.start_dir)
            each._write_end_record()


def _end_xz(each: Any, file: Any) -> None:
    with open(f"/proc/self/fd/{file.fileno()}", "rb") as start:
        if start.read(6) == b"\xfd7zXZ\0":  # the older formats of that module hold only one stream
            _begin_another(each, file)


def _begin_another(each: Any, file: Any) -> None:
    """In these formats one stream may follow another."""
    file.write(each._compressor.flush())
    each._compressor = type(each._compressor)()


_ENDINGS = {
    "gzip": ("fileobj", _end_gzip),
    "zipfile": ("fp", _end_zip),
    "bz2": ("_fp", _begin_another),
    "lzma": ("_fp", _end_xz),
}
