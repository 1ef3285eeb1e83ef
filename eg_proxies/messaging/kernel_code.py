"""Runs a module of `in_kernel` in a kernel.

The code travels as a user expression of a silent request, which no history, input filter or notebook sees.
"""

import asyncio
import inspect
import json
import re
import zlib
from base64 import b64encode
from collections.abc import Iterator
from functools import cache, partial
from importlib.abc import Traversable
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

_IMPORT = re.compile(rf"from ({re.escape(PACKAGE)}[\w.]*) import (\([^)]*|.*)")


class KernelCodeError(ExpectedError):
    """Its message is a clause."""


def _sources(folder: Traversable, package: str) -> Iterator[tuple[str, str]]:
    for each in folder.iterdir():
        if each.is_dir():
            yield from _sources(each, f"{package}.{each.name}")
        elif each.name.endswith(".py"):
            yield f"{package}.{each.name[:-3]}".removesuffix(".__init__"), each.read_text("utf-8")


_SOURCES = dict(_sources(files(PACKAGE), PACKAGE)) | {
    f"{PACKAGE}.cloudpickle": inspect.getsource(cloudpickle.cloudpickle)
}


@cache
def _packed(entry: str) -> bytes:
    """The source of that module, and of all that it may import. A subpackage is sent whole."""
    needed, pending = {"eg_proxies": "", PACKAGE: ""}, [entry]
    while pending:
        if (name := pending.pop()) in _SOURCES and name not in needed:
            needed[name] = _SOURCES[name]
            pending += [name.rpartition(".")[0], *(each for each in _SOURCES if each.startswith(f"{name}."))]
            for module, names in _IMPORT.findall(needed[name]):
                pending += [module, *(f"{module}.{each}" for each in re.findall(r"\w+", names))]
    return b64encode(zlib.compress(json.dumps(needed).encode(), 9))  # each request copies it several times


def _expression(entry: str) -> str:
    """Up to its arguments. It uses no name of the notebook's, where even `exec` may have been redefined."""
    load = f"__import__('builtins').exec({_SOURCES[f'{PACKAGE}.bootstrap']!r}, scope)"
    return f"(lambda scope, arguments: {load} or scope['run']({_packed(entry)!r}, {entry!r}, arguments))({{}}, "


_EXPRESSIONS = {
    name.removeprefix(f"{PACKAGE}."): _expression(name) for name, source in _SOURCES.items() if "\ndef main(" in source
}


def _request(entry: str, arguments: Json) -> Json:
    content = {"code": "", "silent": True, "store_history": False, "allow_stdin": False, "stop_on_error": False}
    return content | {"user_expressions": {entry: f"{_EXPRESSIONS[entry]}{arguments!r})"}}


def program_for(runner: str, entry: str, *arguments: object) -> str:
    """The source of a whole program, which hands that module to that function of `bootstrap.py`."""
    name = f"{PACKAGE}.{entry}"
    return f"{_SOURCES[f'{PACKAGE}.bootstrap']}\n{runner}(*{(_packed(name), name, *arguments)!r})"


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
