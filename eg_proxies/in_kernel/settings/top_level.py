"""Finds the statements at the top level of a user's module that a wake must not run again.

They are those that change files or databases, run programs or train a model, and those that only read data. They are
known by the names of what they call, also through the user's own functions. What they have made is saved instead.
"""

from __future__ import annotations

import ast
import re
import sys
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, Callable, Container, Iterable, Iterator

from eg_proxies.in_kernel.reasons import is_closed_file
from eg_proxies.in_kernel.settings import Reading
from eg_proxies.in_kernel.settings.versions import codes_in, inner_function

_WORK = re.compile(
    r"(rm|rmtree|rmdir|remove(dirs)?|unlink|delete|drop|truncate|mkdirs?|makedirs|mk[ds]temp|touch|rename|move|symlink"
    r"|copy(file|tree|2)|chmod|write(lines|rows?|str)?|save(fig|txt|z)?|dump|extract(all)?|unpack|make_archive"
    r"|to_(csv|parquet|pickle|json|excel|sql|feather|hdf|netcdf|zarr)|system|[Pp]open|run|call|check_(call|output)"
    r"|execute(many|script)?|sql|commit|create_(all|table)|insert_(one|many)|post|put|send(mail)?|upload|download"
    r"|urlretrieve|sleep|fit|train|backward|input)(_|$)"
)
_READING = re.compile(r"(open|(safe_)?load(txt)?|read(lines?)?|listdir|r?glob|urlopen|print)(_|$)")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_NEEDED = (*_FUNCTIONS, ast.ClassDef, ast.Import, ast.ImportFrom)
_STATEMENTS = (ast.Expr, ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Delete, ast.With, ast.For, ast.While)


class TopLevel:
    """`skipped` has each statement's position, with the names that it binds. All of `saved` must be saved.

    The import gets a copy of those that are plain data, and has None for the others until the variables are loaded.
    """

    def __init__(self, reading: Reading, module: ModuleType, is_data: Callable[[str, Any], bool]) -> None:
        self.skipped: dict[tuple[int, int], list[str]] = {}
        self.saved: set[str] = set()
        self.data: dict[str, Any] = {}
        self._reading, self._module, self._is_data = reading, module, is_data
        self._absent: set[str] = set()
        self._needed: set[str] = set()  # by the statements that run

    def read(self, tree: ast.Module, *, keeps_values: bool) -> None:
        """A name that a statement which runs may use cannot be absent. The search then begins again."""
        while True:
            self.skipped, self.saved, self.data, self._absent = {}, set(), {}, set()
            self._block(tree.body, keeps_values)
            used = (each for each in _run_by(tree, self.skipped) if isinstance(each, (ast.Name, ast.Attribute)))
            missed = self._absent and self._absent.intersection(self._reached(map(_last_name, used)))
            if missed <= self._needed:
                break
            self._needed |= missed
        statements = (each for each in _run_by(tree) if isinstance(each, ast.stmt) and keeps_values)
        if skipped := [each for each in statements if (each.lineno, each.col_offset) in self.skipped]:
            self._reading.skipped.append((self._module, skipped))

    def does_work(self, names: Iterable[str]) -> bool:
        return any(map(_WORK.match, self._reached(names)))

    def _block(self, statements: list[Any], keeps_values: bool) -> None:
        for node in statements:
            is_whole = isinstance(node, _STATEMENTS) and not any(isinstance(each, _NEEDED) for each in _run_by(node))
            if not (is_whole and self._skip(node, keeps_values)) and not isinstance(node, _FUNCTIONS):
                if not isinstance(node, ast.ClassDef) and "__main__" not in _texts(getattr(node, "test", None)):
                    self._block(getattr(node, "body", []), keeps_values)
                for part in ("orelse", "handlers", "finalbody", "cases"):
                    self._block(getattr(node, part, []), keeps_values)

    def _skip(self, node: Any, keeps_values: bool) -> bool:
        values, calls = vars(self._module), [each.func for each in _run_by(node) if isinstance(each, ast.Call)]
        called = list(map(_last_name, calls))
        stored = [each for each in _run_by(node) if not isinstance(getattr(each, "ctx", ast.Load()), ast.Load)]
        receivers = [getattr(each.value, "func", None) for each in _run_by(node) if isinstance(each, ast.Expr)]
        given = (each for call in _run_by(node) if isinstance(call, ast.Call) for each in call.args)
        hands_on_code = any(_last_name(each) in _functions(self._reading) for each in given if type(each) is ast.Name)
        if hands_on_code and not any(map(_WORK.match, called)):  # as `register(handler)` does
            return False
        bound = _names(node, ast.Store)
        touched = {name for name in map(_root, stored + receivers) if not _is_code(values.get(name))}
        touched = {name for name in touched if name in values and not is_closed_file(values[name])}
        is_on_saved = bool(
            touched & self.saved or self._absent.intersection(self._reached({*called, *_names(node, ast.Load)}))
        )
        if not (is_on_saved or self.does_work(called)):
            is_reading = any(map(_READING.match, called)) and (bool(touched) or called[:1] == ["print"])
            if not (is_reading and all(self._is_data(name, values[name]) for name in touched)):
                return False
        if not keeps_values:
            is_for_effect = isinstance(node, ast.Expr) or (isinstance(node, ast.With) and not touched)
            if is_for_effect and self.does_work(called) and not any(self._is_data("", values[x]) for x in touched):
                self.skipped[node.lineno, node.col_offset] = []
            return (node.lineno, node.col_offset) in self.skipped
        data = {name: values[name] for name in touched if self._is_data("", values[name])}
        others = {name for name in touched - data.keys() if name in self.saved or self._can_save(values[name])}
        rebuilt = (name for name in bound - data.keys() if name in values and not is_closed_file(values[name]))
        is_pods = not all(self._is_data(name, None) for name in bound)  # as `connected` or `token` is
        if is_pods or any(name not in others or self._is_needed(name) for name in rebuilt):
            return False
        self.skipped[node.lineno, node.col_offset] = sorted(bound)
        self.saved |= {*data, *others}
        self.data.update((name, data[name]) for name in bound & data.keys())
        self._absent |= bound - data.keys()
        return True

    def _is_needed(self, name: str) -> bool:
        """Whether a statement that runs, or another module's import, may use it."""
        use = re.compile(rf"\b{name}\b|import \*")
        last = self._module.__name__.rpartition(".")[2]
        others = (text for each, text in self._reading.own_sources.items() if each != self._module.__name__)
        return name in self._needed or any(last in text and use.search(text) for text in others)

    def _can_save(self, value: Any) -> bool:
        from eg_proxies.in_kernel.pickling import ValuePickler
        from eg_proxies.in_kernel.regions import Regions

        class Nowhere:
            write = id

        pickler = ValuePickler(Nowhere(), self._reading.shell.user_ns, lambda _: None, Regions())
        return pickler.can_save(value, self, id(value))

    def _reached(self, names: Iterable[str]) -> Iterator[str]:
        """Those names, and all that the user's own functions of those names mention."""
        pending, seen = list(names), set()
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                codes = _functions(self._reading).get(name, ())
                pending += (each for code in codes for part in codes_in(code) for each in part.co_names)
                yield name


