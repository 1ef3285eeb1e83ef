"""One gateway's stores of saves: what each holds, how much room a save has in it, and deleting from it.

No room is ever reserved. Only bytes that have come count, so a kernel that expects much, or stalls, takes nothing from
another. A store is listed once as a save begins, and the gateway's own writes and deletions are counted from then on.

A save's name is `<installation>/<32 hex digits>.save`. The digits tell nothing of its kernel or its user, so each
user's share is worked out from the saves that their kernels name.
"""

import asyncio
import hmac
import math
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging import Logger
from pathlib import Path
from typing import Protocol

from jupyter_core.paths import jupyter_data_dir

from eg_proxies.config.parsing.locations import is_url
from eg_proxies.config.precedence import Settings
from eg_proxies.config.settings import GatewaySettings
from eg_proxies.model.tasks import Tasks, within
from eg_proxies.saves.bucket import BucketStore
from eg_proxies.saves.folder import FolderStore
from eg_proxies.saves.queue import SaveQueue
from eg_proxies.saves.store import STORE_SILENT, SaveError, SaveStore, StoreFailure

STORE_WAIT = 60.0  # for a listing or a deletion
DIGITS = 32

_NAME = re.compile(r"([^/]+/[0-9a-f]{32}\.save)((\.[0-9a-f]+)?\.part)?")


def default_location(persistence_root: str | None) -> str:
    """Beside the sessions where those are files, so that every replica that finds a kernel finds its save."""
    return str(Path(persistence_root or jupyter_data_dir(), "eg-proxies", "saves").absolute())


def open_store(location: str) -> SaveStore:
    return BucketStore(location) if is_url(location) else FolderStore(location)


def new_name(installation: str) -> str:
    return f"{installation}/{secrets.token_hex(DIGITS // 2)}.save"


def rescue_name(installation: str, secret: str) -> str:
    """The name of a drain's save of the pod that has this secret. Only who can read its session can work it out."""
    return f"{installation}/{hmac.digest(secret.encode(), b'name', 'sha256').hex()[:DIGITS]}.save"


def save_of(file: str) -> str | None:
    """The name of the save that this file is, or is an unfinished copy of. None for a file that is not ours."""
    return match[1] if (match := _NAME.fullmatch(file)) else None


class SaveUsers(Protocol):
    """Knows whose saves are. Each method returns usernames by the names of saves."""

    def users_of_saves(self) -> dict[str, str]:
        """For the kernels that this gateway has loaded."""

    async def users_of_saves_elsewhere(self) -> dict[str, str]:
        """For those of other replicas. It may be slow, and is empty if the session store fails."""


