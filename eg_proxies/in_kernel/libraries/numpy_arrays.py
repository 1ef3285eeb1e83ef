"""numpy's arrays and their subclasses. An array that owned its memory does so again, and a view has the same base."""

from __future__ import annotations

import ctypes
import mmap
import weakref
from collections import deque
from functools import lru_cache
from itertools import count
from pickle import PickleBuffer
from types import SimpleNamespace
from typing import Any

import numpy as np

from eg_proxies.in_kernel.columns import Items
from eg_proxies.in_kernel.pages import address_of, bounds
from eg_proxies.in_kernel.regions import LARGE, SMALL, Allocation, Regions, free, window

_ndarray: Any = np.ndarray
_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__  # in numpy's C API, an array's address comes straight after the object's header


def reduce_array(array: Any, regions: Regions) -> Any:
    kind, dtype, flags = type(array), array.dtype, array.flags
    is_simple = kind is _ndarray and flags.writeable
    is_small = is_simple and flags.owndata and flags.c_contiguous and 0 < (size := array.nbytes) <= SMALL
    if is_small and dtype.kind in "biufcSU" and regions.stands_alone(array, _address(array), size, _allocation):
        return small, (array.shape, dtype, PickleBuffer(array))
    if kind is not _ndarray and not _is_understood(array):
        return NotImplemented
    if dtype.hasobject and dtype.kind not in "OV":  # strings of any length, which lie in memory of their own
        if array.base is not None:
            regions.note_change("its link to the array that it is a view of")
        return NotImplemented
    make, arguments, items = _reduce_memory(array, regions)
    if is_simple and items is None:
        return make, arguments
    return make, arguments, (items, getattr(array, "__dict__", {}), flags.writeable), None, None, finish


def reduce_record(record: Any, regions: Regions) -> Any:
    """A row of a structured array is a view of it."""
    base = record.base
    if not (isinstance(base, _ndarray) and _is_understood(base) and base.dtype.names):
        return NotImplemented
    return record_of, (base, address_of(record) - _address(base), record.dtype, record.flags.writeable)


def _reduce_memory(array: Any, regions: Regions) -> tuple[Any, tuple[Any, ...], Any]:
    """A function, its arguments, and the Python objects, if any, to put into what it returns."""
    layout = type(array), array.shape, array.dtype, array.strides
    if not array.nbytes:
        return blank, (*layout[:3], None), None
    address, base = _address(array), array.base
    if (holder := _base_with_objects(array)) is not None:
        return view_of_objects, (holder, address - _address(holder), *layout), None
    if array.dtype.hasobject:
        items = regions.stand_in(id(array), lambda: (array, _items(array)))[1]
        return blank, layout if array.flags.owndata else (*layout[:3], None), items
    low, high = bounds(array.shape, array.strides, array.itemsize)
    start, size = address + low, high - low
    if array.flags.owndata:
        allocation = _allocation(array) if type(array).__module__.startswith("numpy") else None
        return (
            owner,
            (*regions.locate(weakref.ref(array) if allocation else array, start, size, allocation), *layout),
            None,
        )
    if type(base) is _ndarray and base.flags.owndata and base.nbytes >= LARGE and _lies_in(start, size, base):
        memory, offset = regions.locate(weakref.ref(base), start, size, _allocation(base))
    elif isinstance(base, _ndarray) and _is_understood(base) and base.flags.forc and _lies_in(start, size, base):
        memory, offset = base, start - _address(base)
    elif type(base) is mmap.mmap:
        memory, offset = base, start - address_of(base)
    else:
        memory, offset = regions.locate(array, start, size)
    return view, (memory, offset - low, *layout, array.flags.writeable), None


def _items(array: Any) -> Any:
    """In the order that they will have in memory."""
    flat = np.asarray(array).ravel("K" if array.flags.owndata else "C")
    return Items(flat) if array.dtype.kind == "O" else flat.tolist()