@lru_cache(maxsize=1)
def _functions(reading: Reading) -> dict[str, list[CodeType]]:
    """The code of the functions and methods in the user's modules, by name. A class stands for its `__init__`."""
    found: dict[str, list[CodeType]] = {}
    for module in reading.own_sources:
        members = list(vars(sys.modules[module]).items())
        for name, value in members[:]:
            if issubclass(type(value), type) and value.__module__ == module:
                members += ((name if key == "__init__" else key, each) for key, each in vars(value).items())
        for name, value in members:
            if type(function := inner_function(value)) is FunctionType and function.__module__ in reading.own_sources:
                found.setdefault(name, []).append(function.__code__)
    return found


def _run_by(node: Any, skipped: Container[tuple[int, int]] = ()) -> Iterator[Any]:
    """The node and all within it, but for the bodies of functions and the statements at those positions."""
    yield node
    body: Any = node.body if isinstance(node, _FUNCTIONS) else [node.body] if isinstance(node, ast.Lambda) else []
    for child in ast.iter_child_nodes(node):
        if child not in body and not (isinstance(child, ast.stmt) and (child.lineno, child.col_offset) in skipped):
            yield from _run_by(child, skipped)


def _names(node: Any, context: type) -> set[str]:
    """Without a comprehension's own."""
    nodes = list(_run_by(node))
    local = {id(each) for one in nodes if isinstance(one, ast.comprehension) for each in ast.walk(one.target)}
    return {each.id for each in nodes if type(each) is ast.Name and type(each.ctx) is context and id(each) not in local}


def _texts(node: Any) -> list[Any]:
    return [each.value for each in ast.walk(node) if isinstance(each, ast.Constant)] if node else []


def _last_name(node: Any) -> str:
    return getattr(node, "attr", getattr(node, "id", ""))


def _root(node: Any) -> str:
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", "")


def _is_code(value: Any) -> bool:
    return isinstance(value, (ModuleType, type, FunctionType, type(len)))
