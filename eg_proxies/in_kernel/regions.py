"""Saves memory that values share once, and has them share it again, whichever libraries they belong to.

A library's adapter reduces a value to spans of addresses, and asks `Regions.locate` where each one lies. In the first
pickles that only notes the span. `merge` then joins the spans that overlap into regions, and from then on the answer
is a region and an offset into it. A region is pickled like any other object, so the survey shares it like any other.

A region loads as an object that has its bytes. If one array or storage had allocated just those bytes, it loads as
that very value, which therefore owns its memory as before. Memory that a file was behind is mapped again. The bytes
travel in small pieces, straight from where they lie, and pages of zeros are neither stored nor made resident.

Saved bytes call the functions at the end of this module, so their names and arguments are part of the saved format.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
import weakref
from bisect import bisect_left, bisect_right
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from pickle import PickleBuffer
from typing import Any, Callable, Hashable, Iterable, Iterator, NamedTuple

from eg_proxies.in_kernel import pages
from eg_proxies.in_kernel.files.disk import is_saved_memory
from eg_proxies.in_kernel.pages import PAGE, Mapping, address_of, at
from eg_proxies.in_kernel.reasons import LeftOut

SMALL = 2**16  # bytes that are written in one go, zeros and all
PIECE = 2**20  # which is all the extra memory that loading takes
LARGE = 2**20  # an allocation that is worth trimming to the part in use, or a file that is worth mapping again
ALIGNMENT = 64  # the most that a library asks for

_MEMORY = ("/dev/", "/memfd:", "/SYSV")  # how the paths of mappings begin that have no file on a disk
_ACCESS = {"ws": mmap.ACCESS_WRITE, "wp": mmap.ACCESS_COPY}


class Allocation(NamedTuple):
    """The memory that a value owns. `make(*arguments)` makes another such value, whose bytes may be anything."""

    start: int
    size: int
    make: Callable[..., Any]
    arguments: tuple[Any, ...]


class Region:
    """A stretch of addresses. `holders` keep it alive, and `users` has an entry for each span in it."""

    __slots__ = ("allocation", "end", "holders", "start", "users")

    def __init__(self, start: int, end: int, holder: object, allocation: Allocation | None) -> None:
        self.start, self.end, self.allocation = start, end, allocation
        self.holders: list[Any] = [holder]
        self.users: list[Any] = []

    @property
    def is_freed(self) -> bool:
        return type(holder := self.holders[0]) is weakref.ref and holder() is None

    def hold(self) -> bool:
        """Keep it alive from now on. Returns whether it still is."""
        if type(self.holders[0]) is weakref.ref:
            self.holders[0] = self.holders[0]()
        return self.holders[0] is not None

    def widen(self) -> None:
        """Take in the whole allocation, unless it is large and the values show less than half of it."""
        whole = self.allocation
        if whole and (whole.size < LARGE or 2 * (self.end - self.start) >= whole.size or self.is_file):
            self.start, self.end = whole.start, whole.start + whole.size

    @property
    def is_file(self) -> bool:
        return self.allocation is not None and self.allocation.make is map_file

    def runs(self) -> list[tuple[int, int]]:
        """The stretches of addresses that have to be stored."""
        if self.allocation and self.is_file:
            _, _, size, access = self.allocation.arguments
            return list(pages.written_runs(self.start, self.start + size)) if access == mmap.ACCESS_COPY else []
        is_small = self.end - self.start <= SMALL
        return [(self.start, self.end)] if is_small else pages.used_runs(self.start, self.end)

    def __reduce__(self) -> tuple[Any, ...]:
        start, size, whole = self.start, self.end - self.start, self.allocation
        made: tuple[Callable[..., Any], tuple[Any, ...]]
        if not (whole and whole[:2] == (start, size)):
            made = allocate, (size, start % PAGE, _sharing_at(start))
        else:
            made = (mmap.mmap, (-1, size, _sharing_at(start))) if whole.make is mmap.mmap else whole[2:]
        if size <= SMALL and not self.is_file:
            return filled, (*made, PickleBuffer(at(start, size)))
        runs = self.runs()
        stored = size if self.is_file else sum(high - low for low, high in runs)
        target = Call(prepare, *made, size, stored)
        return first, (target, [_Piece(target, start, each) for each in _in_pieces(runs)])


class Call:
    """It loads as what that function returns.

    It holds its arguments, so the survey takes them for shared. Give it none that only serve the first pickles.
    """

    __slots__ = ("_reduced",)

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Piece:
    def __init__(self, target: Call, start: int, runs: list[tuple[int, int]]) -> None:
        self._target, self._start, self._runs = target, start, runs

    def __reduce__(self) -> tuple[Any, ...]:
        data = at(*self._runs[0])
        if len(self._runs) > 1:
            end = 0
            for address, size in self._runs:
                _scratch()[end : (end := end + size)] = at(address, size)
            data = _scratch()[:end]
        places = [number for address, size in self._runs for number in (address - self._start, size)]
        return write, (self._target, places, PickleBuffer(data))


class _Copy:
    def __init__(self, read: Callable[[int, memoryview], None], put: Any, target: Call, start: int, size: int) -> None:
        self._read, self._put, self._target, self._start, self._size = read, put, target, start, size

    def __reduce__(self) -> tuple[Any, ...]:
        self._read(self._start, data := _scratch()[: self._size])
        return self._put, (self._target, self._start, PickleBuffer(data))


@lru_cache(maxsize=None)
def _scratch() -> memoryview:
    """Pickle keeps alive all that it has written, so the pieces that have to be copied first take turns at this."""
    return memoryview(bytearray(PIECE))


def _in_pieces(runs: list[tuple[int, int]]) -> Iterator[list[tuple[int, int]]]:
    """Lists of addresses and sizes, with at most PIECE bytes in each list."""
    piece: list[tuple[int, int]] = []
    left = PIECE
    for low, high in runs:
        while size := min(high - low, left):
            piece.append((low, size))
            low, left = low + size, left - size
            if not left:
                yield piece
                piece, left = [], PIECE
    if piece:
        yield piece


class Regions:
    """One save's. Every value is pickled before `merge`, and again after it. Only the later pickles can be loaded."""

    def __init__(self) -> None:
        self.user: Any = None  # on whose behalf the next value is pickled
        self.changed: list[tuple[Any, str]] = []  # each user, and what one of its values comes back without
        self._is_merged = False
        self._noted: dict[tuple[int, ...], Region] = {}
        self._freed: list[Region] = []
        self._small: list[tuple[Any, int, int, Any, Callable[[Any], Allocation]]] = []
        self._starts: list[int] = []
        self._shared: list[tuple[int, Any]] = []  # each such region's end, and what stands for it in a pickle
        self._stand_ins: dict[Hashable, Any] = {}

    def locate(self, holder: object, start: int, size: int, allocation: Allocation | None = None) -> tuple[Any, int]:
        """Something to pickle that loads as memory with those bytes in it, and their offset there.

        `holder` keeps the bytes alive, and `allocation` is the one that they lie in, if that is known. A weak reference
        to the allocation's owner lets go of a copy that some `__getstate__` has made.
        """
        end = start + size
        if not self._is_merged:
            self._note(holder, start, end, allocation).users.append(self.user)
            return None, 0
        if found := self._find(start, end):
            return found
        alone = Region(start, end, holder, allocation)
        alone.hold()
        alone.widen()
        return alone, start - alone.start

    def stands_alone(self, owner: object, start: int, size: int, allocation_of: Callable[[Any], Allocation]) -> bool:
        """Whether a value that owns those bytes may simply pickle them. It is much quicker than `locate`."""
        if self._is_merged:
            return not (self._starts and self._find(start, start + size))
        self._small.append((weakref.ref(owner), start, size, self.user, allocation_of))
        return True

    def copied(self, target: Call, size: int, read: Callable[[int, memoryview], None], put: Any) -> tuple[Any, ...]:
        """A reduction that loads as `target`, for bytes that have no lasting address and so are copied piece by piece.

        `read(offset, piece)` fills a piece. `put(target, offset, data)` stores it at the load, and must `free` it.
        """
        pieces = [(start, min(PIECE, size - start)) for start in range(0, size, PIECE)]
        if not self._is_merged:  # Only the size matters.
            return len, ([PickleBuffer(_scratch()[:length]) for _, length in pieces],)
        return first, ((target,), [_Copy(read, put, target, *each) for each in pieces])

    def note_change(self, what: str) -> None:
        """Say that the value which is being pickled comes back without that."""
        if not self._is_merged:
            self.changed.append((self.user, what))

    def stand_in(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """One object for all the pickles, where a library gives out a new one each time for the same thing."""
        if key not in self._stand_ins:
            self._stand_ins[key] = make()
        return self._stand_ins[key]

    def merge(self, met: Iterable[object] = ()) -> Iterator[tuple[object, list[Any], int]]:
        """Each region, its users, and the bytes that the first pickles did not count. It is None if it is not shared.

        `met` has the `bytes` and `bytearray`s in them, which pickle shows to no adapter. One may itself be the region.
        """
        self._is_merged = True
        foreign = sorted(each.start for each in self._noted.values() if not each.allocation)
        natives = self._note_hosts(foreign, met) if foreign else {}
        noted, self._noted, self._small = self._noted.values(), {}, []
        alive: list[Region] = []
        for region in noted:
            (alive if region.hold() else self._freed).append(region)
        yield from ((None, each.users, each.end - each.start) for each in self._freed)
        for region in _joined(_with_files(alive)):
            stand_in = natives.get((region.start, region.end), region)
            size = sum(high - low for low, high in region.runs()) if stand_in is region else 0
            if stand_in is region and len(region.users) == 1 and not _is_mapped(region):
                yield None, region.users, size  # It may be a temporary copy, so it is not kept for later.
            else:
                self._starts.append(region.start)
                self._shared.append((region.end, stand_in))
                yield stand_in, region.users, size

    def _note(self, holder: object, start: int, end: int, allocation: Allocation | None) -> Region:
        key = (allocation.start,) if allocation else (start, end)
        region = self._noted.get(key)
        if region is None or region.is_freed:
            self._freed += filter(None, [region])
            region = self._noted[key] = Region(start, end, holder, allocation)
        region.start, region.end = min(region.start, start), max(region.end, end)
        return region

    def _note_hosts(self, foreign: list[int], met: Iterable[Any]) -> dict[tuple[int, int], object]:
        """Note the values that pickle their own bytes, if a span begins in those. Returns the ones that must."""

        def is_host(start: int, size: int) -> bool:
            return bisect_left(foreign, start) < bisect_left(foreign, start + size)

        for reference, start, size, user, allocation_of in self._small:
            if is_host(start, size) and (owner := reference()) is not None:
                self._note(owner, start, start + size, allocation_of(owner)).users.append(user)
        natives: dict[tuple[int, int], object] = {}
        for value in met:
            if type(value) in (bytes, bytearray) and is_host(start := address_of(value), len(value)):
                self._note(value, start, start + len(value), None)
                natives[start, start + len(value)] = value
        return natives

    def _find(self, start: int, end: int) -> tuple[Any, int] | None:
        number = bisect_right(self._starts, start) - 1
        if number < 0 or self._shared[number][0] < end:
            return None
        return self._shared[number][1], start - self._starts[number]


def _is_mapped(region: Region) -> bool:
    return region.allocation is not None and region.allocation.make in (map_file, map_temporary_file)


def _with_files(regions: list[Region]) -> list[Region]:
    """Give a region that lies in a mapped file the allocation that maps it again."""
    unknown = [each for each in regions if not each.allocation or each.allocation.make is mmap.mmap]
    mapped = pages.mappings() if unknown else []
    programs = {each.path for each in mapped if "x" in each.rights}
    files = [each for each in mapped if each.path and each.path not in programs]
    files = [each for each in files if not each.path.startswith(_MEMORY) or is_saved_memory(os.fsencode(each.path))]
    starts = [each.start for each in files]
    for region in unknown:
        if (number := bisect_right(starts, region.start)) and region.end <= files[number - 1].end:
            region.allocation = _file_allocation(region, files[number - 1]) or region.allocation
    return regions


def _file_allocation(region: Region, mapping: Mapping) -> Allocation | None:
    """An `mmap` object is mapped as it was. What a library has mapped is copied if it is small and only read."""
    own, access = region.allocation, _ACCESS.get(mapping.rights[1::2], mmap.ACCESS_READ)
    try:
        length = Path(mapping.path).stat().st_size
    except OSError:  # It has been deleted.
        return own and own._replace(make=map_temporary_file, arguments=(own.size,))
    if own:
        offset = mapping.offset + own.start - mapping.start
        return Allocation(own.start, own.size + -own.size % PAGE, map_file, (mapping.path, offset, own.size, access))
    extent = mapping.end - mapping.start
    size = min(extent, length - mapping.offset)
    is_worth_it = size >= LARGE or access == mmap.ACCESS_WRITE
    return (
        Allocation(mapping.start, extent, map_file, (mapping.path, mapping.offset, size, access))
        if is_worth_it
        else None
    )


def _joined(regions: list[Region]) -> list[Region]:
    """Those that only touch stay apart, so that each is freed on its own."""
    for region in regions:
        region.widen()
    joined: list[Region] = []
    for region in sorted(regions, key=attrgetter("start")):
        if not joined or region.start >= (last := joined[-1]).end:
            joined.append(region)
            continue
        if not last.allocation or isinstance(region.holders[0], mmap.mmap):
            last.allocation = region.allocation
        last.end = max(last.end, region.end)
        last.holders += region.holders
        last.users += region.users
    return joined


def _sharing_at(address: int) -> int:
    """MAP_SHARED if what a forked worker writes there shows in the kernel, as with `multiprocessing.Array`."""
    shared = _shared_mappings()
    number = bisect_left(shared, (address + 1,))
    return mmap.MAP_SHARED if number and address < shared[number - 1].end else mmap.MAP_PRIVATE


@lru_cache(maxsize=None)
def _shared_mappings() -> list[Mapping]:
    return [each for each in pages.mappings() if each.rights[1::2] == "ws"]


def allocate(size: int, skew: int, sharing: int = mmap.MAP_PRIVATE) -> memoryview:
    """Memory that no value owns. It is aligned as before, when it began `skew` bytes into a page."""
    if size > SMALL or sharing == mmap.MAP_SHARED:
        return memoryview(mmap.mmap(-1, skew + max(size, 1), sharing))[skew : skew + size]
    memory = bytearray(size + ALIGNMENT)
    skew = (skew - address_of(memory)) % ALIGNMENT
    return memoryview(memory)[skew : skew + size]


def map_file(path: str, offset: int, size: int, access: int) -> mmap.mmap:
    try:
        with Path(path).open("r+b" if access == mmap.ACCESS_WRITE else "rb") as file:
            return mmap.mmap(file.fileno(), size, access=access, offset=offset)
    except (FileNotFoundError, ValueError):
        raise LeftOut(f"its mapped file {Path(path).name[:60]} is gone, or shorter") from None


def map_temporary_file(size: int) -> mmap.mmap:
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        return mmap.mmap(file.fileno(), size)


def filled(make: Callable[..., Any], arguments: tuple[Any, ...], data: bytearray) -> Any:
    memory = make(*arguments)
    write((memory, address_of(memory)), [0, len(data)], data)
    return memory


def prepare(make: Callable[..., Any], arguments: tuple[Any, ...], size: int, stored: int) -> tuple[Any, int]:
    """The memory that `write` fills, and its address."""
    memory = make(*arguments)
    address = address_of(memory)
    if stored < size:
        pages.clear(address, size, stays_sparse=stored < 0.95 * size)
    return memory, address


def write(target: tuple[Any, int], places: list[int], data: bytearray) -> None:
    """`places` has offsets and sizes in turn."""
    with memoryview(data) as source:
        end = 0
        for offset, size in zip(places[::2], places[1::2]):
            at(target[1] + offset, size)[:] = source[end : (end := end + size)]
    free(data)
    places.clear()


def free(data: bytearray) -> None:
    """Give its memory back, since pickle keeps alive all that it has read."""
    del data[:1]  # or `clear` would only shrink the block, and leave a hole that is just too small for the next one
    data.clear()


def first(target: tuple[Any, ...], _: object) -> Any:
    return target[0]


def window(memory: Any, offset: int, size: int, must_be_writable: bool = False) -> memoryview:
    """Some bytes of a region that has been loaded. The view keeps the region alive."""
    if isinstance(memory, (bytes, bytearray, memoryview, mmap.mmap)):
        memory = memoryview(memory)  # which forbids a resize
        if not (must_be_writable and memory.readonly):
            return memory[offset : offset + size]  # type: ignore[no-any-return]
    part: Any = (ctypes.c_ubyte * size).from_address(address_of(memory) + offset)
    part.memory = memory
    return memoryview(part).cast("B")
