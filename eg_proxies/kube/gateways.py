"""Whether another gateway is provably gone. One that merely does not answer may be alive."""

from eg_proxies.kube.api import METADATA_ONLY, Api, ApiError
from eg_proxies.kube.paths import path
from eg_proxies.manifests.ownership import GatewayIdentity


async def is_gone(api: Api, address: str, pod: str, asker: GatewayIdentity) -> bool:
    """`address` and `pod` are as that gateway's GatewayIdentity gave them."""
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
