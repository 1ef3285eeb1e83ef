"""polars' series and frames. Its own pickles take five times a value's size, and abort the process without it."""

from __future__ import annotations

import copyreg
import re
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, Tuple

import polars as pl

from eg_proxies.in_kernel.arrays import pickles_like
from eg_proxies.in_kernel.libraries.polars_arrow import UnknownLayout, put_together, taken_apart
from eg_proxies.in_kernel.regions import LARGE, Call, Regions, free
from eg_proxies.in_kernel.watchdog import unrefused

Recipe = Tuple[Any, ...]  # a function and its arguments

COPIES = 6  # of its data, at the peak of polars' own pickling, which was measured at 5.2
TINY = 4096  # bytes in a column
MAX_TINY = 1000  # such columns that are taken apart. polars' own pickling is many times quicker for the rest.
TALL = 10_000  # rows, from which it is worth asking which columns are a single value

_VERSION = tuple(map(int, re.findall(r"\d+", pl.__version__)[:2]))


def reduce_series(series: Any, regions: Regions) -> Any:
    if not pickles_like(series, pl.Series):
        return NotImplemented
    with unrefused(0):
        if _is_one_of_many(series, [series.dtype], regions):
            return wrapped(series, "_s", _serialized(series))
        return wrapped(series, "_s", _column(series, regions))


def reduce_frame(frame: Any, regions: Regions) -> Any:
    """A column that polars holds as one value for all rows stays so. Merely looking at it would fill it in."""
    if not pickles_like(frame, pl.DataFrame):
        return NotImplemented
    with unrefused(0):
        if not frame.width or _is_one_of_many(frame, frame.dtypes, regions):
            return wrapped(frame, "_df", _serialized(frame))
        constants = _constant_columns(frame)
        top = frame.head(1) if constants else frame
        columns = [_column((top if name in constants else frame).get_column(name), regions) for name in frame.columns]
        return wrapped(frame, "_df", (joined, columns, constants, frame.height))


def wrapped(value: Any, field: str, content: Recipe) -> tuple[Any, ...]:
    """It keeps its class and the user's attributes. A namespace, which its class has too, is made anew."""
    attributes = {name: each for name, each in vars(value).items() if name != field and name not in value._accessors}
    made = copyreg.__newobj__, (type(value),)  # type: ignore[attr-defined]
    return (*made, (field, content, attributes), None, None, finish)


def _is_one_of_many(value: Any, dtypes: list[Any], regions: Regions) -> bool:
    """Whether it is tiny, and so many tiny values have come before it that it is simply copied."""
    if len(value) > TINY or value.estimated_size() > TINY * len(dtypes) or pl.Object in dtypes:
        return False
    earlier: set[int] = regions.stand_in("tiny values", set)
    if len(earlier) * len(dtypes) < MAX_TINY:
        earlier.add(id(value))
    return id(value) not in earlier


def _constant_columns(frame: Any) -> list[str]:
    if frame.height < TALL or not hasattr(frame, "_to_metadata"):
        return []
    columns = frame._to_metadata().to_dicts()
    return [each["column_name"] for each in columns if each.get("repr") == "scalar"]


def _column(series: Any, regions: Regions) -> Recipe:
    flags = series.flags
    order = (flags["SORTED_DESC"],) if flags["SORTED_ASC"] or flags["SORTED_DESC"] else ()
    return named, _values(series, regions), series.name, *order


def _values(series: Any, regions: Regions) -> Recipe:
    dtype = series.dtype
    if dtype == pl.Object or not len(series):
        with unrefused(16 * len(series)):
            return from_list, series.to_list(), dtype
    has_names = isinstance(dtype, pl.Enum) or hasattr(dtype, "categories")
    if has_names and hasattr(series.cat, "to"):
        return from_codes, _values(series.to_physical(), regions), _names(dtype, regions)
    if _exports_truly(series) and _has_numpy():
        try:
            with unrefused(2 * series.estimated_size() if _has_dictionary(dtype) else 0):
                return from_buffers, *taken_apart(series, regions), dtype
        except UnknownLayout:
            pass
    with unrefused(COPIES * series.estimated_size()):
        return _serialized(series)


