"""A lock between gateway replicas. EG's session stores have none, and the stock chart grants no Leases,
so it is a ConfigMap: only one create of a name can succeed.
"""

import time
import uuid

from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.gateways import is_gone
from eg_proxies.kube.objects import create_once
from eg_proxies.kube.paths import path
from eg_proxies.manifests.names import INSTALLATION_LABEL
from eg_proxies.manifests.ownership import GatewayIdentity

LOCK_LABEL = "eg-proxies/lease"


class Held(ApiError):
    def __init__(self, holder: str) -> None:
        super().__init__(503, f"the gateway at {holder} is still acting on this kernel")


class ConfigMapLock:
    """It is taken in the first of `namespaces` where the gateway may, which is the same for every replica."""

    def __init__(
        self,
        api: Api,
        kernel_id: str,
        namespaces: list[str],
        holder: GatewayIdentity,
        installation: str,
        seconds: float,
    ) -> None:
        self._api = api
        self._name = f"eg-proxies-{kernel_id}"
        self._namespaces = namespaces
        self._holder = holder
        self._labels = {LOCK_LABEL: "true", INSTALLATION_LABEL: installation}
        self._seconds = seconds
        self._token = uuid.uuid4().hex
        self._namespace = ""

    async def take(self) -> None:
        """Raises Held while another has it. One that has expired, or whose holder is gone, is broken."""
        data = {
            "token": self._token,
            "address": self._holder.address,
            "pod": self._holder.pod,
            "expires": str(time.time() + self._seconds),
        }
        manifest = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": self._name, "labels": self._labels}}
        for namespace in self._namespaces:
            self._namespace = namespace
            try:
                found = await create_once(self._api, namespace, manifest | {"data": data})
                break
            except ApiError as error:
                if error.retryable or namespace == self._namespaces[-1]:
                    raise
        held = found["data"]
        if held["token"] == self._token and not expired(held):
            return
        if expired(held) or await is_gone(self._api, held["address"], held["pod"], self._holder):
            await self._api.delete(self._path, found["metadata"]["uid"])
        raise Held(held["address"])

    async def release(self) -> None:
        found = await self._api.get(self._path) if self._namespace else None
        if found and found["data"]["token"] == self._token:
            await self._api.delete(self._path, found["metadata"]["uid"])

    @property
    def _path(self) -> str:
        return path("configmaps", self._namespace, self._name)


def expired(data: dict[str, str]) -> bool:
    return float(data["expires"]) < time.time()