def _address(array: Any) -> int:
    return _pointer_at(id(array) + _DATA_FIELD).value


def _allocation(array: Any) -> Allocation:
    return Allocation(_address(array), array.nbytes, blank, (type(array), array.shape, array.dtype, array.strides))


def _lies_in(start: int, size: int, base: Any) -> bool:
    return bool(0 <= start - _address(base) <= base.nbytes - size)


def _base_with_objects(array: Any) -> Any:
    """The array whose memory this one shows, if that holds Python objects. Otherwise None."""
    found, holder = None, array.base
    while holder is not None:
        if isinstance(holder, _ndarray) and holder.dtype.hasobject and holder.dtype.kind in "OV":
            found = holder if holder.flags.owndata and _is_understood(holder) else found
        holder = getattr(holder, "base", None)
    return found


def _is_understood(array: Any) -> bool:
    """Whether its memory and its attributes are all that there is to it."""
    if not _adds_only_attributes(array.__class__):
        return False
    return not any(isinstance(each, weakref.ref) for each in getattr(array, "__dict__", {}).values())


@lru_cache(maxsize=None)
def _adds_only_attributes(kind: type) -> bool:
    """A subclass that has both `__reduce__` and `__setstate__` has them because numpy's pickles drop its attributes."""
    added = [vars(base) for base in kind.__mro__ if base not in _ndarray.__mro__]
    has_slots = any(each.get("__slots__") for each in added)
    own = [each for each in added if "__reduce__" in each or "__reduce_ex__" in each]
    return not has_slots and all("__setstate__" in each for each in own)


def small(shape: tuple[int, ...], dtype: Any, data: bytearray) -> Any:
    made = _ndarray(shape, dtype, data).copy()
    free(data)
    return made


def blank(kind: type, shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...] | None) -> Any:
    return _ndarray.__new__(kind, shape, dtype, strides=strides)


def finish(array: Any, state: tuple[list[Any] | None, dict[str, Any], bool]) -> None:
    items, attributes, is_writable = state
    if items:
        deque(map(np.asarray(array).ravel("K").__setitem__, count(), items), 0)
    if attributes:
        vars(array).update(attributes)
    if not is_writable:
        array.flags.writeable = False


def owner(memory: Any, offset: int, *layout: Any) -> Any:
    return memory if isinstance(memory, _ndarray) else view(memory, offset, *layout, True)  # type: ignore[call-arg]


def view(
    memory: Any, offset: int, kind: type, shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...], writes: bool
) -> Any:
    """`offset` is that of its first item. Its base is an array or an `mmap`, as scipy and joblib expect."""
    if not isinstance(memory, (_ndarray, mmap.mmap)):
        low, high = bounds(shape, strides, dtype.itemsize)
        memory, offset = np.frombuffer(window(memory, offset + low, high - low, writes), "u1"), -low
    if isinstance(memory, mmap.mmap):
        return _ndarray.__new__(kind, shape, dtype, memory, offset, strides)
    if was_frozen := writes and not memory.flags.writeable:
        memory.flags.writeable = True
    whole = memory if memory.flags.forc else memory.ravel("K")
    made = _ndarray.__new__(kind, shape, dtype, whole, offset, strides)
    if was_frozen:
        memory.flags.writeable = False
    return made


def record_of(base: Any, offset: int, dtype: Any, is_writable: bool) -> Any:
    row = view_of_objects(base, offset, _ndarray, (), dtype, ())
    row.flags.writeable = is_writable
    return row[()]


def view_of_objects(base: Any, offset: int, kind: type, shape: Any, dtype: Any, strides: tuple[int, ...]) -> Any:
    """numpy lays no array of objects over a buffer, but it does take an address."""
    layout = {"data": (_address(base) + offset, False), "shape": shape, "strides": strides, "version": 3}
    holder = SimpleNamespace(__array_interface__={**layout, "typestr": dtype.str, "descr": dtype}, base=base)
    return np.asarray(holder).view(dtype, kind)
