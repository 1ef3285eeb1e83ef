"""The gateway's side of one conversation with `in_kernel`: a trial, a save or a restore.

A first request makes the kernel listen, and a second runs its side. The bytes then flow over a connection of their own,
straight into the blocks that are stored. The kernel's side ends when that connection closes, which frees the kernel.
A save of only the files has the same conversation with a job of the keeper's, and asks nothing of the kernel.
A user can make their kernel say anything, so only what has the right shape is believed.
"""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from eg_proxies.in_kernel import frames
from eg_proxies.in_kernel.bootstrap import OUTCOME
from eg_proxies.messaging.connection import KernelConnection, PodUnreachable, Stream
from eg_proxies.messaging.jobs import failure_of, open_job, run_as_job
from eg_proxies.messaging.kernel_code import CANNOT, KernelCodeError, printable, run_in_kernel, start_in_kernel
from eg_proxies.messaging.message import PROBE_PREFIX
from eg_proxies.model.tasks import unless
from eg_proxies.model.types import Json
from eg_proxies.model.variables import Files, Save, Shortfall, Variables
from eg_proxies.saves.file_format import BLOCK_SIZE, DAMAGED, Header, sealed, skipped_in, verified
from eg_proxies.saves.store import STORE_SILENT, Bytes, SaveError, SaveLost, SaveStore, StoreFailure

T = TypeVar("T")

KERNEL_SHARE = 0.8  # of the time. The kernel then leaves out the rest, so that what it has sent can still be stored.
# A kernel may send this part of the room before it asks again, so that saves at the same moment see each other grow.
STEPS, MIN_STEP, MAX_STEP = 16, 2 * frames.MAX_PAYLOAD, 64 * 2**20
MAX_BUFFERED = 24 * 2**20  # what a store may have taken before it has written any of it
GROWTH = 2  # how many times its kernel's memory a save may well take
MAX_SMALL_FRAMES, SMALL_FRAME = 500_000, 2**14  # a variable takes three frames
MAX_NAMED = 400  # of those left out at a save and at its restore together
MAX_WORDS = 200
CAUSE_WAIT = 2.0  # for the reply that says why the kernel's side has hung up

_FILES_HEADER = b'{"files":'  # how the header of their part begins
UNREACHABLE = "the kernel could not be reached"
NO_ANSWER = "the kernel stopped answering"
_KERNELS_SHORTFALLS = (Shortfall.ROOM, Shortfall.TIME, Shortfall.MEMORY, Shortfall.VALUE)

# Takes the bytes that have come. Returns how large the save could be now, and the reason for leaving out more.
Room = Callable[[int], Awaitable[tuple[int, str]]]
# Returns the file's header and its key.
Sealing = Callable[[], Awaitable[tuple[Header, str]]]


class NotWhole(SaveError):
    """The kernel has given up a save that had to be whole."""

    def __init__(self, variables: Variables) -> None:
        super().__init__("they could not all be saved", shortfall=variables.shortfall)
        self.variables = variables


class Unreachable(SaveError):
    """No connection could be made, so there was nothing that the save lacked."""

    shortfall = None


class HungUp(SaveError):
    """The connection has ended, as it does when the kernel dies, and also when its side raises an error."""


