"""Files, and what reads and writes them. A file is opened again at its position, and is never created or emptied."""

from __future__ import annotations

import codecs
import errno
import fcntl
import functools
import gc
import io
import logging
import mmap
import os
import stat
import tempfile
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from pickle import PickleBuffer
from typing import Any, Callable

from eg_proxies.in_kernel import rebuild
from eg_proxies.in_kernel.instances import Saving, attributes_of, native_base, reduce_bare
from eg_proxies.in_kernel.libraries.standard import held_by, initialized
from eg_proxies.in_kernel.reasons import LeftOut

BLOCK = 2**20

_STATELESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_CSV_OPTIONS = ("delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting", "skipinitialspace")


def written_by(write: Callable[[str], object]) -> Any:
    """The bytes that a library writes to the path that it is given. They take no memory, and leave no file."""
    with tempfile.TemporaryDirectory() as folder:
        write(path := f"{folder}/saved")
        with Path(path).open("rb") as file:
            return _mapped(file.fileno())


def read_by(read: Callable[[str], Any], data: bytes) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "saved").write_bytes(data)
        return read(f"{folder}/saved")


def _mapped(number: int) -> Any:
    return PickleBuffer(mmap.mmap(number, 0, access=mmap.ACCESS_READ)) if os.fstat(number).st_size else b""


def reduce_temporary_folder(folder: Any, saving: Saving) -> Any:
    make, arguments, *rest = reduce_bare(folder)
    return if_there, (folder.name if Path(folder.name).exists() else None, make, *arguments), *rest


def if_there(path: str | None, make: Any, *arguments: Any) -> Any:
    """Fail with the name of a file that has not come back. A library would make an empty one, or fail later."""
    if path:
        Path(path).stat()
    return make(*arguments)


def reduce_raw_file(file: Any, saving: Saving) -> Any:
    if file.closed:
        return _reduce_closed(file)
    number = file.fileno()
    link, status = f"/proc/self/fd/{number}", os.fstat(number)
    path, flags = os.readlink(link), fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | os.O_SYNC)
    if not (stat.S_ISREG(status.st_mode) or path in _STATELESS_DEVICES):
        raise LeftOut(_kind_of(file))
    if "\nlock:" in Path(f"/proc/self/fdinfo/{number}").read_text():
        raise LeftOut("a locked file")
    source: Any = path
    if not status.st_nlink:  # It has no name, so it is not among the files that are saved.
        with Path(link).open("rb") as copy:
            source = _mapped(copy.fileno())
    attributes = {name: value for name, value in vars(file).items() if name != "name" or type(value) is not int}
    made = type(file), source, file.mode, flags, file.tell()
    return raw_file, made, attributes, None, None, rebuild.update_dict


def _kind_of(stream: Any) -> str:
    with suppress(OSError, ValueError):
        kinds = {stat.S_IFIFO: "a pipe", stat.S_IFSOCK: "a socket", stat.S_IFCHR: "a device"}
        return kinds.get(stat.S_IFMT(os.fstat(stream.fileno()).st_mode), "a stream")
    return "a stream"


def raw_file(kind: type, source: str | bytes, mode: str, flags: int, position: int) -> Any:
    if isinstance(source, str):
        number = os.open(source, flags)
    else:
        with tempfile.TemporaryFile() as nameless:
            nameless.write(source)
            number = os.dup(nameless.fileno())
        fcntl.fcntl(number, fcntl.F_SETFL, flags)
    file = initialized(kind, io.FileIO, number, mode)
    file.seek(position)
    return file


def reduce_buffered_file(file: Any, saving: Saving) -> Any:
    if file.closed:
        return _reduce_closed(file)
    base = next(each for each in type(file).__mro__ if each.__module__ == "_io")
    if not file.seekable():  # What it has read ahead cannot be read again, and a flush can block.
        raise LeftOut(_kind_of(file))
    if file.writable():
        file.flush()
    return initialized, (type(file), base, file.raw), (file.tell(), vars(file)), None, None, move_to


def move_to(file: Any, state: tuple[int | None, dict[str, Any]]) -> None:
    rebuild.update_dict(file, state[1])
    if state[0] is not None:
        file.seek(state[0])


def reduce_text_file(file: Any, saving: Saving) -> Any:
    try:
        if file.closed:
            return _reduce_closed(file)
    except ValueError:  # It has been detached from its buffer.
        return closed_file, ("r", "", None, -1)
    newline, unread = _private_parts(file)
    options = file.encoding, file.errors, newline, file.line_buffering, file.write_through
    made = type(file), io.TextIOWrapper, file.buffer, *options
    if not file.seekable():
        if unread or isinstance(file.buffer, (io.BufferedReader, io.BufferedWriter)):
            raise LeftOut(_kind_of(file))
        return initialized, made, (None, vars(file)), None, None, move_to
    if unread is None or not file.writable():  # A flush in the middle of a loop makes `tell` give a wrong position.
        with suppress(OSError):  # It refuses in the middle of a loop.
            if file.writable():
                file.flush()
            position = file.tell() if file.readable() else None
            return initialized, made, (position, vars(file)), None, None, move_to
    return initialized, made, (file.buffer.tell(), unread or 0, newline, vars(file)), None, None, read_up_to


def _private_parts(file: Any) -> tuple[str | None, int | None]:
    """Its `newline`, and how many characters it has decoded and not handed out, which is None if it holds none.

    Python shows neither, so they are read from the object's memory. Only what is among its referents is believed.
    """
    import ctypes

    words = memoryview(ctypes.string_at(id(file), io.TextIOWrapper.__basicsize__)).cast("P").tolist()
    texts = {id(each): each for each in gc.get_referents(file) if type(each) is str}
    errors = words.index(id(file.errors), words.index(id(file.buffer)))
    newline, decoded, used = words[errors - 1], words[errors + 6], words[errors + 7]
    if (newline and newline not in texts) or (decoded and not 0 <= used <= len(texts.get(decoded, ""))):
        raise LeftOut("a file")
    return texts.get(newline), len(texts[decoded]) - used if decoded else None


