"""Saves from one real IPython process and restores into another, through the code that the gateway uses."""

import asyncio
import json
import logging
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from unittest.mock import patch

from eg_proxies.config.precedence import resolve
from eg_proxies.kube.gateways import ThisGateway
from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.zmq_transport import TcpStream
from eg_proxies.model.tasks import Tasks
from eg_proxies.saves.kernel_saves import KernelSaves, Subject
from eg_proxies.saves.stores import SaveStores, open_store
from eg_proxies.saves.transfer import Transfer

LOG = logging.getLogger(__name__)


def stores_in(folder, opener=open_store):
    return SaveStores(LOG, Tasks(LOG), str(folder / "saves"), opener)


def saves_of(stores, user="ada", kernel_id="kernel"):
    return KernelSaves(stores, ThisGateway(None, lambda: "address", None, False), "lab", kernel_id, user)


class Shell:
    """It is its own transport."""

    def __init__(self, process, folder):
        self.stores = stores_in(folder)
        self.process = process
        self.has_died = False
        self._requests = asyncio.Queue()
        self.connection = KernelConnection(self._connect, {})

    def _connect(self, address, on_message):
        self.serving = asyncio.ensure_future(self._serve(on_message))
        return self

    async def _serve(self, on_message):
        while True:
            request = await self._requests.get()
            if not self.has_died:
                self.process.stdin.write(request.frames[3] + b"\n")
                if not (line := await self.process.stdout.readline()):
                    return
                self.has_died = line == b"\n"  # says the process that had forked it
            reply = {"status": "error", "error": "the kernel has died"} if self.has_died else json.loads(line)
            on_message(Message.make("shell", "execute_reply", reply, request.header))

    def send(self, message):
        self._requests.put_nowait(message)

    async def open_stream(self, port):
        return await TcpStream.open("127.0.0.1", port)

    async def run(self, code):
        reply = await self.connection.ask("shell", "execute_request", {"code": code})
        assert reply.field("status") == "ok", f"{reply.field('error')} in:\n{code}"

    def pod(self, seconds=60, memory_limit=None, **settings):
        """Files are off, since this process sees the whole machine's, and a restore of those would change them."""
        settings = resolve({}, {"save_files": False} | settings, {}).checked()
        return Subject(self.connection, memory_limit, seconds, settings)

    async def save(self, must_be_whole=False, **limits):
        """Returns the save, if there is one, and its variables. The shell carries on."""
        made = [None]

        async def commit(save, variables):
            made.append(save)
            return True

        with patch.object(Transfer, "keep_waiting"):
            variables = await saves_of(self.stores).save(self.pod(**limits), must_be_whole=must_be_whole, commit=commit)
        return made[-1], variables

    async def trial(self, **limits):
        return await saves_of(self.stores).trial(self.pod(**limits))

    async def restore(self, save, only=None, **limits):
        variables, self.missing = await saves_of(self.stores).restore(self.pod(**limits), save, only)
        return variables


@asynccontextmanager
async def shell(folder, python=sys.executable, **env):
    own = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    process = await asyncio.create_subprocess_exec(
        python,
        "-s",
        Path(__file__).with_name("shell_process.py"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        cwd=folder,
        env=own | {"IPYTHONDIR": str(folder / ".ipython"), "OPENBLAS_NUM_THREADS": "1"} | env,
    )
    made = Shell(process, folder)
    try:
        yield made
    finally:
        made.serving.cancel()
        process.kill()
        await process.wait()


@asynccontextmanager
async def woken(folder, code, between=lambda: None, python=sys.executable, **limits):
    """Yields a shell that has restored what `code` made in another, and what its user would be told."""
    async with shell(folder, python) as first, shell(folder, python) as second:
        await first.run(code)
        second.saved, _ = await first.save(**limits)
        between()
        yield second, await second.restore(second.saved, seconds=limits.get("seconds", 60))
