"""This process's memory by address: where an object's bytes lie, which file is behind them, and what is in use."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator, NamedTuple

PAGE = mmap.PAGESIZE
WORTH_ASKING = 32 * 2**20  # for less, reading the pages is quicker than asking Linux which were ever touched

_BLOCK = 256 * PAGE
_ZEROS = bytes(_BLOCK)
_SAMPLES = 32
_RUN = struct.Struct("QQ")
_PAGEMAP = Path("/proc/self/pagemap")
_WRITABLE, _ANY_LAYOUT = 0x200, 0x11C  # PyBUF_WRITE and PyBUF_FULL_RO
# From the top byte of an entry of /proc/self/pagemap: whether the page is present or swapped out, and is no file's.
_IS_PRIVATE = bytes(bool(top & 0xC0) and not top & 0x20 for top in range(256))


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of Python's C API. Setting types on `ctypes.pythonapi`'s own would change them for everyone."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_view = python_function("PyMemoryView_FromMemory", ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)
_get_buffer = python_function("PyObject_GetBuffer", ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
_release_buffer = python_function("PyBuffer_Release", None, ctypes.c_void_p)
_madvise = python_function("madvise", ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Mapping(NamedTuple):
    """A line of /proc/self/maps."""

    start: int
    end: int
    rights: str  # such as "rw-p", where the last letter says private or shared
    offset: int
    path: str  # empty for anonymous memory


def at(address: int, size: int) -> memoryview:
    """Those bytes, with no copy. It does not keep them alive."""
    return _view(address, size, _WRITABLE)  # type: ignore[no-any-return]


def address_of(memory: Any) -> int:
    """Of the first item of a numpy array, a torch storage or anything that has the buffer protocol."""
    if hasattr(memory, "data_ptr"):
        return int(memory.data_ptr())
    if hasattr(memory, "__array_interface__"):
        return int(memory.__array_interface__["data"][0])
    fields = (ctypes.c_void_p * 16)()  # room for a Py_buffer, which begins with the address
    _get_buffer(memory, fields, _ANY_LAYOUT)
    address = fields[0] or 0
    _release_buffer(fields)
    return address


def bounds(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """Where the bytes of a strided array begin and end, counted from its first item."""
    low, high = 0, itemsize
    for length, stride in zip(shape, strides):
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    return low, high


def mappings() -> list[Mapping]:
    """In order of address."""
    found = []
    with suppress(OSError), Path("/proc/self/maps").open("rb") as lines:
        for line in lines:
            extent, rights, offset, _, inode, *path = os.fsdecode(line.rstrip(b"\n")).split(None, 5)
            start, end = (int(each, 16) for each in extent.split("-"))
            found.append(Mapping(start, end, rights, int(offset, 16), "".join(path) if inode != "0" else ""))
    return found


def written_runs(start: int, end: int) -> Iterator[tuple[int, int]]:
    """The stretches of a private mapping that this process may have written to. It is all, if Linux does not tell."""
    first, last = start // PAGE, -(-end // PAGE)
    pages = bytearray()
    with suppress(OSError), _PAGEMAP.open("rb", buffering=0) as entries:
        entries.seek(8 * first)
        while read := entries.read(8 * min(last - first - len(pages), 2**16)):
            pages += read[7::8].translate(_IS_PRIVATE)
    for run in re.finditer(b"\1+", pages.ljust(last - first, b"\1")):
        yield max(start, (first + run.start()) * PAGE), min(end, (first + run.end()) * PAGE)


def used_runs(start: int, end: int) -> list[tuple[int, int]]:
    """The stretches that are left when whole pages of zeros are taken out."""
    around = (each for each in (mappings() if end - start >= WORTH_ASKING else ()) if each.start < end)
    if {(each.path, each.rights[3]) for each in around if start < each.end} != {("", "p")}:
        return list(_without_zeros(start, end))
    if not _PAGEMAP.exists() and _seems_sparse(start, end):
        return _used_runs_of_a_fork(start, end)
    return [run for written in written_runs(start, end) for run in _without_zeros(*written)]


def _without_zeros(start: int, end: int) -> Iterator[tuple[int, int]]:
    for low, high in _zero_pages(start + -start % PAGE, end - end % PAGE):
        if start < low:
            yield start, low
        start = high
    if start < end:
        yield start, end


def _seems_sparse(start: int, end: int) -> bool:
    return any(_ZEROS.startswith(at(each, PAGE)) for each in range(start, end - PAGE, (end - start) // _SAMPLES))


def _used_runs_of_a_fork(start: int, end: int) -> list[tuple[int, int]]:
    """gVisor has no pagemap, and gives memory to each page that is read. A fork can safely give that back."""
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as answer:
        with os.fdopen(writing, "wb") as report:
            if not (child := os.fork()):
                try:
                    answer.close()
                    for low in range(start - start % PAGE, end, _BLOCK):
                        runs = _without_zeros(max(low, start), min(low + _BLOCK, end))
                        report.write(b"".join(_RUN.pack(*run) for run in runs))
                        if start <= low <= end - _BLOCK:
                            _madvise(low, _BLOCK, mmap.MADV_DONTNEED)
                    report.flush()
                    os._exit(0)
                finally:
                    os._exit(1)
        try:
            found = answer.read()
        finally:
            answer.close()
            has_failed = os.waitpid(child, 0)[1]
    return [(start, end)] if has_failed else list(_RUN.iter_unpack(found))


def _zero_pages(start: int, end: int) -> Iterator[tuple[int, int]]:
    for address in range(start, end, _BLOCK):
        block = at(address, min(_BLOCK, end - address))
        if _ZEROS.startswith(block):
            yield address, address + len(block)
        elif 0 in (first_words := block.cast("Q")[:: PAGE // 8].tolist()):
            for offset, word in zip(range(0, len(block), PAGE), first_words):
                if not word and _ZEROS.startswith(block[offset : offset + PAGE]):
                    yield address + offset, address + offset + PAGE


def clear(address: int, size: int, *, stays_sparse: bool) -> None:
    """Fill a new allocation of several pages with zeros, which take no memory until they are written to."""
    low, high = address + -address % PAGE, (address + size) // PAGE * PAGE
    if stays_sparse:  # or each page that is written would bring 2 MiB with it
        _madvise(low, high - low, mmap.MADV_NOHUGEPAGE)
    ctypes.memset(address, 0, low - address)
    ctypes.memset(high, 0, address + size - high)
    if _madvise(low, high - low, mmap.MADV_DONTNEED):
        ctypes.memset(low, 0, high - low)
