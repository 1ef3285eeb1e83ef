"""Which of the notebook's variables the code of a class may read while an instance is loaded."""

from __future__ import annotations

from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, Iterator

_REBUILDERS = ("__setstate__", "__reduce__", "__reduce_ex__")
_HOOKS = (*_REBUILDERS, "__new__", "__hash__", "__setattr__", "__setitem__", "append", "extend", "__init_subclass__")
_ANY_NAME = frozenset({"globals", "eval", "exec", "__main__", "user_ns"})  # code with one of these may read any


@lru_cache(maxsize=None)
def has_loading_code(kind: type) -> bool:
    """Whether pickle may call code that the notebook has written for it."""
    return any(vars(base).get(name) for base in _own_classes(kind) for name in _HOOKS)


def rebuilds_itself(kind: type) -> bool:
    """Whether the notebook has written how its instances are pickled."""
    hooks = (vars(base).get(name) for base in _own_classes(kind) for name in _REBUILDERS)
    return any(getattr(hook, "__module__", "") == "__main__" for hook in hooks)


def names_read_by(kind: type, namespace: dict[str, Any]) -> list[str] | None:
    """Every name that its methods mention, or that the notebook's code which they mention does. None is any name."""
    names: dict[str, None] = {}
    pending, seen = [kind], set()
    while pending:
        if id(value := pending.pop()) not in seen:
            seen.add(id(value))
            for name in _mentions(value, pending):
                names[name] = None
                pending += [namespace[name]] if name in namespace else []
    return list(names) if _ANY_NAME.isdisjoint(names) else None


def _own_classes(kind: type) -> Iterator[type]:
    return (base for base in kind.__mro__ if vars(base).get("__module__") == "__main__")


def _mentions(value: Any, more: list[Any]) -> list[str]:
    """The names in a piece of code. For anything else, it adds to `more` what may hold code."""
    kind = type(value)
    if kind is CodeType:
        more += (each for each in value.co_consts if type(each) is CodeType)
        return list(value.co_names)
    if kind is FunctionType:
        more += [value.__code__] if value.__globals__.get("__name__") == "__main__" else []
        more += vars(value).values()  # which has what a decorator has wrapped
    elif issubclass(kind, type):
        more += (each for base in _own_classes(value) for each in vars(base).values())
    elif kind in (classmethod, staticmethod, property):
        more += (getattr(value, name, None) for name in ("__func__", "fget", "fset"))
    else:
        more.append(kind)
    return []
