"""Which gateway made an object, written on the object so that another gateway can tell when it is an orphan."""

from dataclasses import dataclass

from eg_proxies.manifests.names import (
    GATEWAY_LABEL,
    INSTALLATION_LABEL,
    USER_ANNOTATION,
    USER_LABEL,
    kernel_labels,
    user_slug,
)
from eg_proxies.manifests.pod import OwnerMetadata
from eg_proxies.model.types import Json

_ADDRESS = "eg-proxies/gateway-address"
_POD = "eg-proxies/gateway-pod"
_PERSISTED = "eg-proxies/session-persisted"
_KERNELSPEC = "eg-proxies/kernelspec"


@dataclass(frozen=True)
class GatewayIdentity:
    instance: str  # new for each gateway process
    address: str  # its host and port
    pod: str  # namespace/name/uid, and empty unless the gateway has seen that pod for itself
    persists: bool

    def owner_metadata(self, installation: str, kernel_id: str, user: str, kernelspec: str) -> OwnerMetadata:
        return OwnerMetadata(
            kernel_labels(kernel_id)
            | {INSTALLATION_LABEL: installation, GATEWAY_LABEL: self.instance, USER_LABEL: user_slug(user)},
            {
                _ADDRESS: self.address,
                _POD: self.pod,
                _PERSISTED: str(self.persists).lower(),
                USER_ANNOTATION: user[:253],
                _KERNELSPEC: kernelspec,
            },
        )


def read_owner(metadata: Json) -> GatewayIdentity:
    annotations = metadata.get("annotations", {})
    instance = metadata.get("labels", {}).get(GATEWAY_LABEL, "")
    return GatewayIdentity(
        instance, annotations.get(_ADDRESS, ""), annotations.get(_POD, ""), annotations.get(_PERSISTED) != "false"
    )


def read_user_and_kernelspec(metadata: Json) -> tuple[str, str]:
    annotations = metadata.get("annotations", {})
    return annotations.get(USER_ANNOTATION, ""), annotations.get(_KERNELSPEC, "")
