"""Runs a module of `in_kernel` in a kernel, and talks to it over a connection of its own.

The code travels as a user expression of a silent request, which no history, input filter or notebook sees.
"""

import asyncio
import inspect
import json
import secrets
from collections.abc import Callable, Coroutine
from contextlib import closing
from functools import partial
from importlib.resources import files
from typing import Any, TypeVar

import cloudpickle

from eg_proxies.in_kernel.frames import HEAD, LARGEST
from eg_proxies.messaging.connection import KernelConnection, Stream
from eg_proxies.messaging.message import PROBE_PREFIX
from eg_proxies.model.tasks import unless, within
from eg_proxies.model.types import Json
from eg_proxies.saves.store import SaveError

T = TypeVar("T")

PACKAGE = "eg_proxies.in_kernel"
ANSWER_WAIT = 15.0
ABORTED_PAUSE = 0.05
NO_ANSWER = "the kernel stopped answering"

_SHARED = ("frames", "watchdog", "reasons", "rebuild", "cloudpickle", "module_objects", "environment", "session")
# Each entry point, after the modules that it needs.
_MODULES = {
    "listen": ("listen",),
    "save": (*_SHARED, "arrays", "pickling", "survey", "save"),
    "restore": (*_SHARED, "restore"),
}


def _source(name: str) -> str:
    if name == "cloudpickle":
        return inspect.getsource(cloudpickle.cloudpickle)
    return (files(PACKAGE) / f"{name}.py").read_text("utf-8")


def _expression(names: tuple[str, ...]) -> str:
    """Up to its arguments. It uses no name of the notebook's, where even `exec` may have been redefined."""
    sources = {"eg_proxies": "", PACKAGE: "", **{f"{PACKAGE}.{name}": _source(name) for name in names}}
    load = f"__import__('builtins').exec({_source('bootstrap')!r}, scope)"
    return f"(lambda scope, arguments: {load} or scope['run']({sources!r}, arguments))({{}}, "


_EXPRESSIONS = {entry: _expression(names) for entry, names in _MODULES.items()}


def expression(entry: str, arguments: Json) -> str:
    return f"{_EXPRESSIONS[entry]}{arguments!r})"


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
        match await within(ANSWER_WAIT, _call(connection, "listen", {}, prefix)):
            case {"port": int(port), "descriptor": int(descriptor)} if 0 < port < 2**16:
                stream = await within(ANSWER_WAIT, connection.transport.open_stream(port))
            case _:
                raise SaveError("this kind of kernel cannot do it")
        with closing(stream):
            await stream.send(token.encode())
            running = _call(connection, entry, {"descriptor": descriptor, "token": token, **arguments}, prefix)
            return await unless(talk(stream), running)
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


async def _call(connection: KernelConnection, entry: str, arguments: Json, prefix: str) -> Any:
    content = {"code": "", "silent": True, "store_history": False, "allow_stdin": False, "stop_on_error": False}
    content |= {"user_expressions": {entry: expression(entry, arguments)}}
    # Just after a cell's error, such as its interrupt, a kernel aborts whatever request arrives.
    ask = partial(connection.ask, "shell", "execute_request", content, prefix)
    reply = await ask()
    while reply.field("status") == "aborted":
        await asyncio.sleep(ABORTED_PAUSE)
        reply = await ask()
    match reply.content:
        case {"payload": [*_, {"source": "eg-proxies", "result": result}]}:
            return result
        case {"user_expressions": {**results}} if isinstance(failed := results.get(entry), dict):
            error = f"{failed.get('ename')}: {failed.get('evalue')}"[:200]
            raise SaveError(f"the kernel raised {printable(error)}")
    raise SaveError("this kind of kernel cannot do it")


def printable(text: str) -> str:
    """A kernel's words are shown in notices, where they must not colour or rewrite the rest."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)
