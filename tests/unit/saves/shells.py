"""Saves from one real IPython process and restores into another, through the code that the gateway uses."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from eg_proxies.manifests.ownership import GatewayIdentity
from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.tcp_stream import TcpStream
from eg_proxies.model.variables import Save
from eg_proxies.saves.file_format import Header
from eg_proxies.saves.folder import FolderStore
from eg_proxies.saves.transfers import Transfer

HEADER = Header("lab/one.save", "kernel", GatewayIdentity("instance", "address", "", False))


class Shell:
    """It is its own transport."""

    def __init__(self, process):
        self.process = process
        self._requests = asyncio.Queue()
        self.connection = KernelConnection(self._connect, {})

    def _connect(self, address, on_message):
        self.serving = asyncio.ensure_future(self._serve(on_message))
        return self

    async def _serve(self, on_message):
        while True:
            request = await self._requests.get()
            self.process.stdin.write(request.frames[3] + b"\n")
            if not (line := await self.process.stdout.readline()):
                return
            on_message(Message.make("shell", "execute_reply", json.loads(line), request.header))

    def send(self, message):
        self._requests.put_nowait(message)

    async def open_stream(self, port):
        return await TcpStream.open("127.0.0.1", port)

    async def run(self, code):
        reply = await self.connection.ask("shell", "execute_request", {"code": code})
        assert reply.field("status") == "ok", f"{reply.field('error')} in:\n{code}"

    async def save(self, folder, room=2**40, seconds=60, memory_limit=None):
        async def grant(written):
            return room, "too large"

        store = FolderStore(str(folder))
        await store.free()
        return await Transfer(self.connection, seconds, memory_limit).save(store, HEADER, grant, lambda _: True)

    async def trial(self):
        async def grant(written):
            return 2**40, ""

        return await Transfer(self.connection, 60, None).trial(grant)

    async def restore(self, folder, size, seconds=60, memory_limit=None):
        save = Save(str(folder), HEADER.name, size)
        return await Transfer(self.connection, seconds, memory_limit).restore(FolderStore(str(folder)), save, "kernel")


@asynccontextmanager
async def shell(folder, **env):
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-I",
        Path(__file__).with_name("shell_process.py"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        cwd=folder,
        env=os.environ | {"IPYTHONDIR": str(folder / ".ipython"), "OPENBLAS_NUM_THREADS": "1"} | env,
    )
    made = Shell(process)
    try:
        yield made
    finally:
        made.serving.cancel()
        process.kill()
        await process.wait()


@asynccontextmanager
async def woken(folder, code, between=lambda: None, **limits):
    """Yields a shell that has restored what `code` made in another, and what its user would be told."""
    async with shell(folder) as first, shell(folder) as second:
        await first.run(code)
        saved = await first.save(folder / "saves", **limits)
        between()
        loaded = await second.restore(folder / "saves", saved.size, limits.get("seconds", 60))
        yield second, replace(saved, count=loaded.count, left_out=saved.left_out + loaded.left_out)
