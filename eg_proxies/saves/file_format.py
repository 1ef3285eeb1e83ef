"""How a save is stored: a header, the kernel's frames in encrypted blocks, and a tag that closes the file.

This is version 2. The header is one line of JSON, padded to HEADER_SIZE. The sweep reads it with no key, so it holds
nothing of a user's. Every block but the last holds BLOCK_SIZE bytes, and each is sealed with AES-256-GCM.

- Each file has a key of its own, so no block opens in another file. The key comes from a secret and the header's salt,
  since two gateways may rescue one pod from the same secret. The session keeps it, in `Save`.
- A block's nonce is its position, so none can be moved. The closing tag covers the header and the size.
- The size and that tag are checked before anything goes to a kernel, and each block before it goes.

The session says which version a save has. A file is never believed about that, or anyone could put in a plain one.
Version 1, which is only read, has plain blocks that each end with the CRC-32 of the header and of all blocks so far.
"""

import asyncio
import hashlib
import json
import secrets
import struct
import zlib
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from typing import TypeVar

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from eg_proxies.manifests.ownership import GatewayIdentity
from eg_proxies.model.variables import Save
from eg_proxies.saves.store import Bytes, SaveLost, SaveStore, StoreFailure

T = TypeVar("T")

FORMAT, VERSION, PLAIN_VERSION = "eg-proxies saved variables", 2, 1
HEADER_SIZE = 2048
BLOCK_SIZE = 2 * 2**20
TAG_SIZE, CHECKSUM_SIZE = 16, 4
READ_AHEAD = 4  # blocks
QUICK_BLOCK = 2**16  # bytes, which are not worth a thread

DAMAGED = "the saved bytes were cut short or changed"

_NONCE = struct.Struct(">IQ")  # what it seals, and how many bytes of the save come before that
_BLOCK, _CLOSING = 0, 1


@dataclass(frozen=True)
class Header:
    kernel: str  # the `fingerprint` of its id
    owner: GatewayIdentity  # the gateway that wrote it
    salt: str = field(default_factory=lambda: secrets.token_hex(32))

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}).encode().ljust(HEADER_SIZE)

    @classmethod
    def decode(cls, data: Bytes) -> "Header":
        """Read a header of either version. Nothing in it has been authenticated."""
        try:
            fields = json.loads(bytes(data))
            owner = GatewayIdentity(**fields["owner"])
            if fields["version"] == PLAIN_VERSION:
                header = cls(fingerprint(fields["kernel_id"]), owner, "")
            else:
                header = cls(fields["kernel"], owner, fields["salt"])
            if all(text.isprintable() for text in (header.kernel, header.salt, owner.address, owner.pod)):
                return header
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            pass
        raise SaveLost(DAMAGED, "its header cannot be read")

    def key_from(self, secret: str) -> str:
        """Derive the key of the one file that has this header's salt."""
        return HKDF(SHA256(), 32, self.salt.encode(), FORMAT.encode()).derive(secret.encode()).hex()


def fingerprint(kernel_id: str) -> str:
    """Stand in for a kernel's id, which is enough to use that kernel on a gateway without user tokens."""
    return hashlib.sha256(f"{FORMAT} {kernel_id}".encode()).hexdigest()


def stored_size(size: int) -> int:
    return _end_of_blocks(size, TAG_SIZE) + TAG_SIZE


