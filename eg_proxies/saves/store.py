"""What a folder and an object store have in common."""

from collections.abc import AsyncIterator
from typing import Protocol

from eg_proxies.model.errors import ExpectedError

Bytes = bytes | bytearray | memoryview


class SaveError(ExpectedError):
    """Why variables could not be saved or restored, as a clause for their user. `detail` is for the operator's log."""

    def __init__(self, why: str, detail: str = "") -> None:
        super().__init__(why)
        self.detail = detail


class StoreFailure(SaveError):
    """Only an operator can mend it."""


class SaveLost(StoreFailure):
    """The save is missing or damaged, so that no later attempt could restore it."""


STORE_FULL = "the store for saved variables is full"
STORE_FAILED = "the store for saved variables failed"
MISSING = "the save is no longer in its store"


class SaveStore(Protocol):
    """A name is `<folder>/<file>`. Every method raises StoreFailure."""

    async def put(self, name: str, chunks: AsyncIterator[Bytes]) -> None:
        """That name holds all the chunks, or does not exist."""

    async def read(self, name: str, start: int, size: int) -> Bytes:
        """It returns less if the save ends sooner."""

    async def delete(self, name: str) -> None:
        """One that is missing is no error."""

    async def sizes(self, folder: str) -> dict[str, int]:
        """By name. It includes what an unfinished `put` has left, under a name that begins with the same."""

    async def free(self) -> float:
        """How many more bytes it may take."""
