"""Finds what the notebook has changed in modules and imported classes, by reading the text of its cells.

The text says only where to look: at each attribute or item that it assigns or deletes, and at each collection that it
changes. What is saved is what is there now. So a line that never ran, or was undone, does no harm.

The source of a function is read in the same way, if a cell calls it and it is the user's own or looks like a setter.
`setters.py` has the other ways to save a setter's effect.
"""

from __future__ import annotations

import ast
import gc
import inspect
import re
import sys
import textwrap
from collections import deque
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, Callable

from eg_proxies.in_kernel.module_objects import FOUND_LIVE, live_object, name_of
from eg_proxies.in_kernel.settings import OF_THE_PROCESS, SCALARS, Reading, places
from eg_proxies.in_kernel.settings.syntax import (
    MISSING,
    Place,
    Scope,
    by_own_name,
    called_name,
    imported,
    is_code,
    is_module,
    literal,
    parse,
)

MAX_DEPTH = 4  # of calls that are followed
COLLECTIONS = (dict, list, set, deque)
MAGICS_WITH_CODE = ("time", "timeit", "capture", "prun")
MUTATOR = re.compile(r"(append(left)?|extend|insert|update|setdefault|add|remove|discard|pop(item)?|clear|sort)$")
SETTER = re.compile(
    r"_*((manual_)?seed|set|(un)?register|enable|disable|use|install|configure|listens?)($|_|[A-Z])|_*add_|pickle$"
    r"|init_printing|threadpool_limits|parallel_(config|backend)|stack_size|update$|init_notebook|output_notebook|extension$"
)

# The setters and the objects that another subject reads, or that belong to the pod.
SETTERS_READ_ELSEWHERE = re.compile(
    r"(logging|warnings|_?random|numpy\.random|_?decimal|posix|os|_?signal|resource|_?locale|gc|_?csv|multiprocessing"
    r"|asyncio|pdb|matplotlib_inline|pandas\._config|pandas\.io\.formats|polars\.config|_?duckdb|torch\.random"
    r"|torch\.\w+\.random|torch\.(mps|mtia)|matplotlib\.(pyplot|style|cm))[.:]|(IPython|ipykernel).*:(?!set_hook)"
    r"|matplotlib:|sys:setrecursionlimit|torch:use_deterministic|pyarrow.*register_extension|(?!copyreg:).*:pickle$"
)
OBJECTS_READ_ELSEWHERE = ("os:environ", "sys:path", "warnings:filters", "matplotlib:rcParams", "pandas:options")


