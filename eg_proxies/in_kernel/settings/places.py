"""Puts values back in the attributes and items of modules and imported classes. `changes.py` finds which.

A place is a root, which is saved by its name, and the steps from it. A step is "." or "[", and a name or a key.
"""

from __future__ import annotations

from contextlib import suppress
from operator import getitem
from types import ModuleType
from typing import Any, Sequence, Tuple

from eg_proxies.in_kernel.module_objects import name_of, originals

Steps = Sequence[Tuple[str, Any]]


def follow(root: Any, steps: Steps) -> Any:
    for kind, key in steps:
        root = getattr(root, key) if kind == "." else getitem(root, key)
    return root


def assign(shell: Any, root: Any, steps: Steps, value: Any) -> None:
    owner, (kind, key) = follow(root, steps[:-1]), steps[-1]
    if kind == "[":
        owner[key] = value
        return
    if issubclass(type(owner), (type, ModuleType)) and callable(before := vars(owner).get(key)):
        originals(shell).setdefault(name_of(before), before)
    setattr(owner, key, value)


def delete(shell: Any, root: Any, steps: Steps) -> None:
    owner, (kind, key) = follow(root, steps[:-1]), steps[-1]
    with suppress(AttributeError, KeyError):
        if kind == "[":
            del owner[key]
        else:
            delattr(owner, key)


def refill(shell: Any, root: Any, steps: Steps, contents: Any) -> None:
    """The library's own collection stays, since its code may hold that elsewhere."""
    target = follow(root, steps)
    if isinstance(target, dict):  # one at a time, which a subclass may be watching for
        for key in target.keys() - contents.keys():
            del target[key]
        for key, value in contents.items():
            target[key] = value
    else:
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(contents)


def add(shell: Any, root: Any, steps: Steps, members: list[tuple[int, Any]]) -> None:
    """Add to a list or a set. Each member comes with its position."""
    target = follow(root, steps)
    for position, member in members:
        if isinstance(target, set):
            target.add(member)
        elif not any(each is member for each in target):
            target.insert(position, member)


def call(shell: Any, root: Any, steps: Steps, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
    follow(root, steps)(*arguments, **keywords)
