"""What the settings add to a pod, ours or a template's, before its name, its variables and its limits go in."""

from collections.abc import Mapping

from eg_proxies.config.parsing.quantities import memory_quantity
from eg_proxies.config.parsing.user_patterns import with_user
from eg_proxies.config.settings import KernelSettings
from eg_proxies.manifests.names import user_slug
from eg_proxies.manifests.shape import check_pod
from eg_proxies.manifests.strategic_merge import merged
from eg_proxies.manifests.volumes import Volumes
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json

KERNEL_CONTAINER = "kernel"


def with_settings(pod: Json, env: Mapping[str, str], settings: KernelSettings, volumes: Volumes) -> Json:
    """It changes `pod` on the way, so that must be one which was built for this call."""
    user = user_slug(env["KERNEL_USERNAME"])
    spec, container = pod["spec"], pod["spec"]["containers"][0]
    volumes.add_to(spec)
    if volumes.home:
        container["workingDir"] = env["KERNEL_WORKING_DIR"]
        # Otherwise the kubelet changes the owner of every file in the home, at each start.
        spec["securityContext"] = {"fsGroupChangePolicy": "OnRootMismatch"} | (spec.get("securityContext") or {})
    if settings.env_from:
        container["envFrom"] = (container.get("envFrom") or []) + with_user(settings.env_from, user)
    if settings.image_pull_secrets:
        named = [{"name": name} for name in settings.image_pull_secrets]
        spec["imagePullSecrets"] = [each for each in spec.get("imagePullSecrets") or [] if each not in named] + named
    if settings.ephemeral_storage_limit:
        limits = {"ephemeral-storage": memory_quantity(settings.ephemeral_storage_limit)}
        container["resources"] = merged(container.get("resources") or {}, {"limits": limits})
    if settings.pod_overrides:
        pod = _overridden(pod, with_user(settings.pod_overrides, user))
    if not settings.service_account_token:
        pod["spec"]["automountServiceAccountToken"] = False
    return pod


def _overridden(pod: Json, overrides: Json) -> Json:
    """A template may name the kernel's container after the pod, so in the overrides it is always `kernel`."""
    own_name = pod["spec"]["containers"][0].get("name", KERNEL_CONTAINER)
    pod["spec"]["containers"][0]["name"] = own_name
    containers = overrides["spec"].get("containers") if isinstance(overrides.get("spec"), dict) else None
    for container in containers if isinstance(containers, list) else ():
        if isinstance(container, dict) and container.get("name") == KERNEL_CONTAINER:
            container["name"] = own_name
    try:
        pod = merged(pod, overrides)
    except ValueError as error:
        raise Refusal(f"pod_overrides {error}.") from None
    check_pod(pod, "pod_overrides")
    first, *others = pod["spec"]["containers"]
    if first.get("name") != own_name or not first.get("image"):
        raise Refusal(f"pod_overrides removes the container {KERNEL_CONTAINER}, or its image, or its first place.")
    for other in others:
        if not other.get("image"):
            raise Refusal(
                f"pod_overrides adds the container {other.get('name')}, with no image. "
                f"To change the kernel's own container, name it {KERNEL_CONTAINER}."
            )
    return pod
