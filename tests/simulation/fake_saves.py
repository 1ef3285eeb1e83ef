"""A store of saves in memory, and a kernel's side of a save and a restore.

A kernel's `variables`, the cells that it has run, are saved as one value. A test may give it more:

- `kernel.save_size`: the bytes of a value called `data`. They are real bytes, so keep to some megabytes.
- `kernel.values`: each `Value` by its name. A new pod loads one only if `kernel.modules` has its module.
- `kernel.files`: the size of each by its name. They are saved before all else.

All gateways share `world.save_bandwidth`, in bytes a second, and `world.save_capacity`, the bytes of the disk.
"""

import ast
import asyncio
import json
from contextlib import suppress
from dataclasses import asdict, dataclass

from eg_proxies.in_kernel import frames
from eg_proxies.in_kernel.bootstrap import OUTCOME
from eg_proxies.in_kernel.reasons import LeftOut, Losses, NoRoom, NotWhole
from eg_proxies.in_kernel.watchdog import OutOfTime
from eg_proxies.model.variables import Shortfall
from eg_proxies.saves.store import MISSING, STORE_FAILED, STORE_FULL, SaveLost, StoreFailure

from .virtual_time import now

CELLS, DATA = "cells", "data"
PACKET = 2**16  # transfers share the bandwidth in turns of this many bytes


@dataclass(frozen=True)
class Value:
    size: int = 0
    is_socket: bool = False  # which no save can hold
    module: str = ""  # that loading it needs
    memory_to_save: int = 0  # the least memory limit under which it can be saved
    memory_to_load: int = 0


class SaveStore:
    """One gateway's way to the saves."""

    def __init__(self, gateway):
        self._gateway = gateway
        self._world = gateway.world
        self._files = gateway.world.saves
        self.stalled_until = self.failing_until = 0

    async def put(self, name, chunks, likely_most):
        await self._reach()
        part = f"{name}.{self._world.counts['put']:x}.part"
        self._world.counts["put"] += 1
        try:
            async for chunk in chunks:
                if len(chunk) > await self.free():
                    raise StoreFailure(STORE_FULL, shortfall=Shortfall.ROOM)
                self._files[part] = self._files.get(part, b"") + chunk
                await self._reach(len(chunk))
            if part not in self._files:
                raise StoreFailure(STORE_FAILED)
            self._files[name] = self._files[part]
        finally:
            if self._gateway.alive:
                self._files.pop(part, None)

    async def read(self, name, start, size):
        await self._reach(size)
        if name not in self._files:
            raise SaveLost(MISSING)
        return self._files[name][start : start + size]

    async def delete(self, name):
        await self._reach()
        self._files.pop(name, None)

    async def size(self, name):
        return (await self.sizes("")).get(name)

    async def sizes(self, folder):
        await self._reach()
        return {name: len(data) for name, data in self._files.items()}

    async def free(self):
        return self._world.save_capacity - sum(map(len, self._files.values()))

    async def _reach(self, size=0):
        await asyncio.sleep(max(0.002, self.stalled_until - now()))
        for start in range(0, size, PACKET):
            async with self._world.save_link:
                await asyncio.sleep(min(PACKET, size - start) / self._world.save_bandwidth)
        if now() < self.failing_until or not self._gateway.alive:
            raise StoreFailure(STORE_FAILED)


class StreamEnd:
    """Of a connection to a kernel, on which nothing moves while its node is cut off."""

    def __init__(self, kernel, other=None):
        self._kernel = kernel
        self.incoming = asyncio.StreamReader()
        self.other = other or StreamEnd(kernel, self)
        self.closed = asyncio.Event()

    async def send(self, data):
        await asyncio.sleep(max(0.001, self._kernel.cut_until - now()))
        if self.closed.is_set():
            raise ConnectionResetError
        self.other.incoming.feed_data(bytes(data))

    async def fill(self, target):
        try:
            target[:] = await self.incoming.readexactly(len(target))
        except asyncio.IncompleteReadError:
            raise ConnectionResetError from None

    def close(self):
        for end in (self, self.other):
            end.closed.set()
            end.incoming.feed_eof()

    async def read_frame(self):
        await self.fill(head := bytearray(frames.HEAD.size))
        kind, size = frames.HEAD.unpack(head)
        await self.fill(payload := bytearray(size))
        return kind, None if kind == frames.DATA else json.loads(payload)

    async def work_for(self, seconds):
        """As the real code does, it gives up when the gateway hangs up."""
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.closed.wait(), seconds)
            raise ConnectionResetError


