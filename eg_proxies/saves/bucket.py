"""Saves in S3, Google Cloud Storage or Azure, through obstore. It finds credentials as each cloud's own tools do."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING

from eg_proxies.saves.store import MISSING, STORE_FAILED, Bytes, SaveError, SaveLost, StoreFailure

if TYPE_CHECKING:
    from obstore.store import ObjectStore, RetryConfig

EXTRA = "eg-proxies[object-storage]"
PART_SIZE = 5 * 2**20  # the least that S3 takes
PARTS_AT_ONCE = 3

_RETRIES: "RetryConfig" = {"max_retries": 20, "retry_timeout": timedelta(seconds=20)}


class BucketStore:
    def __init__(self, location: str) -> None:
        self._location = location
        self._store: ObjectStore | None = None

    async def put(self, name: str, chunks: AsyncIterator[Bytes]) -> None:
        failures: list[SaveError] = []

        async def noted() -> AsyncIterator[Bytes]:
            """obstore wraps what its source raises in an error of its own."""
            try:
                async for chunk in chunks:
                    yield chunk
            except SaveError as error:
                failures.append(error)
                raise

        try:
            with _failing():
                store = await self._opened()
                await store.put_async(name, noted(), chunk_size=PART_SIZE, max_concurrency=PARTS_AT_ONCE)
        except SaveError as error:
            raise next(iter(failures), error) from None

    async def read(self, name: str, start: int, size: int) -> Bytes:
        with _failing():
            try:
                return memoryview(await (await self._opened()).get_range_async(name, start=start, length=size))
            except FileNotFoundError as error:
                raise SaveLost(MISSING, _first_line(error)) from None

    async def delete(self, name: str) -> None:
        with _failing(), suppress(FileNotFoundError):
            await (await self._opened()).delete_async(name)

    async def size(self, name: str) -> int | None:
        with _failing(), suppress(FileNotFoundError):
            return (await (await self._opened()).head_async(name))["size"]
        return None

    async def sizes(self, folder: str) -> dict[str, int]:
        with _failing():
            pages = (await self._opened()).list_async(folder)
            return {item["path"]: item["size"] async for page in pages for item in page}

    async def free(self) -> float:
        return math.inf

    async def _opened(self) -> "ObjectStore":
        """In a thread, since it loads a large library and the system's certificates."""

        def connect() -> "ObjectStore":
            try:
                from obstore.store import from_url
            except ImportError:
                raise StoreFailure(STORE_FAILED, f"{self._location} needs: pip install '{EXTRA}'") from None
            return from_url(self._location, retry_config=_RETRIES)

        self._store = self._store or await asyncio.to_thread(connect)
        return self._store


@contextmanager
def _failing() -> Iterator[None]:
    try:
        yield
    except SaveError:
        raise
    except Exception as error:  # obstore raises its own errors, and several of Python's
        raise StoreFailure(STORE_FAILED, _first_line(error)) from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n\nDebug source")[0].replace("\n", " ")[:500]
