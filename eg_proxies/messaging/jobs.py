"""Runs a module of `in_kernel` beside the kernel, in a child of its keeper. That works whatever the kernel is doing."""

import json
from contextlib import closing
from typing import Any

from eg_proxies.in_kernel import frames, keeper
from eg_proxies.in_kernel.bootstrap import OUTCOME
from eg_proxies.messaging.connection import KernelConnection, Stream
from eg_proxies.messaging.kernel_code import CANNOT, KernelCodeError, printable, program_for
from eg_proxies.model.types import Json


class NoKeeper(KernelCodeError):
    def __init__(self) -> None:
        super().__init__(CANNOT)


async def open_job(connection: KernelConnection, entry: str, arguments: Json) -> Stream:
    """Start that module's `main`, and return the other end of its connection, which the caller must close.

    Raises NoKeeper, or what `Transport.open_job` raises.
    """
    program = program_for("run_job", entry, arguments, keeper.JOB_CONNECTION)
    if (stream := await connection.transport.open_job(program.encode())) is None:
        raise NoKeeper
    return stream


async def run_as_job(connection: KernelConnection, entry: str, arguments: Json) -> Any:
    """Return what that module's `main` returns. Raises a KernelCodeError, OSError or asyncio.TimeoutError.

    The job's own time has no bound.
    """
    with closing(await open_job(connection, entry, arguments)) as stream:
        await stream.fill(memoryview(head := bytearray(frames.HEAD.size)))
        kind, size = frames.HEAD.unpack(head)
        if kind != OUTCOME or size > frames.MAX_PAYLOAD:
            raise KernelCodeError(CANNOT)
        await stream.fill(memoryview(payload := bytearray(size)))
    try:
        outcome = json.loads(payload)
    except (ValueError, RecursionError):
        outcome = None
    if not (isinstance(outcome, dict) and "result" in outcome):
        raise KernelCodeError(failure_of(outcome))
    return outcome["result"]


def failure_of(outcome: object) -> str:
    """The clause for a job that has ended with that frame, and without doing its work."""
    match outcome:
        case {"error": str(error)}:
            return f"the kernel's keeper raised {printable(error[:200])}"
    return CANNOT


def lone_keeper_program(key: bytes) -> str:
    """The Python program that starts a keeper beside a kernel of another language, and prints its port.

    Run it as `python3 -S - KERNELS_PID eg-proxies-keeper`, and put the port in the address as `KEEPER_PORT`.
    """
    secrets = {"password": keeper.password_for(key), "job_secret": keeper.job_secret_for(key)}
    return program_for("call", "lone_keeper", secrets)
