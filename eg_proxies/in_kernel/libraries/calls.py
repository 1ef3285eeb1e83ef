"""What Python keeps about calls: the results in a cache, a generator's arguments, and context variables."""

from __future__ import annotations

import contextvars
import functools
import gc
import inspect
import sys
from collections import deque
from contextlib import suppress
from itertools import repeat, starmap
from types import CellType, FunctionType
from typing import TYPE_CHECKING, Any

from eg_proxies.in_kernel import rebuild
from eg_proxies.in_kernel.reasons import LeftOut

if TYPE_CHECKING:
    from eg_proxies.in_kernel.instances import Saving

MAX_COUNTED = 10**6  # hits or misses of a cache, each of which takes a call to count again


def reduce_cached(cache: Any, saving: Saving) -> Any:
    with suppress(Exception):
        if (
            cache.__module__ != "__main__"
            and rebuild.member(sys.modules[cache.__module__], cache.__qualname__) is cache
        ):
            return NotImplemented
    hits, misses, most, _ = cache.cache_info()
    options = cache.cache_parameters() if hasattr(cache, "cache_parameters") else {"maxsize": most}
    entries = _entries(cache, options.get("typed", False)) if "typed" in options or not _is_typed(cache) else []
    if entries and not saving.can_save(entries, cache, id(cache)):
        saving.lacks("its cached results")
        entries = []
    attributes = {name: value for name, value in vars(cache).items() if name != "cache_parameters"}
    return empty_cache, (options,), (attributes, entries, hits, misses), None, None, fill_cache


def _stored(cache: Any) -> list[tuple[Any, Any]]:
    """Each key with its result, from the oldest. A bounded cache lists them so for the garbage collector."""
    held = gc.get_referents(cache)
    by_key = [each for each in held if type(each) is dict and each is not vars(cache)][-1]
    if cache.cache_info().maxsize is None:
        return list(by_key.items())
    keys, rest = set(map(id, by_key)), iter(held)
    return [(each, next(rest)) for each in rest if id(each) in keys]


def _is_typed(cache: Any) -> bool:
    """Python 3.8 does not say, but such keys end with a type."""
    return any(type(key) is tuple and key and isinstance(key[-1], type) for key, _ in _stored(cache))


def _entries(cache: Any, is_typed: bool) -> list[tuple[tuple[Any, ...], tuple[Any, ...], Any]]:
    """Each call's arguments, its keywords in turn with their values, and its result.

    A key has the arguments, then a mark and the keywords if there are any, and then the type of each value if asked.
    """
    sample: Any = functools.lru_cache(None)(dict)
    sample(keyword=None)
    mark = _stored(sample)[0][0][0]
    entries = []
    for key, result in _stored(cache):
        key = key if type(key) is tuple else (key,)
        at = next((at for at, each in enumerate(key) if each is mark), None)
        if at is None:
            entries.append((key[: len(key) // 2] if is_typed else key, (), result))
        else:
            end = at + 1 + (len(key) - 2 * at - 1) // 3 * 2 if is_typed else len(key)
            entries.append((key[:at], key[at + 1 : end], result))
    return entries


def empty_cache(options: dict[str, Any]) -> Any:
    """It calls a `partial`, which can be pointed at another function later."""
    return functools.lru_cache(**options)(functools.partial(int))


def fill_cache(cache: Any, state: tuple[dict[str, Any], list[Any], int, int]) -> None:
    """Make each call again, to a function that only hands over the saved result."""
    attributes, entries, hits, misses = state
    called, result = cache.__wrapped__, None
    called.__setstate__((lambda *_, **__: result, (), None, None))
    if len(entries) == cache.cache_info().maxsize:  # The entries push these out again.
        deque(map(cache, starmap(object, repeat((), min(misses - len(entries), MAX_COUNTED)))), 0)
    for arguments, keywords, result in entries:  # noqa: B007
        call = functools.partial(cache, *arguments, **dict(zip(keywords[::2], keywords[1::2])))
        with suppress(Exception):  # An argument that is still loading may have no hash, and is computed again.
            call()
    with suppress(Exception):
        deque(starmap(call, repeat((), min(hits, MAX_COUNTED))) if entries else (), 0)
    called.__setstate__((attributes["__wrapped__"], (), None, None))
    rebuild.update_dict(cache, attributes)


def reduce_generator(generator: Any, saving: Saving) -> Any:
    """Python gives no way to put a frame back in the middle of its code. One that has not begun is only a call."""
    if (state := inspect.getgeneratorstate(generator)) == inspect.GEN_CLOSED:
        return ended_generator, (generator.__name__, generator.__qualname__)
    if state != inspect.GEN_CREATED:
        raise LeftOut("a generator that has begun")
    code, frame = generator.gi_code, generator.gi_frame
    held = gc.get_referents(generator if sys.version_info >= (3, 11) else frame)
    if sys.version_info >= (3, 11):
        closure = next(each for each in held if type(each) is FunctionType and each.__code__ is code).__closure__
    else:
        closure = tuple(each for each in held if type(each) is CellType)[len(code.co_cellvars) :] or None
    values = iter([frame.f_locals[name] for name in code.co_varnames if name in frame.f_locals])
    arguments = [next(values) for _ in range(code.co_argcount)]
    keywords = {name: next(values) for name in code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]}
    arguments += next(values) if code.co_flags & inspect.CO_VARARGS else ()
    keywords.update(next(values) if code.co_flags & inspect.CO_VARKEYWORDS else {})
    function = FunctionType(code, frame.f_globals, None, None, closure)
    return fresh_generator, (function, arguments, keywords, generator.__qualname__)


def fresh_generator(function: Any, arguments: list[Any], keywords: dict[str, Any], name: str) -> Any:
    function.__qualname__ = name
    return function(*arguments, **keywords)


def ended_generator(name: str, full_name: str) -> Any:
    made: Any = (each for each in "")
    made.__name__, made.__qualname__ = name, full_name
    made.close()
    return made


def reduce_context_variable(variable: Any, saving: Saving) -> Any:
    default = {}
    with suppress(LookupError):
        default["default"] = contextvars.Context().run(variable.get)
    value = [variable.get()] if variable in contextvars.copy_context() else None
    return context_variable, (variable.name, default), value, None, None, set_context_variable


def context_variable(name: str, default: dict[str, Any]) -> Any:
    return contextvars.ContextVar(name, **default)


def set_context_variable(variable: Any, value: list[Any]) -> None:
    variable.set(*value)
