"""The namespaces that we make, for one kernel or to last, and what `manifests/isolation.py` puts in them."""

import asyncio
from collections.abc import Awaitable

from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.objects import belongs_to, check_user, create_once
from eg_proxies.kube.paths import path
from eg_proxies.manifests.homes import NAMESPACE_LABEL
from eg_proxies.manifests.isolation import CONFINED, ENFORCE_LABEL, PREFIX, is_confined, rights
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.types import Json

COPY_LABEL = "eg-proxies/copy-from"  # the original's namespace
PULL_SECRET_TYPES = ("kubernetes.io/dockerconfigjson", "kubernetes.io/dockercfg")


class StillTerminating(ApiError):
    """Someone deleted the namespace, and it can be made again only once it has gone."""

    def __init__(self, name: str) -> None:
        super().__init__(503, f"Namespace {name} is still being deleted")


async def ensure_namespace(api: Api, manifest: Json, *, is_expected: bool = False) -> Json:
    """Make a namespace for one kernel, or find it. One that `is_expected` to exist is looked for first."""
    name, kernel_id = manifest["metadata"]["name"], manifest["metadata"]["labels"]["kernel_id"]
    found = await api.get(path("namespaces", name=name)) if is_expected else None
    namespace = found or await create_once(api, "", manifest)
    if not belongs_to(namespace, kernel_id):
        raise Refusal(f"Namespace {name} exists and is not this kernel's.", 409, Failure.REFUSED)
    if "deletionTimestamp" in namespace["metadata"]:
        raise StillTerminating(name)
    return namespace


async def use_lasting_namespace(api: Api, name: str, user: str, manifest: Json | None) -> Json | None:
    """Check that the user's files can last in it, and with a `manifest`, make it if it is missing.

    Returns None if the gateway may not read it.
    """
    try:
        namespace = await api.get(path("namespaces", name=name))
    except ApiError as error:
        if error.retryable:
            raise
        return None  # the gateway's rights end at the namespace, so a site has made it
    if namespace is None and manifest:
        namespace = await create_once(api, "", manifest)
    if namespace is None:
        raise Refusal(f"Namespace {name} does not exist.", 400, Failure.MISSING_OBJECT)
    if "kernel_id" in namespace["metadata"].get("labels", {}):
        message = f"Namespace {name} is another kernel's, and is deleted with it. Name one that lasts."
        raise Refusal(message, 400, Failure.REFUSED)
    check_user(namespace, "Namespace", user)
    if "deletionTimestamp" in namespace["metadata"]:
        raise StillTerminating(name)
    return namespace


def is_ours(namespace: Json | None) -> bool:
    labels = namespace["metadata"].get("labels", {}) if namespace else {}
    return NAMESPACE_LABEL in labels or "kernel_id" in labels


async def with_policy(api: Api, name: str, policy: Json, finding: Awaitable[Json | None]) -> Json | None:
    """Await `finding` for the namespace, and add the network policy if the namespace is ours.

    The policy is looked for meanwhile, so that it takes no time unless it is missing and may be made.
    """
    namespace, is_missing = await asyncio.gather(finding, lacks_policy(api, name, policy), return_exceptions=True)
    if isinstance(namespace, BaseException):
        raise namespace
    if isinstance(is_missing, BaseException):
        raise is_missing
    if is_missing and is_ours(namespace):
        await _add(api, name, policy)
    return namespace


async def ensure_policy(api: Api, name: str, policy: Json) -> None:
    """Add the network policy to a namespace that exists."""
    if await lacks_policy(api, name, policy):
        await _add(api, name, policy)


async def lacks_policy(api: Api, name: str, policy: Json) -> bool:
    """False too if the gateway has no right to policies, as with the stock role."""
    try:
        return await api.get(path("networkpolicies", name, policy["metadata"]["name"])) is None
    except ApiError as error:
        if error.retryable:
            raise
        return False


async def _add(api: Api, name: str, policy: Json) -> None:
    try:
        await create_once(api, name, policy)
    except ApiError as error:
        if "cannot create resource" not in str(error):
            raise


async def confine(api: Api, name: str, namespace: Json | None) -> None:
    """See that Pod Security holds in the namespace, or refuse. Only one of ours that has no level is given one."""
    if namespace and is_confined(namespace):
        return
    if namespace and is_ours(namespace) and ENFORCE_LABEL not in namespace["metadata"]["labels"]:
        try:
            await api.patch(path("namespaces", name=name), {"metadata": {"labels": CONFINED}})
        except ApiError as error:
            if error.retryable:
                raise
        else:
            return
    command = f"kubectl label --overwrite namespace {name} {ENFORCE_LABEL}={CONFINED[ENFORCE_LABEL]}"
    state = f"namespace {name} does not enforce Pod Security. An operator must run: {command}"
    if namespace is None:
        state = (
            f"the gateway may not read namespace {name}, to see that it enforces Pod Security. "
            "An operator must grant that right, or set service_account_token to true for this kernelspec."
        )
    raise Refusal(f"Spark's token could create a pod that reaches its node, because {state}", 403, Failure.REFUSED)


async def grant_role(api: Api, namespace: str, account: str, cluster_role: str) -> None:
    for manifest in rights(namespace, account, cluster_role):
        await create_once(api, namespace, manifest)


async def withdraw_old_bindings(api: Api, namespace: str) -> None:
    """Delete the role bindings that earlier releases made for every kernel, with no Pod Security behind them.

    Those in a lasting namespace have no label. The API server's record of who wrote them tells them from a site's.
    """
    try:
        for binding in await api.items(path("rolebindings", namespace)):
            metadata = binding["metadata"]
            writers = {entry["manager"] for entry in metadata.get("managedFields", [])}
            if writers == {"eg-proxies"} and not metadata["name"].startswith(PREFIX):
                await api.delete(path("rolebindings", namespace, metadata["name"]), metadata["uid"])
    except ApiError as error:
        if error.retryable:  # or else the gateway's role is narrower than the stock one, and starts go on
            raise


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
