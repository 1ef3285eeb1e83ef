"""A user's home: a volume claim that is made at their first start, and that we never take a volume from."""

from dataclasses import dataclass

from kubernetes.utils import parse_quantity

from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.objects import check_user, create_once
from eg_proxies.kube.paths import path
from eg_proxies.manifests.homes import HOME_LABEL, STORAGE_ANNOTATION, Home, storage_asked
from eg_proxies.manifests.names import USER_ANNOTATION, USER_LABEL, user_slug
from eg_proxies.manifests.ownership import read_user_and_kernelspec
from eg_proxies.model.types import Json

_CLAIMS = "persistentvolumeclaims"
_SOURCES = ("volumeName", "dataSource", "dataSourceRef", "selector")  # by which a claim can have files
# Kubernetes sets one of these as soon as it finds the claim's storage class and hands the claim to its provisioner.
_HANDED_OVER = ("volume.kubernetes.io/storage-provisioner", "volume.beta.kubernetes.io/storage-provisioner")


@dataclass(frozen=True)
class HomeClaim:
    uid: str
    attaches_to_one_node: bool  # as the claim is, whatever the settings say by now


@dataclass(frozen=True)
class HomeHolder:
    kernel_id: str
    kernelspec: str
    node: str


@dataclass(frozen=True)
class HomeState:
    namespace: str
    name: str
    user: str
    size: int
    lacks_provisioner: bool


async def list_homes(api: Api, namespace: str) -> list[HomeState]:
    return [
        HomeState(
            claim["metadata"]["namespace"],
            claim["metadata"]["name"],
            claim["metadata"].get("annotations", {}).get(USER_ANNOTATION, ""),
            int(parse_quantity(claim["spec"]["resources"]["requests"]["storage"])),
            lacks_provisioner(claim),
        )
        for claim in await api.items(path(_CLAIMS, namespace), HOME_LABEL)
    ]


async def ensure_home(api: Api, namespace: str, home: Home) -> HomeClaim:
    where, wanted = path(_CLAIMS, namespace, home.claim_name), home.claim()
    found = await api.get(where)
    claim = found or await create_once(api, namespace, wanted)
    check_user(claim, "Volume claim", home.user)
    if "deletionTimestamp" in claim["metadata"]:
        raise ApiError(503, f"Volume claim {home.claim_name} is still being deleted")
    if found and _is_outdated_request(found, wanted):
        # The version makes this fail if the claim has been given a volume since it was read.
        await api.delete(where, found["metadata"]["uid"], version=found["metadata"]["resourceVersion"])
        raise ApiError(503, f"Volume claim {home.claim_name} never got a volume, and is being asked for again")
    return HomeClaim(claim["metadata"]["uid"], attaches_to_one_node="ReadWriteMany" not in claim["spec"]["accessModes"])


async def home_holders(api: Api, namespace: str, home: Home) -> list[HomeHolder]:
    """The kernels that keep a home on their node, if it attaches to one at a time."""
    pods = await api.items(path("pods", namespace), f"{HOME_LABEL},{USER_LABEL}={user_slug(home.user)}")
    return [
        HomeHolder(pod["metadata"]["labels"].get("kernel_id", ""), read_user_and_kernelspec(pod["metadata"])[1], node)
        for pod in pods
        if (node := pod["spec"].get("nodeName")) and pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")
    ]


def lacks_provisioner(claim: Json) -> bool:
    annotations = claim["metadata"].get("annotations", {})
    return not claim["spec"].get("volumeName") and not any(name in annotations for name in _HANDED_OVER)


def _is_outdated_request(claim: Json, wanted: Json) -> bool:
    """Whether a claim that never got a volume asks for another class or mode than the settings now do.

    A claim's class and mode cannot be changed, so a mistake in them would otherwise lock its user out for good.

    Only a claim that is just as we made it counts. One that is restored from a backup has our annotations too.
    """
    asked, spec = claim["metadata"].get("annotations", {}).get(STORAGE_ANNOTATION), claim["spec"]
    if asked in (None, wanted["metadata"]["annotations"][STORAGE_ANNOTATION]) or any(map(spec.get, _SOURCES)):
        return False
    return asked in (storage_asked(spec["accessModes"][0], name) for name in (spec.get("storageClassName"), None))
