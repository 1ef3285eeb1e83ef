"""What a folder and an object store have in common."""

from collections.abc import AsyncIterator
from typing import Protocol

from eg_proxies.model.errors import ExpectedError
from eg_proxies.model.variables import Shortfall

Bytes = bytes | bytearray | memoryview


class SaveError(ExpectedError):
    """Why variables could not be saved or restored, as a clause for their user. `detail` is for the operator's log."""

    shortfall: Shortfall | None = Shortfall.KERNEL

    def __init__(self, why: str, detail: str = "", shortfall: Shortfall | None = None) -> None:
        super().__init__(why)
        self.detail = detail
        self.shortfall = shortfall or self.shortfall

    @property
    def is_stores_fault(self) -> bool:
        """Whether the store failed or stalled, so that a later attempt may work."""
        return self.shortfall is Shortfall.STORE and not isinstance(self, SaveLost)


class StoreFailure(SaveError):
    """A fault of the store, which only an operator can mend."""

    shortfall = Shortfall.STORE


class SaveLost(StoreFailure):
    """The save is missing or damaged, so that no later attempt could restore it."""


STORE_FULL = "the store for saved variables is full"
STORE_FAILED = "the store for saved variables failed"
STORE_SILENT = "the store for saved variables did not answer"
MISSING = "the save is no longer in its store"


class SaveStore(Protocol):
    """A name is `<folder>/<file>`. Every method raises StoreFailure."""

    async def put(self, name: str, chunks: AsyncIterator[Bytes], likely_most: int) -> None:
        """Store all the chunks under that name. A failure leaves the name as it was.

        `likely_most` is a generous guess at their size, for a store that takes only so many parts.
        """

    async def read(self, name: str, start: int, size: int) -> Bytes:
        """It returns less if the save ends sooner."""

    async def delete(self, name: str) -> None:
        """One that is missing is no error."""

    async def size(self, name: str) -> int | None:
        """The size of that file, or None if there is none."""

    async def sizes(self, folder: str) -> dict[str, int]:
        """By name. It includes what an unfinished `put` has left, under a name that begins with the same."""

    async def free(self) -> float:
        """How many more bytes it may take."""
