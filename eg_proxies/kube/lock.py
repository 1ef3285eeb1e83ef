"""A lock between gateways that needs only the stock chart's rights, which include no Leases and no updates.

The lock is a ConfigMap, since only one create of a name can succeed. It cannot be changed, so a renewal is a further
ConfigMap with the same token, and the lock lasts until the latest of them expires.
"""

import uuid
from collections.abc import Container
from dataclasses import asdict, dataclass, replace

from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.gateways import is_gone
from eg_proxies.kube.objects import create_once
from eg_proxies.kube.paths import path
from eg_proxies.manifests.names import INSTALLATION_LABEL
from eg_proxies.manifests.ownership import GatewayIdentity
from eg_proxies.model.types import Json

LOCK_LABEL = "eg-proxies/lease"  # its value is what is locked
LOCK_VERBS = ("get", "list", "create", "delete")


@dataclass(frozen=True)
class Holder:
    """Who has a lock, and until when. `token` is new for each attempt to take it."""

    token: str
    address: str
    pod: str
    expires: float

    @classmethod
    def read(cls, data: Json) -> "Holder":
        return cls(data["token"], data["address"], data["pod"], float(data["expires"]))

    def to_json(self) -> Json:
        return asdict(self) | {"expires": str(self.expires)}

    def renewed_by(self, config_maps: list[Json]) -> "Holder":
        """Return this holder with the latest expiry that its token has among those ConfigMaps."""
        own = (float(each["data"]["expires"]) for each in config_maps if each["data"]["token"] == self.token)
        return replace(self, expires=max([self.expires, *own]))

    async def is_stale(self, api: Api, now: float, asker: GatewayIdentity) -> bool:
        """True if the lock has expired, or its gateway is gone. An earlier lock of the asker's own is stale too."""
        return self.expires < now or await is_gone(api, self.address, self.pod, asker)


class Held(ApiError):
    def __init__(self, holder: Holder) -> None:
        super().__init__(503, f"the gateway at {holder.address} is still acting on this kernel")


class ConfigMapLock:
    """The lock on `subject`, such as a kernel's id, which must be fit for a label's value."""

    def __init__(self, api: Api, subject: str, namespace: str, installation: str) -> None:
        self._api = api
        self._name = f"eg-proxies-{subject}"
        self._namespace = namespace
        self._selector = f"{LOCK_LABEL}={subject}"
        self._labels = {LOCK_LABEL: subject, INSTALLATION_LABEL: installation}

    async def acquire(self, wanted: Holder, now: float, asker: GatewayIdentity) -> Holder:
        """Take the lock, or raise Held. A stale lock is broken, so that the next attempt can succeed."""
        found = await self._create(self._name, wanted)
        holder = Holder.read(found["data"])
        if holder.token == wanted.token and holder.expires > now:
            return holder
        if holder.expires < now:
            holder = holder.renewed_by(await self._parts())
        if await holder.is_stale(self._api, now, asker):
            await self._delete(found)  # its renewals mean nothing without it, and the sweep removes them
        raise Held(holder)

    async def take(self, wanted: Holder, now: float, asker: GatewayIdentity) -> Holder | None:
        """Like `acquire`, for work that can do without the lock: it returns None if the API server refuses it."""
        try:
            return await self.acquire(wanted, now, asker)
        except ApiError as error:
            if error.retryable:
                raise
        return None

    async def renew(self, wanted: Holder) -> None:
        await self._create(f"{self._name}-{uuid.uuid4().hex[:8]}", wanted)

    async def release(self, tokens: Container[str]) -> None:
        """Delete what those attempts have made. What the API server refuses to delete is left to expire."""
        try:
            for part in await self._parts():
                if part["data"]["token"] in tokens:
                    await self._delete(part)
        except ApiError as error:
            if error.retryable:
                raise

    async def _create(self, name: str, holder: Holder) -> Json:
        metadata = {"name": name, "labels": self._labels}
        manifest = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": holder.to_json()}
        return await create_once(self._api, self._namespace, manifest)

    async def _parts(self) -> list[Json]:
        return await self._api.items(path("configmaps", self._namespace), self._selector)

    async def _delete(self, part: Json) -> None:
        await self._api.delete(path("configmaps", self._namespace, part["metadata"]["name"]), part["metadata"]["uid"])
