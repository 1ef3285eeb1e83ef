"""Takes a polars series apart into its buffers and puts it together again, with no copy and without pyarrow.

It goes through Arrow's C data interface (arrow.apache.org/docs/format/CDataInterface.html).
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, addressof, c_char_p, c_int, c_int32, c_int64, c_void_p
from types import SimpleNamespace
from typing import Any, Iterator

import polars as pl

from eg_proxies.in_kernel.pages import address_of, python_function
from eg_proxies.in_kernel.reasons import LeftOut
from eg_proxies.in_kernel.regions import ALIGNMENT, Regions, allocate, window

_Release = ctypes.CFUNCTYPE(None, c_void_p)
_Get = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)
_new_capsule = python_function("PyCapsule_New", ctypes.py_object, c_void_p, c_char_p, c_void_p)
_open_capsule = python_function("PyCapsule_GetPointer", c_void_p, ctypes.py_object, c_char_p)
_DO_NOTHING = ctypes.cast(ctypes.pythonapi.labs, c_void_p)  # to release what Python owns. NULL would mean "released".

# The bits for each row in the second buffer, by how a type's format begins.
_BITS = {
    **dict.fromkeys(("b",), 1),
    **dict.fromkeys(("c", "C"), 8),
    **dict.fromkeys(("s", "S", "e"), 16),
    **dict.fromkeys(("i", "I", "f", "tdD"), 32),
    **dict.fromkeys(("l", "L", "g", "ts", "tD", "ttn", "+L"), 64),
    **dict.fromkeys(("vu", "vz", "d:", "_pli128", "_plu128"), 128),
    **dict.fromkeys(("n", "+s", "+w"), 0),
}


class UnknownLayout(Exception):
    pass


class _Schema(ctypes.Structure):
    _fields_ = (
        *(("format", c_char_p), ("name", c_char_p), ("metadata", c_void_p), ("flags", c_int64)),
        *(("n_children", c_int64), ("children", POINTER(c_void_p)), ("dictionary", c_void_p)),
        *(("release", c_void_p), ("private_data", c_void_p)),
    )


class _Array(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("length", "null_count", "offset", "n_buffers", "n_children")),
        *(("buffers", POINTER(c_void_p)), ("children", POINTER(c_void_p)), ("dictionary", c_void_p)),
        *(("release", c_void_p), ("private_data", c_void_p)),
    )


class _Export:
    """Keeps alive what polars has written into that structure."""

    def __init__(self, structure: Any) -> None:
        self.structure = structure

    def __del__(self) -> None:
        if self.structure.release:
            _Release(self.structure.release)(addressof(self.structure))


class _Buffer:
    """It loads as a memoryview."""

    def __init__(self, export: _Export, address: int, size: int, regions: Regions) -> None:
        self._span, self._regions = (export, address, size), regions

    def __reduce__(self) -> tuple[Any, ...]:
        return window, (*self._regions.locate(*self._span), self._span[2])


def taken_apart(series: Any, regions: Regions) -> tuple[Any, list[Any]]:
    """Its schema and its chunks, in nested tuples."""
    exports = _exported(series)
    schema = next(exports)
    described = _describe_schema(addressof(schema.structure))
    return described, [_describe_array(addressof(each.structure), described, each, regions) for each in exports]


def _exported(series: Any) -> Iterator[_Export]:
    """Its schema, and then each chunk."""
    capsule = series.__arrow_c_stream__()
    stream = _open_capsule(capsule, b"arrow_array_stream")
    get_schema, get_next = map(_Get, (c_void_p * 2).from_address(stream))
    get, export = get_schema, _Export(_Schema())
    while True:
        if get(stream, addressof(export.structure)):
            raise UnknownLayout
        if not export.structure.release:
            return
        yield export
        get, export = get_next, _Export(_Array())


def _inner(structure: Any) -> list[int]:
    """The addresses of its children, or that of its dictionary."""
    return [structure.dictionary] if structure.dictionary else structure.children[: structure.n_children]


def _describe_schema(address: int) -> tuple[Any, ...]:
    schema, metadata = _Schema.from_address(address), None
    if start := schema.metadata:  # a count of pairs, and then each text after its length
        end = start + 4
        for _ in range(2 * c_int32.from_address(start).value):
            end += 4 + c_int32.from_address(end).value
        metadata = ctypes.string_at(start, end - start)
    inner = [_describe_schema(each) for each in _inner(schema)]
    return schema.format.decode(), schema.name, metadata, schema.flags, bool(schema.dictionary), inner


def _describe_array(address: int, schema: tuple[Any, ...], export: _Export, regions: Regions) -> tuple[Any, ...]:
    array, form = _Array.from_address(address), schema[0]
    starts, rows = array.buffers[: array.n_buffers], array.offset + array.length
    if (bits := next((bits for start, bits in _BITS.items() if form.startswith(start)), None)) is None:
        raise UnknownLayout
    sizes = [(rows + 7) // 8, ((rows + (form == "+L")) * bits + 7) // 8]
    if form in ("vu", "vz"):  # The texts are in any number of buffers, and the last one has the sizes of those.
        count = len(starts) - 3
        sizes += [*(ctypes.cast(starts[-1], POINTER(c_int64))[:count] if count else ()), 8 * count]
    buffers = [start and (size and _Buffer(export, start, size, regions)) for start, size in zip(starts, sizes)]
    inner = [_describe_array(each, its, export, regions) for each, its in zip(_inner(array), schema[-1])]
    return array.length, array.null_count, array.offset, buffers, inner


def put_together(schema: Any, chunks: list[Any]) -> Any:
    """The reverse of `taken_apart`, for one chunk or more."""
    series, *others = (_imported(schema, each) for each in chunks)
    for each in others:
        series.append(each)
    return series


def _imported(schema: Any, chunk: Any) -> Any:
    passing: list[Any] = []
    lasting: list[Any] = []
    made_schema, array = _made(schema, chunk, passing, lasting)
    array.release, array.private_data = _release_of(lasting)
    capsules = (
        _new_capsule(addressof(made_schema), b"arrow_schema", None),
        _new_capsule(addressof(array), b"arrow_array", None),
    )
    return pl.Series(SimpleNamespace(__arrow_c_array__=lambda requested_schema=None: capsules))


def _made(schema: Any, chunk: Any, passing: list[Any], lasting: list[Any]) -> tuple[_Schema, _Array]:
    """`passing` is given what must stay alive during the import, and `lasting` what must while polars has the array."""
    form, name, metadata, flags, has_dictionary, inner_schemas = schema
    *counts, buffers, inner = chunk
    buffers = [allocate(ALIGNMENT, 0) if each == 0 else each for each in buffers]
    made_schema = _Schema(form.encode(), name, ctypes.cast(metadata, c_void_p), flags, release=_DO_NOTHING)
    array = _Array(*counts, len(buffers), release=_DO_NOTHING)
    array.buffers = (c_void_p * len(buffers))(*(each and address_of(each) for each in buffers))
    pairs = [_made(*each, passing, lasting) for each in zip(inner_schemas, inner)]
    for parent, children in zip((made_schema, array), zip(*pairs)):
        if has_dictionary:
            parent.dictionary = addressof(children[0])
        else:
            parent.n_children, parent.children = len(children), (c_void_p * len(children))(*map(addressof, children))
    passing += made_schema, array
    lasting += buffers
    return made_schema, array


def _release_of(holders: list[Any]) -> tuple[int, int]:
    """The `release` and `private_data` for an array that is to keep those objects alive.

    polars releases an array in any thread, and while an exception is on its way, so no Python code may do that. It
    does know how to hold a numpy array. So these are the fields of an exported series over one that holds the objects.
    """
    import numpy as np

    byte = np.zeros(1, "u1")
    holder = np.asarray(SimpleNamespace(__array_interface__=byte.__array_interface__, holders=(byte, holders)))
    _, export = _exported(pl.Series(holder))
    array = export.structure
    if array.buffers[1] != address_of(byte):  # It would not hold them, and the series would lie in freed memory.
        raise LeftOut("this version of polars cannot take it")
    fields, array.release = (array.release, array.private_data), None
    return fields
