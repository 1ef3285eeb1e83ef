"""What the core needs from a session store. `gateway/session_store.py` provides it on top of EG's."""

import asyncio
from collections.abc import Callable, Container, Coroutine
from typing import Any, Protocol, TypeVar

from eg_proxies.model.tasks import within
from eg_proxies.sessions.record import StoredSession, StoreError

T = TypeVar("T")

# Given what is stored, it returns what to store in its place, or None to leave it. It may run in another thread.
Change = Callable[[StoredSession | None], StoredSession | None]


class SessionStore(Protocol):
    """Each method raises StoreError if the store fails."""

    @property
    def has_replicas(self) -> bool:
        """True if several gateways may share the store for longer than a rolling update."""

    @property
    def is_lasting(self) -> bool:
        """False if the sessions go with this gateway's pod, so that the next gateway will not find them."""

    async def is_atomic(self) -> bool:
        """True if no other gateway can write between the read and the write of an `update`."""

    async def versions(self) -> dict[str, object]:
        """List every session cheaply, with a value that differs whenever the session has changed."""

    async def read(self, kernel_id: str) -> StoredSession | None: ...
    async def read_all(self, but: Container[str] = ()) -> dict[str, StoredSession]:
        """Return the sessions of our kernels that can be read, except those of the kernels in `but`."""

    async def update(self, kernel_id: str, change: Change) -> StoredSession | None:
        """Read and write, with no other write of this gateway in between. Returns what is stored afterwards."""

    async def delete(self, kernel_id: str) -> None: ...
    async def revive(self, kernel_id: str) -> bool:
        """Load the kernel into this gateway, unless it is here already. False if the store does not list it."""


async def answered_within(timeout: float, call: Coroutine[Any, Any, T]) -> T:
    """Await a call to the store. A store that stalls raises StoreError, as one that fails does."""
    try:
        return await within(timeout, call)
    except asyncio.TimeoutError:
        raise StoreError("the session store does not answer") from None
