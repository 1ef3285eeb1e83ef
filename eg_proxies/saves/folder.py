"""Saves as files that only the gateway's user can read. Every call is made in a thread, as the disk may be slow."""

import asyncio
import errno
import os
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from eg_proxies.kube.threads import DaemonThreads
from eg_proxies.saves.store import MISSING, STORE_FAILED, STORE_FULL, Bytes, SaveLost, StoreFailure

T = TypeVar("T")

THREADS = 8
UNFINISHED = ".part"
# This share of the disk stays free, or this many bytes if that is less.
SPARE_SHARE, MOST_SPARE = 0.1, 2 * 2**30


class FolderStore:
    def __init__(self, location: str) -> None:
        self._root = Path(location)
        self._threads = DaemonThreads(THREADS, "eg-proxies-saves")

    async def put(self, name: str, chunks: AsyncIterator[Bytes]) -> None:
        """There is no fsync. A file that a power cut has damaged fails its checksum."""
        unfinished = self._root / (name + UNFINISHED)
        file = await self._run(partial(self._create, unfinished))
        try:
            async for chunk in chunks:
                await self._run(partial(self._append, file, chunk))
            await self._run(file.close)
            await self._run(partial(unfinished.rename, self._root / name))
        except BaseException:
            self._threads.submit(partial(_discard, file, unfinished))
            raise

    async def read(self, name: str, start: int, size: int) -> Bytes:
        def read() -> bytes:
            try:
                with (self._root / name).open("rb") as file:
                    return os.pread(file.fileno(), size, start)
            except FileNotFoundError as error:
                raise SaveLost(MISSING, str(error)) from None

        return await self._run(read)

    async def delete(self, name: str) -> None:
        await self._run(partial((self._root / name).unlink, missing_ok=True))

    async def sizes(self, folder: str) -> dict[str, int]:
        def scan() -> dict[str, int]:
            found = {}
            for file in (self._root / folder).glob("*"):
                with suppress(FileNotFoundError):
                    found[f"{folder}/{file.name}"] = file.stat().st_size
            return found

        return await self._run(scan)

    async def free(self) -> float:
        return await self._run(self._free)

    def _free(self) -> float:
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        disk = shutil.disk_usage(self._root)
        return disk.free - min(disk.total * SPARE_SHARE, MOST_SPARE)

    def _create(self, path: Path) -> BinaryIO:
        path.parent.mkdir(0o700, exist_ok=True)
        return open(path, "xb", opener=partial(os.open, mode=0o600))

    def _append(self, file: BinaryIO, chunk: Bytes) -> None:
        if self._free() < len(chunk):  # another replica, or another program, has taken the room
            raise StoreFailure(STORE_FULL, f"the disk of {self._root} is nearly full")
        file.write(chunk)
        file.flush()

    async def _run(self, call: Callable[[], T]) -> T:
        try:
            return await asyncio.wrap_future(self._threads.submit(call))
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            raise StoreFailure(STORE_FULL if is_full else STORE_FAILED, str(error)) from None


def _discard(file: BinaryIO, path: Path) -> None:
    with suppress(OSError):
        path.unlink()
    with suppress(OSError):
        file.close()
