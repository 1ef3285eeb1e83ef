"""Finds what a wake needs to make the user's own modules as they are: their code, and their variables.

The import makes afresh all that is neither plain data nor changed since, and all that describes the pod. One module's
variables are saved together. If a connection among them is lost, so is the flag that says it is open. Only its
constants, which nothing has assigned since the import, are saved with its code.
"""

from __future__ import annotations

import ast
import dis
import gc
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, Iterator

from eg_proxies.in_kernel.settings import OF_THE_PROCESS, SCALARS, Reading, imports
from eg_proxies.in_kernel.settings.top_level import TopLevel
from eg_proxies.in_kernel.settings.versions import codes_in, from_bytecode, running_version

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COLLECTIONS = (dict, list, set, defaultdict, OrderedDict, Counter, deque, SimpleNamespace)
_EMPTY_AT_FIRST = [each.__name__ for each in _COLLECTIONS]
_GENERATORS = ("random", "numpy.random", "itertools")
_FIXED = re.compile(r"(pathlib|datetime|uuid|decimal|fractions)\.|numpy\.(u?int|float|str)|pandas.*\.Timestamp$")
_ARRAYS = re.compile(r"numpy\.ndarray$|(pandas|polars)\b.*\.(DataFrame|Series)$")

# Where the new import knows better: by a variable's name, by a flag's name, and by a call that computes the value.
_PODS_NAME = re.compile(r"(?i)(^|_)(host(name)?|ip|port|pid|fd|token|credentials?|connected)(_|$)")
_PODS_FLAG = re.compile(r"(?i)(^|_)(open(ed)?|closed|alive|online|active|ok|up|available|has|have|logged)(_|$)")
_PODS_CALL = re.compile(r"(?i)getp?pid|gethost|getfqdn|getsockname|fileno|uname$|connect|login")

CHANGED, MADE, CONSTANT = range(3)  # since the import; by the import; and by one assignment, for good


def read(reading: Reading) -> None:
    origins: dict[str, dict[str, Any]] = {}
    reading.keep("your modules", imports.import_all, origins, is_early=True)
    assigned = _assigned_attributes("\n".join([reading.text, *reading.own_sources.values()]))
    for name in reading.own_sources:
        with reading.apart(f"the variables of module {name}"):
            origins[name], top_level = _origin(reading, name)
            _read_variables(reading, name, origins[name], assigned, top_level.saved)
    reading.keep("the importer of your modules", imports.finish)


def _origin(reading: Reading, name: str) -> tuple[dict[str, Any], TopLevel]:
    module = sys.modules[name]
    file, top_level = Path(module.__file__ or "").absolute(), TopLevel(reading, module, _is_lasting_data)
    source, bytecode = running_version(module)
    is_reloaded = _is_reloaded(reading.shell, name)
    if (code := from_bytecode(bytecode)) and (is_reloaded or top_level.does_work(_used_names(code))):
        bytecode = None  # which could only be run whole
    text = None if bytecode else file.read_bytes() if source is None else source
    with suppress(SyntaxError):
        top_level.read(ast.parse(text or ""), keeps_values=source is not None)
    if not (is_reloaded or source is not None or bytecode):
        reading.lose(f"the old code of module {name}", "its file was edited, and is imported afresh")
    folders = _folders(reading.shell, str(file.parents[name.count(".") + (file.name == "__init__.py")]))
    version = {"source": text, "bytecode": bytecode, "is_reloaded": is_reloaded}
    version["is_renewed"] = source is None and not bytecode
    values = {"constants": {}, "skipped": top_level.skipped, "data": top_level.data}
    return {"file": str(file), "folders": folders, **version, **values}, top_level


def _used_names(code: CodeType) -> Iterator[str]:
    """Those that the top level reads, as opposed to those that it defines."""
    return (step.argval for step in dis.get_instructions(code) if re.match("LOAD_(NAME|ATTR|METHOD)", step.opname))


def _is_reloaded(shell: Any, name: str) -> bool:
    """Whether `%autoreload` would give it the new text before the next cell."""
    reloader: Any = getattr(shell.magics_manager.registry.get("AutoreloadMagics"), "_reloader", None)
    is_on = getattr(reloader, "enabled", False) and name not in reloader.skip_modules
    return bool(is_on and (reloader.check_all or name in reloader.modules))


