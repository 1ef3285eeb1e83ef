"""A store of saves in memory, and a kernel's side of a save and a restore. Its variables are the cells it has run."""

import ast
import asyncio
import json
import math
from contextlib import suppress

from eg_proxies.in_kernel import frames
from eg_proxies.saves.store import MISSING, STORE_FAILED, SaveLost, StoreFailure

from .virtual_time import now


class SaveStore:
    """One gateway's way to the saves."""

    def __init__(self, gateway):
        self._gateway = gateway
        self._files = gateway.world.saves
        self.stalled_until = self.failing_until = 0

    async def put(self, name, chunks):
        await self._reach()
        try:
            async for chunk in chunks:
                self._files[f"{name}.part"] = self._files.get(f"{name}.part", b"") + chunk
                await self._reach()
            self._files[name] = self._files[f"{name}.part"]
        finally:
            if self._gateway.alive:
                self._files.pop(f"{name}.part", None)

    async def read(self, name, start, size):
        await self._reach()
        if name not in self._files:
            raise SaveLost(MISSING)
        return self._files[name][start : start + size]

    async def delete(self, name):
        await self._reach()
        self._files.pop(name, None)

    async def sizes(self, folder):
        await self._reach()
        return {name: len(data) for name, data in self._files.items()}

    async def free(self):
        return math.inf

    async def _reach(self):
        await asyncio.sleep(max(0.002, self.stalled_until - now()))
        if now() < self.failing_until or not self._gateway.alive:
            raise StoreFailure(STORE_FAILED)


class StreamEnd:
    """Of a connection to a kernel, on which nothing moves while its node is cut off."""

    def __init__(self, kernel, other=None):
        self._kernel = kernel
        self.incoming = asyncio.StreamReader()
        self.other = other or StreamEnd(kernel, self)
        self.closed = asyncio.Event()

    async def send(self, data):
        await asyncio.sleep(max(0.001, self._kernel.cut_until - now()))
        if self.closed.is_set():
            raise ConnectionResetError
        self.other.incoming.feed_data(bytes(data))

    async def fill(self, target):
        try:
            target[:] = await self.incoming.readexactly(len(target))
        except asyncio.IncompleteReadError:
            raise ConnectionResetError from None

    def close(self):
        for end in (self, self.other):
            end.closed.set()
            end.incoming.feed_eof()

    async def read_frame(self):
        await self.fill(head := bytearray(frames.HEAD.size))
        kind, size = frames.HEAD.unpack(head)
        await self.fill(payload := bytearray(size))
        return kind, json.loads(payload)

    async def work_for(self, seconds):
        """As the real code does, it gives up when the gateway hangs up."""
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.closed.wait(), seconds)
            raise ConnectionResetError


async def run_in_kernel(kernel, expressions):
    """The payload of the reply to one of the gateway's own requests."""
    [(entry, code)] = expressions.items()
    if entry == "listen":
        kernel.listening = asyncio.get_running_loop().create_future()
        return {"port": 1, "descriptor": 1}
    arguments = ast.literal_eval(code.rpartition("({}, ")[2][:-1])
    if entry == "warm_imports":
        return []
    if entry == "claim":
        kernel.claims.append(arguments["variables"]["KERNEL_ID"])
        return None
    stream = await kernel.listening
    with suppress(ConnectionResetError):
        await stream.fill(bytearray(len(arguments["token"])))
        await stream.work_for(kernel.transfer_time)
        await (_restore(kernel, stream) if entry == "restore" else _save(kernel, stream, arguments["is_trial"]))
    stream.close()
    return None


async def _save(kernel, stream, is_trial):
    data = frames.encode(frames.DATA, kernel.variables) + frames.encode(frames.END, None)
    await stream.send(frames.encode(frames.ROOM, getattr(kernel, "expected_size", len(data))))
    await stream.read_frame()
    await stream.send((b"" if is_trial else data) + _report(kernel))
    if not is_trial:
        await stream.read_frame()
        await asyncio.sleep(30)


async def _restore(kernel, stream):
    _, variables = await stream.read_frame()
    await stream.read_frame()
    kernel.on_restore(variables)
    kernel.variables = variables
    await stream.send(_report(kernel))


def _report(kernel):
    return frames.encode(frames.REPORT, {"count": len(kernel.variables), "size": 1, "left_out": [], "unnamed": 0})
