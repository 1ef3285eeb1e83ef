"""What the core needs from a session store. `gateway/session_store.py` provides it on top of EG's."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

from eg_proxies.model.tasks import within
from eg_proxies.sessions.record import StoredSession, StoreError

T = TypeVar("T")

# Given what is stored, it returns what to store in its place, or None to leave it. It may run in another thread.
Change = Callable[[StoredSession | None], StoredSession | None]


class SessionStore(Protocol):
    """Each method raises StoreError if the store fails."""

    async def read(self, kernel_id: str) -> StoredSession | None: ...
    async def read_all(self) -> dict[str, StoredSession]:
        """Those of our kernels that can be read."""

    async def update(self, kernel_id: str, change: Change) -> StoredSession | None:
        """Read and write as one step. Returns what is stored afterwards."""

    async def delete(self, kernel_id: str) -> None: ...
    async def revive(self, kernel_id: str) -> bool:
        """Load the kernel into this gateway, unless it is here already. False if the store does not list it."""


async def answered_within(timeout: float, call: Coroutine[Any, Any, T]) -> T:
    """A store that stalls raises StoreError, as one that fails does."""
    try:
        return await within(timeout, call)
    except asyncio.TimeoutError:
        raise StoreError("the session store does not answer") from None
