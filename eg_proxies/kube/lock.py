"""A lock between gateway replicas. EG's session stores have none, and the stock chart grants no Leases,
so it is a ConfigMap: only one create of a name can succeed.
"""

from collections.abc import Container
from dataclasses import asdict, dataclass

from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.gateways import is_gone
from eg_proxies.kube.objects import create_once
from eg_proxies.kube.paths import path
from eg_proxies.kube.retries import any_error, persistently
from eg_proxies.manifests.names import INSTALLATION_LABEL
from eg_proxies.manifests.ownership import GatewayIdentity
from eg_proxies.model.types import Json

LOCK_LABEL = "eg-proxies/lease"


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

    async def is_stale(self, api: Api, now: float, asker: GatewayIdentity) -> bool:
        """An earlier lock of the asker's own is stale too."""
        return self.expires < now or await is_gone(api, self.address, self.pod, asker)


class Held(ApiError):
    def __init__(self, holder: Holder) -> None:
        super().__init__(503, f"the gateway at {holder.address} is still acting on this kernel")


class ConfigMapLock:
    """It is taken in the first of `namespaces` where the gateway may, which is the same for every replica.

    `subject` says what is locked, such as a kernel's id, and must be fit for a label's value.
    """

    def __init__(self, api: Api, subject: str, namespaces: list[str], installation: str) -> None:
        self._api = api
        self._subject = subject
        self._name = f"eg-proxies-{subject}"
        self._namespaces = namespaces
        self._labels = {LOCK_LABEL: "true", INSTALLATION_LABEL: installation}
        self._namespace = ""

    async def take(self, wanted: Holder, now: float, asker: GatewayIdentity) -> Holder | None:
        """None if the gateway has no right to it. Raises Held while another has it.

        A stale lock is broken, so that the next attempt can succeed.
        """
        if (found := await self._create(wanted)) is None:
            # A restarting API server refuses everything, so a refusal counts only once it has allowed something else.
            pods, selector = path("pods", self._namespaces[-1]), f"kernel_id={self._subject}"
            await persistently(when=any_error)(self._api.items, pods, selector)
            if (found := await self._create(wanted)) is None:
                return None
        holder = Holder.read(found["data"])
        if holder.token == wanted.token and holder.expires > now:
            return holder
        if await holder.is_stale(self._api, now, asker):
            try:
                await self._api.delete(self._path, found["metadata"]["uid"])
            except ApiError as error:
                if error.retryable:
                    raise
                return None
        raise Held(holder)

    async def release(self, tokens: Container[str]) -> None:
        found = await self._api.get(self._path) if self._namespace else None
        if found and found["data"]["token"] in tokens:
            await self._api.delete(self._path, found["metadata"]["uid"])

    async def _create(self, wanted: Holder) -> Json | None:
        metadata = {"name": self._name, "labels": self._labels}
        manifest = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": wanted.to_json()}
        for namespace in self._namespaces:
            self._namespace = namespace
            try:
                return await create_once(self._api, namespace, manifest)
            except ApiError as error:
                if error.retryable:
                    raise
        self._namespace = ""
        return None

    @property
    def _path(self) -> str:
        return path("configmaps", self._namespace, self._name)
