"""Saves as files that only the gateway's user can read. Every call is made in a thread, as the disk may be slow."""

import errno
import os
import secrets
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from eg_proxies.kube.threads import DaemonThreads
from eg_proxies.model.variables import Shortfall
from eg_proxies.saves.store import MISSING, STORE_FAILED, STORE_FULL, Bytes, SaveLost, StoreFailure

T = TypeVar("T")

THREADS = 8
# This share of a volume stays free, or this many bytes if that is less.
SPARE_SHARE, MAX_SPARE = 0.1, 2 * 2**30
NODE_SPARE_SHARE = 0.17  # by default the kubelet evicts pods once 15% of the images' disk is left, or 10% of its own
NODE_PATHS = ("/", "/etc/hosts")  # in a pod, these lie on those two disks
MOUNTS = Path("/proc/self/mounts")
MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
MEMORY_SHARE = 1 / 3  # of the gateway's memory, against which the files of a memory-backed volume count


class FolderStore:
    def __init__(self, location: str) -> None:
        self._root = Path(location)
        self._threads = DaemonThreads(THREADS, "eg-proxies-saves")
        self._spare = 0.0  # bytes of the disk that stay free, as `free` last found

    async def put(self, name: str, chunks: AsyncIterator[Bytes], likely_most: int) -> None:
        """There is no fsync. A file that a power cut has damaged fails its authentication."""
        unfinished = self._root / f"{name}.{secrets.token_hex(4)}.part"  # two gateways may write one name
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
                (self._root / name).parent.stat()  # if that has gone too, the volume may only be unmounted
                raise SaveLost(MISSING, str(error)) from None

        return await self._run(read)

    async def delete(self, name: str) -> None:
        await self._run(partial((self._root / name).unlink, missing_ok=True))

    async def size(self, name: str) -> int | None:
        def size() -> int | None:
            with suppress(FileNotFoundError):
                return (self._root / name).stat().st_size
            return None

        return await self._run(size)

    async def sizes(self, folder: str) -> dict[str, int]:
        def scan() -> dict[str, int]:
            found = {}
            for file in (self._root / folder).glob("*"):
                with suppress(FileNotFoundError):
                    found[f"{folder}/{file.name}"] = file.stat().st_size
            return found

        return await self._run(scan)

    async def free(self) -> float:
        def look() -> float:
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            if not os.access(self._root, os.W_OK):
                raise StoreFailure(STORE_FAILED, f"{self._root} cannot be written")
            self._spare = _spare(self._root)
            return self._free()

        return await self._run(look)

    def _free(self) -> float:
        return shutil.disk_usage(self._root).free - self._spare

    def _create(self, path: Path) -> BinaryIO:
        path.parent.mkdir(0o700, exist_ok=True)
        return open(path, "xb", opener=partial(os.open, mode=0o600))

    def _append(self, file: BinaryIO, chunk: Bytes) -> None:
        if self._free() < len(chunk):  # another replica, or another program, has taken the room
            raise StoreFailure(STORE_FULL, f"the disk of {self._root} is nearly full", Shortfall.ROOM)
        file.write(chunk)
        file.flush()

    async def _run(self, call: Callable[[], T]) -> T:
        try:
            return await self._threads.run(call)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StoreFailure(STORE_FULL, str(error), Shortfall.ROOM) from None
            raise StoreFailure(STORE_FAILED, str(error)) from None


def _spare(folder: Path) -> float:
    """How much of that folder's disk must stay free, so that the gateway is neither evicted nor killed for memory."""
    total = shutil.disk_usage(folder).total
    spare = min(total * SPARE_SHARE, MAX_SPARE)
    if _is_in_memory(folder):
        return max(spare, total - MEMORY_SHARE * _memory_limit())
    is_in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    is_nodes_disk = is_in_pod and any(shutil.disk_usage(path).total == total for path in NODE_PATHS)
    return total * NODE_SPARE_SHARE if is_nodes_disk else spare


def _is_in_memory(folder: Path) -> bool:
    mounts = map(str.split, MOUNTS.read_text(errors="replace").splitlines() if MOUNTS.exists() else ())
    kinds = {Path(point): kind for _, point, kind, *_ in mounts}
    folder = folder.resolve()
    return next((kinds[each] for each in (folder, *folder.parents) if each in kinds), "") == "tmpfs"


def _memory_limit() -> int:
    limits = (file.read_text().strip() for file in MEMORY_LIMITS if file.exists())
    machines = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machines, *(int(limit) for limit in limits if limit.isdigit())])


def _discard(file: BinaryIO, path: Path) -> None:
    with suppress(OSError):
        path.unlink()
    with suppress(OSError):
        file.close()
