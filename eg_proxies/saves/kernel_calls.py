"""Talks to a module of `in_kernel` over a connection of its own, while it runs in a kernel."""

import asyncio
import json
import secrets
from collections.abc import Callable, Coroutine
from contextlib import closing
from typing import Any, TypeVar

from eg_proxies.in_kernel.frames import HEAD, LARGEST
from eg_proxies.messaging.connection import KernelConnection, Stream
from eg_proxies.messaging.kernel_code import CANNOT, KernelCodeError, run_in_kernel
from eg_proxies.messaging.message import PROBE_PREFIX
from eg_proxies.model.tasks import unless, within
from eg_proxies.model.types import Json
from eg_proxies.saves.store import SaveError

T = TypeVar("T")

ANSWER_WAIT = 15.0
NO_ANSWER = "the kernel stopped answering"


async def converse(
    connection: KernelConnection,
    entry: str,
    arguments: Json,
    talk: Callable[[Stream], Coroutine[Any, Any, T]],
    prefix: str = PROBE_PREFIX,
) -> T:
    """The result of `talk`. The kernel's side ends when the stream closes, so cancelling this frees the kernel."""
    token = secrets.token_hex(16)
    try:
        match await within(ANSWER_WAIT, run_in_kernel(connection, "listen", {}, prefix)):
            case {"port": int(port), "descriptor": int(descriptor)} if 0 < port < 2**16:
                stream = await within(ANSWER_WAIT, connection.transport.open_stream(port))
            case _:
                raise SaveError(CANNOT)
        with closing(stream):
            await stream.send(token.encode())
            running = run_in_kernel(connection, entry, {"descriptor": descriptor, "token": token, **arguments}, prefix)
            return await unless(talk(stream), running)
    except KernelCodeError as error:
        raise SaveError(str(error)) from None
    except (OSError, asyncio.TimeoutError) as error:
        raise SaveError(NO_ANSWER, repr(error)) from None


async def read_head(stream: Stream) -> tuple[bytes, int]:
    await asyncio.sleep(0)  # a kernel that sends as fast as we read must not keep the event loop
    kind, size = HEAD.unpack(await read(stream, HEAD.size))
    if size > LARGEST:
        raise SaveError(NO_ANSWER, f"it sent a frame of {size} bytes")
    return kind, size


async def read(stream: Stream, size: int) -> bytearray:
    await stream.fill(memoryview(data := bytearray(size)))
    return data


async def read_json(stream: Stream, size: int) -> Any:
    try:
        return json.loads(await read(stream, size))
    except (ValueError, RecursionError):
        raise SaveError(NO_ANSWER, "it sent a frame that is not JSON") from None
