"""Weak references. Each is saved with its target, which lives on after the wake only if something else holds it."""

from __future__ import annotations

import gc
import weakref
from contextlib import suppress
from typing import Any

from eg_proxies.in_kernel import rebuild
from eg_proxies.in_kernel.instances import Saving, attributes_of, reduce_bare
from eg_proxies.in_kernel.reasons import LeftOut


def reduce_reference(reference: Any, saving: Saving) -> Any:
    kind = type(reference)
    if isinstance(reference, weakref.WeakMethod):
        method = reference()
        return (weakref.WeakMethod, (method,)) if method else (dead, (weakref.ref,))
    if (target := weakref.ref.__call__(reference)) is None:
        return dead, (weakref.ref,)
    if kind is weakref.ref:
        return kind, (target, reference.__callback__)
    state = reduce_bare(reference, native=object)[2:]
    return rebuild.bare, (kind, weakref.ref, (target, reference.__callback__)), *state


def reduce_proxy(proxy: Any, saving: Saving) -> Any:
    with suppress(ReferenceError):
        target = proxy.mro()[0] if isinstance(proxy, type) else proxy.__repr__.__self__
        return weakref.proxy, (target, *gc.get_referents(proxy))
    return dead, (weakref.proxy,)


def dead(make: Any) -> Any:
    return make(set())


def reduce_container(container: Any, saving: Saving) -> Any:
    base: Any = next(each for each in type(container).__mro__ if each.__module__ in ("weakref", "_weakrefset"))
    fresh = vars(base())
    attributes = {name: value for name, value in attributes_of(container).items() if name not in fresh}
    items = list(base.__iter__(container) if base is weakref.WeakSet else base.items(container))
    return empty_container, (type(container), base), (base, items, attributes), None, None, fill_container


def empty_container(kind: type, base: Any) -> Any:
    made: Any = object.__new__(kind)
    base.__init__(made)
    return made


def fill_container(container: Any, state: tuple[Any, list[Any], dict[str, Any]]) -> None:
    rebuild.update_dict(container, state[2])
    state[0].update(container, state[1])


def reduce_finalizer(finalizer: Any, saving: Saving) -> Any:
    if not (call := finalizer.peek()):
        return object.__new__, (type(finalizer),)
    if any(type(each) is int for each in call[2]):  # In the next pod that number would be another's file or memory.
        raise LeftOut("a finalizer of a handle")
    return object.__new__, (type(finalizer),), (*call, finalizer.atexit), None, None, arm_finalizer


def arm_finalizer(finalizer: Any, state: tuple[Any, Any, tuple[Any, ...], dict[str, Any], bool]) -> None:
    weakref.finalize.__init__(finalizer, state[0], state[1], *state[2], **state[3])
    finalizer.atexit = state[4]
