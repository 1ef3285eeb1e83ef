"""pandas' frames, series and indexes. Their data is in numpy's arrays or Arrow's buffers, which share by themselves.

pandas copies a block before it writes to it, if it knows of another user. Its own pickles forget those users, so a
write would go through to all that share the memory. Here the record of the users is saved as an object of its own.
"""

from __future__ import annotations

import copyreg
from typing import Any

import pandas as pd
from pandas._libs.internals import BlockPlacement
from pandas.core.internals.blocks import new_block

from eg_proxies.in_kernel import rebuild
from eg_proxies.in_kernel.arrays import pickles_like
from eg_proxies.in_kernel.regions import Regions

_PROTOCOL = 5
_CACHES = {"_attrs", "_cache", "_item_cache", "_cacher", "_is_copy"}


def reduce_frame(frame: Any, regions: Regions) -> Any:
    """Adds the attributes that the user has set. Any other that its class has is an accessor, which is made anew."""
    if not pickles_like(frame, pd.core.generic.NDFrame):
        return NotImplemented
    made, arguments, state = frame.__reduce_ex__(_PROTOCOL)[:3]
    own = (name for name in vars(frame) if name not in state and name not in _CACHES)
    added = {name: vars(frame)[name] for name in own if not _is_accessor(type(frame), name)}
    return made, arguments, {**state, **added}


def _is_accessor(kind: type, name: str) -> bool:
    return any(type(vars(base).get(name)).__name__.endswith("Accessor") for base in kind.__mro__)


def reduce_series_manager(manager: Any, regions: Regions) -> Any:
    """Its own pickle holds the block's values, and not the block."""
    return type(manager), (manager.blocks[0], manager.axes[0])


def reduce_block(block: Any, regions: Regions) -> Any:
    """Its own pickle copies values that have gaps, as a slice of rows does."""
    if (references := getattr(block, "refs", None)) is None:  # before pandas 2
        return NotImplemented
    return linked_block, (references, block.values, block.mgr_locs.indexer, block.ndim)


def reduce_references(references: Any, regions: Regions) -> Any:
    """Each user adds itself as it is loaded."""
    return type(references), ()


def reduce_index(index: Any, regions: Regions) -> Any:
    if (references := vars(index).get("_references")) is None or not type(index).__module__.startswith("pandas"):
        return NotImplemented
    return linked_index, (references, *index.__reduce_ex__(_PROTOCOL)[:2])


def reduce_arrow_array(array: Any, regions: Regions) -> Any:
    """Its own pickle is of a copy in one chunk."""
    if not pickles_like(array, pd.arrays.ArrowExtensionArray):
        return NotImplemented
    state = {**vars(array), "_cache": {}}
    return copyreg.__newobj__, (type(array),), state, None, None, rebuild.update_dict  # type: ignore[attr-defined]


def linked_block(references: Any, values: Any, columns: Any, ndim: int) -> Any:
    return new_block(values, BlockPlacement(columns), ndim=ndim, refs=references)


def linked_index(references: Any, make: Any, arguments: tuple[Any, ...]) -> Any:
    index = make(*arguments)
    index._references = references
    references.add_index_reference(index)
    return index
