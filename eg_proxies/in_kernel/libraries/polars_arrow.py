"""Takes a polars series apart into its buffers and puts it together again, with no copy and without pyarrow.

It goes through Arrow's C data interface (arrow.apache.org/docs/format/CDataInterface.html).
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, addressof, c_char_p, c_int, c_int32, c_int64, c_void_p
from functools import lru_cache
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
_DO_NOTHING = ctypes.cast(ctypes.pythonapi.labs, c_void_p).value  # the release of what Python owns

_NO_BYTES = allocate(ALIGNMENT, 0)  # Only the first buffer, which marks the nulls, may be missing.
_ONE_BYTE = {"data": (address_of(_NO_BYTES), False), "shape": (1,), "typestr": "|u1", "version": 3}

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


def taken_apart(series: Any, regions: Regions) -> tuple[Any, list[Any]]:
    """Its schema and its chunks, in nested tuples. A buffer is None, or the arguments for `window`."""
    export, *chunks = _exported(series)
    schema = _describe_schema(addressof(export.structure))
    schema = regions.stand_in(schema, lambda: schema)
    return schema, [_describe_array(addressof(each.structure), schema, each, regions) for each in chunks]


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


def _describe_schema(address: int, *, is_inner: bool = False) -> tuple[Any, ...]:
    schema, metadata = _Schema.from_address(address), None
    if start := schema.metadata:  # a count of pairs, and then each text after its length
        end = start + 4
        for _ in range(2 * c_int32.from_address(start).value):
            end += 4 + c_int32.from_address(end).value
        metadata = ctypes.string_at(start, end - start)
    inner = tuple(_describe_schema(each, is_inner=True) for each in _inner(schema))
    return (
        schema.format.decode(),
        schema.name if is_inner else b"",
        metadata,
        schema.flags,
        bool(schema.dictionary),
        inner,
    )


def _describe_array(address: int, schema: tuple[Any, ...], export: _Export, regions: Regions) -> tuple[Any, ...]:
    array, form = _Array.from_address(address), schema[0]
    starts, rows = array.buffers[: array.n_buffers], array.offset + array.length
    sizes = [(rows + 7) // 8, ((rows + (form == "+L")) * _bits(form) + 7) // 8]
    if form in ("vu", "vz"):  # The texts are in any number of buffers, and the last one has the sizes of those.
        count = len(starts) - 3
        sizes += [*((c_int64 * count).from_address(starts[-1]) if count else ()), 8 * count]
    buffers = [(*regions.locate(export, *span), span[1]) if all(span) else None for span in zip(starts, sizes)]
    inner = [_describe_array(each, its, export, regions) for each, its in zip(_inner(array), schema[-1])]
    return array.length, array.null_count, array.offset, buffers, inner


@lru_cache(maxsize=None)
def _bits(form: str) -> int:
    for start, bits in _BITS.items():
        if form.startswith(start):
            return bits
    raise UnknownLayout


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
    buffers = [window(*each) if each else _NO_BYTES if number else None for number, each in enumerate(buffers)]
    made_schema = _Schema(form.encode(), name, metadata and address_of(metadata), flags, release=_DO_NOTHING)
    array = _Array(*counts, len(buffers), release=_DO_NOTHING)
    array.buffers = (c_void_p * len(buffers))(*(None if each is None else address_of(each) for each in buffers))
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

    holder = np.asarray(SimpleNamespace(__array_interface__=_ONE_BYTE, holders=(_NO_BYTES, *holders)))
    _, export = _exported(pl.Series(holder))
    array = export.structure
    if array.buffers[1] != address_of(_NO_BYTES):  # It would not hold them, and the series would lie in freed memory.
        raise LeftOut("this version of polars cannot take it")
    fields, array.release = (array.release, array.private_data), None
    return fields
