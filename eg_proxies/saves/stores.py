"""One gateway's stores of saves: which setting names which, how much room each has, and deleting from them."""

import asyncio
import math
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from logging import Logger
from pathlib import Path

from jupyter_core.paths import jupyter_data_dir

from eg_proxies.config.parsing.locations import is_url
from eg_proxies.config.parsing.quantities import memory_text
from eg_proxies.config.precedence import Settings
from eg_proxies.model.tasks import Tasks, within
from eg_proxies.saves.bucket import BucketStore
from eg_proxies.saves.file_format import stored_size
from eg_proxies.saves.folder import FolderStore
from eg_proxies.saves.store import STORE_FULL, SaveError, SaveStore, StoreFailure

LEAST_ROOM = 2**14
DELETE_WAIT = 60.0


def default_location(persistence_root: str | None) -> str:
    """Beside the sessions where those are files, so that every replica that finds a kernel finds its save."""
    return str(Path(persistence_root or jupyter_data_dir(), "eg-proxies", "saves").absolute())


def open_store(location: str) -> SaveStore:
    return BucketStore(location) if is_url(location) else FolderStore(location)


@dataclass(frozen=True)
class Place:
    """Where one save goes. Each installation has a folder of its own within the location."""

    location: str
    name: str

    @property
    def folder(self) -> str:
        return self.name.partition("/")[0]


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
        self.writing: set[Place] = set()

    def location(self, settings: Settings) -> str:
        return settings.gateway.save_location or self._default

    def at(self, location: str) -> SaveStore:
        if location not in self._stores:
            self._stores[location] = self._opener(location)
        return self._stores[location]

    def new_place(self, settings: Settings, installation: str) -> Place:
        return Place(self.location(settings), f"{installation}/{uuid.uuid4().hex}.save")

    async def grant(self, place: Place, settings: Settings, written: int) -> tuple[int, str]:
        """How large that save could be now, and why no larger. Only bytes that have come take room."""
        store = self.at(place.location)
        free, sizes = await store.free(), await store.sizes(place.folder)
        stored = sum(sizes.values())
        free = min(free, (settings.gateway.save_store_limit or math.inf) - stored) - stored_size(0)
        if free < LEAST_ROOM and not written:
            raise StoreFailure(STORE_FULL, f"{place.location} holds {stored} bytes. See save_store_limit, and its disk")
        most = settings.kernel.max_save_size or 2**62
        room = int(min(most, written + max(0, free)))
        return room, "the store has no room for it" if room < most else f"too large: a save holds {memory_text(room)}"

    def discard(self, location: str, name: str) -> None:
        """In the background. If it fails, the sweep finds the save."""

        async def delete() -> None:
            try:
                await within(DELETE_WAIT, self.at(location).delete(name))
            except (SaveError, asyncio.TimeoutError) as error:
                why = getattr(error, "detail", "no answer")
                self._log.warning("eg-proxies could not delete the save %s/%s: %s.", location, name, why)

        self._deletions.add(task := self._tasks.spawn(delete()))
        task.add_done_callback(self._deletions.discard)

    async def flush(self, timeout: float) -> None:
        if self._deletions:
            await asyncio.wait(self._deletions, timeout=timeout)