async def run_in_kernel(kernel, expressions):
    """The payload of the reply to one of the gateway's own requests."""
    [(entry, code)] = expressions.items()
    arguments = ast.literal_eval(code.rpartition("({}, ")[2][:-1])
    if entry == "listen":
        if arguments["is_wanted"]:
            kernel.listening = asyncio.get_running_loop().create_future()
        return 1
    if entry == "close_ports":
        await asyncio.sleep(0.05)
        return kernel.declines_closing or kernel.close_ports()
    assert kernel.has_keeper or kernel.declines_closing, f"{entry} came before the ports were closed"
    if entry == "warm_imports":
        return []
    if entry == "claim":
        kernel.claims.append(arguments["variables"]["KERNEL_ID"])
        return None
    stream, ends = await kernel.listening, now() + arguments["seconds"]
    with suppress(ConnectionResetError):
        await stream.fill(bytearray(len(arguments["token"])))
        await stream.work_for(kernel.transfer_time)
        await (
            _restore(kernel, stream, arguments) if entry == "restore" else _Save(kernel, stream, arguments, ends).run()
        )
    stream.close()
    return None


async def run_job(kernel, program, stream):
    """A child of the keeper."""
    _, entry, arguments, _ = ast.literal_eval(program.rpartition(b"\nrun_job(*")[2][:-1].decode())
    with suppress(ConnectionResetError):
        result = await JOBS[entry.rpartition(".")[2]](kernel, stream, arguments)
        await stream.send(frames.encode(OUTCOME, {"result": result}))
    stream.close()


async def _look_for_work(kernel, stream, arguments):
    """Its counters are the time. It has worked if one of `kernel.bursts`, each a start and an end, lies since those."""
    kernel.looks.append(now())
    await stream.work_for(max(0.03, kernel.looks_stall_until - now()))
    since = float(arguments["before"] or "inf")
    has_worked = any(start < now() and end > since for start, end in kernel.bursts)
    return {"counters": str(now()), "work": "process train was computing" * has_worked}


async def _save_files(kernel, stream, arguments):
    with kernel.paused():
        ends = now() + arguments["seconds"]
        await stream.work_for(kernel.transfer_time if kernel.files else 0.03)
        await _Save(kernel, stream, arguments | {"is_trial": False}, ends, only_files=True).run()


async def _try_files(kernel, stream, arguments):
    return {"count": 0, "size": 0, "files": _files_report(kernel.files, kernel), **Losses().summary()}


JOBS = {"work": _look_for_work, "try_files": _try_files, "save_files": _save_files}  # by entry point


