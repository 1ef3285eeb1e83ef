"""How a save is stored: a header, and then the kernel's frames in blocks that each end with a checksum.

This is version 1. The header is one line of JSON, padded to HEADER_SIZE. Every block but the last holds BLOCK_SIZE
bytes. A checksum is the CRC-32 of the header and of all blocks so far, so that none can be changed, moved or taken from
another save. It is checked before the block goes to a kernel. It guards against damage, and not against forgery.
"""

import asyncio
import json
import zlib
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import asdict, dataclass
from itertools import islice

from eg_proxies.manifests.ownership import GatewayIdentity
from eg_proxies.model.variables import Save
from eg_proxies.saves.store import Bytes, SaveLost, SaveStore, StoreFailure

FORMAT, VERSION = "eg-proxies saved variables", 1
HEADER_SIZE = 2048
BLOCK_SIZE = 2 * 2**20
CHECKSUM_SIZE = 4
READ_AHEAD = 4  # blocks
QUICK_CHECK = 2**16  # bytes, which are not worth a thread

DAMAGED = "the saved bytes were cut short or changed"


@dataclass(frozen=True)
class Header:
    name: str
    kernel_id: str
    owner: GatewayIdentity  # the gateway that wrote it

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}).encode().ljust(HEADER_SIZE)

    @classmethod
    def decode(cls, data: Bytes) -> "Header":
        try:
            fields = json.loads(bytes(data))
            if fields["format"] == FORMAT and fields["version"] > VERSION:
                raise StoreFailure(f"a newer eg-proxies saved them, in format version {fields['version']}")
            return cls(fields["name"], fields["kernel_id"], GatewayIdentity(**fields["owner"]))
        except (ValueError, LookupError, TypeError):
            raise SaveLost(DAMAGED) from None


def stored_size(size: int) -> int:
    return HEADER_SIZE + size + CHECKSUM_SIZE * -(-size // BLOCK_SIZE)


def content_size(stored: int) -> int:
    """The inverse of `stored_size`."""
    blocks = -(-(stored - HEADER_SIZE) // (BLOCK_SIZE + CHECKSUM_SIZE))
    return max(0, stored - HEADER_SIZE - CHECKSUM_SIZE * blocks)


async def sealed(header: Header, blocks: AsyncIterator[Bytes]) -> AsyncIterator[Bytes]:
    """The chunks of the whole file."""
    yield (head := header.encode())
    checksum = zlib.crc32(head)
    async for block in blocks:
        checksum = await _checksum(block, checksum)
        yield block
        yield checksum.to_bytes(CHECKSUM_SIZE, "big")


async def verified(store: SaveStore, save: Save, kernel_id: str) -> AsyncGenerator[Bytes, None]:
    """The blocks again. Raises SaveError at the first that is not as it was written."""
    head = await store.read(save.name, 0, HEADER_SIZE)
    header, checksum = Header.decode(head), zlib.crc32(head)
    if (header.name, header.kernel_id) != (save.name, kernel_id):
        raise SaveLost(DAMAGED, "it is another save")

    async def read(start: int) -> Bytes:
        size = min(BLOCK_SIZE + CHECKSUM_SIZE, stored_size(save.size) - start)
        if len(data := await store.read(save.name, start, size)) != size:
            raise SaveLost(DAMAGED)
        return data

    starts = range(HEADER_SIZE, stored_size(save.size), BLOCK_SIZE + CHECKSUM_SIZE)
    async with aclosing(_ahead(read, starts)) as blocks:
        async for data in blocks:
            block = memoryview(data)[:-CHECKSUM_SIZE]
            checksum = await _checksum(block, checksum)
            if checksum != int.from_bytes(data[-CHECKSUM_SIZE:], "big"):
                raise SaveLost(DAMAGED)
            yield block


async def _ahead(read: Callable[[int], Awaitable[Bytes]], starts: range) -> AsyncGenerator[Bytes, None]:
    """An object store takes long to begin each reply, so several are asked for at once."""
    unasked = (asyncio.ensure_future(read(start)) for start in starts)
    asked = deque(islice(unasked, READ_AHEAD))
    try:
        while asked:
            yield await asked.popleft()
            asked.extend(islice(unasked, 1))
    finally:
        for task in asked:
            task.cancel()
        await asyncio.gather(*asked, return_exceptions=True)


async def _checksum(block: Bytes, so_far: int) -> int:
    if len(block) <= QUICK_CHECK:
        return zlib.crc32(block, so_far)
    return await asyncio.to_thread(zlib.crc32, block, so_far)
