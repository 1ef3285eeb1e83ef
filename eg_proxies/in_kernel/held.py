"""The shared objects that a kernel keeps for the parts of a save that it could not load yet."""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any


def held_objects(shell: Any) -> dict[str, dict[int, Any]]:
    """For each save that was restored only in part, the shared objects that its missing parts need, by number."""
    held: dict[str, dict[int, Any]] = shell.meta.setdefault("eg_proxies_held", {})
    return held


def still_held(shell: Any, save: str) -> dict[int, Any]:
    """Those of one save, with the weak references followed."""
    pairs = (
        (n, each() if type(each) is weakref.ref else each) for n, each in held_objects(shell).get(save, {}).items()
    )
    return {number: value for number, value in pairs if value is not None}


def read_held(shell: Any) -> dict[str, dict[int, str]]:
    hidden = shell.user_ns_hidden
    names = {id(value): name for name, value in list(shell.user_ns.items()) if hidden.get(name) is not value}
    return {
        save: {number: names[id(value)] for number, value in still_held(shell, save).items() if id(value) in names}
        for save in held_objects(shell)
    }


def write_held(shell: Any, saves: dict[str, dict[int, str]]) -> None:
    """Hold weakly what can be, since that save may be gone by now, and `del` must then free the memory."""
    for save, names in saves.items():
        for number, name in names.items():
            if name in shell.user_ns:
                value = shell.user_ns[name]
                with suppress(TypeError):
                    value = weakref.ref(value)
                held_objects(shell).setdefault(save, {})[number] = value