class Ledger:
    """What one installation's folder in one store holds."""

    def __init__(
        self, tasks: Tasks, store: SaveStore, kernels: SaveUsers | None, location: str, installation: str
    ) -> None:
        self.store = store
        self.location = location
        self.installation = installation
        self.settings = GatewaySettings()
        self.files: dict[str, int] = {}  # sizes by name, without those in `writing`
        self.writing: dict[str, int] = {}  # the bytes so far of each save that this gateway has in hand
        self.is_known = False  # whether it has ever been listed
        self._tasks = tasks
        self._kernels = kernels
        self._users: dict[str, str] = {}  # by the names of saves
        self._asking: asyncio.Task[None] | None = None  # for the users of other replicas' saves
        self._space = math.inf  # what the disk would hold of saves
        self._listing: asyncio.Task[None] | None = None
        self._changed: set[str] = set()  # since the listing began

    @property
    def used(self) -> int:
        return sum(self.files.values()) + sum(self.writing.values())

    @property
    def capacity(self) -> float:
        return max(0, min(self._space, self.settings.save_store_limit or math.inf))

    def room(self, user: str, name: str = "") -> float:
        """How large that user's file may be now: what is left of their share of the room that other users leave."""
        sizes = (*self.files.items(), *self.writing.items())
        own = sum(size for each, size in sizes if self._users.get(each) == user)
        share = (self.settings.max_save_share or 1) * (self.capacity - (self.used - own))
        return share - own + self.writing.get(name, 0)

    async def refresh(self) -> None:
        """List the store. Callers at the same moment share one listing, so a frozen store holds up one thread."""
        if not self._listing or self._listing.done():
            self._listing = self._tasks.spawn(self._list())
        listing = self._listing
        await asyncio.wait([listing])
        listing.result()

    @contextmanager
    def in_hand(self, name: str, user: str) -> Iterator[None]:
        """Count that save by `writing` during the block, and keep the sweep from it."""
        self.writing[name], self._users[name] = 0, user
        try:
            yield
        finally:
            self.writing.pop(name, None)
            self._changed.add(name)

    async def delete(self, name: str) -> None:
        await self.store.delete(name)
        self.files.pop(name, None)
        self._changed.add(name)

    async def _list(self) -> None:
        self._changed = set()
        try:
            sizes = await within(STORE_WAIT, self.store.sizes(self.installation))
            self._space = sum(sizes.values()) + await within(STORE_WAIT, self.store.free())
        except asyncio.TimeoutError:
            raise StoreFailure(STORE_SILENT, f"{self.location} could not be listed in time") from None
        newer = self._changed | self.writing.keys()
        listed = {name: size for name, size in sizes.items() if name not in newer and save_of(name) not in newer}
        self.files = listed | {name: self.files[name] for name in self._changed if name in self.files}
        self.is_known = True
        self._note_users()

    def _note_users(self) -> None:
        """Find out whose the files are. No save waits for the session store, so other replicas' count a moment late."""
        kernels = self._kernels
        known = self._users | (kernels.users_of_saves() if kernels else {})
        self._users = {name: user for name, user in known.items() if name in self.files or name in self.writing}

        async def ask(kernels: SaveUsers) -> None:
            elsewhere = await kernels.users_of_saves_elsewhere()
            self._users.update(elsewhere)

        has_unknown = any(name not in self._users and name == save_of(name) for name in self.files)
        if kernels and has_unknown and (not self._asking or self._asking.done()):
            self._asking = self._tasks.spawn(ask(kernels))


class SaveStores:
    def __init__(
        self, log: Logger, tasks: Tasks, default: str, opener: Callable[[str], SaveStore] = open_store
    ) -> None:
        self._log = log
        self._tasks = tasks
        self._default = default
        self._opener = opener
        self._stores: dict[str, SaveStore] = {}
        self._deletions: set[asyncio.Task[None]] = set()
        self.kernels: SaveUsers | None = None  # which the registry supplies
        self.ledgers: dict[tuple[str, str], Ledger] = {}  # by location and installation
        self.queue = SaveQueue(GatewaySettings().max_concurrent_saves)

    def at(self, location: str) -> SaveStore:
        if location not in self._stores:
            self._stores[location] = self._opener(location)
        return self._stores[location]

    def ledger(self, settings: Settings, installation: str) -> Ledger:
        """The ledger of the store that those settings name. Their bounds hold from now on."""
        key = settings.gateway.save_location or self._default, installation
        if key not in self.ledgers:
            self.ledgers[key] = Ledger(self._tasks, self.at(key[0]), self.kernels, *key)
        self.ledgers[key].settings = settings.gateway
        self.queue.places = settings.gateway.max_concurrent_saves
        return self.ledgers[key]

    def discard(self, location: str, name: str) -> None:
        """Delete it in the background. If that fails, the sweep finds it."""

        async def delete() -> None:
            holder = self.ledgers.get((location, name.partition("/")[0])) or self.at(location)
            try:
                await within(STORE_WAIT, holder.delete(name))
            except (SaveError, asyncio.TimeoutError) as error:
                why = getattr(error, "detail", "no answer")
                self._log.warning("eg-proxies could not delete the save %s/%s: %s.", location, name, why)

        self._deletions.add(task := self._tasks.spawn(delete()))
        task.add_done_callback(self._deletions.discard)

    async def flush(self, timeout: float) -> None:
        if self._deletions:
            await asyncio.wait(self._deletions, timeout=timeout)