def read_up_to(file: Any, state: tuple[int, int, str | None, dict[str, Any]]) -> None:
    """Read all that it had decoded from the bytes before `end`, but for those that it had not handed out."""
    end, unread, newline, attributes = state
    decoder: Any = codecs.getincrementaldecoder(file.encoding)(file.errors)
    decoder = decoder if newline else io.IncrementalNewlineDecoder(decoder, newline is None)
    move_to(file, (0, attributes))
    count = sum(len(decoder.decode(file.buffer.read(min(BLOCK, end - start)))) for start in range(0, end, BLOCK))
    count += 0 if file.buffer.read(1) else len(decoder.decode(b"", True))
    file.seek(0)
    for start in range(0, count - unread, BLOCK):
        file.read(min(BLOCK, count - unread - start))


def _reduce_closed(file: Any) -> Any:
    is_text, name = isinstance(file, io.TextIOBase), None
    with suppress(AttributeError, ValueError):
        name = file.name
    mode = vars(file).get("mode", "r") if is_text else getattr(file, "mode", "rb")
    mode = mode if isinstance(mode, str) and is_text != ("b" in mode) else "r" if is_text else "rb"
    return closed_file, (mode, name, file.encoding if is_text else None, 0 if isinstance(file, io.FileIO) else -1)


def closed_file(mode: str, name: Any, encoding: str | None, buffering: int) -> Any:
    with open(os.open(os.devnull, os.O_RDWR), mode, buffering, encoding) as file:  # noqa: PTH123
        buffer: Any = getattr(file, "buffer", file)
        getattr(buffer, "raw", buffer).name = name
        return file


def reduce_in_memory(file: Any, saving: Saving) -> Any:
    base = io.StringIO if isinstance(file, io.StringIO) else io.BytesIO
    return (
        (closed_stream, (type(file), base), vars(file), None, None, rebuild.update_dict)
        if file.closed
        else NotImplemented
    )


def closed_stream(kind: type, base: Any) -> Any:
    made = initialized(kind, base)
    base.close(made)
    return made


def reduce_other_stream(stream: Any, saving: Saving) -> Any:
    """One that is written in Python, such as a `GzipFile`. Once it is closed, nothing in it is worth a word."""
    kind: Any = type(stream)
    if native_base(kind) is None:
        raise LeftOut("a stream")
    if kind.__reduce__ is not object.__reduce__:
        return NotImplemented
    attributes = attributes_of(stream)
    if stream.closed:
        attributes = {k: v for k, v in attributes.items() if saving.can_save(v, stream, (id(stream), k))}
    return reduce_bare(stream, attributes)


def reduce_closed_socket(socket: Any, saving: Saving) -> Any:
    return (closed_socket, (socket.family, socket.type)) if socket.fileno() < 0 else NotImplemented


def closed_socket(family: int, kind: int) -> Any:
    import socket

    with socket.socket(family, kind) as made:
        return made


def _csv_options(value: Any) -> dict[str, Any]:
    return {name: getattr(value.dialect, name) for name in (*_CSV_OPTIONS, "strict")}


def reduce_csv_reader(reader: Any, saving: Saving) -> Any:
    return csv_reader, (held_by(reader)[1], _csv_options(reader), reader.line_num)


def csv_reader(lines: Any, options: dict[str, Any], count: int) -> Any:
    """It counts as many empty lines as it had read, through a `partial` that is then pointed at the real ones."""
    import csv

    next_line: Any = functools.partial(str)
    reader = csv.reader(iter(next_line, None), **options)
    for _ in range(count):
        next(reader)
    next_line.__setstate__((next, (lines,), None, None))
    return reader


def reduce_csv_writer(writer: Any, saving: Saving) -> Any:
    write = held_by(writer)[1]
    return csv_writer, (write, _csv_options(writer))


def csv_writer(write: Any, options: dict[str, Any]) -> Any:
    import csv
    from types import SimpleNamespace

    return csv.writer(SimpleNamespace(write=write), **options)


def reduce_logger(logger: Any, saving: Saving) -> Any:
    """Pickle asks `getLogger` for it, which does not know one that was made by calling the class."""
    is_listed = logger is logging.root or logging.Logger.manager.loggerDict.get(logger.name) is logger
    return NotImplemented if is_listed else reduce_bare(logger)


def reduce_log_handler(handler: Any, saving: Saving) -> Any:
    if handler is logging.lastResort:
        return getattr, (logging, "lastResort")
    attributes = {name: value for name, value in vars(handler).items() if name != "lock"}
    return initialized, (type(handler), logging.Handler), attributes, None, None, finish_log_handler


def finish_log_handler(handler: Any, attributes: dict[str, Any]) -> None:
    rebuild.update_dict(handler, attributes)
    logging.Handler.set_name(handler, attributes["_name"])


def reduce_folder_entry(entry: Any, saving: Saving) -> Any:
    if not os.path.lexists(entry.path):
        raise LeftOut("an entry for a file that has gone")
    return folder_entry, (entry.path[: -len(entry.name)], entry.name)


def folder_entry(folder: str, name: str) -> Any:
    """Only a scan can make one."""
    if name not in _entries(folder):
        raise FileNotFoundError(errno.ENOENT, "No such file", folder + name)
    return _entries(folder)[name]


@lru_cache(maxsize=None)
def _entries(folder: str) -> dict[str, Any]:
    return {each.name: each for each in os.scandir(folder)}
