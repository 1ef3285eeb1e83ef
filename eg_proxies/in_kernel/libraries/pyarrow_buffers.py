"""pyarrow's buffers. Its arrays, chunked arrays, batches and tables are pickled as the buffers that they hold."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from eg_proxies.in_kernel.regions import Regions, window


def reduce_buffer(value: Any, regions: Regions) -> Any:
    if not (value.size and value.is_cpu):
        return NotImplemented
    return buffer, (*regions.locate(value, value.address, value.size), value.size, value.is_mutable)


def buffer(memory: Any, offset: int, size: int, is_mutable: bool) -> Any:
    view = window(memory, offset, size, is_mutable)
    return pa.py_buffer(view if is_mutable else view.toreadonly())
