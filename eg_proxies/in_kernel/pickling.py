"""A pickler for a notebook's values, which decides once for each type how its instances come back true.

It asks, in this order: whether the type must be left out (`reasons.py`), whether it has a reducer of ours (the table
below), whether it holds bulk data (`arrays.py`), and whether cloudpickle knows it. `instances.py` takes all the rest.
"""

from __future__ import annotations

import importlib
import sys
from functools import cmp_to_key, lru_cache
from operator import is_
from types import ModuleType
from typing import Any, Callable, Hashable, TypeVar

from eg_proxies.in_kernel import definitions, libraries
from eg_proxies.in_kernel.arrays import reducer_for
from eg_proxies.in_kernel.cloudpickle import Pickler
from eg_proxies.in_kernel.instances import PROTOCOL as PROTOCOL
from eg_proxies.in_kernel.instances import Saving, general_reducer, is_bare
from eg_proxies.in_kernel.reasons import LeftOut, unsaveable
from eg_proxies.in_kernel.regions import Regions

T = TypeVar("T")
Reducer = Callable[[Any, Saving], Any]

_DEFINITIONS: dict[str, Reducer] = {
    "builtins.function": definitions.reduce_function,
    "builtins.type": definitions.reduce_class,
    "builtins.module": definitions.reduce_module,
    "builtins.code": definitions.reduce_code,
    "builtins.cell": definitions.reduce_cell,
    "typing.TypeAliasType": definitions.reduce_alias,
    "annotationlib.ForwardRef": definitions.reduce_forward_reference,
    **dict.fromkeys(["typing.TypeVar", "typing.ParamSpec", "typing.TypeVarTuple"], definitions.reduce_type_parameter),
}

dir(cmp_to_key(is_))  # Python 3.8 sets that type up at its first use, and crashes if it is looked at before.


class ValuePickler(Pickler):  # type: ignore[misc]
    """`reference` is pickle's `persistent_id`. It must take the namespace itself out of the pickle."""

    def __init__(
        self, file: Any, namespace: dict[str, Any], reference: Callable[[Any], object], regions: Regions
    ) -> None:
        self.persistent_id = reference
        self.namespace = namespace
        self.regions = regions
        self.last_met: object = None
        super().__init__(file, PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        self.last_met = value
        for reduce in _reducers(type(value)):  # type: ignore[arg-type]
            if (reduced := reduce(value, self)) is not NotImplemented:
                return reduced
        return NotImplemented

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute something once in a save, which pickles each value more than once."""
        known: dict[Hashable, T] = _known_in(self.regions)
        if key not in known:
            known[key] = compute()
        return known[key]

    def can_save(self, content: object, owner: object, key: Hashable) -> bool:
        """Try out a part that its owner can do without. The answer holds for all that have that key."""
        return self.once(("can save", key), lambda: _Rehearsal(self, owner).succeeds(content))

    def lacks(self, words: str) -> None:
        """Have the user told that the value which is being pickled comes back without that."""
        self.regions.changed.append((self.regions.user, words))


class _Rehearsal(ValuePickler):
    """Pickles to nowhere."""

    def __init__(self, real: ValuePickler, owner: object) -> None:
        given = {id(each) for each in (owner, real.namespace, sys.stdout, sys.stderr)}
        super().__init__(self, real.namespace, lambda value: id(value) in given or None, Regions())
        self.once = real.once  # type: ignore[method-assign]

    def write(self, data: object) -> None:
        pass

    def succeeds(self, content: object) -> bool:
        try:
            self.dump(content)
        except MemoryError:
            raise
        except Exception:
            return False
        finally:
            self.clear_memo()
        return True

    def can_save(self, content: object, owner: object, key: Hashable) -> bool:
        return False  # That part cannot make its owner fail, and is tried out when its own turn comes.


@lru_cache(maxsize=1)
def _known_in(save: Regions) -> dict[Hashable, Any]:
    return {}


@lru_cache(maxsize=None)
def is_plain(kind: type) -> bool:
    """Whether an instance is no more than `object.__new__(kind)` with its `__dict__` and its slots."""
    return is_bare(kind) and not (_particular_reducers(kind) or kind in Pickler.dispatch_table)


@lru_cache(maxsize=None)
def _reducers(kind: type) -> tuple[Reducer, ...]:
    """Each may return NotImplemented, which leaves the value to the next, and in the end to pickle."""
    is_known = issubclass(kind, (type, ModuleType)) or kind in Pickler._dispatch_table
    return (*_particular_reducers(kind), *filter(None, [None if is_known else general_reducer(kind)]))


def _particular_reducers(kind: type) -> list[Reducer]:
    found = []
    for base in kind.__mro__:
        if reduce := _DEFINITIONS.get(name := f"{base.__module__}.{base.__name__}"):
            return [reduce]
        if place := libraries.REDUCERS.get(name) or libraries.REDUCERS.get(f"{base.__module__}.*"):
            found.append(getattr(importlib.import_module(f"{libraries.__name__}.{place[0]}"), place[1]))
            break
    if words := unsaveable(kind):
        return [*found, lambda value, saving: _refuse(words)]
    if reduce_bulk := reducer_for(kind):
        found.append(lambda value, pickler: reduce_bulk(value, pickler.regions))
    return found


def _refuse(words: str) -> None:
    raise LeftOut(words)