def _folders(shell: Any, root: str) -> list[str]:
    """Where the notebook may have been when it imported a module from that folder. The likeliest come first."""
    now, first = str(Path.cwd()), str(shell.starting_dir)
    entries = (f"/{Path(each)}" for each in sys.path if type(each) is str and not each.startswith("/"))
    by_entry = [root[: -len(each)] or "/" for each in entries if root.endswith(each)]
    by_itself = [root] if root == first or root not in sys.path else []
    return list(dict.fromkeys([*by_entry, *by_itself, now, first]))


def _assigned_attributes(text: str) -> set[str]:
    return set(re.findall(r"""(?:\.|setattr\([^,]*, *['"])(\w+)(?:['"],|(?:, *[\w.]+)* *[-+*/|]?=(?!=))""", text))


def _read_variables(reading: Reading, name: str, origin: dict[str, Any], assigned: set[str], saved: set[str]) -> None:
    module = sys.modules[name]
    if origin["is_renewed"]:
        reading.renewed.add(name)
        return
    if origin["source"] is not None:
        tree = ast.parse(origin["source"])
        nodes = ast.walk(tree) if b"global " in origin["source"] else ()
        rebound = {each for node in nodes if isinstance(node, ast.Global) for each in node.names}
        found = _by_source(reading, module, tree.body, rebound, ())
    else:
        code: Any = from_bytecode(origin["bytecode"])
        steps = (step for each in codes_in(code) for step in dis.get_instructions(each))
        found = _by_value(reading, module, {step.argval for step in steps if step.opname == "STORE_GLOBAL"}, ())
    changed: dict[tuple[str, ...], Any] = {(each,): vars(module)[each] for each in saved - origin["data"].keys()}
    made: dict[tuple[str, ...], Any] = {(each,): value for each, value in origin["data"].items()}
    for kind, key, value in found:
        if kind == CONSTANT and key[0] not in assigned:
            origin["constants"][key[0]] = value
        elif kind == CHANGED:
            changed[key] = value
        else:
            made[key] = value
    if changed or made:
        reading.keep(f"the variables of module {name}", imports.put_variables, name, changed, made)


def _members(owner: Any) -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(owner).items()):
        if not (name.startswith("__") or (type(value) in (bool, int) and OF_THE_PROCESS.search(name))):
            yield name, value


def _is_ordinary_class(value: Any) -> bool:
    """Other metaclasses rewrite the body."""
    return type(value) is type or type(value).__name__ == "ABCMeta"


def _by_source(
    reading: Reading, owner: Any, body: list[Any], rebound: set[str], path: tuple[str, ...]
) -> Iterator[tuple[int, tuple[str, ...], Any]]:
    """The attributes of a module or a class that its body may not give the same value again."""
    bindings = Counter(_bound_names(body))
    given = dict(pair for node in body for target in _targets(node) for pair in _pairs(target, node.value))
    classes = {node.name: node for node in body if isinstance(node, ast.ClassDef)}
    imported = set(_bound_names(body, only_imports=True))
    for name, value in _members(owner):
        key, expression = (*path, name), given.get(name) if bindings[name] == 1 else None
        if name in classes and isinstance(value, type) and not reading.is_notebooks(value):
            if _is_ordinary_class(value):
                yield from _by_source(reading, value, classes[name].body, set(), key)
        elif reading.is_notebooks(value):
            yield CHANGED, key, value
        elif isinstance(value, (ModuleType, type, FunctionType, BuiltinFunctionType)) and name not in rebound:
            continue
        elif expression is not None:
            if _differs(reading, value, expression, name in rebound):
                yield CHANGED, key, value
            elif _is_computed(expression) and _is_lasting_data(name, value):
                yield CONSTANT if not path and _is_fixed(value) else MADE, key, value
        elif name in rebound or (not bindings[name] and not path and not bindings["*"]):
            yield CHANGED, key, value
        elif not path and type(value) not in SCALARS and (kind := _kept_as(reading, value)) is not None:
            yield kind, key, value
        elif bindings[name] and name not in imported and _is_lasting_data(name, value):
            yield MADE, key, value


def _by_value(
    reading: Reading, owner: Any, rebound: set[str], path: tuple[str, ...]
) -> Iterator[tuple[int, tuple[str, ...], Any]]:
    """The same where only the bytecode is left. Any attribute that could have changed is saved."""
    for name, value in _members(owner):
        key = (*path, name)
        if name in rebound or reading.is_notebooks(value) or _is_stateful(reading, value):
            yield CHANGED, key, value
        elif _is_ordinary_class(value):
            if value.__module__ in reading.own_sources and value.__qualname__ == ".".join(key):
                yield from _by_value(reading, value, set(), key)
        elif _is_lasting_data(name, value) or (type(value) in _COLLECTIONS and not _is_data(value)):
            yield MADE, key, value


