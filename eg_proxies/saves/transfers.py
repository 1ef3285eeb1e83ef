"""The gateway's side of one save, of one restore, and of asking what would be saved."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from eg_proxies.in_kernel import frames
from eg_proxies.messaging.connection import KernelConnection, Stream
from eg_proxies.messaging.kernel_code import printable
from eg_proxies.model.types import Json
from eg_proxies.model.variables import Save, Shortfall, Variables
from eg_proxies.saves.file_format import BLOCK_SIZE, Header, sealed, verified
from eg_proxies.saves.kernel_calls import NO_ANSWER, converse, read_head, read_json
from eg_proxies.saves.store import Bytes, SaveError, SaveStore

KERNEL_SHARE = 0.8  # of the time. The kernel then leaves out the rest, so that what it has sent can still be stored.
MOST_NAMED = 20
LONGEST_WORDS = 200

# A kernel may send this part of the room before it asks again, so that saves at the same moment see each other grow.
STEPS, MIN_STEP, MAX_STEP = 16, 2 * 2**20, 64 * 2**20

# Takes the bytes that have come. Returns how large the save could be now, and the reason for leaving out more.
Grant = Callable[[int], Awaitable[tuple[int, str]]]


@dataclass
class Transfer:
    """All its methods raise SaveError. None has a timeout of its own."""

    connection: KernelConnection
    seconds: float
    memory_limit: int | None
    done: int = 0  # bytes so far
    total: int = 0  # and in all, once that is known
    awaits_store: bool = False  # in a restore, as against the kernel

    async def trial(self, grant: Grant) -> Variables:
        async def talk(stream: Stream) -> Variables:
            await self._answer(stream, grant, await _read(stream, frames.ROOM))
            return await _read_report(stream)

        return await converse(self.connection, "save", self._arguments(is_trial=True), talk)

    async def save(
        self, store: SaveStore, header: Header, grant: Grant, keeps: Callable[[Variables], bool]
    ) -> Variables:
        """Unless `keeps` says that the pod is to be kept after all, the kernel runs nothing more."""

        async def talk(stream: Stream) -> Variables:
            granted = await self._answer(stream, grant, await _read(stream, frames.ROOM))
            await store.put(header.name, sealed(header, self._blocks(stream, grant, granted)))
            variables = replace(await _read_report(stream), size=self.done)
            if not keeps(variables):
                await stream.send(frames.encode(frames.KEEP_WAITING, None))
            return variables

        arguments = self._arguments(is_trial=False)
        return await converse(self.connection, "save", arguments, talk, self.connection.saving_prefix)

    async def restore(self, store: SaveStore, save: Save, kernel_id: str) -> Variables:
        async def talk(stream: Stream) -> Variables:
            async with aclosing(verified(store, save, kernel_id)) as blocks:
                self.awaits_store = True
                async for block in blocks:
                    self.awaits_store = False
                    await stream.send(block)
                    self.done += len(block)
                    self.awaits_store = self.done < self.total
            return await _read_report(stream)

        self.total = save.size
        return await converse(self.connection, "restore", self._arguments(), talk)

    def _arguments(self, **more: object) -> Json:
        return {"seconds": self.seconds * KERNEL_SHARE, "memory_limit": self.memory_limit or 0, **more}

    async def _answer(self, stream: Stream, grant: Grant, expected: object) -> int:
        """Answer the kernel's request for room. Returns how far it may go before it has to ask again."""
        if not isinstance(expected, int) or not 0 < expected < 2**63:
            raise SaveError(NO_ANSWER, "it asked for no number of bytes")
        room, why_full = await grant(self.done)
        granted = min(room, self.done + max(MIN_STEP, min(MAX_STEP, (room - self.done) // STEPS)))
        await stream.send(frames.encode(frames.ROOM, [room, granted, why_full]))
        self.total = min(expected, room)
        return granted

    async def _blocks(self, stream: Stream, grant: Grant, granted: int) -> AsyncIterator[Bytes]:
        """The kernel's frames, up to the one that ends the save. Each is read straight into its block."""
        block, filled, kind = memoryview(bytearray(BLOCK_SIZE)), 0, b""
        try:
            while kind != frames.END:
                kind, size = await read_head(stream)
                if kind == frames.ROOM:
                    granted = await self._answer(stream, grant, await read_json(stream, size))
                    continue
                head, left = frames.HEAD.pack(kind, size), frames.HEAD.size + size
                if kind not in frames.SAVED_KINDS or self.done + left > granted + frames.CLOSING_ROOM:
                    raise SaveError("they outgrew their room as they were saved")
                while left:
                    if filled == len(block):
                        yield block
                        block, filled = memoryview(bytearray(BLOCK_SIZE)), 0
                    target = block[filled : filled + (len(head) or left)]
                    if head:
                        target[:], head = head[: len(target)], head[len(target) :]
                    else:
                        await stream.fill(target)
                    filled, left, self.done = filled + len(target), left - len(target), self.done + len(target)
        except OSError as error:  # which the store would take for its own
            raise SaveError(NO_ANSWER, repr(error)) from None
        yield block[:filled]


async def _read(stream: Stream, expected: bytes) -> Any:
    kind, size = await read_head(stream)
    if kind != expected:
        raise SaveError(NO_ANSWER, f"it sent a frame of kind {kind!r}")
    return await read_json(stream, size)


async def _read_report(stream: Stream) -> Variables:
    """A user can make their kernel say anything, so only what has the right shape is kept."""
    match await _read(stream, frames.REPORT):
        case {"count": int(count), "size": int(size), "left_out": [*named], "unnamed": int(more), **rest} if all(
            0 <= number < 2**63 for number in (count, size, more)
        ):
            pairs = (pair for pair in named[:MOST_NAMED] if isinstance(pair, list) and len(pair) == 2)
            left_out = tuple((_words(name), _words(why)) for name, why in pairs)
            return Variables(count, size, left_out, more, Shortfall.ROOM if rest.get("lacked_room") else None)
    raise SaveError(NO_ANSWER, "its report has the wrong shape")


def _words(text: object) -> str:
    return printable(text[:LONGEST_WORDS]) if isinstance(text, str) else "?"
