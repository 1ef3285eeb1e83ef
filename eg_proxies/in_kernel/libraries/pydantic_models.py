"""What pydantic must be told of a model class that has come back."""

from __future__ import annotations

from contextlib import suppress
from importlib import import_module
from typing import Any


def remember_generic(model: type, origin: type, arguments: tuple[Any, ...]) -> None:
    """Have `Page[int]` give the class of the instances that were saved, and not a new one."""
    with suppress(Exception):  # Its cache is private, and the model works without it.
        generics = import_module("pydantic._internal._generics")
        generics.set_cached_generic_type(origin, arguments, model, origin, arguments)
