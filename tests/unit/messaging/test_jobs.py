"""Jobs in a real keeper that has a port of its own, beside a process that stands for the kernel."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from eg_proxies.in_kernel import keeper
from eg_proxies.messaging.connection import KEEPER_PORT, KernelConnection, PodUnreachable
from eg_proxies.messaging.jobs import lone_keeper_program, run_as_job
from eg_proxies.messaging.kernel_code import KernelCodeError
from eg_proxies.messaging.zmq_transport import ZmqTransport

KEY = b"key"


@pytest.fixture
def kernel():
    with subprocess.Popen(["sh", "-c", "sleep 600 & wait"], start_new_session=True) as process:
        yield process
        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
async def connection(kernel):
    command = [sys.executable, "-S", "-", str(kernel.pid), keeper.NAME]
    port = int(subprocess.check_output(command, input=lone_keeper_program(KEY), text=True))  # noqa: ASYNC221
    address = {"ip": "127.0.0.1", "key": KEY, "signature_scheme": "hmac-sha256", KEEPER_PORT: port}
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address["iopub_port"] = unused.getsockname()[1]
        with closing(KernelConnection(partial(ZmqTransport, logging.getLogger(), 0), address)) as made:
            keepers_id = await said_by(made, b"import os; os.write(3, b'%10d' % os.getppid())", 10)
            yield made
    os.kill(int(keepers_id), signal.SIGKILL)


async def said_by(connection, program, size):
    with closing(await connection.transport.open_job(program)) as stream:
        await stream.fill(memoryview(said := bytearray(size)))
    return said


def is_paused(process):
    return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] == "T"


async def is_paused_soon(process, wanted=True):
    for _ in range(3000):
        if is_paused(process) == wanted:
            return True
        await asyncio.sleep(0.01)
    return False


async def test_jobs_run_side_by_side_and_return_their_results_or_errors(connection, tmp_path):
    with closing(await connection.transport.open_job(b"import os; os.read(3, 1)")):
        assert await run_as_job(connection, "home", {"path": str(tmp_path)}) == ""
        with pytest.raises(KernelCodeError, match="keeper raised FileNotFoundError"):
            await run_as_job(connection, "home", {"path": str(tmp_path / "missing")})


@pytest.mark.parametrize("forgery", ["the password as the secret", "an earlier nonce", "other code", "too large"])
async def test_the_password_alone_runs_nothing(connection, forgery):
    def asks(forge):
        with socket.create_connection(("127.0.0.1", connection.address[KEEPER_PORT]), 30) as caller:
            caller.sendall(b"job " + keeper.password_for(KEY))
            with caller.makefile("rb") as said:
                caller.sendall(forge(said.read(keeper.IOPUB_GREETING_SIZE + keeper.NONCE_SIZE)[-keeper.NONCE_SIZE :]))
                return said.read()

    def signed(nonce):
        overheard.append(keeper.signed_job(program, nonce, keeper.job_secret_for(KEY)))
        return overheard[-1]

    program, overheard = b"import os; os.write(3, b'ran')", []
    assert asks(signed) == b"ran"
    forgeries = {
        "the password as the secret": lambda nonce: keeper.signed_job(program, nonce, keeper.password_for(KEY)),
        "an earlier nonce": lambda _: overheard[0],
        "other code": lambda nonce: signed(nonce).replace(b"'ran'", b"'bad'"),
        "too large": lambda _: b"\xff" * 4,
    }
    assert asks(forgeries[forgery]) == b""


async def test_what_a_job_has_paused_goes_on_even_if_the_job_is_killed(connection, kernel):
    program = b"import os, sys; os.write(0, sys.argv[-1].encode()); os.kill(int(sys.argv[-1]), 19); os.read(3, 1); "
    with closing(await connection.transport.open_job(program + b"os.kill(os.getpid(), 9)")):
        assert await is_paused_soon(kernel.pid)
    assert await is_paused_soon(kernel.pid, wanted=False)


async def test_a_pod_with_no_keeper_differs_from_one_that_cannot_be_reached(connection):
    with closing(_at(connection, connection.address["iopub_port"])) as transport, pytest.raises(PodUnreachable):
        await transport.open_job(b"")
    async with await asyncio.start_server(lambda _, writer: writer.write(bytes(10)), "127.0.0.1") as server:
        with closing(_at(connection, server.sockets[0].getsockname()[1])) as transport:
            assert await transport.open_job(b"") is None


def _at(connection, port):
    return ZmqTransport(logging.getLogger(), 0, connection.address | {KEEPER_PORT: port}, print)