class _Save:
    """Smallest first, as far as the room and the time go. The cells take no time."""

    def __init__(self, kernel, stream, arguments, ends, only_files=False):
        self._only_files, self._files = only_files, {} if arguments["image"] is None else dict(kernel.files)
        self._file_losses = Losses()
        self._kernel, self._stream, self._arguments, self._ends = kernel, stream, arguments, ends
        self._losses = Losses(must_be_whole=arguments["must_be_whole"])
        self._sent = 0

    async def run(self):
        try:
            kept = await self._save()
        except NotWhole:
            await self._stream.send(_report({}, [], self._losses.summary()))
            return
        cells = [] if self._only_files else self._kernel.variables
        await self._stream.send(_report(kept, cells, self._losses.summary() | {"files": self._files_report}))
        if not self._arguments["is_trial"]:
            await self._stream.read_frame()
            await asyncio.sleep(30)

    @property
    def _files_report(self):
        return None if self._arguments["image"] is None else _files_report(self._files, self._kernel)

    async def _save(self):
        if self._only_files and not self._files:
            return {}
        values = self._kernel.values | ({DATA: Value(self._kernel.save_size)} if self._kernel.save_size else {})
        values = {} if self._only_files else values
        for name, value in list(values.items()):
            if error := LeftOut() if value.is_socket else _lacks(value.memory_to_save, self._arguments):
                self._losses.add([name], "a socket" if value.is_socket else "saving it needs more memory", error)
                del values[name]
        size = sum(value.size for value in values.values()) + sum(self._files.values())
        self._expected = getattr(self._kernel, "expected_size", size + 1000)
        await self._ask()
        if self._files:
            await self._write_files()
        if not self._only_files:
            await self._send(frames.encode(frames.BEGIN, {"name": CELLS, "cells": self._kernel.variables}))
            await self._send(frames.encode(frames.DONE, None))
        kept = {}
        for name, value in sorted(values.items(), key=lambda pair: pair[1].size):
            if self._sent + value.size > self._room:
                self._losses.add([name], self._why_full, NoRoom())
            elif await self._write(name, value):
                kept[name] = value
        files = None if self._arguments["image"] is None else self._file_losses.summary()
        await self._send(frames.encode(frames.END, self._losses.summary() | {"files": files}))
        return kept

    async def _write_files(self):
        """The end of their part lists those that were sent whole."""
        await self._send(frames.encode(frames.BEGIN, {"files": 1, "has_packages": self._kernel.has_packages}))
        for name, size in sorted(self._files.items(), key=lambda pair: pair[1]):
            if failure := await self._send_bytes(size):
                del self._files[name]
                for losses in (self._file_losses, self._losses):
                    losses.add([name], *failure)
        await self._send(frames.encode(frames.DONE, self._files))

    async def _write(self, name, value):
        await self._send(frames.encode(frames.BEGIN, {"name": name, "value": asdict(value)}))
        if failure := await self._send_bytes(value.size):
            self._losses.add([name], *failure)
        await self._send(frames.encode(frames.ABORT if failure else frames.DONE, None))
        return not failure

    async def _send_bytes(self, in_all):
        """Returns why it has stopped short, if it has."""
        for start in range(0, in_all, frames.MAX_PAYLOAD):
            size = min(frames.MAX_PAYLOAD, in_all - start)
            if self._sent + size > self._granted and not self._arguments["is_trial"]:
                await self._ask()
            if (is_late := now() > self._ends) or self._sent + size > self._room:
                return ("saving it took too long", OutOfTime()) if is_late else (self._why_full, NoRoom())
            await self._send(frames.HEAD.pack(frames.DATA, size) + bytes(size))
        return None

    async def _ask(self):
        await self._stream.send(frames.encode(frames.ROOM, self._expected))
        _, (self._room, self._granted, self._why_full) = await self._stream.read_frame()

    async def _send(self, data):
        self._sent += len(data)
        if not self._arguments["is_trial"]:
            await self._stream.send(data)


async def _restore(kernel, stream, arguments):
    parts, only, losses, files = [], arguments["only"], Losses(), {}
    while (frame := await stream.read_frame())[0] != frames.END:
        if frame[0] == frames.BEGIN:
            parts.append(frame[1])
        elif frame[0] == frames.ABORT:
            parts.pop()
        elif frame[0] == frames.DONE and frame[1] is not None:
            files, kernel.has_packages = frame[1], parts.pop()["has_packages"]
    kernel.files = files | kernel.files
    at_save = frame[1]["files"] if arguments["only_files"] else frame[1]
    parts = [] if arguments["only_files"] else parts
    cells, loaded, missing = [] if only or not parts else parts[0]["cells"], {}, []
    for number, part in enumerate(parts[1:], 1):
        if only and number not in only:
            continue
        name, value = part["name"], Value(**part["value"])
        if name in kernel.values or (name == DATA and kernel.save_size):
            losses.add([name], f"the name {name} is in use: rename or delete it", LeftOut())
        elif value.module and value.module not in kernel.modules:
            losses.add([name], f"module {value.module} is not in the new pod", LeftOut())
        elif error := _lacks(value.memory_to_load, arguments):
            losses.add([name], "loading it needs more memory", error)
        else:
            loaded[name] = value
        missing += [number] * (name not in loaded)
    if only is None:
        kernel.on_restore(cells)
    kernel.variables = cells + kernel.variables
    kernel.values |= {name: value for name, value in loaded.items() if name != DATA}
    kernel.save_size = loaded[DATA].size if DATA in loaded else kernel.save_size
    at_load = losses.summary()
    at_save = at_save or Losses().summary()
    summary = {key: at_save[key] + at_load[key] for key in ("left_out", "unnamed")}
    summary |= {"shortfall": at_load["shortfall"] or at_save["shortfall"], "missing": missing}
    await stream.send(_report(loaded, cells, summary | {"files": frame[1]["files"] and _files_report(files, kernel)}))


def _files_report(files, kernel):
    return {"count": len(files), "size": sum(files.values()), "has_packages": kernel.has_packages}


def _lacks(memory, arguments):
    return MemoryError() if 0 < arguments["memory_limit"] < memory else None


def _report(values, cells, summary):
    size = 1 + sum(value.size for value in values.values())
    return frames.encode(frames.REPORT, {"count": len(cells) + len(values), "size": size, **summary})
