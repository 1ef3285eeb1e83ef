"""Pickles functions, classes and modules: by name if the next kernel can import them, and otherwise as they are."""

from __future__ import annotations

import abc
import ctypes
import gc
import importlib
import marshal
import operator
import sys
import typing
from enum import Enum
from functools import lru_cache, partial
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import (
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any

from eg_proxies.in_kernel import rebuild
from eg_proxies.in_kernel.cloudpickle import _BUILTIN_TYPE_NAMES, _class_reduce, _should_pickle_by_reference
from eg_proxies.in_kernel.instances import Call, Saving, is_compiled, is_imported
from eg_proxies.in_kernel.reasons import MAX_NAME, LeftOut

_FUNCTION_PARTS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__")
_STARS = {getattr(typing, "TypeVarTuple", None): "*", getattr(typing, "ParamSpec", None): "**"}
_FIRST_IN_CLASS = ("__module__", "__doc__", "__slots__", "__orig_bases__")  # which have no effect if set later

# How the next kernel gets a module
BY_IMPORT, FROM_FILE, AS_IT_IS, NOT_AT_ALL = range(4)


@lru_cache(maxsize=None)
def _way_back(package: str) -> int:
    """The notebook may have changed folder since the import, removed the file, or made the module by hand."""
    module: Any = sys.modules.get(package)
    file = vars(module).get("__file__") if type(module) is ModuleType else ""
    if package == "__main__" or not (file is None or str(file).endswith(".py")):
        return BY_IMPORT
    found = next(filter(None, (each.find_spec(package, None) for each in sys.meta_path if _can_find(each))), None)
    members = list(vars(module).values())
    if file is None:  # Compiled code makes such modules too, as it is imported.
        return (
            BY_IMPORT
            if found or any(is_compiled(each) and each.__module__ == package for each in members)
            else AS_IT_IS
        )
    if found and (not found.has_location or found.origin == file or not Path(file).exists()):
        return BY_IMPORT
    return FROM_FILE if Path(file).exists() else NOT_AT_ALL if "__path__" in vars(module) else AS_IT_IS


def _can_find(finder: Any) -> bool:
    """Not by setuptools' hook for `pip` and `distutils`, which changes `sys.modules` when it is asked."""
    return hasattr(finder, "find_spec") and type(finder).__module__ != "_distutils_hack"


def _way_back_for(module: Any) -> int:
    package = str(module).partition(".")[0]
    if (way := _way_back(package)) == NOT_AT_ALL:
        raise LeftOut(f"a part of {package[:MAX_NAME]}, which can no longer be imported")
    return way


def reduce_module(module: ModuleType, saving: Saving) -> Any:
    name = module.__name__
    is_listed = sys.modules.get(name) is module
    way = _way_back_for(name) if is_listed else AS_IT_IS
    if way == FROM_FILE:
        return rebuild.module_from_file, (name, sys.modules[name.partition(".")[0]].__file__)
    has_replaced_itself = not is_listed and name in sys.modules and vars(module).get("__spec__")
    if way == BY_IMPORT or has_replaced_itself:
        return importlib.import_module, (name,)
    members = {key: value for key, value in vars(module).items() if key != "__builtins__"}
    return rebuild.module, (name, is_listed), members, None, None, rebuild.update_dict


def _by_name(value: Any) -> Any:
    """The reduction of a function or a class that its module has. None if it must be saved as it is."""
    if not _should_pickle_by_reference(value) or (way := _way_back_for(value.__module__)) == AS_IT_IS:
        return None
    return NotImplemented if way == BY_IMPORT else (rebuild.member, (sys.modules[value.__module__], value.__qualname__))


def reduce_function(function: FunctionType, saving: Saving) -> Any:
    """cloudpickle would give it a copy of its globals, and closure cells that no other function shares."""
    is_own = function.__globals__ is saving.namespace  # even if it has taken the name and the place of a library's
    if not is_own and (reduced := _by_name(function)) is not None:
        return reduced
    if (scope := saving.namespace if is_own else _scope(function.__globals__, saving.namespace)) is None:
        return saving._dynamic_function_reduce(function)
    parts = {name: getattr(function, name) for name in (*_FUNCTION_PARTS, *_typing_parts(function))}
    return rebuild.function, (function.__code__, scope, _closure(function)), parts, None, None, rebuild.set_attributes


def _scope(names: dict[str, Any], namespace: dict[str, Any]) -> Any:
    """The module or the variable that those globals are. None for others, as of a function that a library has made."""
    holders = [sys.modules.get(names.get("__name__", ""))]
    if getattr(holders[0], "__dict__", None) is not names:
        holders = [each for each in namespace.values() if each is names or _is_module_of(each, names)]
    return holders[0] if holders else None


def _is_module_of(value: Any, names: dict[str, Any]) -> bool:
    return type(value) is ModuleType and vars(value) is names


def _typing_parts(function: Any) -> list[str]:
    """From Python 3.14, annotations are evaluated when they are first read. That may fail, so a save must not do it."""
    others = (function.__globals__, getattr(function, "__builtins__", None), function.__kwdefaults__, vars(function))
    dicts = (each for each in gc.get_referents(function) if type(each) is dict)
    is_unread = getattr(function, "__annotate__", None) and all(any(each is x for x in others) for each in dicts)
    generic = ["__type_params__"] if getattr(function, "__type_params__", ()) else []
    return ["__annotate__" if is_unread else "__annotations__", *generic]


def _closure(function: FunctionType) -> tuple[CellType, ...] | None:
    """Code for annotations in a class holds that class's very dict, parts of which no pickle could hold."""
    code, cells = function.__code__, function.__closure__
    if not cells or "__classdict__" not in code.co_freevars:
        return cells
    at = code.co_freevars.index("__classdict__")
    used = {name: value for name, value in cells[at].cell_contents.items() if name in code.co_names + code.co_freevars}
    return (*cells[:at], CellType(used), *cells[at + 1 :])


def reduce_code(code: CodeType, saving: Saving) -> Any:
    return rebuild.code, (MAGIC_NUMBER, marshal.dumps(code))


def reduce_cell(cell: CellType, saving: Saving) -> Any:
    contents = dict(zip(["cell_contents"], gc.get_referents(cell)))  # none, if it is empty
    return rebuild.cell, (), contents, None, None, rebuild.set_attributes


def reduce_class(kind: Any, saving: Saving) -> Any:
    """A class is made empty, and then gets what it holds. Its methods come first, as its data may need them to load.

    The notebook's own metaclasses and `__init_subclass__` hooks do not run again, since what they did is saved too.
    A library's do, since what they did to that library is not.
    """
    module = sys.modules.get(kind.__module__)
    if kind.__name__ == "TypedDict" and getattr(module, "_TypedDict", None) is kind:  # which annotations refer to
        return getattr, (module, "_TypedDict")
    if kind in (type(None), type(...), type(NotImplemented), *_BUILTIN_TYPE_NAMES):
        return _class_reduce(kind)
    if kind.__bases__ == (ctypes.Array,) and kind._type_ * kind._length_ is kind:
        return operator.mul, (kind._type_, kind._length_)
    if (reduced := _by_name(kind)) is not None:
        return reduced
    if is_compiled(kind):
        return getattr, saving.once(kind, lambda: _other_name(kind))
    if any(str(type(each).__module__).startswith("sqlalchemy.orm") for each in vars(kind).values()):
        raise LeftOut("a mapped class of SQLAlchemy")
    held = {name: value for name, value in vars(kind).items() if not _comes_with_class(kind, name, value)}
    body = {"__qualname__": kind.__qualname__, **{name: held[name] for name in _FIRST_IN_CLASS if name in held}}
    body.update({"__dict__": held.pop("__dict__")} if "__dict__" in held else {})
    meta = next((Call(type, base) for base in kind.__bases__ if type(base) is type(kind) is not type), type(kind))
    makers = (each for each in type(kind).__mro__ if issubclass(each, type) and (is_imported(each)))
    maker = type(kind).__mro__.index(type if issubclass(kind, Enum) else next(makers))
    silent = [base for base in kind.__mro__[1:] if not is_imported(base)]
    made = meta, maker, kind.__name__, kind.__bases__, body, silent
    methods = {name: value for name, value in held.items() if type(value) in (FunctionType, property)}
    state = Call(rebuild.fill_class, kind, maker, methods), maker, held, _registrations(kind), _calls_for(kind)
    return rebuild.empty_class, made, state, None, None, rebuild.finish_class


def _other_name(kind: type) -> tuple[ModuleType, str]:
    """A module that has a compiled class, and its name there, where those are not what the class says."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and module.__name__ != "__main__":
            for name, value in list(vars(module).items()):
                if value is kind:
                    return module, name
    raise LeftOut(f"the class {kind.__name__[:MAX_NAME]}, which cannot be imported")


def _comes_with_class(kind: type, name: str, value: Any) -> bool:
    if type(value) in (GetSetDescriptorType, MemberDescriptorType):
        return value.__objclass__ is kind
    return name in ("_abc_impl", "__slotnames__") or type(value).__name__ == "CField"


def _registrations(kind: type) -> list[tuple[type, type]]:
    """Each abstract class, with one that was registered as its subclass, where this class is one of the two."""

    def registered(base: Any) -> list[type]:
        return list(filter(None, (each() for each in abc._get_dump(base)[0])))  # type: ignore[attr-defined]

    standard = (vars(sys.modules[name]).values() for name in ("_collections_abc", "numbers") if name in sys.modules)
    bases = {each for values in standard for each in values if type(each) is abc.ABCMeta}
    own = [(kind, each) for each in registered(kind)] if "_abc_impl" in vars(kind) else []
    return own + [(base, kind) for base in bases if kind in registered(base)]


def _calls_for(kind: type) -> list[Call]:
    """What gives it its place among its base's subclasses, and among those that a library has made."""
    calls = []
    if not is_imported(base := kind.__bases__[0]):
        calls.append(Call(rebuild.take_place, kind, type.__subclasses__(base).index(kind)))
    if (generic := vars(kind).get("__pydantic_generic_metadata__", {})).get("origin"):
        from eg_proxies.in_kernel.libraries.pydantic_models import remember_generic

        calls.append(Call(remember_generic, kind, generic["origin"], generic["args"]))
    return calls


def reduce_type_parameter(parameter: Any, saving: Saving) -> Any:
    """Pickle saves only its name, which a notebook that is loading lacks, and cloudpickle drops its default."""
    module, kind = sys.modules.get(parameter.__module__), parameter.__class__
    if parameter.__module__ != "__main__" and id(getattr(module, parameter.__name__, None)) == id(parameter):
        return getattr, (module, parameter.__name__)
    names = ("bound", "covariant", "contravariant", "infer_variance")
    options = {name: value for name in names if (value := getattr(parameter, f"__{name}__", None))}
    if hasattr(parameter, "has_default") and parameter.has_default():
        options["default"] = parameter.__default__
    # typing_extensions makes the same type, with options that an older Python lacks.
    has_more = "has_default" in getattr(parameter, "__dict__", ())
    make: Any = getattr(sys.modules["typing_extensions"], kind.__name__) if has_more else kind
    arguments = parameter.__name__, *getattr(parameter, "__constraints__", ())
    return partial(make, **options), arguments, {"__module__": parameter.__module__}, None, None, rebuild.set_attributes


def reduce_alias(alias: Any, saving: Saving) -> Any:
    """Pickle saves only the name of a `type` statement's alias. Its value is evaluated late, and may hold the alias."""
    if alias.__module__ != "__main__":
        return NotImplemented
    evaluate = next((each for each in gc.get_referents(alias) if type(each) is FunctionType), None)
    if evaluate is None:
        return rebuild.made_alias, (alias.__name__, alias.__value__, alias.__type_params__)
    given: list[Any] = evaluate.__globals__.get("__given__", [evaluate])[:1]  # which one that was restored has

    def source(value: Any) -> str:
        given.append(value)
        return f"__given__[{len(given) - 1}]"

    def declared(parameter: Any) -> str:
        text = f"{_STARS.get(type(parameter), '')}{parameter.__name__}"
        if getattr(parameter, "__constraints__", ()):
            text += f": ({', '.join(map(source, parameter.__constraints__))})"
        elif type(parameter) is typing.TypeVar and parameter.__bound__ is not None:
            text += f": {source(parameter.__bound__)}"
        has_default = hasattr(parameter, "has_default") and parameter.has_default()
        return f"{text} = {source(parameter.__default__)}" if has_default else text

    parameters = ", ".join(map(declared, alias.__type_params__))
    declaration = alias.__name__ + (parameters and f"[{parameters}]")
    return rebuild.alias, (declaration,), given, None, None, rebuild.finish_alias


def reduce_forward_reference(reference: Any, saving: Saving) -> Any:
    if not isinstance(cells := getattr(reference, "__cell__", None), dict):
        return NotImplemented
    reduced = reference.__reduce_ex__(2)  # it finds the names of its class through `__owner__` too
    reduced[2][1]["__cell__"] = {name: cell for name, cell in cells.items() if name != "__classdict__"}
    return reduced
