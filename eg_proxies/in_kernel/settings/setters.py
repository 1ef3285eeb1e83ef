"""Saves the effect of a call such as `set_num_threads(4)` or `register_accessor(...)`, or else names it.

These are tried in turn:

- A few setters, which do nothing but set, are called again if their arguments are written out.
- A getter of the matching name says what to call the setter with.
- A library's registries are searched for the notebook's function or class that was registered.
- The setter's source shows where it stores its arguments.
"""

from __future__ import annotations

import ast
import inspect
import re
import sys
from contextlib import suppress
from types import FunctionType
from typing import Any, Iterator

from eg_proxies.in_kernel.settings import SCALARS, places
from eg_proxies.in_kernel.settings.changes import COLLECTIONS, Changes
from eg_proxies.in_kernel.settings.syntax import MISSING, Place, Scope, called_name, is_module, literal

# Another may reach a server, as `mlflow.set_tag` does, or start a generator over.
REPEATABLE = re.compile(
    r"(init_printing|threadpool_limits|parallel_(config|backend)|set_detect_anomaly|set_flush_denormal|add_type"
    r"|stack_size|(en|dis)able_string_cache)$"
)
# The modules of values that a function may be called on, and that are saved with what it has done to them.
CHANGED_IN_PLACE = ("torch.nn", "numpy", "pandas", "matplotlib", "sqlalchemy.engine")


class Call:
    def __init__(self, changes: Changes, node: ast.Call, setter: Place, module: str, scope: Scope) -> None:
        self._changes = changes
        self._reading = changes.reading
        self._node, self._name = node, called_name(node)
        self._setter, self._module = setter, module
        self._scope = scope
        names = (getattr(each, "id", "") for each in node.args)
        self._given = [self._reading.shell.user_ns.get(name) for name in names] if scope.module is None else []

    def save(self, *, is_for_effect: bool) -> bool | None:
        """Returns whether it is saved, or None if it may be no setter at all."""
        if self._repeated() or self._from_getter():
            return True
        if not is_for_effect or self._acts_on_variable():
            return None
        is_followed = self._changes.follow(self._setter, self._scope, is_users=False)
        if self._registered() or is_followed:
            return True
        if self._scope.is_users and self._scope.is_new:
            self._reading.lose(f"the effect of {self._setter.label}()", "it cannot be read back: call it in on_wake()")
        return False

    def _keep(self, *arguments: Any, keywords: dict[Any, Any] | None = None, key: object = None) -> bool:
        return self._changes.keep(self._setter, places.call, arguments, keywords or {}, key=key)

    def _repeated(self) -> bool:
        if not (REPEATABLE.match(self._name) and self._scope.has_run):
            return False
        arguments = [literal(each) for each in self._node.args]
        keywords = {each.arg: literal(each.value) for each in self._node.keywords}
        is_known = None not in keywords and all(each is not MISSING for each in (*arguments, *keywords.values()))
        return is_known and self._keep(*arguments, keywords=keywords, key=ast.dump(self._node))

    def _from_getter(self) -> bool:
        if not (match := re.match(r"(set|enable|disable)(_?)(.*)", self._name)):
            return False
        (verb, gap, topic), owner = match.groups(), self._setter.owner
        names = [f"get{gap}{topic}", f"is_{topic}", f"is_{topic}_enabled", f"{topic}_enabled"]
        names = names if topic else ["get" if verb == "set" else "is_enabled"]
        getters = [owner.step(".", each).value for each in names]
        if verb == "set" and "seed" not in topic and _takes_nothing(plain := owner.step(".", topic).value):
            getters.append(plain)
        with suppress(Exception):  # there is none, or it takes other arguments
            getter = next(filter(callable, getters))
            if verb == "set" or self._node.args:
                return self._set_to(getter)
            wanted = owner.step(".", f"{'enable' if getter() else 'disable'}{gap}{topic}")
            return callable(wanted.value) and self._changes.keep(wanted, places.call, (), {})
        return False

    def _set_to(self, getter: Any) -> bool:
        """The shape of the notebook's own call says how the getter's value is handed to the setter."""
        arguments, names = self._node.args, [each.arg for each in self._node.keywords]
        if len(arguments) == 2 and isinstance(key := literal(arguments[0]), str):
            with suppress(TypeError):
                return self._keep(key, getter(key), key=key)
        keys = literal(arguments[0]) if len(arguments) == 1 else dict.fromkeys(names)
        if isinstance(keys, dict) and keys and _needs_key(getter):
            values = {key: getter(key) for key in keys}
            return self._keep(values, key=tuple(keys)) if arguments else self._keep(keywords=values, key=tuple(keys))
        if isinstance(value := getter(), dict):
            if arguments or not value.keys() >= set(names):
                parameters = inspect.signature(self._setter.value).parameters
                takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
                names = [each for each in value if takes_all or each in parameters]
            return bool(names) and self._keep(keywords={each: value[each] for each in names}, key=tuple(names))
        if len(arguments) + len(names) == 1:
            return self._keep(keywords={names[0]: value}) if names else self._keep(value)
        return isinstance(value, tuple) and not names and self._keep(*value)

    def _acts_on_variable(self) -> bool:
        """Whether the call is like `register_parametrization(model, ...)`, whose effect is saved with the model."""
        kinds = type(self._given[0]).__mro__ if self._given else ()
        return any(str(kind.__module__).startswith(CHANGED_IN_PLACE) for kind in kinds)

    def _registered(self) -> bool:
        if not re.search("register|^add_|^pickle$", self._name):
            return False
        owner, is_ours = self._setter.owner.value, self._reading.wraps_notebooks
        if hasattr(owner, "dispatch") and hasattr(owner, "registry"):  # from `functools.singledispatch`
            pairs = [pair for pair in owner.registry.items() if any(map(is_ours, pair))]
            return bool([self._keep(*pair, key=pair[0]) for pair in pairs])
        if self._module == "abc":
            kinds = [each() for each in sys.modules["_abc"]._get_dump(owner)[0] if is_ours(each())]
            return bool([self._keep(kind, key=kind) for kind in kinds])
        package = self._module.partition(".")[0]
        if package not in self._changes.searched:
            kept = [each for place in _members(package) for each in self._keep_if_notebooks(place)]
            self._changes.searched[package] = {id(part) for each in kept for part in self._reading.notebooks_in(each)}
        found = self._changes.searched[package]
        return bool(found) and all(id(each) in found for each in self._given if self._reading.is_notebooks(each))

    def _keep_if_notebooks(self, place: Place) -> list[Any]:
        if isinstance(place.value, COLLECTIONS):
            return self._changes.keep_notebooks_members(place)
        # Any other object is the library's own, though it may refer to something of the notebook's.
        may_be_added = isinstance(place.value, type) or hasattr(type(place.value), "__get__")
        if may_be_added and self._reading.wraps_notebooks(place.value):
            self._changes.keep(place, places.assign, place.value)
            return [place.value]
        return []


