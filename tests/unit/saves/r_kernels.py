"""A real IRkernel in a process of its own, which is saved and restored through the code that the gateway uses."""

import asyncio
import json
import os
import shutil
import signal
import socket
import sys
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

from eg_proxies.messaging.connection import KERNEL_PORTS, KernelConnection
from eg_proxies.messaging.jobs import lone_keeper_program
from eg_proxies.messaging.kernel_code import start_r
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.zmq_transport import ZmqTransport

from .shells import LOG, Shell, stores_in

RSCRIPT = os.environ.get("EGLAB_RSCRIPT") or shutil.which("Rscript")
# Enterprise Gateway's launcher too leaves variables in the global environment.
LAUNCHER = "connection_file <- commandArgs(TRUE); pid <- Sys.getpid(); range <- NA; IRkernel::main(connection_file)"


class RKernel(Shell):
    def __init__(self, process, folder, address):
        self.stores, self.process, self.heard = stores_in(folder), process, []
        self.connection = KernelConnection(partial(ZmqTransport, LOG, 0), address)
        self.connection.on_message = self.heard.append

    async def output(self, code):
        """What a notebook would show, with any error."""
        content = {"code": code, "silent": False, "store_history": True, "allow_stdin": False}
        self.connection.transport.send(request := Message.make("shell", "execute_request", content))
        while not any(each.parent_id == request.id and each.execution_state == "idle" for each in self.heard):
            assert self.process.returncode is None, "R has died"
            await asyncio.sleep(0.005)
        await self.connection.ask("shell", "kernel_info_request")  # after an error, R aborts what it finds waiting
        contents = [each.content for each in self.heard if each.parent_id == request.id and each.channel == "iopub"]
        self.heard.clear()
        return "".join(
            each.get("text")
            or each.get("data", {}).get("text/plain")
            or ("ERROR " + each["evalue"] if "evalue" in each else "")
            for each in contents
        )

    async def run(self, code):
        said = await self.output(code)
        assert "ERROR" not in said, f"{said} in:\n{code}"
        return said

    def memory(self, field="VmRSS"):
        rows = dict(line.split(":") for line in Path(f"/proc/{self.process.pid}/status").read_text().splitlines())
        return int(rows[field].split()[0]) * 1024


def _free_ports():
    with ExitStack() as stack:
        return {
            name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in KERNEL_PORTS
        }


@asynccontextmanager
async def r_kernel(folder, *, starts=True, **env):
    address = {"ip": "127.0.0.1", "transport": "tcp", "signature_scheme": "hmac-sha256", "key": "key", **_free_ports()}
    (file := folder / f"kernel-{address['shell_port']}.json").write_text(json.dumps(address))
    own = {"HOME": str(folder), "TMPDIR": str(folder), "LANG": "C.UTF-8", "TZ": "UTC", "PYSPARK_PYTHON": sys.executable}
    process = await asyncio.create_subprocess_exec(
        RSCRIPT, "-e", LAUNCHER, file, cwd=folder, env=os.environ | own | {"OPENBLAS_NUM_THREADS": "1"} | env
    )
    kernel, keeper = RKernel(process, folder, address | {"key": b"key"}), None
    try:
        await kernel.connection.listen("shell")
        if starts:
            await start_r(kernel.connection, lone_keeper_program(b"key"))
            job = b"import os; os.write(3, b'%10d' % os.getppid())"
            with closing(await kernel.connection.transport.open_job(job)) as stream:
                await stream.fill(memoryview(keeper := bytearray(10)))
        yield kernel
    finally:
        kernel.connection.close()
        with suppress(ProcessLookupError):
            process.kill()
        if keeper:
            os.kill(int(keeper), signal.SIGKILL)
        await process.wait()


@asynccontextmanager
async def woken(folder, code, between=lambda: None, **limits):
    """Yields a kernel that has restored what `code` made in another, and what its user would be told."""
    async with r_kernel(folder) as first:
        await first.run(code)
        saved, _ = await first.save(**limits)
    between()
    async with r_kernel(folder) as second:
        second.saved = saved
        yield second, await second.restore(saved)
