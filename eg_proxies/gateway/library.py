"""For a program that uses EG's `RemoteKernelManager` with no gateway, and talks to the kernel by itself.

Such a program runs its event loop only during its own calls, and may use a new loop for each.
"""

import asyncio
import os
from typing import Any

from eg_proxies.config.precedence import resolve, traitlets_values
from eg_proxies.gateway.runtime import Runtime

_runtimes: dict[asyncio.AbstractEventLoop, Runtime] = {}


def library_runtime(manager: Any) -> Runtime:
    loop = asyncio.get_event_loop()
    for closed in [each for each in _runtimes if each.is_closed()]:
        del _runtimes[closed]
    if loop not in _runtimes:
        operator = resolve({}, traitlets_values(manager.config), os.environ)
        _runtimes[loop] = Runtime(manager.log, operator, lambda: f"process:{os.getpid()}", None, None)
    return _runtimes[loop]


async def rest_if_unused(runtime: Runtime) -> None:
    """The loop may never run again, so the history is written now, and the watch is ended."""
    if not runtime.registry.kernels and _runtimes.get(runtime.loop) is runtime:
        del _runtimes[runtime.loop]
        await runtime.registry.close()