def _serialized(value: Any) -> Recipe:
    """By polars' own code. Older versions give a frame's state as its columns."""
    state = value.__getstate__()
    kind = pl.Series if isinstance(value, pl.Series) else pl.DataFrame
    return deserialized, kind, bytearray(state) if isinstance(state, bytes) else state


def _exports_truly(series: Any) -> bool:
    """Older versions cannot read back their own exports of structs, wide numbers, and arrays that have nulls."""
    if _VERSION >= (1, 44):
        return True
    dtype = series.dtype
    if dtype.is_nested() and _has_dictionary(dtype):
        return False
    if isinstance(dtype, pl.Array) and not series.null_count():
        dtype = dtype.inner
    while isinstance(dtype, pl.List):
        dtype = dtype.inner
    return hasattr(series, "__arrow_c_stream__") and not (
        dtype.is_nested() or dtype.is_decimal() or "128" in str(dtype)
    )


@lru_cache(maxsize=None)
def _has_numpy() -> bool:
    return find_spec("numpy") is not None


def _has_dictionary(dtype: Any) -> bool:
    """Whether an export has to copy it, to number its categories as Arrow does."""
    inner = [each.dtype for each in dtype.fields] if isinstance(dtype, pl.Struct) else [getattr(dtype, "inner", None)]
    return isinstance(dtype, (pl.Categorical, pl.Enum)) or any(
        _has_dictionary(each) for each in inner if each is not None
    )


def _names(dtype: Any, regions: Regions) -> Any:
    """What a column's codes stand for. All the columns of one `Categories` draw on one growing list."""
    if isinstance(dtype, pl.Enum):
        return dtype, None, True
    return regions.stand_in(dtype.categories, lambda: Call(registered, dtype.categories.to_series(), dtype))


def registered(names: Any, dtype: Any) -> tuple[Any, Any, bool]:
    """The type, a value for each old code, and whether those have the same codes in this process."""
    values = names.cast(dtype)
    codes = values.to_physical()
    return dtype, values, bool((codes == pl.int_range(len(codes), eager=True)).all())


def _made(recipe: Recipe) -> Any:
    return recipe[0](*recipe[1:])


def from_codes(codes: Recipe, names: tuple[Any, Any, bool]) -> Any:
    dtype, values, has_same_codes = names
    return _made(codes).cat.to(dtype) if has_same_codes else values.gather(_made(codes))


def from_list(items: list[Any], dtype: Any) -> Any:
    return pl.Series(values=items, dtype=dtype)


def from_buffers(schema: Any, chunks: list[Any], dtype: Any) -> Any:
    series = put_together(schema, chunks)
    return series if series.dtype == dtype else series.cast(dtype)


def deserialized(kind: Any, state: Any) -> Any:
    made, is_bytes = kind.__new__(kind), isinstance(state, bytearray)
    with unrefused(3 * len(state) if len(state) > LARGE else 0):
        made.__setstate__(bytes(state) if is_bytes else state)
    if is_bytes:
        free(state)
    return made


def named(values: Recipe, name: str, *is_descending: bool) -> Any:
    series = _made(values).alias(name)
    return series.set_sorted(descending=is_descending[0]) if is_descending else series


def joined(recipes: list[Recipe], constants: list[str], height: int) -> Any:
    columns = list(map(_made, recipes))
    if not constants:
        return pl.DataFrame({each.name: each for each in columns})
    full = {each.name: each for each in columns if each.name not in constants}
    frame = pl.DataFrame(full or {constants[0]: pl.Series(dtype=pl.Null).clear(height)})
    frame = frame.with_columns(pl.lit(each).first().alias(each.name) for each in columns if each.name not in full)
    return frame.select(pl.nth([frame.get_column_index(each.name) for each in columns]))


def finish(target: Any, state: tuple[str, Recipe, dict[str, Any]]) -> None:
    field, content, attributes = state
    vars(target).update(attributes, **{field: getattr(_made(content), field)})
