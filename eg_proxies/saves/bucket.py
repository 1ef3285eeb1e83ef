"""Saves in S3, Google Cloud Storage or Azure, through obstore. It finds credentials as each cloud's own tools do."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING

from eg_proxies.model.tasks import unless
from eg_proxies.saves.store import MISSING, STORE_FAILED, Bytes, SaveError, SaveLost, StoreFailure

if TYPE_CHECKING:
    from obstore.store import ObjectStore, RetryConfig

EXTRA = "eg-proxies[object-storage]"
MAX_PARTS = 10_000  # that S3 and Google Cloud Storage take
MIN_PART, MAX_PART = 5 * 2**20, 64 * 2**20  # the least that S3 takes, and the most that the gateway should buffer
PARTS_AT_ONCE = 3

_RETRIES: "RetryConfig" = {"max_retries": 20, "retry_timeout": timedelta(seconds=20)}
# For the mistakes in the gateway's variables of which obstore says nothing that an operator could act on.
_ADVICE = {
    "BadScheme": "an http:// endpoint is forbidden by AWS_ALLOW_HTTP or AZURE_ALLOW_HTTP",
    "MissingAccount": "set AZURE_STORAGE_ACCOUNT_NAME",
    "rust future panicked": "check the endpoint, which must begin with https:// or http://, and the credentials",
}


class BucketStore:
    def __init__(self, location: str) -> None:
        self._location = location
        self._store: ObjectStore | None = None
        self._uploads: set[asyncio.Task[None]] = set()
        # Only an endpoint that the operator has written as http:// is affected. Passing this to obstore as an option
        # would make it ignore all the other options in the environment, such as a proxy.
        for variable in ("AWS_ALLOW_HTTP", "AZURE_ALLOW_HTTP"):
            os.environ.setdefault(variable, "true")

    async def put(self, name: str, chunks: AsyncIterator[Bytes], likely_most: int) -> None:
        """Cancelling it ends the chunks with an error, since only that makes obstore remove the parts that it has sent.

        The removal goes on in the background, so that a frozen store holds up no kernel.
        """
        failures: list[SaveError] = []
        is_cancelled, reading = asyncio.Event(), asyncio.Lock()

        async def next_chunk() -> Bytes | None:
            async with reading:
                return await (fail_if_cancelled() if is_cancelled.is_set() else anext(chunks, None))

        async def fail_if_cancelled() -> None:
            await is_cancelled.wait()
            raise SaveError("the save was called off")

        async def source() -> AsyncIterator[Bytes]:
            """obstore wraps what its source raises in an error of its own."""
            try:
                while (chunk := await unless(next_chunk(), fail_if_cancelled())) is not None:
                    yield chunk
            except SaveError as error:
                failures.append(error)
                raise

        async def upload() -> None:
            try:
                with _failing():
                    store, size = await self._opened(), part_size(likely_most)
                    await store.put_async(name, source(), chunk_size=size, max_concurrency=PARTS_AT_ONCE)
            except SaveError as error:
                failures.append(error)

        self._uploads.add(task := asyncio.ensure_future(upload()))
        task.add_done_callback(self._uploads.discard)
        try:
            await asyncio.shield(task)
        finally:
            is_cancelled.set()
            async with reading:  # the caller is about to close what the chunks come from
                pass
        if failures:
            raise failures[0]

    async def read(self, name: str, start: int, size: int) -> Bytes:
        with _failing():
            try:
                return memoryview(await (await self._opened()).get_range_async(name, start=start, length=size))
            except FileNotFoundError as error:
                raise SaveLost(MISSING, _cause(error)) from None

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


def part_size(size: int) -> int:
    """How large the parts of an upload must be for it to reach that size."""
    return min(MAX_PART, max(MIN_PART, -(-size // MAX_PARTS)))


@contextmanager
def _failing() -> Iterator[None]:
    try:
        yield
    except SaveError:
        raise
    except Exception as error:  # obstore raises its own errors, and several of Python's
        raise StoreFailure(STORE_FAILED, _cause(error)) from None


def _cause(error: Exception) -> str:
    """Word an error of obstore's in one line. For a request that got no reply, only its details end with the cause."""
    summary, _, details = str(error).partition("\n\nDebug source")
    innermost = details.rstrip("\n ,)}").rpartition("\n")[2].strip() if "HTTP error" in summary else ""
    cause = next((advice for sign, advice in _ADVICE.items() if sign in str(error)), innermost[:200])
    return summary.replace("\n", " ")[:500] + (cause and f" ({cause})")
