"""Deletes the saves that no kernel will restore, such as those of a gateway that was killed. In doubt, one is kept."""

import re
from collections.abc import Mapping
from contextlib import suppress
from logging import Logger

from eg_proxies.kernel.kernel import Kernel
from eg_proxies.kube.api import Api
from eg_proxies.kube.gateways import ThisGateway, is_gone
from eg_proxies.model.types import Clock
from eg_proxies.saves.file_format import HEADER_SIZE, Header
from eg_proxies.saves.store import SaveError
from eg_proxies.saves.stores import Place, SaveStores
from eg_proxies.sessions.record import StoreError
from eg_proxies.sessions.store import SessionStore

_OURS = re.compile(r"[^/]+/[0-9a-f]{32}\.save(\.part)?")


class StraySaves:
    """For one installation. A gateway that lives sweeps its own saves, since only it knows which it is writing."""

    def __init__(
        self,
        log: Logger,
        clock: Clock,
        api: Api,
        gateway: ThisGateway,
        sessions: SessionStore | None,
        stores: SaveStores,
        installation: str,
        own: Mapping[str, Kernel],
    ) -> None:
        self._log = log
        self._clock = clock
        self._api = api
        self._gateway = gateway
        self._sessions = sessions
        self._stores = stores
        self._installation = installation
        self._own = own
        self._since: dict[Place, float] = {}  # when each was first seen to be a stray
        self.locations: set[str] = set()

    async def sweep(self, grace: float) -> None:
        since, self._since = self._since, {}
        for location in sorted(self.locations):
            try:
                names = await self._stores.at(location).sizes(self._installation)
            except SaveError as error:
                self._log.debug("eg-proxies could not look for stray saves: %s", error.detail)
                continue
            for place in (Place(location, name) for name in names if _OURS.fullmatch(name)):
                with suppress(SaveError, StoreError):
                    if await self._is_stray(place):
                        self._since[place] = since.get(place, self._clock())
                        if self._clock() - self._since[place] >= grace:
                            await self._stores.at(location).delete(place.name)
                            self._log.info("eg-proxies deleted the stray save %s/%s.", location, place.name)

    async def _is_stray(self, place: Place) -> bool:
        held = {kernel.record.save.name for kernel in self._own.values() if kernel.record.save}
        if place.name.removesuffix(".part") in held | {each.name for each in self._stores.writing}:
            return False
        header = Header.decode(await self._stores.at(place.location).read(place.name, 0, HEADER_SIZE))
        owner = header.owner
        if not await is_gone(self._api, owner.address, owner.pod, await self._gateway.identity()):
            return False
        if self._sessions is None:
            return not owner.persists  # a store that this gateway cannot read may list it
        stored = await self._sessions.read(header.kernel_id)
        return not (stored and stored.record.save and stored.record.save.name == place.name)
