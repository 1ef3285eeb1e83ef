"""Runs a module of `in_kernel` in a kernel.

The code travels as a user expression of a silent request, which no history, input filter or notebook sees.
"""

import asyncio
import inspect
import json
import zlib
from base64 import b64encode
from functools import partial
from importlib.resources import files
from typing import Any

import cloudpickle

from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.messaging.message import PROBE_PREFIX, Message
from eg_proxies.model.errors import ExpectedError
from eg_proxies.model.types import Json

PACKAGE = "eg_proxies.in_kernel"
ABORTED_PAUSE = 0.05
CANNOT = "this kind of kernel cannot do it"

_HELPERS = ("frames", "watchdog", "reasons", "rebuild", "cloudpickle", "module_objects", "environment")
_SHARED = (*_HELPERS, "lobby", "listen", "session")
# Each entry point, after the modules that it needs.
_MODULES = {
    "close_ports": ("lobby", "keeper", "close_ports"),
    "listen": ("lobby", "listen"),
    "save": (*_SHARED, "arrays", "pickling", "survey", "save"),
    "restore": (*_SHARED, "restore"),
    "warm_imports": ("warm_imports",),
    "claim": ("claim",),
    "home": ("home",),
}


class KernelCodeError(ExpectedError):
    """Its message is a clause."""


def _source(name: str) -> str:
    if name == "cloudpickle":
        return inspect.getsource(cloudpickle.cloudpickle)
    return (files(PACKAGE) / f"{name}.py").read_text("utf-8")


def _expression(names: tuple[str, ...]) -> str:
    """Up to its arguments. It uses no name of the notebook's, where even `exec` may have been redefined."""
    sources = {"eg_proxies": "", PACKAGE: "", **{f"{PACKAGE}.{name}": _source(name) for name in names}}
    packed = b64encode(zlib.compress(json.dumps(sources).encode(), 9))  # each request copies it several times
    load = f"__import__('builtins').exec({_source('bootstrap')!r}, scope)"
    return f"(lambda scope, arguments: {load} or scope['run']({packed!r}, arguments))({{}}, "


_EXPRESSIONS = {entry: _expression(names) for entry, names in _MODULES.items()}


def _request(entry: str, arguments: Json) -> Json:
    content = {"code": "", "silent": True, "store_history": False, "allow_stdin": False, "stop_on_error": False}
    return content | {"user_expressions": {entry: f"{_EXPRESSIONS[entry]}{arguments!r})"}}


def start_in_kernel(connection: KernelConnection, entry: str, arguments: Json) -> None:
    """Have the kernel call that module's `main` when it gets to it, and wait for nothing."""
    if not connection.closed:
        request = Message.make("shell", "execute_request", _request(entry, arguments), prefix=PROBE_PREFIX)
        connection.transport.send(request)


async def run_in_kernel(connection: KernelConnection, entry: str, arguments: Json, prefix: str = PROBE_PREFIX) -> Any:
    """Return what that module's `main` returns. Raises a KernelCodeError."""
    # Just after a cell's error, such as its interrupt, a kernel aborts whatever request arrives.
    ask = partial(connection.ask, "shell", "execute_request", _request(entry, arguments), prefix)
    reply = await ask()
    while reply.field("status") == "aborted":
        await asyncio.sleep(ABORTED_PAUSE)
        reply = await ask()
    match reply.content:
        case {"payload": [*_, {"source": "eg-proxies", "result": result}]}:
            return result
        case {"user_expressions": {**results}} if isinstance(failed := results.get(entry), dict):
            error = f"{failed.get('ename')}: {failed.get('evalue')}"[:200]
            raise KernelCodeError(f"the kernel raised {printable(error)}")
    raise KernelCodeError(CANNOT)


def printable(text: str) -> str:
    """A kernel's words are shown in notices, where they must not colour or rewrite the rest."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)
