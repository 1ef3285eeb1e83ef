"""polars' lazy frames and expressions. Only polars can write a plan, and it copies the plan's frames into that."""

from __future__ import annotations

import importlib
import inspect
import io
import marshal
import pickle
import sys
import threading
from contextlib import contextmanager, suppress
from importlib.util import MAGIC_NUMBER
from types import FunctionType, ModuleType
from typing import Any, Iterator

import polars as pl

from eg_proxies.in_kernel.arrays import pickles_like
from eg_proxies.in_kernel.libraries.polars_frames import COPIES, wrapped
from eg_proxies.in_kernel.reasons import LeftOut
from eg_proxies.in_kernel.regions import Call, Regions
from eg_proxies.in_kernel.watchdog import process_memory, unrefused

# polars loads a function only when it runs the plan, and by then no module of ours is left to call.
_FUNCTION = """lambda code, module, closure: __import__('types').FunctionType(
    __import__('marshal').loads(code), vars(module), None, None,
    closure and tuple(map(__import__('types').CellType, closure)))"""


def reduce_plan(plan: Any, regions: Regions) -> Any:
    if not pickles_like(plan, pl.LazyFrame):
        return NotImplemented
    with unrefused(0):
        walker = _walker(plan)
        frames, is_bare = _frames_in(walker, plan) if walker else ([], False)
        size = sum(each.estimated_size() for each in frames)
    if is_bare:
        return wrapped(plan, "_ldf", (pl.DataFrame.lazy, frames[0]))
    try:  # Where its frames cannot be seen, they may be all that the process holds.
        with unrefused(COPIES * (size if walker else process_memory().used)), _functions_with_live_globals():
            data = plan.serialize()
    except MemoryError:
        if walker:
            raise
        data = None
    if data is None:
        raise LeftOut("a polars plan with an error")
    return wrapped(plan, "_ldf", (deserialized, pl.LazyFrame, data, size if walker else len(data), MAGIC_NUMBER))


def reduce_expression(expression: Any, regions: Regions) -> Any:
    if type(expression) is not pl.Expr:
        return NotImplemented
    with unrefused(0):
        size = sum(pl.select(each).estimated_size() for each in _series_in(expression))
    with unrefused(COPIES * size), _functions_with_live_globals():
        return deserialized, (pl.Expr, expression.meta.serialize(), size, MAGIC_NUMBER)


def _series_in(expression: Any) -> Iterator[Any]:
    """Its literals that hold a whole series, as that of `is_in` does."""
    pending = [expression] if "Series" in str(expression) else []
    for each in pending:
        pending += (inputs := each.meta.pop())
        if not inputs and str(each).startswith("Series"):
            yield each


def _walker(plan: Any) -> Any:
    """It shows the plan's steps as they were given. A plan with an error has none."""
    try:
        if hasattr(pl, "QueryOptFlags"):
            return plan._ldf.with_optimizations(pl.QueryOptFlags.none()._pyoptflags).visit()
        toggle = plan._ldf.optimization_toggle  # before polars 1.30
        return toggle(**{name: name == "type_coercion" for name in inspect.signature(toggle).parameters}).visit()
    except Exception:
        return None


def _frames_in(walker: Any, plan: Any) -> tuple[list[Any], bool]:
    """The frames and series in memory that it holds, and whether it only reads one frame."""
    frames, steps, last_expression = [], 0, -1
    pending = [walker.get_node()]
    while pending:
        walker.set_node(pending.pop())
        pending, steps = pending + walker.get_inputs(), steps + 1
        last_expression = max([last_expression, *(each.node for each in walker.get_exprs())])
        try:
            node = walker.view_current_node()
        except Exception:  # polars shows only some kinds of step
            continue
        if type(node).__name__ == "DataFrameScan":
            frames.append(pl.DataFrame._from_pydf(node.df))
    for number in range(last_expression + 1):  # an expression's parts have lower numbers
        with suppress(Exception):
            if type(value := walker.view_expression(number).value).__name__ == "PySeries":
                frames.append(pl.Series._from_pyseries(value))
    return frames, steps == len(frames) == 1 and frames[0].schema == plan.collect_schema()


def deserialized(kind: Any, data: bytes, size: int, magic: bytes) -> Any:
    """`size` is that of the frames in it."""
    if magic != MAGIC_NUMBER and b"__import__('marshal')" in data:
        raise LeftOut("its code is for another version of Python")
    with unrefused(COPIES * size):
        return kind.deserialize(io.BytesIO(data))


class _FunctionPickler(pickle.Pickler):
    """It writes the notebook's functions, and the inner ones that polars wraps them in, for `_FUNCTION` to load."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return importlib.import_module, (value.__name__,)
        if type(value) is not FunctionType:
            return NotImplemented
        module = sys.modules.get(value.__globals__.get("__name__", ""))
        has_name = (
            value.__globals__.get("__name__") != "__main__" and "<" not in value.__code__.co_name + value.__qualname__
        )
        if has_name or module is None or vars(module) is not value.__globals__:
            return NotImplemented
        closure = value.__closure__ and [cell.cell_contents for cell in value.__closure__]
        parts = {name: getattr(value, name) for name in ("__defaults__", "__kwdefaults__", "__dict__")}
        return _Maker(eval, _FUNCTION, {}), (marshal.dumps(value.__code__), module, closure), (None, parts)


class _Maker(Call):
    def __call__(self) -> None:
        """Pickle wants the first item of a reduction to be callable."""


@contextmanager
def _functions_with_live_globals() -> Iterator[None]:
    """polars tries `pickle.dumps` on a function, and then cloudpickle, which gives it a copy of its globals."""

    def dumps(value: Any, *_: Any, **__: Any) -> bytes:
        _FunctionPickler(file := io.BytesIO()).dump(value)
        return file.getvalue()

    def for_polars(*arguments: Any, **options: Any) -> bytes:
        return (dumps if threading.get_ident() == thread else original)(*arguments, **options)

    original, thread = pickle.dumps, threading.get_ident()
    pickle.dumps = for_polars
    try:
        yield
    finally:
        pickle.dumps = original
