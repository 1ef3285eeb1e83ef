"""Runs a module of `in_kernel` in a kernel.

The code travels as a user expression of a silent request, which no history, input filter or notebook sees.
An R kernel has the same entry points in `in_kernel/r`, and only the request differs.
"""

import asyncio
import inspect
import json
import re
import zlib
from base64 import b64encode
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from importlib.abc import Traversable
from importlib.resources import files
from typing import Any

import cloudpickle

from eg_proxies.in_kernel.keeper import NAME
from eg_proxies.messaging.connection import KEEPER_PORT, KernelConnection
from eg_proxies.messaging.message import PROBE_PREFIX, Message
from eg_proxies.model.errors import ExpectedError
from eg_proxies.model.tasks import within
from eg_proxies.model.types import Json

PACKAGE = "eg_proxies.in_kernel"
ABORTED_PAUSE = 0.05
FLUSH_WAIT = 2.0
CANNOT = "this kind of kernel cannot do it"
WHAT_R_NEEDS = "An R kernel can save only if its image has IRkernel on R 4.2 or later, and Python 3.8 or later."

_IMPORT = re.compile(rf"from ({re.escape(PACKAGE)}[\w.]*) import (\([^)]*|.*)")
_SILENT: Json = {"silent": True, "store_history": False, "allow_stdin": False, "stop_on_error": False}
# IRkernel makes `quit` a method of its executor, which holds the request, and the payload of the reply.
_R_CODE = """base::invisible(base::eval(base::quote(local({
    kernel <- environment(quit)
    request <- kernel$current_request$content$user_expressions
    eval(parse(text = request$source, keep.source = FALSE))
    NULL
})), base::baseenv()))"""
_R_SOURCE = "\n".join(
    (files(PACKAGE) / "r" / f"{name}.R").read_text("utf-8") for name in ("values", "tables", "settings", "commands")
)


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
    return b64encode(zlib.compress(json.dumps(needed).encode()))  # each request copies it several times


def _expression(entry: str) -> str:
    """Up to its arguments. It uses no name of the notebook's, where even `exec` may have been redefined."""
    load = f"__import__('builtins').exec({_SOURCES[f'{PACKAGE}.bootstrap']!r}, scope)"
    return f"(lambda scope, arguments: {load} or scope['run']({_packed(entry)!r}, {entry!r}, arguments))({{}}, "


_EXPRESSIONS = {
    name.removeprefix(f"{PACKAGE}."): _expression(name) for name, source in _SOURCES.items() if "\ndef main(" in source
}


def _request(connection: KernelConnection, entry: str, arguments: Json) -> Json:
    if is_saving_r(connection.address):
        return _r_request(entry, arguments)
    return _SILENT | {"code": "", "user_expressions": {entry: f"{_EXPRESSIONS[entry]}{arguments!r})"}}


def _r_request(entry: str, arguments: Json) -> Json:
    """IRkernel publishes a request's code to any subscriber, so the secrets lie in a field that it ignores."""
    fields = {
        "source": _R_SOURCE,
        "name": NAME,  # by which nobody takes the helper for a job of the notebook's
        "loader": _SOURCES[f"{PACKAGE}.r.loader"],
        "program": json.dumps(program_for("call", "r.helper", {})),
        "token": arguments.get("token", entry),
        "call": json.dumps([entry, arguments]),
    }
    return _SILENT | {"code": _R_CODE, "user_expressions": fields}


def is_saving_r(address: Json) -> bool:
    """Whether that is the address of an R kernel that has passed `start_r`. No other has a keeper beside it."""
    return KEEPER_PORT in address


async def start_r(connection: KernelConnection, keeper_program: str) -> None:
    """Prepare a new R kernel for saves, and start its keeper. After a KernelCodeError it runs on, and saves nothing."""
    port = await _result(connection, "start", _r_request("start", {"keeper": keeper_program, "name": NAME}))
    if not isinstance(port, int) or not 0 < port < 2**16:
        raise KernelCodeError(CANNOT)
    connection.address[KEEPER_PORT] = port


async def flush_r(connection: KernelConnection) -> None:
    """Have an idle R kernel write out its open files, which its keeper cannot ask for. Others are left alone."""
    if is_saving_r(connection.address):
        with suppress(KernelCodeError, asyncio.TimeoutError):
            await within(FLUSH_WAIT, run_in_kernel(connection, "flush", {}))


def program_for(runner: str, entry: str, *arguments: object) -> str:
    """The source of a whole program, which hands that module to that function of `bootstrap.py`."""
    name = f"{PACKAGE}.{entry}"
    return f"{_SOURCES[f'{PACKAGE}.bootstrap']}\n{runner}(*{(_packed(name), name, *arguments)!r})"


def start_in_kernel(connection: KernelConnection, entry: str, arguments: Json) -> None:
    """Have the kernel call that module's `main` when it gets to it, and wait for nothing."""
    if not connection.closed:
        request = Message.make("shell", "execute_request", _request(connection, entry, arguments), prefix=PROBE_PREFIX)
        connection.transport.send(request)


async def run_in_kernel(connection: KernelConnection, entry: str, arguments: Json, prefix: str = PROBE_PREFIX) -> Any:
    """Return what that module's `main` returns. Raises a KernelCodeError."""
    return await _result(connection, entry, _request(connection, entry, arguments), prefix)


async def _result(connection: KernelConnection, entry: str, request: Json, prefix: str = PROBE_PREFIX) -> Any:
    # Just after a cell's error, such as its interrupt, a kernel aborts whatever request arrives.
    ask = partial(connection.ask, "shell", "execute_request", request, prefix)
    reply = await ask()
    while reply.field("status") in ("aborted", "abort"):  # the second is IRkernel's, for the interrupt itself
        await asyncio.sleep(ABORTED_PAUSE)
        reply = await ask()
    match reply.content:
        case {"payload": [*_, {"source": "eg-proxies", "result": result}]}:
            return result
        case {"payload": [*_, {"source": "eg-proxies", "error": str(error)}]}:
            raise KernelCodeError(f"the kernel raised {printable(error[:200])}")
        case {"user_expressions": {**results}} if isinstance(failed := results.get(entry), dict):
            error = f"{failed.get('ename')}: {failed.get('evalue')}"[:200]
            raise KernelCodeError(f"the kernel raised {printable(error)}")
    raise KernelCodeError(CANNOT)


def printable(text: str) -> str:
    """A kernel's words are shown in notices, where they must not colour or rewrite the rest."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)