class Changes:
    """Its methods return whether a change is saved, or None where they find no change to anything but variables."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.found: dict[Any, tuple[Any, ...]] = {}  # the arguments of `Reading.keep`, in the order of the cells
        self.searched: dict[str, set[int]] = {}  # for `setters.py`
        self._shell = reading.shell
        self._followed: dict[Any, bool] = {}
        self._variables = {id(value) for value in self._shell.user_ns.values()}
        names = (name.partition(":") for name in OBJECTS_READ_ELSEWHERE)
        self._elsewhere = {id(getattr(sys.modules.get(module), name, self)) for module, _, name in names}

    def read(self) -> None:
        new = set(self.reading.new_cells)
        imports: dict[str, Place | None] = {}
        for module, statements in self.reading.skipped:
            with self.reading.apart(f"what module {module.__name__} has set up"):
                self._block(statements, Scope(module, {}, True, False))
        for cell in reversed(dict.fromkeys(reversed(self.reading.cells))):  # each at the last time that it ran
            with self.reading.apart("a cell's changes to modules"):
                for code in self.reading.with_scripts(cell):
                    self._block(parse(code), Scope(None, imports, True, cell in new, has_run=True))
        for label, write, *arguments in self.found.values():
            self.reading.keep(label, write, *arguments)
            if write is places.assign and callable(arguments[-1]):
                _note_replaced(arguments[-1], self._shell.user_ns)

    def keep(self, place: Place, write: Callable[..., None], *arguments: Any, key: object = None) -> bool:
        """It replaces what was kept for that place and key before."""
        identity = id(place.root), place.steps, write is places.call, key
        self.found.pop(identity, None)
        self.found[identity] = (place.label, write, place.root, place.steps, *arguments)
        return True

    def keep_notebooks_members(self, place: Place) -> list[Any]:
        """Keep those members of a library's collection that the notebook has put there, and return them."""
        wraps = self.reading.wraps_notebooks
        if isinstance(place.value, dict):
            pairs = [(key, value) for key, value in list(place.value.items()) if wraps(value) or wraps(key)]
            for key, value in pairs:
                self.keep(place.step("[", key)._replace(label=place.label), places.assign, value)
            return [each for pair in pairs for each in pair]
        if members := [(position, each) for position, each in enumerate(list(place.value)) if wraps(each)]:
            self.keep(place, places.add, members)
        return [each for _, each in members]

    def follow(self, place: Place, scope: Scope, *, is_users: bool) -> bool:
        """Read a function's source. Returns whether it changes something, and all of that is saved."""
        function = getattr(place.value, "__func__", place.value)
        if type(function) is not FunctionType or scope.depth >= MAX_DEPTH:
            return False
        if (function := inspect.unwrap(function)) in self._followed:
            return self._followed[function]
        self._followed[function], outcomes, before = True, [], dict(self.found)
        with suppress(OSError, TypeError, KeyError, IndexError):  # it has no source, or no module
            node = parse(textwrap.dedent(inspect.getsource(function)))[0]
            module = sys.modules[function.__globals__["__name__"]]
            if isinstance(node, ast.FunctionDef):
                inner = Scope(module, {}, is_users, scope.is_new, scope.depth + 1).within(node)
                if node.args.args and place.owner.value is getattr(place.value, "__self__", None):
                    inner.bound[node.args.args[0].arg] = place.owner
                outcomes = self._block(node.body, inner)
        self._followed[function] = is_users or (bool(outcomes) and all(outcomes))
        if not self._followed[function]:  # half of a setting is worse than none
            self.found = before
        return self._followed[function]

    def _block(self, statements: list[Any], scope: Scope) -> list[bool]:
        outcomes: list[bool | None] = []
        for node in statements:
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                self._import(node, scope)
            elif isinstance(node, (ast.Assign, ast.Delete, ast.AugAssign, ast.AnnAssign)):
                targets = node.targets if isinstance(node, (ast.Assign, ast.Delete)) else [node.target]
                for target in (part for each in targets for part in getattr(each, "elts", [each])):
                    outcomes.append(self._target(target, scope, type(node) is ast.Delete))
            if isinstance(call := getattr(node, "value", None), ast.Call):
                outcomes.append(self._call(call, scope, is_for_effect=type(node) is ast.Expr or not scope.is_users))
            for decorator in getattr(node, "decorator_list", ()):
                given = decorator if isinstance(decorator, ast.Call) else ast.Call(decorator, [], [])
                call = ast.Call(given.func, [*given.args, ast.Name(node.name, ast.Load())], given.keywords)
                outcomes.append(self._call(call, scope, is_for_effect=True))
            inner = scope.within(node) if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) else scope
            for part in ("body", "orelse", "handlers", "finalbody", "cases"):
                if children := getattr(node, part, None):
                    outcomes += self._block(children, inner._replace(has_run=False))
        return [each for each in outcomes if each is not None]

    def _import(self, node: Any, scope: Scope) -> None:
        """After `from mpmath import mp`, `mp` stays the library's own, unless a method of it may have changed it."""
        for name, place in imported(node):
            scope.bound[name] = place
            package = place.root.__name__.partition(".")[0]
            is_variable = place.steps and self._shell.user_ns.get(name, self) is place.value
            if is_variable and str(type(place.value).__module__).partition(".")[0] == package:
                is_object = not isinstance(place.value, (type, ModuleType)) and package not in self.reading.own_sources
                if is_object and not re.search(rf"\b{name}(\.\w+)+\(", self.reading.text):
                    FOUND_LIVE[id(place.value)] = f"{place.root.__name__}:{place.steps[0][1]}"

    def _resolve(self, node: Any, scope: Scope) -> Place | None:
        """The place that an expression names, if it is outside the notebook's variables."""
        if isinstance(node, ast.Name):
            return self._root(node.id, scope)
        if isinstance(node, ast.Call):
            return Place.of(self._shell, "get_ipython()") if called_name(node) == "get_ipython" else None
        if isinstance(node, (ast.Attribute, ast.Subscript)) and (base := self._resolve(node.value, scope)):
            if id(base.value) in self._elsewhere or base.value is MISSING:
                return base._replace(steps=())
            if isinstance(node, ast.Attribute):
                return base.step(".", node.attr)
            is_mapping = hasattr(base.value, "items") and not hasattr(base.value, "shape")  # a frame computes its items
            if is_mapping and type(key := literal(node.slice)) in SCALARS:
                return base.step("[", key)
        return None

    def _root(self, name: str, scope: Scope) -> Place | None:
        namespace, bound = self._shell.user_ns if scope.module is None else vars(scope.module), scope.bound.get(name)
        if name in scope.bound and (bound is None or name not in namespace or scope.module is not None):
            return bound
        if scope.module is not None:
            return Place.of(scope.module, scope.module.__name__).step(".", name)
        value = namespace.get(name, MISSING)
        if value is self._shell or is_module(value):
            return Place.of(value, name)
        if bound and bound.value is value:
            is_librarys = callable(value) or id(value) in FOUND_LIVE  # any other is saved as a variable
            return bound._replace(label=name) if is_librarys else None
        is_imported = is_code(value) and by_own_name(value) is value and not self.reading.is_notebooks(value)
        return Place.of(value, name) if is_imported else None

    def _target(self, node: Any, scope: Scope, is_deleted: bool) -> bool | None:
        if isinstance(node, ast.Name) and (scope.is_users or node.id in scope.bound):
            return None
        place = self._resolve(node, scope)
        outcome = self._assigned(place, scope, is_deleted) if place else self._within(node, scope)
        is_unknown = not place and outcome is None and any(type(each) is ast.Attribute for each in ast.walk(node))
        return False if is_unknown and not scope.is_users else outcome

    def _within(self, node: Any, scope: Scope) -> bool | None:
        """Something has changed at or below an item whose key was computed. Save what has that item."""
        while isinstance(node, (ast.Attribute, ast.Subscript)):
            if isinstance(node, ast.Subscript) and (place := self._resolve(node.value, scope)):
                return self._mutated(place, scope)
            node = node.value
        return None

    def _assigned(self, place: Place, scope: Scope, is_deleted: bool = False) -> bool | None:
        value, owner = place.value, place.owner.value
        if id(value) in self._elsewhere:
            return True
        if owner is MISSING or place.root is self._shell.user_module:
            return None
        kind, key = place.steps[-1]
        if kind == "." and isinstance(owner, type) and not hasattr(type(owner), key):
            value = vars(owner).get(key, MISSING)  # which may be a `staticmethod`, and is not inherited
        if value is MISSING:
            return self.keep(place, places.delete) if is_deleted else None
        if owner is sys and self._is_kernels(key, value):
            return None
        if scope.module is not None and OF_THE_PROCESS.search(str(key)):
            return False
        return (scope.is_users or self._is_portable(value)) and self.keep(place, places.assign, value)

    def _mutated(self, place: Place, scope: Scope) -> bool | None:
        value = place.value
        if id(value) in self._elsewhere:
            return True
        if value is MISSING or not place.steps or value is sys.modules or value is self._shell.user_ns:
            return None
        if getattr(place.root, "__name__", "") in self.reading.own_sources:
            while not isinstance(place.owner.value, (type, ModuleType)) and place.steps[1:]:
                place = place.owner
            return self._assigned(place, scope)
        if isinstance(value, COLLECTIONS):
            is_kernels = place.root is self._shell or value is sys.meta_path
            if not is_kernels and self._is_portable(value):
                return self.keep(place, places.refill, dict(value) if isinstance(value, dict) else list(value))
            if self.keep_notebooks_members(place) or is_kernels:
                return True
        if scope.is_users and scope.is_new:
            self.reading.lose(f"the changes to {place.label}", "it holds a library's own objects")
        return False

    def _call(self, node: ast.Call, scope: Scope, *, is_for_effect: bool) -> bool | None:
        name = called_name(node)
        if name in ("run_cell_magic", "run_line_magic") and node.args and literal(node.args[0]) in MAGICS_WITH_CODE:
            if isinstance(code := literal(node.args[-1]), str):
                self._block(parse(self._shell.transform_cell(code)), scope)
            return None
        if name in ("setattr", "delattr") and len(node.args) > 1:
            return self._set_by_name(node, scope, name == "delattr")
        if isinstance(node.func, ast.Attribute) and MUTATOR.match(name):
            if not (owner := self._resolve(node.func.value, scope)):
                return self._within(node.func.value, scope)
            if isinstance(owner.value, COLLECTIONS) or id(owner.value) in self._elsewhere:
                return self._mutated(owner, scope)
        may_set = SETTER.match(name) or name.startswith("set")
        place = self._resolve(node.func, scope) if may_set or self.reading.own_sources else None
        if not place or not callable(function := place.value) or self.reading.is_notebooks(function):
            return None
        module = getattr(function, "__module__", None) or type(getattr(function, "__self__", None)).__module__
        if module in self.reading.own_sources:
            return module in self.reading.renewed or self.follow(place, scope, is_users=True)
        receiver, owner = getattr(function, "__self__", None), place.owner.value
        is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
        if not may_set or (isinstance(owner, type) and receiver is None and not is_static):  # as `Base.update(self)`
            return None
        if name == "seed" and hasattr(owner, "getstate") and receiver is place.owner.value:  # a library's own generator
            return self.keep(place.owner.step(".", "setstate"), places.call, (owner.getstate(),), {})
        if SETTERS_READ_ELSEWHERE.match(f"{module}:{name}"):
            return True
        from eg_proxies.in_kernel.settings.setters import Call

        return Call(self, node, place, module, scope).save(is_for_effect=is_for_effect and bool(SETTER.match(name)))

    def _set_by_name(self, node: ast.Call, scope: Scope, is_deleted: bool) -> bool | None:
        if not (owner := self._resolve(node.args[0], scope)) or owner.value is MISSING:
            return None
        if isinstance(name := literal(node.args[1]), str):
            return self._assigned(owner.step(".", name), scope, is_deleted)
        # The name was computed. It may be among the words of the cells, as in a loop over a dict.
        words = set(re.findall(r"\w+", self.reading.text)) if scope.is_users else set()
        for name, value in list(getattr(owner.value, "__dict__", {}).items()):
            if self.reading.wraps_notebooks(value) or (name in words and name[:2] != "__" and type(value) in SCALARS):
                self.keep(owner.step(".", name), places.assign, value)
        return scope.is_users

    def _is_kernels(self, name: str, value: Any) -> bool:
        """Whether that attribute of `sys` has what the kernel gave it, though a cell may have changed it for a time."""
        if name in ("stdin", "stdout", "stderr"):
            return value is live_object(self._shell, f"sys:{name}")
        maker = getattr(value, "__self__", value)
        is_default = maker is self._shell.displayhook or value is getattr(sys, f"__{name}__", MISSING)
        return is_default or type(maker).__module__.startswith(("IPython", "ipykernel"))

    def _is_portable(self, value: Any, depth: int = 4) -> bool:
        """Whether it is plain, or the notebook's. A copy of anything else may be wrong in another process."""
        kind = type(value)
        if kind in SCALARS or id(value) in self._variables or self.reading.is_notebooks(value):
            return True
        if issubclass(kind, (*COLLECTIONS, tuple, frozenset)):
            members = [*value, *value.values()] if isinstance(value, dict) else list(value)
            return depth > 0 and all(self._is_portable(each, depth - 1) for each in members)
        is_named = is_code(value) and by_own_name(value) is value
        return is_named or kind.__module__ in ("pathlib", "datetime", "re") or hasattr(kind, "__members__")


def read(reading: Reading) -> None:
    Changes(reading).read()


def _note_replaced(patch: Any, namespace: dict[str, Any]) -> None:
    """A patch usually calls the original, which pickle could no longer find by its name."""
    near = [patch]
    for _ in range(3):
        others = (each for each in near if type(each) is not dict or "__name__" not in each)  # which are not globals
        near = [patch, *gc.get_referents(*others)[:1000]]
    for value in (*near, *namespace.values()):
        if is_code(value) and value is not patch and value.__module__ != "__main__" and by_own_name(value) is patch:
            FOUND_LIVE[id(value)] = name_of(value)
