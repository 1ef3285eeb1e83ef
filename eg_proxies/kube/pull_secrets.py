"""Copies a pull secret from beside the gateway into a namespace of ours, since no pod can use another's."""

from eg_proxies.kube.api import Api
from eg_proxies.kube.objects import create_once
from eg_proxies.kube.paths import path
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.types import Json

COPY_LABEL = "eg-proxies/copy-from"  # the original's namespace
PULL_SECRET_TYPES = ("kubernetes.io/dockerconfigjson", "kubernetes.io/dockercfg")


async def copy_pull_secret(api: Api, name: str, source: str, namespace: str) -> None:
    """Make or refresh the copy of a pull secret in `namespace`.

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
