"""Small types of Python and its library, which pickle refuses or brings back changed."""

from __future__ import annotations

import functools
import gc
import sys
from ast import literal_eval
from contextlib import suppress
from itertools import islice
from types import FunctionType, ModuleType, SimpleNamespace, TracebackType
from typing import TYPE_CHECKING, Any, Iterator

from eg_proxies.in_kernel import rebuild
from eg_proxies.in_kernel.reasons import LeftOut

if TYPE_CHECKING:
    from eg_proxies.in_kernel.instances import Saving


def held_by(value: Any) -> list[Any]:
    """What a compiled object refers to, without its class, which only some versions of Python list."""
    return [each for each in gc.get_referents(value) if each is not type(value)]


def reduce_dict_view(view: Any, saving: Saving) -> Any:
    name = type(view).__name__.partition("_")[2]
    return getattr(dict, name) if name else type(view), tuple(held_by(view))


def reduce_ordered_view(view: Any, saving: Saving) -> Any:
    return getattr(sys.modules["collections"].OrderedDict, type(view).__name__.partition("_")[2]), tuple(held_by(view))


def reduce_method(method: Any, saving: Saving) -> Any:
    """After `from random import randint`, the method must still draw from the module's own generator."""
    module, name = sys.modules.get(type(method.__self__).__module__), getattr(method, "__name__", "")
    is_modules = module and module.__name__ != "__main__" and vars(module).get(name) is method
    return (getattr, (module, name)) if is_modules and not isinstance(method.__self__, ModuleType) else NotImplemented


def reduce_method_wrapper(method: Any, saving: Saving) -> Any:
    """cloudpickle fails on a subclass, and drops the attributes that a decorator has set."""
    base = classmethod if isinstance(method, classmethod) else staticmethod
    return initialized, (type(method), base, method.__func__), vars(method), None, None, rebuild.update_dict


def reduce_any_property(value: Any, saving: Saving) -> Any:
    if type(value) is property:
        return NotImplemented
    made = type(value), property, value.fget, value.fset, value.fdel
    return initialized, made, getattr(value, "__dict__", None), None, None, rebuild.update_dict


def initialized(kind: type, base: Any, *arguments: Any) -> Any:
    made = base.__new__(kind)
    base.__init__(made, *arguments)
    return made


def reduce_cached_property(value: Any, saving: Saving) -> Any:
    """Its other attributes differ between versions of Python."""
    return initialized, (type(value), functools.cached_property, value.func), {"attrname": value.attrname}


def reduce_traceback(first: Any, saving: Saving) -> Any:
    """Only where each call was. Its variables would bring along all that the failed code had used."""
    places = []
    while first:
        places.append((first.tb_frame.f_code.co_filename, first.tb_frame.f_code.co_name, first.tb_lineno or 0))
        first = first.tb_next
    return traceback, (places,)


def traceback(places: list[tuple[str, str, int]]) -> TracebackType | None:
    """A generator that has not begun has a frame that refers to no other."""

    def waiting() -> Iterator[None]:
        yield

    made = None
    for file, name, line in reversed(places):
        code = waiting.__code__.replace(co_filename=file, co_name=name, co_firstlineno=line)
        made = TracebackType(made, FunctionType(code, {})().gi_frame, -1, line)
    return made


def reduce_parent(parent: Any, saving: Saving) -> Any:
    return super, (parent.__thisclass__, parent.__self__)


def reduce_key(key: Any, saving: Saving) -> Any:
    held = held_by(
        key
    )  # Its function, and the item that it stands for if it has been called. Python 3.8 shows neither.
    return (functools.cmp_to_key, (*held,)) if len(held) == 1 else NotImplemented


def reduce_match(found: Any, saving: Saving) -> Any:
    arguments = found.re, found.string, found.pos, found.endpos, found.regs
    match(*arguments)
    return match, arguments


def match(pattern: Any, text: Any, first: int, last: int, spans: tuple[tuple[int, int], ...]) -> Any:
    """Find it again. One of `finditer`'s later matches is looked for where it begins, to pass over those before it."""

    def candidates() -> Iterator[Any]:
        yield pattern.search(text, first, last)
        yield from islice(pattern.finditer(text, spans[0][0], last), 2)  # the first may be empty
        yield pattern.fullmatch(text, first, last)

    for each in candidates():
        if each and each.regs == spans:
            return each
    raise LeftOut("a match in a text that has changed")


def reduce_struct(layout: Any, saving: Saving) -> Any:
    return type(layout), (layout.format,)


def reduce_count(counter: Any, saving: Saving) -> Any:
    """From Python 3.14, pickle refuses it."""
    with suppress(ValueError):
        return type(counter), literal_eval(f"{repr(counter).partition('(')[2][:-1]},")
    return NotImplemented


def reduce_json_scanner(scanner: Any, saving: Saving) -> Any:
    names = "strict", "object_hook", "object_pairs_hook", "parse_float", "parse_int", "parse_constant"
    return sys.modules["json.scanner"].make_scanner, (SimpleNamespace(**{x: getattr(scanner, x) for x in names}),)


def reduce_stateless(value: Any, saving: Saving) -> Any:
    return type(value), ()


def reduce_ufunc(ufunc: Any, saving: Saving) -> Any:
    """Pickle would look for one that `np.frompyfunc` has made by its name."""
    if not ufunc.__name__.endswith(" (vectorized)"):
        return NotImplemented
    function, *identity = held_by(ufunc)[:1] + ([] if ufunc.identity is None else [ufunc.identity])
    make = functools.partial(sys.modules["numpy"].frompyfunc, **dict(zip(["identity"], identity)))
    return make, (function, ufunc.nin, ufunc.nout)
