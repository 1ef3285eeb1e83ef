"""The namespaces that we make, for one kernel or to last, with the role binding that EG would make."""

import asyncio

from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.objects import belongs_to, check_user, create_once
from eg_proxies.kube.paths import path
from eg_proxies.manifests.homes import NAMESPACE_LABEL
from eg_proxies.manifests.pod import OwnerMetadata
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.types import Json

COPY_LABEL = "eg-proxies/copy-from"  # the original's namespace
PULL_SECRET_TYPES = ("kubernetes.io/dockerconfigjson", "kubernetes.io/dockercfg")


class StillTerminating(ApiError):
    """Someone deleted the namespace, and it can be made again only once it has gone."""

    def __init__(self, name: str) -> None:
        super().__init__(503, f"Namespace {name} is still being deleted")


async def is_intact(api: Api, name: str, kernel_id: str, cluster_role: str) -> bool:
    """Check in one round trip that the kernel's namespace is in place, with its binding if it has a `cluster_role`."""
    wanted = [path("namespaces", name=name), *([path("rolebindings", name, cluster_role)] if cluster_role else [])]
    namespace, *binding = await asyncio.gather(*map(api.get, wanted))
    if namespace is None or not all(binding):
        return False
    return belongs_to(namespace, kernel_id) and "deletionTimestamp" not in namespace["metadata"]


async def ensure_namespace(api: Api, name: str, owner: OwnerMetadata) -> None:
    manifest = {"apiVersion": "v1", "kind": "Namespace", "metadata": owner.on({"name": name})}
    namespace = await create_once(api, "", manifest)
    if not belongs_to(namespace, owner.labels["kernel_id"]):
        raise Refusal(f"Namespace {name} exists and is not this kernel's.", 409, Failure.REFUSED)
    if "deletionTimestamp" in namespace["metadata"]:
        raise StillTerminating(name)


async def use_lasting_namespace(api: Api, name: str, user: str, manifest: Json | None) -> bool:
    """Check that the user's files can last in it, and with a `manifest`, make it if it is missing.

    Returns whether it is one of ours.
    """
    try:
        namespace = await api.get(path("namespaces", name=name))
    except ApiError as error:
        if error.retryable:
            raise
        return False  # the gateway's rights end at the namespace, so a site has made it
    if namespace is None and manifest:
        namespace = await create_once(api, "", manifest)
    if namespace is None:
        raise Refusal(f"Namespace {name} does not exist.", 400, Failure.MISSING_OBJECT)
    labels = namespace["metadata"].get("labels", {})
    if "kernel_id" in labels:
        message = f"Namespace {name} is another kernel's, and is deleted with it. Name one that lasts."
        raise Refusal(message, 400, Failure.REFUSED)
    check_user(namespace, "Namespace", user)
    if "deletionTimestamp" in namespace["metadata"]:
        raise StillTerminating(name)
    return NAMESPACE_LABEL in labels


async def ensure_binding(api: Api, namespace: str, metadata: Json, service_account: str, cluster_role: str) -> None:
    binding = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "RoleBinding",
        "metadata": metadata,
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": cluster_role},
        "subjects": [{"kind": "ServiceAccount", "name": service_account, "namespace": namespace}],
    }
    await create_once(api, namespace, binding)


async def remove_namespace(api: Api, name: str, kernel_id: str, *, with_claims: bool) -> str | None:
    """Delete it if it is that kernel's. Returns why it was kept instead, if it was."""
    namespace = await api.get(path("namespaces", name=name))
    if not namespace or not belongs_to(namespace, kernel_id) or "deletionTimestamp" in namespace["metadata"]:
        return None
    if not with_claims and (claims := await api.items(path("persistentvolumeclaims", name))):
        return f"it holds volume claim {claims[0]['metadata']['name']}"
    if guests := await api.items(path("pods", name), f"kernel_id,kernel_id!={kernel_id}"):
        return f"another kernel's pod, {guests[0]['metadata']['name']}, runs in it"
    await api.delete(path("namespaces", name=name), namespace["metadata"]["uid"])
    return None


async def copy_pull_secret(api: Api, name: str, source: str, namespace: str) -> None:
    """Make or refresh the copy of a pull secret in `namespace`, since no pod can use another namespace's.

    A Secret that the site has put in `namespace` under that name is left as it is.

    The copy is read before the original, so that of two launches around a rotation, the older cannot undo the newer.
    """
    copy = await api.get(path("secrets", namespace, name))
    if copy and COPY_LABEL not in copy["metadata"].get("labels", {}):
        return
    original = await api.get(path("secrets", source, name))
    if original is None and copy:  # a rotation may delete the original before it creates the next
        return
    original = check_original(original, name, source)
    content = {"type": original["type"], "data": original["data"]}
    if copy and copy.items() >= content.items():
        return
    if copy:  # the stock role may not change a Secret
        await api.delete(path("secrets", namespace, name), copy["metadata"]["uid"])
    metadata = {"name": name, "labels": {COPY_LABEL: source}}
    await create_once(api, namespace, {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, **content})


def check_original(original: Json | None, name: str, namespace: str) -> Json:
    """Return the Secret if it is a pull secret, or else refuse.

    No other kind of Secret is copied, since a kernel's role may be able to read the copy.
    """
    if original is None:
        message = f"Pull secret {name} does not exist in namespace {namespace}. An operator must create it there."
    elif original["type"] not in PULL_SECRET_TYPES:
        message = f"Secret {name} is of type {original['type']}, and image_pull_secrets needs {PULL_SECRET_TYPES[0]}."
    else:
        return original
    raise Refusal(message, 400, Failure.MISSING_OBJECT)
