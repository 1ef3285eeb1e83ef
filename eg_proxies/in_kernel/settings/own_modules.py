"""Finds the variables of the user's own modules that are no longer as importing them would leave them.

The rest is made afresh by the import, so that a module's own `HOST = gethostname()` is right in the new pod. One
module's variables are saved together. If a connection among them is lost, so is the flag that says it is open.
"""

from __future__ import annotations

import ast
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Iterator

from eg_proxies.in_kernel.settings import OF_THE_PROCESS, Reading, places

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_EMPTY_AT_FIRST = ("dict", "list", "set", "defaultdict", "OrderedDict", "Counter", "deque", "SimpleNamespace")
_GENERATORS = ("random", "numpy.random", "itertools")


def read(reading: Reading) -> None:
    for name in reading.own_sources:
        with reading.apart(f"the variables of module {name}"):
            _read_module(reading, name)


def _read_module(reading: Reading, name: str) -> None:
    module = sys.modules[name]
    if _was_edited(module):
        if getattr(reloader(reading.shell), "enabled", False):
            return  # the next cell would have reloaded it
        reading.lose(f"the old code of module {name}", "its file was edited, and is imported afresh")
    with suppress(SyntaxError):
        tree = ast.parse(source := reading.own_sources[name])
        nodes = ast.walk(tree) if "global " in source else ()
        rebound = {each for node in nodes if isinstance(node, ast.Global) for each in node.names}
        if values := dict(_changed(reading, module, tree.body, rebound, ())):
            reading.keep(f"the variables of module {name}", places.put_variables, name, values)


def reloader(shell: Any) -> Any:
    """That of `%autoreload`, if it is loaded."""
    return getattr(shell.magics_manager.registry.get("AutoreloadMagics"), "_reloader", None)


def _was_edited(module: Any) -> bool:
    """Whether the file differs from the one that was last compiled, whose time and size begin its bytecode."""
    with suppress(OSError, TypeError, AttributeError), Path(module.__cached__).open("rb") as file:
        header, now = file.read(16), Path(module.__file__).stat()
        stamp = b"".join((int(each) % 2**32).to_bytes(4, "little") for each in (0, now.st_mtime, now.st_size))
        return header[4] == 0 and header[4:] != stamp
    return False


def _changed(
    reading: Reading, owner: Any, body: list[Any], rebound: set[str], path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The attributes of a module or a class that differ from what its body gives them."""
    bindings = Counter(_bound_names(body))
    given = dict(pair for node in body for target in _targets(node) for pair in _pairs(target, node.value))
    classes = {node.name: node for node in body if isinstance(node, ast.ClassDef)}
    for name, value in list(vars(owner).items()):
        if name.startswith("__") or (type(value) in (bool, int) and OF_THE_PROCESS.search(name)):
            continue
        if name in classes and isinstance(value, type) and not reading.is_notebooks(value):
            if type(value) is type or type(value).__name__ == "ABCMeta":  # other metaclasses rewrite the body
                yield from _changed(reading, value, classes[name].body, set(), (*path, name))
        elif reading.is_notebooks(value):
            yield (*path, name), value
        elif isinstance(value, (ModuleType, type, FunctionType, BuiltinFunctionType)) and name not in rebound:
            continue
        elif bindings[name] == 1 and given.get(name) is not None:
            if _differs(reading, value, given[name], name in rebound):
                yield (*path, name), value
        elif name in rebound or (not bindings[name] and not path and not bindings["*"]):
            yield (*path, name), value
        elif not path and type(value) in (dict, list, set) and _is_shared(reading, value):
            yield (name,), value


def _differs(reading: Reading, value: Any, expression: Any, is_rebound: bool) -> bool:
    """Whether a value may have changed since that expression made it."""
    if hasattr(type(value), "__get__"):  # a slot or a field has taken its default's place
        return is_rebound
    try:
        first = ast.literal_eval(expression)
    except (ValueError, TypeError):
        maker = getattr(expression, "func", None)
        is_collection = getattr(maker, "id", getattr(maker, "attr", "")) in _EMPTY_AT_FIRST
        module = type(value).__module__
        is_stateful = module in reading.own_sources or f"{module}.".startswith(tuple(f"{x}." for x in _GENERATORS))
        return (
            is_rebound or (is_collection and bool(value)) or (is_stateful and not hasattr(type(value), "__members__"))
        )
    with suppress(Exception):  # as when an array is compared
        return type(value) is not type(first) or bool(value != first)
    return True


def _is_shared(reading: Reading, value: Any) -> bool:
    """Whether it has come by `from other import TABLE`, and `other` gets a restored one."""
    kept = (each.value[1] for each in reading.settings if each.kind.endswith(places.put_variables.__name__))
    return any(value is each for values in kept for each in values.values())


def _targets(node: Any) -> list[Any]:
    return node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []


def _pairs(target: Any, expression: Any) -> Iterator[tuple[str, Any]]:
    """Each name that an assignment binds, with its own part of the expression."""
    if isinstance(target, ast.Name):
        yield target.id, expression
    elif isinstance(target, ast.Tuple) and isinstance(expression, ast.Tuple):
        for pair in zip(target.elts, expression.elts):
            yield from _pairs(*pair)


def _bound_names(nodes: Any) -> Iterator[str]:
    """A name for each time that the statements bind it."""
    for node in nodes:
        if isinstance(node, _DEFINITIONS):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Store):
                yield node.id
        else:
            yield from _bound_names(ast.iter_child_nodes(node))
