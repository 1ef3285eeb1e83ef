"""One kernel's way to save its files and variables, and to restore them. It is all that `kernel/` needs from here.

A save is *whole* if it has no failure and no shortfall. A value that no save could hold, such as a socket, is named in
`left_out` and is no shortfall. A file has its final name only once it is complete, and says itself what it left out.

Every call raises SaveError, and enforces its subject's `seconds`. The caller interrupts a running cell beforehand, and
watches for the pod's death. Cancelling a call frees the kernel.

`transfer.py` has the conversation with the kernel, `file_format.py` the encryption, `stores.py` the room, and
`queue.py` the order of saves.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass, replace

from eg_proxies.config.parsing.durations import duration_label
from eg_proxies.config.parsing.quantities import memory_text
from eg_proxies.config.precedence import Settings
from eg_proxies.kube.gateways import ThisGateway
from eg_proxies.kube.retries import persistently
from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.model.errors import ExpectedError
from eg_proxies.model.tasks import within
from eg_proxies.model.variables import Save, Shortfall, Variables, new_secret
from eg_proxies.saves.file_format import (
    VERSION,
    Header,
    content_size,
    fingerprint,
    found,
    secret_for_files,
    stored_size,
)
from eg_proxies.saves.store import STORE_FULL, STORE_SILENT, SaveError, StoreFailure
from eg_proxies.saves.stores import Ledger, SaveStores, new_name, rescue_name
from eg_proxies.saves.transfer import NotWhole, Transfer

TRIAL_STORE_WAIT = 2.0  # a person is waiting
FIND_WAIT = 20.0
MIN_ROOM = 2**14  # less would not hold the notebook's setup
MAX_ROOM = 2**60
SMALL_SAVE = 32 * 2**20


class NeedsTurn(ExpectedError):
    """The save is too large to pass the others that wait. Nothing has been stored."""


@dataclass(frozen=True)
class Subject:
    """The pod that is saved or restored into, and the time that this may take."""

    connection: KernelConnection
    memory_limit: int | None
    seconds: float
    settings: Settings
    image: str = ""  # the id of its image, if that is known
    only_files: bool = False  # which its keeper then saves, without the kernel's help
    has_turn: bool = True  # without one of the gateway's places for saves, a large save raises NeedsTurn

    @property
    def image_for_files(self) -> str | None:
        return self.image if self.settings.kernel.save_files else None


class KernelSaves:
    def __init__(self, stores: SaveStores, gateway: ThisGateway, installation: str, kernel_id: str, user: str) -> None:
        self._stores = stores
        self._gateway = gateway
        self._installation = installation
        self._kernel_id = kernel_id
        self._user = user
        self._transfer: Transfer | None = None

    @property
    def progress(self) -> tuple[int, int, bool]:
        """The bytes done and expected of what is going on now, which are 0 until known, and whether they are files'."""
        transfer = self._transfer
        return (transfer.done, transfer.expected, transfer.is_at_files) if transfer else (0, 0, False)

    def turn(self, *, is_drain: bool) -> AbstractAsyncContextManager[None]:
        """Wait for one of the gateway's places for saves, and hold it for the block."""
        return self._stores.queue.turn(self._user, is_drain=is_drain)

    async def trial(self, pod: Subject) -> Variables:
        """Say what a save would keep now, and store nothing. A store that fails or is slow is the shortfall STORE."""
        ledger, store_is_well = self._stores.ledger(pod.settings, self._installation), False

        async def room(written: int) -> tuple[int, str]:
            nonlocal store_is_well
            try:
                await within(TRIAL_STORE_WAIT, ledger.refresh())
            except (SaveError, asyncio.TimeoutError):
                return MAX_ROOM, ""
            store_is_well = True
            return _room(ledger.room(self._user), pod.settings)

        with self._transferring(pod, "save_timeout") as transfer:
            if pod.only_files:
                variables = await transfer.trial_of_files(room, pod.image)
            else:
                variables = await transfer.trial(room, pod.image_for_files)
        return variables if store_is_well else replace(variables, shortfall=Shortfall.STORE)

    async def save(
        self, pod: Subject, *, must_be_whole: bool, commit: Callable[[Save, Variables], Awaitable[bool]]
    ) -> Variables:
        """Store the variables, and await `commit` while the kernel runs nothing. That has no bound on its time.

        If `commit` returns True, the kernel waits to be killed. Otherwise the file is deleted, and the kernel is freed.
        With `must_be_whole`, the first shortfall ends the save: nothing is stored, and `commit` is not called.
        Such a save earns more time as its bytes are stored, so that a kernel's size alone never keeps it awake.
        Nothing is stored of a pod with `only_files` that has none. It waits to be killed, and `commit` is not called.
        """
        ledger = self._stores.ledger(pod.settings, self._installation)
        name, is_committed = new_name(self._installation), False
        with ledger.in_hand(name, self._user), self._transferring(pod, "save_timeout") as transfer:
            try:
                save, variables = await self._write(
                    transfer, ledger, name, new_secret(), pod, must_be_whole=must_be_whole
                )
                if is_committed := not save or await commit(save, variables):
                    await transfer.keep_waiting()
            except NotWhole as error:
                return replace(error.variables, only_files=pod.only_files)
            finally:
                if transfer.done and not is_committed:
                    self._stores.discard(ledger.location, name)
        return variables

    async def rescue(self, pod: Subject, secret: str) -> tuple[Save | None, Variables]:
        """Store as much as fits the time of a pod that is being taken away. The kernel then waits to be killed.

        A failure deletes no complete file, since another gateway may have rescued the same pod.
        """
        ledger = self._stores.ledger(pod.settings, self._installation)
        name = rescue_name(self._installation, secret)
        with (
            ledger.in_hand(name, self._user),
            self._transferring(pod, "all the time that the pod had left") as transfer,
        ):
            sealing = secret_for_files(secret) if pod.only_files else secret
            rescued = await self._write(transfer, ledger, name, sealing, pod, must_be_whole=False)
            await transfer.keep_waiting()
        return rescued

    async def find_rescued(self, secret: str, settings: Settings) -> Save | None:
        """Find the complete save that any gateway's `rescue` has made with that secret. A forged one is SaveLost."""
        ledger = self._stores.ledger(settings, self._installation)
        name = rescue_name(self._installation, secret)
        try:
            return await within(FIND_WAIT, found(ledger.store, ledger.location, name, secret))
        except asyncio.TimeoutError:
            raise StoreFailure(STORE_SILENT, f"{ledger.location} did not say whether it has {name}") from None

    async def restore(
        self, pod: Subject, save: Save, only: tuple[int, ...] | None = None
    ) -> tuple[Variables, tuple[int, ...]]:
        """Load the save. Returns what came back, with all that is missing, and the parts that did not load.

        Without `only` the kernel must be new, and must be replaced after a failure. With it the kernel may be in use:
        it loads those parts, or every variable if there are none, and changes no bound name and none of the setup.

        It fails for time only when nothing has moved for `seconds`. The error then says whether the store was at fault.
        """
        with self._transferring(pod, "save_timeout") as transfer:
            variables, missing = await transfer.restore(
                self._stores.at(save.location), save, self._kernel_id, only, pod.image
            )
        return replace(variables, is_restored=True), missing

    def discard(self, save: Save) -> None:
        """Delete it in the background."""
        self._stores.discard(save.location, save.name)

    @contextmanager
    def _transferring(self, pod: Subject, bound: str) -> Iterator[Transfer]:
        too_slow = f"that took longer than {duration_label(max(1, round(pod.seconds)))} ({bound})"
        transfer = self._transfer = Transfer(pod.connection, pod.seconds, pod.memory_limit, too_slow)
        try:
            yield transfer
        finally:
            self._transfer = None
            transfer.close()

    async def _write(
        self, transfer: Transfer, ledger: Ledger, name: str, secret: str, pod: Subject, *, must_be_whole: bool
    ) -> tuple[Save | None, Variables]:
        key = ""

        async def seal() -> tuple[Header, str]:
            nonlocal key
            header = Header(fingerprint(self._kernel_id), await persistently()(self._gateway.identity))
            return header, (key := header.key_from(secret))

        async def room(written: int) -> tuple[int, str]:
            if not pod.has_turn and transfer.expected > SMALL_SAVE and not written:
                raise NeedsTurn
            if not written:
                await ledger.refresh()
                if ledger.room(self._user, name) < MIN_ROOM:
                    held = f"{ledger.location} holds {ledger.used} of {ledger.capacity:.0f} bytes"
                    raise StoreFailure(STORE_FULL, f"{held}. See save_store_limit and max_save_share", Shortfall.ROOM)
            ledger.writing[name] = stored_size(written)
            return _room(ledger.room(self._user, name), pod.settings)

        if pod.only_files:
            files = await transfer.save_files(ledger.store, name, seal, room, pod.image, must_be_whole=must_be_whole)
            variables = replace(files, only_files=True)
        else:
            image = pod.image_for_files
            variables = await transfer.save(ledger.store, name, seal, room, image, must_be_whole=must_be_whole)
        if not transfer.done:
            return None, variables
        ledger.files[name], ledger.writing[name] = stored_size(transfer.done), 0
        layout = pod.only_files, transfer.files_end, transfer.closing_at
        return Save(ledger.location, name, transfer.done, VERSION, key, *layout), variables


def with_losses_of(saved: Variables, restored: Variables) -> Variables:
    """Add what a save left out to the result of its first restore, unless the file itself has said so."""
    restored = replace(restored, ended=saved.ended or restored.ended, files=restored.files or saved.files)
    if set(saved.left_out) <= set(restored.left_out):
        return restored
    left_out, unnamed = saved.left_out + restored.left_out, saved.unnamed + restored.unnamed
    return replace(restored, left_out=left_out, unnamed=unnamed, shortfall=restored.shortfall or saved.shortfall)


def _room(for_file: float, settings: Settings) -> tuple[int, str]:
    """How many bytes a save could hold if its file may be that large, and why no more."""
    room, bound = content_size(int(min(for_file, MAX_ROOM))), settings.kernel.max_save_size or math.inf
    if room < bound:
        return room, "the store has no room for it"
    return int(bound), f"too large: a save holds {_size_text(int(bound))}"


def _size_text(size: int) -> str:
    text = memory_text(size)
    return f"{text} bytes" if text.isdigit() else text