class Transfer:
    """Call one of `trial`, `save`, `save_files` and `restore`, and then `close`.

    Each enforces `seconds`, and raises SaveError.
    """

    def __init__(self, connection: KernelConnection, seconds: float, memory_limit: int | None, too_slow: str) -> None:
        self._connection = connection
        self._seconds = seconds
        self._memory_limit = memory_limit
        self._too_slow = too_slow  # the clause for running out of time
        self._clock = asyncio.get_running_loop().time
        self._deadline = self._clock() + seconds
        self._token = secrets.token_hex(16)
        self._stream: Stream | None = None
        self._may_listen = False  # whether the kernel may have opened a port on which it has yet to send anything
        self._store_awaited: float | None = None  # since when
        self._first_asked: float | None = None  # for room
        self._has_hard_end = False  # whether it is a save that goes ahead at a loss
        self._most = 0  # bytes that the save could hold, when the kernel last asked
        self.done = self.expected = 0  # bytes
        self.files_end = self.closing_at = 0  # as in `Save`
        self.is_at_files = False  # whether it is their bytes that move just now

    async def trial(self, room: Room, image: str | None) -> Variables:
        async def talk() -> Variables:
            await self._answer(room, await self._read_frame(frames.ROOM))
            return _variables(await self._read_frame(frames.REPORT))

        return await self._converse("save", {"is_trial": True, "must_be_whole": False, "image": image}, talk)

    async def trial_of_files(self, room: Room, image: str) -> Variables:
        most, why_full = await room(0)
        arguments = {"seconds": self._seconds * KERNEL_SHARE, "image": image, "room": most, "why_full": why_full}
        try:
            with _kernels_fault():
                report = await unless(run_as_job(self._connection, "try_files", arguments), self._watch_time())
        except KernelCodeError as error:
            raise SaveError(str(error)) from None
        return replace(_variables(report), only_files=True)

    async def save(
        self, store: SaveStore, name: str, seal: Sealing, room: Room, image: str | None, *, must_be_whole: bool
    ) -> Variables:
        """Store the file. The kernel then runs nothing until `close`, or after `keep_waiting` until it is killed."""

        async def talk() -> Variables:
            return await self._store(store, name, seal, room, await self._read_frame(frames.ROOM))

        self._has_hard_end = not must_be_whole
        arguments = {"is_trial": False, "must_be_whole": must_be_whole, "image": image}
        share = 1 if must_be_whole else KERNEL_SHARE
        return await self._converse("save", arguments, talk, self._connection.saving_prefix, share)

    async def save_files(
        self, store: SaveStore, name: str, seal: Sealing, room: Room, image: str, *, must_be_whole: bool
    ) -> Variables:
        """The same for the files alone, whatever the kernel is doing. With none, the store is not used.

        It also raises NoKeeper.
        """

        async def converse() -> Variables:
            seconds = self._seconds * (1 if must_be_whole else KERNEL_SHARE)
            arguments = {"seconds": seconds, "image": image, "must_be_whole": must_be_whole}
            with _kernels_fault():
                self._stream = await open_job(self._connection, "save_files", arguments)
            kind, size = await self._read_head()
            first = await self._read_payload(frames.REPORT if kind == frames.REPORT else frames.ROOM, kind, size)
            if kind == frames.ROOM:
                return await self._store(store, name, seal, room, first)
            if (variables := _variables(first)).shortfall and must_be_whole:
                raise NotWhole(variables)
            return variables

        self._has_hard_end, self.is_at_files = not must_be_whole, True
        return await unless(converse(), self._watch_time())

    async def keep_waiting(self) -> None:
        with suppress(SaveError):  # a kernel that has died runs nothing either
            await self._send(frames.encode(frames.KEEP_WAITING, None))

    async def restore(
        self, store: SaveStore, save: Save, kernel_id: str, only: tuple[int, ...] | None, image: str
    ) -> tuple[Variables, tuple[int, ...]]:
        """Load the save. It may take any time in all, since `seconds` begins again whenever a block has moved."""

        async def talk() -> Json:
            async with aclosing(verified(store, save, kernel_id)) as blocks:
                while self.done < self.expected:
                    self.is_at_files = save.only_files or self.done < save.files_end < save.size
                    self._deadline = self._clock() + self._seconds
                    with self._awaiting_store():
                        block = await anext(blocks)
                    self._deadline = self._clock() + self._seconds
                    await self._send(block)
                    self.done += len(block)
            self._deadline, self.is_at_files = self._clock() + self._seconds, save.only_files
            report: Json = await self._read_frame(frames.REPORT)
            return report

        if not save.size:
            raise SaveLost(DAMAGED)
        self.expected, self._too_slow = save.size - len(skipped_in(save)), ""
        arguments = {"seconds": self._seconds * KERNEL_SHARE, "save": save.name, "only": only and list(only)}
        arguments |= {"image": image, "only_files": save.only_files}
        variables = _variables(report := await self._converse("restore", arguments, talk))
        missing = report.get("missing")
        if not isinstance(missing, list) or not all(map(_is_count, missing)):
            raise SaveError(NO_ANSWER, "its report has the wrong shape")
        return replace(variables, only_files=save.only_files), tuple(missing)

    def close(self) -> None:
        """Free the kernel, and the port that it may have opened for nothing."""
        if self._stream:
            self._stream.close()
        if self._may_listen:
            start_in_kernel(self._connection, "listen", {"token": self._token, "is_wanted": False})

    async def _converse(
        self,
        entry: str,
        arguments: Json,
        talk: Callable[[], Coroutine[Any, Any, T]],
        prefix: str = PROBE_PREFIX,
        share: float = KERNEL_SHARE,
    ) -> T:
        async def talk_and_await_cause() -> T:
            try:
                return await talk()
            except HungUp:
                await asyncio.sleep(CAUSE_WAIT)
                raise

        async def converse() -> T:
            port = await run_in_kernel(self._connection, "listen", {"token": self._token, "is_wanted": True}, prefix)
            if not isinstance(port, int) or not 0 < port < 2**16:
                raise SaveError(CANNOT)
            with _kernels_fault():
                self._stream = await self._connection.transport.open_stream(port)
            await self._send(self._token.encode())
            seconds = share * (self._deadline - self._clock())
            given = {"token": self._token, "seconds": seconds, "memory_limit": self._memory_limit or 0, **arguments}
            return await unless(talk_and_await_cause(), run_in_kernel(self._connection, entry, given, prefix))

        self._may_listen = True
        try:
            return await unless(converse(), self._watch_time())
        except KernelCodeError as error:
            raise SaveError(str(error)) from None

    async def _store(self, store: SaveStore, name: str, seal: Sealing, room: Room, expected: Any) -> Variables:
        granted = await self._answer(room, expected)
        header, key = await seal()
        # A store buffers more for a larger save, so the kernel's own estimate counts only where it has no limit.
        # Files are not memory, but their estimate is good.
        likely_most = min(self._most, max(self.expected, GROWTH * (self._memory_limit or self.expected)))
        with self._awaiting_store():
            await store.put(name, sealed(header, key, self._blocks(room, granted)), likely_most)
        return _variables(await self._read_frame(frames.REPORT))

    async def _watch_time(self) -> None:
        """Raise at the deadline, and blame whoever was being waited for."""
        deadline = None
        while deadline != self._deadline:
            deadline = self._deadline
            await asyncio.sleep(deadline - self._clock())
        if self._store_awaited is not None and self._clock() - self._store_awaited > self._seconds / 2:
            raise StoreFailure(STORE_SILENT, f"nothing moved for {self._clock() - self._store_awaited:.0f} s")
        if self._stream and self._too_slow:
            raise SaveError(self._too_slow, shortfall=Shortfall.TIME)
        raise SaveError(NO_ANSWER, f"it was given {self._seconds:.0f} s")

    @contextmanager
    def _awaiting_store(self) -> Iterator[None]:
        self._store_awaited = self._clock()
        yield
        self._store_awaited = None

    async def _answer(self, room: Room, expected: Any) -> int:
        """Answer the kernel's request for room. Returns how far it may go before it has to ask again."""
        if not _is_count(expected):
            raise SaveError(NO_ANSWER, "it asked for no number of bytes")
        self.expected = self.expected or expected
        with self._awaiting_store():
            most, why_full = await room(self.done)
        step = min(MAX_STEP, (most - self.done) // STEPS)
        if self._has_hard_end:  # what is on its way when the kernel's share of the time ends must still be stored
            self._first_asked = self._first_asked or self._clock()
            rate = (self.done - MAX_BUFFERED) / max(self._clock() - self._first_asked, 1e-3)
            step = min(step, int(rate * self._seconds * (1 - KERNEL_SHARE) / 4))
        granted = min(most, self.done + max(MIN_STEP, step))
        await self._send(frames.encode(frames.ROOM, [most, granted, why_full]))
        self.expected, self._most = min(expected, most), most
        return granted

    async def _blocks(self, room: Room, granted: int) -> AsyncIterator[Bytes]:
        """The kernel's frames, up to the one that ends the save. Each is read straight into its block."""
        block = memoryview(bytearray(min(self.expected + frames.CLOSING_ROOM, BLOCK_SIZE)))
        filled, small_frames, kind, self._store_awaited = 0, 0, b"", None
        while kind != frames.END:
            kind, size = await self._read_head()
            small_frames += size < SMALL_FRAME
            if small_frames > MAX_SMALL_FRAMES + self.done // SMALL_FRAME:
                raise SaveError(NO_ANSWER, "it sent too many small frames")
            if kind not in frames.SAVED_KINDS:
                granted = await self._answer(room, await self._read_payload(frames.ROOM, kind, size))
                continue
            began = self.closing_at = self.done
            head, left = frames.HEAD.pack(kind, size), frames.HEAD.size + size
            if self.done + left > granted + frames.CLOSING_ROOM:
                raise SaveError(NO_ANSWER, "it sent more than it had room for")
            while left:
                if filled == BLOCK_SIZE:
                    with self._awaiting_store():
                        yield block
                    if not self._has_hard_end:
                        earned = self._deadline + BLOCK_SIZE / frames.MIN_RATE
                        self._deadline = min(earned, self._clock() + self._seconds)
                    block, filled = memoryview(bytearray(BLOCK_SIZE)), 0
                elif filled == len(block):  # the first, of a save that has outgrown its estimate
                    block = memoryview(bytearray(block).ljust(BLOCK_SIZE))
                target = block[filled : filled + (len(head) or left)]
                if head:
                    target[:], head = head[: len(target)], head[len(target) :]
                else:
                    await self._fill(target)
                filled, left, self.done = filled + len(target), left - len(target), self.done + len(target)
            self.expected = max(self.expected, self.done)
            if not began:
                self.is_at_files = block[frames.HEAD.size : filled][: len(_FILES_HEADER)] == _FILES_HEADER
            elif self.is_at_files and kind == frames.BEGIN:
                self.is_at_files = False
            elif self.is_at_files and kind != frames.END:
                self.files_end = self.done
        self._store_awaited = self._clock()
        yield block[:filled]

    async def _read_frame(self, wanted: bytes) -> Any:
        return await self._read_payload(wanted, *await self._read_head())

    async def _read_head(self) -> tuple[bytes, int]:
        await asyncio.sleep(0)  # a kernel that sends as fast as we read must not keep the event loop
        await self._fill(memoryview(head := bytearray(frames.HEAD.size)))
        self._may_listen = False
        kind, size = frames.HEAD.unpack(head)
        if not 0 < size <= frames.MAX_PAYLOAD:
            raise SaveError(NO_ANSWER, f"it sent a frame of {size} bytes")
        return kind, size

    async def _read_payload(self, wanted: bytes, kind: bytes, size: int) -> Any:
        await self._fill(memoryview(payload := bytearray(size)))
        try:
            content = json.loads(payload)
        except (ValueError, RecursionError):
            raise SaveError(NO_ANSWER, "it sent a frame that is not JSON") from None
        if kind == wanted:
            return content
        if kind == OUTCOME:
            raise SaveError(failure_of(content))
        if kind == frames.REPORT and not self._has_hard_end and (variables := _variables(content)).shortfall:
            raise NotWhole(variables)
        raise SaveError(NO_ANSWER, f"it sent a frame of kind {kind!r}")

    async def _send(self, data: Bytes) -> None:
        assert self._stream
        with _kernels_fault():
            await self._stream.send(data)

    async def _fill(self, target: memoryview) -> None:
        assert self._stream
        with _kernels_fault():
            await self._stream.fill(target)


@contextmanager
def _kernels_fault() -> Iterator[None]:
    """Name the kernel for an error of its connection, which a store would take for its own."""
    try:
        yield
    except PodUnreachable as error:
        raise Unreachable(UNREACHABLE, str(error)) from None
    except (OSError, asyncio.TimeoutError) as error:
        raise HungUp(NO_ANSWER, repr(error)) from None


def _variables(report: object) -> Variables:
    match report:
        case {"count": count, "size": size, "left_out": [*named], "unnamed": more, "shortfall": lacked, **rest} if all(
            map(_is_count, (count, size, more))
        ) and lacked in (None, *_KERNELS_SHORTFALLS):
            pairs = (pair for pair in named[:MAX_NAMED] if isinstance(pair, list) and len(pair) == 2)
            left_out = tuple((_words(name), _words(why)) for name, why in pairs)
            ended, remarks = (_phrases(rest.get(key)) for key in ("ended", "remarks"))
            variables = Variables(count, size, left_out, more, lacked and Shortfall(lacked))
            return replace(variables, files=_files(rest.get("files")), ended=ended, remarks=remarks)
    raise SaveError(NO_ANSWER, "its report has the wrong shape")


def _files(report: object) -> Files | None:
    match report:
        case {"count": count, "size": size, "has_packages": bool(has_packages)} if _is_count(count) and _is_count(size):
            return Files(count, size, has_packages)
    return None


def _is_count(number: object) -> bool:
    return isinstance(number, int) and 0 <= number < 2**63


def _phrases(texts: object) -> tuple[str, ...]:
    return tuple(map(_words, texts[:MAX_NAMED])) if isinstance(texts, list) else ()


def _words(text: object) -> str:
    return printable(text[:MAX_WORDS]) if isinstance(text, str) else "?"
