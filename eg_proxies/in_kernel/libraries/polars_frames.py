"""polars' series and frames. Its own pickles take four times a value's size, and abort the process without it."""

from __future__ import annotations

import copyreg
from functools import lru_cache
from importlib.util import find_spec
from io import BytesIO
from typing import Any

import polars as pl

from eg_proxies.in_kernel.arrays import pickles_like
from eg_proxies.in_kernel.libraries.polars_arrow import UnknownLayout, put_together, taken_apart
from eg_proxies.in_kernel.regions import Call, Regions
from eg_proxies.in_kernel.watchdog import unrefused

COPIES = 4  # of its data, at the peak of polars' own pickling
TALL = 10_000  # rows, from which it is worth asking which columns are a single value


def reduce_series(series: Any, regions: Regions) -> Any:
    if not pickles_like(series, pl.Series):
        return NotImplemented
    with unrefused(0):
        return wrapped(series, "_s", _column(series, regions))


def reduce_frame(frame: Any, regions: Regions) -> Any:
    """A column that polars holds as one value for all rows stays so. Merely looking at it would fill it in."""
    if not pickles_like(frame, pl.DataFrame):
        return NotImplemented
    with unrefused(0):
        if not frame.width:
            return wrapped(frame, "_df", Call(deserialized, frame.serialize()))
        constants = _constant_columns(frame)
        top = frame.head(1) if constants else frame
        columns = [_column((top if name in constants else frame).get_column(name), regions) for name in frame.columns]
        return wrapped(frame, "_df", Call(joined, columns, constants, frame.height))


def wrapped(value: Any, field: str, content: Call) -> tuple[Any, ...]:
    """It keeps its class and the user's attributes. A namespace, which its class has too, is made anew."""
    attributes = {name: each for name, each in vars(value).items() if name != field and name not in value._accessors}
    made = copyreg.__newobj__, (type(value),)  # type: ignore[attr-defined]
    return (*made, (field, content, attributes), None, None, finish)


def _constant_columns(frame: Any) -> list[str]:
    if frame.height < TALL or not hasattr(frame, "_to_metadata"):
        return []
    columns = frame._to_metadata().to_dicts()
    return [each["column_name"] for each in columns if each.get("repr") == "scalar"]


def _column(series: Any, regions: Regions) -> Call:
    flags = series.flags
    order = (flags["SORTED_DESC"],) if flags["SORTED_ASC"] or flags["SORTED_DESC"] else ()
    return Call(named, _values(series, regions), series.name, *order)


def _values(series: Any, regions: Regions) -> Call:
    dtype = series.dtype
    if dtype == pl.Object or not len(series):
        with unrefused(16 * len(series)):
            return Call(from_list, series.to_list(), dtype)
    has_names = isinstance(dtype, pl.Enum) or hasattr(dtype, "categories")
    if has_names and hasattr(series.cat, "to"):
        return Call(from_codes, _values(series.to_physical(), regions), _names(dtype, regions))
    if hasattr(series, "__arrow_c_stream__") and _has_numpy():
        try:
            with unrefused(2 * series.estimated_size() if _has_dictionary(dtype) else 0):
                return Call(from_buffers, *taken_apart(series, regions), dtype)
        except UnknownLayout:
            pass
    with unrefused(COPIES * series.estimated_size()):
        return Call(deserialized_series, series.to_frame().serialize())


@lru_cache(maxsize=None)
def _has_numpy() -> bool:
    return find_spec("numpy") is not None


def _has_dictionary(dtype: Any) -> bool:
    """Whether an export has to copy it, to number its categories as Arrow does."""
    inner = [each.dtype for each in dtype.fields] if isinstance(dtype, pl.Struct) else [getattr(dtype, "inner", None)]
    return isinstance(dtype, (pl.Categorical, pl.Enum)) or any(
        _has_dictionary(each) for each in inner if each is not None
    )


def _names(dtype: Any, regions: Regions) -> Call:
    """What a column's codes stand for. All the columns of one `Categories` draw on one growing list."""
    if isinstance(dtype, pl.Enum):
        return Call(tuple, (dtype, None, True))
    return regions.stand_in(dtype.categories, lambda: Call(registered, dtype.categories.to_series(), dtype))  # type: ignore[no-any-return]


def registered(names: Any, dtype: Any) -> tuple[Any, Any, bool]:
    """The type, a value for each old code, and whether those have the same codes in this process."""
    values = names.cast(dtype)
    codes = values.to_physical()
    return dtype, values, bool((codes == pl.int_range(len(codes), eager=True)).all())


def from_codes(codes: Any, names: tuple[Any, Any, bool]) -> Any:
    dtype, values, has_same_codes = names
    return codes.cat.to(dtype) if has_same_codes else values.gather(codes)


def from_list(items: list[Any], dtype: Any) -> Any:
    return pl.Series(values=items, dtype=dtype)


def from_buffers(schema: Any, chunks: list[Any], dtype: Any) -> Any:
    series = put_together(schema, chunks)
    return series if series.dtype == dtype else series.cast(dtype)


def deserialized(data: bytes) -> Any:
    with unrefused(2 * len(data)):
        return pl.DataFrame.deserialize(BytesIO(data))


def deserialized_series(data: bytes) -> Any:
    return deserialized(data).to_series()


def named(series: Any, name: str, *is_descending: bool) -> Any:
    series = series.alias(name)
    return series.set_sorted(descending=is_descending[0]) if is_descending else series


def joined(columns: list[Any], constants: list[str], height: int) -> Any:
    if not constants:
        return pl.DataFrame({each.name: each for each in columns})
    full = {each.name: each for each in columns if each.name not in constants}
    frame = pl.DataFrame(full or {constants[0]: pl.Series(dtype=pl.Null).clear(height)})
    frame = frame.with_columns(pl.lit(each).first().alias(each.name) for each in columns if each.name not in full)
    return frame.select(pl.nth([frame.get_column_index(each.name) for each in columns]))


def finish(target: Any, state: tuple[str, Any, dict[str, Any]]) -> None:
    field, content, attributes = state
    vars(target).update(attributes, **{field: getattr(content, field)})
