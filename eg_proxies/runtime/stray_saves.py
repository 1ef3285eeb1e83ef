"""Deletes the saves that no kernel will restore, such as those of a gateway that was killed. In doubt, one is kept."""

from collections.abc import Mapping
from contextlib import suppress
from logging import Logger

from eg_proxies.kernel.kernel import Kernel
from eg_proxies.kube.api import Api
from eg_proxies.kube.gateways import ThisGateway, is_gone
from eg_proxies.model.types import Clock
from eg_proxies.saves.file_format import HEADER_SIZE, Header, fingerprint
from eg_proxies.saves.store import SaveError
from eg_proxies.saves.stores import Ledger, SaveStores, rescue_name, save_of
from eg_proxies.sessions.record import KernelRecord, StoreError
from eg_proxies.sessions.store import SessionStore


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
        self._since: dict[tuple[str, str], float] = {}  # when each file was first seen to be a stray
        self._kernel_ids: dict[str, str] | None = None  # by fingerprint, once this sweep has needed them

    async def sweep(self, grace: float) -> None:
        since, self._since = self._since, {}
        for ledger in [each for each in self._stores.ledgers.values() if each.installation == self._installation]:
            try:
                await ledger.refresh()
            except SaveError as error:
                self._log.debug("eg-proxies could not look for stray saves: %s", error.detail)
                continue
            self._kernel_ids = None  # which must be listed after the files, so that no file's kernel is too new for it
            held = {save.name for kernel in self._own.values() for save in kernel.record.saves}
            for name in [name for name in ledger.files if name not in held and save_of(name)]:
                with suppress(SaveError, StoreError):
                    if await self._is_stray(ledger, name):
                        key = ledger.location, name
                        self._since[key] = since.get(key, self._clock())
                        if self._clock() - self._since[key] >= grace:
                            await ledger.delete(name)
                            self._log.info("eg-proxies deleted the stray save %s/%s.", *key)

    async def _is_stray(self, ledger: Ledger, name: str) -> bool:
        header = Header.decode(await ledger.store.read(name, 0, HEADER_SIZE))
        owner = header.owner
        if not await is_gone(self._api, owner.address, owner.pod, await self._gateway.identity()):
            return False
        if self._sessions is None and owner.persists:  # a store that this gateway cannot read may list it
            return False
        kernel_id = await self._kernel_id(header)
        stored = await self._sessions.read(kernel_id) if self._sessions and kernel_id else None
        holders = (stored, self._own.get(kernel_id))
        is_named = any(self._names(holder.record, name) for holder in holders if holder)
        return not is_named and save_of(name) not in ledger.writing

    async def _kernel_id(self, header: Header) -> str:
        """Find the kernel that the file was written for. It is empty if that has ended."""
        if self._kernel_ids is None:
            stored = await self._sessions.versions() if self._sessions else {}
            self._kernel_ids = {fingerprint(each): each for each in (*stored, *self._own)}
        return self._kernel_ids.get(header.kernel, "")

    def _names(self, record: KernelRecord, name: str) -> bool:
        """Whether the record names that save, or the pod that it was rescued from."""
        is_rescued = bool(record.rescue_secret) and name == rescue_name(self._installation, record.rescue_secret)
        return is_rescued or any(save.name == name for save in record.saves)
