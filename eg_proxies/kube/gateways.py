"""Who this gateway is, and whether another is provably gone. One that merely does not answer may be alive."""

import uuid
from collections.abc import Callable

from eg_proxies.kube.api import METADATA_ONLY, Api, ApiError
from eg_proxies.kube.paths import path
from eg_proxies.manifests.ownership import GatewayIdentity


class ThisGateway:
    """Finds this gateway's identity, once.

    `address` is unique among running gateways, and known only once this one has bound its port.
    """

    def __init__(self, api: Api, address: Callable[[], str], pod: tuple[str, str] | None, persists: bool) -> None:
        self._api = api
        self._address = address
        self._pod = pod  # the namespace and the name that its own pod would have
        self._persists = persists
        self._identity: GatewayIdentity | None = None
        self._found: str | None = None
        self.instance = uuid.uuid4().hex

    async def identity(self) -> GatewayIdentity:
        """The identity with which it signs what it makes. Raises a retryable ApiError."""
        if self._identity is None:
            self._identity = GatewayIdentity(self.instance, self._address(), await self.pod(), self._persists)
        return self._identity

    async def pod(self) -> str:
        """Its pod as its identity gives it, which may be asked before it has an address. Raises as `identity` does."""
        if self._found is None:
            self._found = await self._own_pod()
        return self._found

    async def _own_pod(self) -> str:
        if self._pod is None:
            return ""
        try:
            pod = await self._api.get(path("pods", *self._pod), METADATA_ONLY)
        except ApiError as error:
            if error.retryable:
                raise
            return ""
        return "/".join([*self._pod, pod["metadata"]["uid"]]) if pod else ""


async def is_gone(api: Api, address: str, pod: str, asker: GatewayIdentity) -> bool:
    """Whether another gateway is provably gone. `address` and `pod` are as that gateway's identity gave them."""
    if address == asker.address:
        return True
    if pod.count("/") != 2:
        return False
    namespace, name, uid = pod.split("/")
    try:
        found = await api.get(path("pods", namespace, name), METADATA_ONLY)
    except ApiError:
        return False
    return found is None or bool(found["metadata"]["uid"] != uid)
