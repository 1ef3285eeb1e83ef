"""The standard library's holders of raw memory: `memoryview`, `array.array`, `mmap.mmap` and ctypes' values."""

from __future__ import annotations

import array
import ctypes
import mmap
from typing import Any

from eg_proxies.in_kernel import rebuild
from eg_proxies.in_kernel.arrays import pickles_like
from eg_proxies.in_kernel.pages import address_of, bounds
from eg_proxies.in_kernel.reasons import LeftOut
from eg_proxies.in_kernel.regions import Allocation, Call, Regions, first, window, write


def reduce_view(value: Any, regions: Regions) -> Any:
    try:
        layout = value.format, value.shape, value.strides
    except ValueError:
        return released_view, ()
    try:
        view(bytes(value.itemsize), 0, value.itemsize, value.format, (1,), 1, True)
    except (ValueError, TypeError):
        raise LeftOut(f"a memoryview of the format {value.format[:20]}") from None
    if not value.nbytes:
        return empty_view, (value.format, value.readonly)
    step, remainder = (1, 0) if value.c_contiguous else divmod(value.strides[0], value.itemsize)
    if not value.c_contiguous and (value.ndim > 1 or remainder or not step):
        raise LeftOut("a memoryview with gaps")
    low, high = bounds(value.shape, value.strides, value.itemsize)
    place = regions.locate(value, address_of(value) + low, high - low)
    return view, (*place, high - low, *layout[:2], step, value.readonly)


def view(memory: Any, offset: int, size: int, form: Any, shape: tuple[int, ...], step: int, is_read_only: bool) -> Any:
    whole = window(memory, offset, size, not is_read_only)
    made = whole.cast(form, shape) if step == 1 else whole.cast(form)[::step]
    return made.toreadonly() if is_read_only else made


def empty_view(form: Any, is_read_only: bool) -> Any:
    return memoryview(bytes(8) if is_read_only else bytearray(8)).cast(form)[:0]


def released_view() -> memoryview:
    with memoryview(b"") as made:
        return made


def reduce_array(value: Any, regions: Regions) -> Any:
    """Unless something else shows its memory, another thread may move that by appending, so it is not read in place."""
    if type(value) is not array.array or not value:
        return NotImplemented
    start, size, make, arguments = allocation = _allocation(value)
    if not regions.stands_alone(value, start, size, _allocation):
        return first, (regions.locate(value, start, size, allocation), None)

    def read(offset: int, piece: memoryview) -> None:
        piece[:] = value[offset // value.itemsize : (offset + len(piece)) // value.itemsize].tobytes()

    return regions.copied(Call(make, *arguments), size, read, write_items)


def _allocation(value: Any) -> Allocation:
    start, length = value.buffer_info()
    return Allocation(start, length * value.itemsize, blank_array, (value.typecode, length))


def write_items(target: Any, offset: int, data: bytearray) -> None:
    write((target, address_of(target)), [offset, len(data)], data)


def blank_array(typecode: str, length: int) -> Any:
    return array.array(typecode, bytes(array.array(typecode).itemsize)) * length


def reduce_map(value: Any, regions: Regions) -> Any:
    if type(value) is not mmap.mmap:
        if pickles_like(value, mmap.mmap):
            raise LeftOut("a memory-mapped file")
        return NotImplemented
    if value.closed:
        return closed_map, ()
    start, size = address_of(value), len(value)
    return moved_map, (
        regions.locate(value, start, size, Allocation(start, size, mmap.mmap, (-1, size)))[0],
        value.tell(),
    )


def moved_map(memory: mmap.mmap, position: int) -> mmap.mmap:
    memory.seek(position)
    return memory


def closed_map() -> mmap.mmap:
    with mmap.mmap(-1, 1) as made:
        return made


def reduce_c_value(value: Any, regions: Regions) -> Any:
    """That includes a `multiprocessing.RawArray`, whose `_wrapper` only keeps its memory from being used again."""
    kind, size = type(value), ctypes.sizeof(value)
    if not (size and pickles_like(value, ctypes.Array) and _is_without_pointers(kind)):
        return NotImplemented
    attributes = {name: each for name, each in getattr(value, "__dict__", {}).items() if name != "_wrapper"}
    made = kind, *regions.locate(value, ctypes.addressof(value), size), size
    return c_value, made, attributes or None, None, None, rebuild.update_dict


def _is_without_pointers(kind: Any) -> bool:
    if issubclass(kind, ctypes.Array):
        return _is_without_pointers(kind._type_)
    if issubclass(kind, (ctypes.Structure, ctypes.Union)):
        return all(_is_without_pointers(each[1]) for base in kind.__mro__ for each in vars(base).get("_fields_", ()))
    return issubclass(kind, ctypes._SimpleCData) and kind._type_ not in "PzZO"


def c_value(kind: Any, memory: Any, offset: int, size: int) -> Any:
    return kind.from_buffer(window(memory, offset, size, True))
