"""Pickles numpy's arrays with no copy, and so that a view still shares its memory with the array that it shows."""

from __future__ import annotations

import mmap
import sys
from functools import lru_cache
from pickle import PickleBuffer
from typing import Any, Callable

from eg_proxies.in_kernel import rebuild
from eg_proxies.in_kernel.reasons import LeftOut
from eg_proxies.in_kernel.regions import Regions


@lru_cache(maxsize=None)
def reducer_for(kind: type) -> Callable[[Any, Regions], Any] | None:
    """How to pickle a value of that type, if it holds bulk data. NotImplemented leaves it to its own `__reduce__`."""
    if issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ())):
        return reduce_array
    if issubclass(kind, tuple(getattr(sys.modules.get("pandas"), name, ()) for name in ("DataFrame", "Series"))):
        return reduce_frame
    return None


def reduce_array(array: Any, regions: Regions) -> Any:
    np = sys.modules["numpy"]
    if not _is_understood(np, array):
        return NotImplemented
    owner, kind, items = _owner(np, array), type(array), []
    plain = np.asarray(array)
    order = "C" if plain.flags.c_contiguous else "F"
    made: tuple[Any, ...]
    if owner is not None and owner is not array:
        offset = _address(array) - _address(owner)
        made = rebuild.view, (owner, kind, offset, array.shape, array.strides, array.dtype)
    elif array.dtype.hasobject:
        made, items = (rebuild.empty_array, (kind, array.shape, array.dtype, order)), plain.ravel(order).tolist()
    else:
        data = plain.ravel(order).view("u1")  # a copy only if its memory has gaps
        made = rebuild.array, (PickleBuffer(data), kind, array.shape, array.dtype, order)
    state = items, getattr(array, "__dict__", {}), array.flags.writeable
    return (*made, state, None, None, rebuild.finish_array)


def reduce_frame(frame: Any, regions: Regions) -> Any:
    """pandas 3 lets frames share memory until one is written to. Its pickles forget which of them do."""
    references = (getattr(block, "refs", None) for block in frame._mgr.blocks)
    if not any(each and each.has_reference() for each in references):
        return NotImplemented
    return (*frame.__reduce_ex__(5)[:3], None, None, rebuild.finish_lazy_copy)


def _is_understood(np: Any, array: Any) -> bool:
    kind, dtype = type(array), array.dtype
    is_plain = kind.__reduce__ is np.ndarray.__reduce__ and kind.__reduce_ex__ is np.ndarray.__reduce_ex__
    has_own_memory = dtype.hasobject and dtype.kind != "O"  # as strings of any length do
    return bool(array.nbytes and not has_own_memory and (is_plain or kind.__name__ == "MaskedArray"))


def _owner(np: Any, array: Any) -> Any:
    """The outermost array, with no gaps, whose memory this one lies in. None if there is no such array."""
    owner, holder = None, array
    while holder is not None:
        if isinstance(holder, mmap.mmap):
            raise LeftOut("a memory-mapped file")
        if isinstance(holder, np.ndarray) and holder.flags.forc and _is_understood(np, holder):
            owner = holder if holder.dtype.hasobject == array.dtype.hasobject else owner
        holder = holder.obj if isinstance(holder, memoryview) else getattr(holder, "base", None)
    return owner


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])