def content_size(stored: int) -> int:
    """The inverse of `stored_size`."""
    body = stored - HEADER_SIZE - TAG_SIZE
    return max(0, body - TAG_SIZE * -(-body // (BLOCK_SIZE + TAG_SIZE)))


async def sealed(header: Header, key: str, blocks: AsyncIterator[Bytes]) -> AsyncIterator[Bytes]:
    """Yield the chunks of the whole file."""
    cipher, position = AESGCM(bytes.fromhex(key)), 0
    yield (head := header.encode())
    async for block in blocks:
        yield await _off_the_loop(cipher.encrypt, _NONCE.pack(_BLOCK, position), block)
        position += len(block)
    yield cipher.encrypt(_NONCE.pack(_CLOSING, position), b"", head)


async def found(store: SaveStore, location: str, name: str, secret: str) -> Save | None:
    """Return the save that a holder of the secret has stored under that name. Any other file there raises SaveLost.

    Only its key tells whether it holds variables. Nothing tells where its files end.
    """
    if (stored := await store.size(name)) is None:
        return None
    header = Header.decode(await store.read(name, 0, HEADER_SIZE) if stored else b"")
    save = Save(location, name, size := content_size(stored), VERSION, header.key_from(secret), files_end=size)
    try:
        await _opener(store, save)
    except SaveLost:
        save = replace(save, key=header.key_from(secret_for_files(secret)), only_files=True)
        await _opener(store, save)
    return save


def secret_for_files(secret: str) -> str:
    """What seals a rescue of only the files, so that no gateway takes it for one of a kernel with no variables."""
    return f"{secret} only files"


async def verified(store: SaveStore, save: Save, kernel_id: str) -> AsyncGenerator[Bytes, None]:
    """Yield the blocks again, without the variables if those are discarded.

    Raises SaveError at the first that is not as it was written.
    """
    if save.version > VERSION:
        raise StoreFailure(f"a newer eg-proxies saved them, in format version {save.version}")
    if save.version == PLAIN_VERSION:
        extra, opened = CHECKSUM_SIZE, await _plain_opener(store, save, kernel_id)
    else:
        extra, opened = TAG_SIZE, await _opener(store, save)

    async def read(position: int) -> tuple[int, Bytes]:
        size = min(BLOCK_SIZE, save.size - position) + extra
        if len(data := await store.read(save.name, _end_of_blocks(position, extra), size)) != size:
            raise SaveLost(DAMAGED)
        return position, data

    skipped = skipped_in(save)
    wanted = (at for at in range(0, save.size, BLOCK_SIZE) if not (at in skipped and at + BLOCK_SIZE - 1 in skipped))
    async with aclosing(_ahead(read, wanted)) as blocks:
        async for position, data in blocks:
            block = await opened(position, data)
            start, stop = max(0, skipped.start - position), min(len(block), skipped.stop - position)
            yield bytes(block[:start]) + block[stop:] if start < stop else block


def skipped_in(save: Save) -> range:
    """The bytes that a restore does not need."""
    return save.variables_at if save.only_files else range(0)


_Opener = Callable[[int, Bytes], Awaitable[Bytes]]  # takes a block's position and what is stored of it


async def _opener(store: SaveStore, save: Save) -> _Opener:
    """Authenticate the file's header and size, and return the way to open its blocks."""
    cipher, stored = AESGCM(bytes.fromhex(save.key)), stored_size(save.size)

    def decrypt(nonce: bytes, data: Bytes, head: Bytes | None) -> bytes:
        try:
            return cipher.decrypt(nonce, data, head)
        except InvalidTag:
            raise SaveLost(DAMAGED, "it fails its authentication") from None

    head = await _header_of(store, save.name, stored)
    decrypt(_NONCE.pack(_CLOSING, save.size), await store.read(save.name, stored - TAG_SIZE, TAG_SIZE), head)
    return lambda position, data: _off_the_loop(decrypt, _NONCE.pack(_BLOCK, position), data)


async def _plain_opener(store: SaveStore, save: Save, kernel_id: str) -> _Opener:
    """The same for version 1, whose checksums guard against damage, and not against forgery."""
    head = await _header_of(store, save.name, _end_of_blocks(save.size, CHECKSUM_SIZE))
    if Header.decode(head).kernel != fingerprint(kernel_id) or json.loads(bytes(head)).get("name") != save.name:
        raise SaveLost(DAMAGED, "it is another save")
    checksum = zlib.crc32(head)

    async def checked(position: int, data: Bytes) -> Bytes:
        nonlocal checksum
        block = memoryview(data)[:-CHECKSUM_SIZE]
        checksum = await asyncio.to_thread(zlib.crc32, block, checksum)
        if checksum != int.from_bytes(data[-CHECKSUM_SIZE:], "big"):
            raise SaveLost(DAMAGED)
        return block

    return checked


async def _header_of(store: SaveStore, name: str, stored: int) -> Bytes:
    """Read the header of a file that must have that size. A bucket would fail a read that begins past the end."""
    if (size := await store.size(name)) not in (stored, None):  # the read says why there is none
        raise SaveLost(DAMAGED, f"it has {size} bytes in place of {stored}")
    return await store.read(name, 0, HEADER_SIZE)


def _end_of_blocks(size: int, extra: int) -> int:
    """Where the blocks that hold so many bytes end in the file, if each is stored with `extra` more."""
    return HEADER_SIZE + size + extra * -(-size // BLOCK_SIZE)


async def _ahead(read: Callable[[int], Awaitable[T]], positions: Iterable[int]) -> AsyncGenerator[T, None]:
    """An object store takes long to begin each reply, so several are asked for at once."""
    unasked = (asyncio.ensure_future(read(position)) for position in positions)
    asked = deque(islice(unasked, READ_AHEAD))
    try:
        while asked:
            yield await asked.popleft()
            asked.extend(islice(unasked, 1))
    finally:
        for task in asked:
            task.cancel()
        await asyncio.gather(*asked, return_exceptions=True)


async def _off_the_loop(crypt: Callable[[bytes, Bytes, None], bytes], nonce: bytes, block: Bytes) -> bytes:
    if len(block) <= QUICK_BLOCK:
        return crypt(nonce, block, None)
    return await asyncio.to_thread(crypt, nonce, block, None)
