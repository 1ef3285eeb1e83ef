"""Finds the adapter for a value that holds bulk data. regions.py explains what an adapter does."""

from __future__ import annotations

import importlib
import sys
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Callable

from eg_proxies.in_kernel.regions import Regions

if TYPE_CHECKING:  # Naming it here has the gateway send it.
    from eg_proxies.in_kernel import libraries  # noqa: F401

# Each adapter's module in `libraries`, and its functions for the subclasses of these. The first that fits is used.
_ADAPTERS = {
    "buffers": {
        "builtins:memoryview": "reduce_view",
        "array:array": "reduce_array",
        "mmap:mmap": "reduce_map",
        **{f"_ctypes:{name}": "reduce_c_value" for name in ("Array", "Structure", "Union", "_SimpleCData")},
    },
    "numpy_arrays": {"numpy:ndarray": "reduce_array", "numpy:void": "reduce_record"},
    "pandas_frames": {
        "pandas.core.generic:NDFrame": "reduce_frame",
        "pandas.core.internals.managers:SingleBlockManager": "reduce_series_manager",
        "pandas.core.internals.blocks:Block": "reduce_block",
        "pandas._libs.internals:BlockValuesRefs": "reduce_references",
        "pandas:Index": "reduce_index",
        "pandas.arrays:ArrowExtensionArray": "reduce_arrow_array",
    },
    "pyarrow_buffers": {"pyarrow:Buffer": "reduce_buffer"},
    "polars_frames": {"polars:Series": "reduce_series", "polars:DataFrame": "reduce_frame"},
    "polars_plans": {"polars:LazyFrame": "reduce_plan", "polars:Expr": "reduce_expression"},
    "torch_tensors": {
        "torch:Tensor": "reduce_tensor",
        "torch:UntypedStorage": "reduce_storage",
        "torch:TypedStorage": "reduce_typed_storage",
        "torch.optim:Optimizer": "reduce_optimizer",
        "torch.nn:Module": "reduce_module",
    },
}


@lru_cache(maxsize=None)
def reducer_for(kind: type) -> Callable[[Any, Regions], Any] | None:
    """How to pickle a value of that type, if it holds bulk data. NotImplemented leaves it to its own `__reduce__`."""
    for adapter, functions in _ADAPTERS.items():
        for place, function in functions.items():
            module, _, name = place.partition(":")
            base = getattr(sys.modules.get(module), "__dict__", {}).get(name)
            if any(each is base for each in kind.__mro__):
                return getattr(importlib.import_module(f"eg_proxies.in_kernel.libraries.{adapter}"), function)  # type: ignore[no-any-return]
    return None


def pickles_like(value: object, base: type) -> bool:
    """Whether its class, which derives from that one, has no pickling code of its own."""
    names = "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__"
    return all(getattr(type(value), name, None) is getattr(base, name, None) for name in names)