def _members(package: str) -> Iterator[Place]:
    """The attributes of a package's modules, and of the classes and objects in those, without their caches."""
    seen = set()
    for name, module in list(sys.modules.items()):
        is_member = name.partition(".")[0] == package and is_module(module)
        owners: list[tuple[Any, Any, str]] = [(module, (), name)] if is_member else []
        for owner, steps, label in owners:
            for key, value in list(vars(owner).items()):
                kind = type(value)
                is_plain = kind is FunctionType and not value.__closure__ and value.__module__ != "__main__"
                if kind in SCALARS or is_plain or id(value) in seen or key[:2] == "__" or "cache" in key.lower():
                    continue
                seen.add(id(value))
                is_class = issubclass(kind, type)
                is_its_own = str((value if is_class else kind).__module__).partition(".")[0] == package
                if is_its_own and not steps and kind.__dictoffset__ and not issubclass(kind, COLLECTIONS):
                    owners.append((value, ((".", key),), key))
                elif not (is_its_own and is_class):
                    yield Place(module, (*steps, (".", key)), f"{label}.{key}", value)


def _needs_key(getter: Any) -> bool:
    with suppress(ValueError, StopIteration):
        first = next(iter(inspect.signature(getter).parameters.values()))
        return first.default is first.empty and first.kind is first.POSITIONAL_OR_KEYWORD
    return False


def _takes_nothing(function: Any) -> bool:
    with suppress(TypeError, ValueError):
        return not isinstance(function, type) and not inspect.signature(function).parameters
    return False
