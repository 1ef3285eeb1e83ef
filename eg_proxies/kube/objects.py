"""Creating and removing a kernel's objects so that any call can be repeated, and only ours are ever deleted."""

from collections.abc import Callable

from eg_proxies.kube.api import METADATA_ONLY, Api, ApiError
from eg_proxies.kube.paths import path, plural
from eg_proxies.kube.pod import read_pod
from eg_proxies.manifests.names import INSTALLATION_LABEL, USER_ANNOTATION
from eg_proxies.manifests.templates import PER_POD_KINDS
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.types import Json


def belongs_to(item: Json, kernel_id: str) -> bool:
    return bool(item["metadata"].get("labels", {}).get("kernel_id") == kernel_id)


def check_user(item: Json, noun: str, user: str) -> None:
    """Refuse a namespace or a home that is another user's. One that an operator has made names no user."""
    if item["metadata"].get("annotations", {}).get(USER_ANNOTATION, user) != user:
        raise Refusal(f"{noun} {item['metadata']['name']} is another user's.", 403, Failure.REFUSED)


async def create_once(api: Api, namespace: str, manifest: Json, *, strict: bool = False) -> Json:
    """The object of that name: new, made by an attempt whose reply was lost, or there all along.

    With `strict`, a field that Kubernetes does not know is an error.
    """
    resource = plural(manifest["kind"])
    try:
        return await api.create(path(resource, namespace), manifest, {"fieldValidation": "Strict"} if strict else None)
    except ApiError as error:
        # A full quota answers 403 before the name is looked at, even when this very object filled it.
        if error.status != 409 and "exceeded quota" not in str(error):
            raise
        existing = await api.get(path(resource, namespace, manifest["metadata"]["name"]))
        if existing:
            return existing
        if error.status == 409:
            raise ApiError(503, str(error)) from None  # a quota's write conflict, or a deletion just finished
        raise


async def remove_companions(
    api: Api, namespace: str, kernel_id: str, wanted: Callable[[Json], bool] = lambda _: True
) -> None:
    """Delete the Secrets, ConfigMaps and Services that we made from a site's template.

    `wanted` is asked about each object just before its deletion, and spares it by answering False.
    An error stops no other deletion. The first is raised at the end, but a retryable one goes before
    any other, so that a caller who gives up on a refusal still tries again for what can be deleted.
    """
    errors: list[ApiError] = []
    for resource in map(plural, PER_POD_KINDS):
        try:
            items = await api.items(path(resource, namespace), f"kernel_id={kernel_id},{INSTALLATION_LABEL}")
        except ApiError as error:
            errors.append(error)
            continue
        for item in items:
            try:
                if wanted(item):
                    await api.delete(path(resource, namespace, item["metadata"]["name"]), item["metadata"]["uid"])
            except ApiError as error:
                errors.append(error)
    if errors:
        raise next((error for error in errors if error.retryable), errors[0])


async def remove_claims(api: Api, namespace: str, kernel_id: str, claims: list[tuple[str, str, str]]) -> bool:
    """Delete a claim and its volume, each given as plural, name and UID. False if another pod uses the claim."""
    pods = map(read_pod, await api.items(path("pods", namespace), f"kernel_id!={kernel_id}"))
    if {need for pod in pods for need in pod.needs} & {claim[:2] for claim in claims}:
        return False
    for resource, name, uid in claims:
        await api.delete(path(resource, namespace, name), uid)
    return True


async def remove_application(api: Api, namespace: str, name: str) -> None:
    """Delete a SparkApplication. Raises a retryable ApiError for as long as it exists."""
    where = path("sparkapplications", namespace, name)
    if found := await api.get(where, METADATA_ONLY):
        await api.delete(where, found["metadata"]["uid"])
        if await api.get(where, METADATA_ONLY):
            raise ApiError(503, f"SparkApplication {name} is still being deleted")