def _is_computed(expression: Any) -> bool:
    """Whether it is more than a literal or another module's attribute, and asks nothing about the pod."""
    nodes = list(ast.walk(expression))
    calls = (getattr(node.func, "attr", getattr(node.func, "id", "")) for node in nodes if type(node) is ast.Call)
    has_names = any(type(node) is ast.Name for node in nodes)
    is_alias = type(expression) is ast.Attribute and ast.Call not in map(type, nodes)
    return has_names and not is_alias and not any(map(_PODS_CALL.search, calls))


def _is_lasting_data(name: str, value: Any) -> bool:
    return not (_PODS_NAME.search(name) or (type(value) is bool and _PODS_FLAG.search(name))) and _is_data(value)


def _is_fixed(value: Any) -> bool:
    """Whether it is plain data that cannot change."""
    kind = type(value)
    return all(map(_is_fixed, value)) if kind in (tuple, frozenset) else _is_atom(kind)


def _is_atom(kind: type) -> bool:
    return kind in SCALARS or bool(_FIXED.match(f"{kind.__module__}.{kind.__name__}"))


def _is_data(value: Any) -> bool:
    level = [value]
    seen: set[int] = set()
    while level:
        kinds = {kind for kind in set(map(type, level)) if not _is_atom(kind)}
        holders = kinds & {*_COLLECTIONS, tuple, frozenset}
        if not all(_ARRAYS.match(f"{kind.__module__}.{kind.__name__}") for kind in kinds - holders):
            return False
        new = {id(each): each for each in level if type(each) in holders and id(each) not in seen} if holders else {}
        seen.update(new)
        level = [each for each in gc.get_referents(*new.values()) if type(each) is not type]
    return True


def _is_stateful(reading: Reading, value: Any) -> bool:
    """Whether it is a generator of numbers, or an instance of one of the user's classes."""
    kind = type(value)
    is_generator = f"{kind.__module__}.".startswith(tuple(f"{each}." for each in _GENERATORS))
    is_code = hasattr(kind, "__get__") or hasattr(kind, "__members__") or issubclass(kind, type)
    return (is_generator or kind.__module__ in reading.own_sources) and not is_code


def _differs(reading: Reading, value: Any, expression: Any, is_rebound: bool) -> bool:
    """Whether a value may have changed since that expression made it."""
    if hasattr(type(value), "__get__"):  # a slot or a field has taken its default's place
        return is_rebound
    try:
        first = ast.literal_eval(expression)
    except (ValueError, TypeError):
        maker = getattr(expression, "func", None)
        is_collection = getattr(maker, "id", getattr(maker, "attr", "")) in _EMPTY_AT_FIRST
        return is_rebound or (is_collection and bool(value)) or _is_stateful(reading, value)
    with suppress(Exception):  # as when an array is compared
        return type(value) is not type(first) or bool(value != first)
    return True


def _kept_as(reading: Reading, value: Any) -> int | None:
    """How another module's variable is saved, if this one has come from it by `from other import TABLE`."""
    for setting in reading.settings:
        if setting.kind.endswith(imports.put_variables.__name__):
            for kind, values in zip((CHANGED, MADE), setting.value[1:]):
                if any(value is each for each in values.values()):
                    return kind
    return None


def _targets(node: Any) -> list[Any]:
    return node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []


def _pairs(target: Any, expression: Any) -> Iterator[tuple[str, Any]]:
    """Each name that an assignment binds, with its own part of the expression."""
    if isinstance(target, ast.Name):
        yield target.id, expression
    elif isinstance(target, ast.Tuple) and isinstance(expression, ast.Tuple):
        for pair in zip(target.elts, expression.elts):
            yield from _pairs(*pair)


def _bound_names(nodes: Any, *, only_imports: bool = False) -> Iterator[str]:
    """A name for each time that the statements bind it."""
    for node in nodes:
        if isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif not isinstance(node, (*_DEFINITIONS, ast.Name)):
            yield from _bound_names(ast.iter_child_nodes(node), only_imports=only_imports)
        elif only_imports:
            continue
        elif not isinstance(node, ast.Name):
            yield node.name
        elif isinstance(node.ctx, ast.Store):
            yield node.id
