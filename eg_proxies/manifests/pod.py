"""Kernel pods as plain JSON. No value passes through YAML text, so users' text stays text."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from importlib.resources import files
from pathlib import Path

from eg_proxies.config.parsing.quantities import memory_quantity
from eg_proxies.config.parsing.scalars import parse_count
from eg_proxies.config.parsing.structures import parse_objects
from eg_proxies.config.parsing.user_patterns import with_user
from eg_proxies.config.settings import KernelSettings
from eg_proxies.config.variables import literal, read
from eg_proxies.in_kernel.files.disk import SCRATCH_VARIABLE
from eg_proxies.in_kernel.pre_stop import NOTHING_TO_SAVE
from eg_proxies.manifests.autoscalers import DO_NOT_DISRUPT, SAFE_TO_EVICT, for_cluster_autoscaler, for_karpenter
from eg_proxies.manifests.names import CLAIMED_ANNOTATION, LAUNCH_ANNOTATION, POOL_LABEL, slug, user_slug
from eg_proxies.manifests.strategic_merge import merged
from eg_proxies.manifests.templates import check_pod, render
from eg_proxies.manifests.volumes import Volumes, scratch_mounts
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json

ID_FIELDS = {"KERNEL_UID": "runAsUser", "KERNEL_GID": "runAsGroup"}
_USERS_GROUP = 100  # owns the home directory in Jupyter's images
GPU = "nvidia.com/gpu"

KERNEL_CONTAINER = "kernel"
SAVING_LANGUAGES = ("python", "r")
MAX_HOLD = 120  # seconds for the save of a pod that is taken away, which is the longest notice that a spot node gets

_SOURCE = (files("eg_proxies.in_kernel") / "pre_stop.py").read_text("utf-8")
# The gateway's own stops kill the kernel within the pause, so they do not pay for starting Python. It is short, since
# a kubelet's hard eviction gives the hook one second in all.
_COMMAND = [
    "sh",
    "-c",
    f'sleep 0.1; cd /; python -c "$0"; [ $? = {NOTHING_TO_SAVE} ] || exec sleep {MAX_HOLD}',
    _SOURCE,
]


@dataclass(frozen=True)
class OwnerMetadata:
    """What marks an object as one kernel's, and as one gateway's."""

    labels: dict[str, str]
    annotations: dict[str, str]

    def on(self, metadata: Json) -> Json:
        return metadata | {
            "labels": (metadata.get("labels") or {}) | self.labels,
            "annotations": (metadata.get("annotations") or {}) | self.annotations,
        }


def kernel_objects(
    template: Path | None,
    env: Mapping[str, str],
    first_name: str,
    settings: KernelSettings,
    owner: OwnerMetadata,
    volumes: Volumes,
    *,
    hears_spot_notices: bool,
) -> list[Json]:
    """What to create, in order: the pod is last."""
    objects = render(template, env, first_name) if template else [standard_pod(env, settings)]
    pod = next(item for item in objects if item["kind"] == "Pod")
    signed = OwnerMetadata(owner.labels, owner.annotations | {LAUNCH_ANNOTATION: env["KERNEL_POD_NAME"]})
    others = [item | {"metadata": signed.on(item["metadata"])} for item in objects if item is not pod]
    pod = completed(with_settings(pod, env, settings, volumes), env, settings, owner)
    spec = pod["spec"]
    protection = for_karpenter(spec, needs_drain=_saves(env, settings) and not hears_spot_notices)
    protection |= {} if template else for_cluster_autoscaler(spec)
    pod["metadata"]["annotations"] = protection | pod["metadata"]["annotations"]
    return [*others, pod]


def standard_pod(env: Mapping[str, str], settings: KernelSettings) -> Json:
    """What EG's template makes of the same variables, within Pod Security's "restricted" level."""
    container: Json = {
        "name": KERNEL_CONTAINER,
        "image": env["KERNEL_IMAGE"],
        "volumeMounts": read(env, "KERNEL_VOLUME_MOUNTS", parse_objects) or [],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    if "KERNEL_WORKING_DIR" in env:
        container["workingDir"] = env["KERNEL_WORKING_DIR"]
    if settings.cluster_assigns_ids:
        # An assigned UID may have no entry in /etc/passwd. Python's `getpass.getuser` then needs this, or it raises.
        container["env"] = env_entries({"USER": slug(env["KERNEL_USERNAME"]) or "kernel"})
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {},
        "spec": {
            "serviceAccountName": env["KERNEL_SERVICE_ACCOUNT_NAME"],
            "enableServiceLinks": False,
            # The sandbox becomes PID 1, so SIGTERM ends even an image that has no init.
            "shareProcessNamespace": True,
            "securityContext": _security_context(env, settings),
            "containers": [container],
            "volumes": read(env, "KERNEL_VOLUMES", parse_objects) or [],
        },
    }


def _security_context(env: Mapping[str, str], settings: KernelSettings) -> Json:
    context: Json = {field: int(env[name]) for name, field in ID_FIELDS.items() if name in env}
    # With no UID, this keeps an image from running as root on a cluster that assigns none.
    context["runAsNonRoot"] = context.get("runAsUser") != 0
    # OpenShift's restricted-v2 chooses the fsGroup, but allows any supplemental group.
    context |= {"supplementalGroups": [_USERS_GROUP]} if settings.cluster_assigns_ids else {"fsGroup": _USERS_GROUP}
    if settings.seccomp_profile:
        context["seccompProfile"] = {"type": "RuntimeDefault"}
    return context


def completed(pod: Json, env: Mapping[str, str], settings: KernelSettings, owner: OwnerMetadata) -> Json:
    """Our pod or a site's, with its name, labels, variables, limits and placement."""
    pod = copy.deepcopy(pod)
    metadata = OwnerMetadata(settings.labels or {}, settings.annotations or {}).on(pod.get("metadata") or {})
    metadata.pop("generateName", None)
    pod["metadata"] = owner.on(metadata) | {"name": env["KERNEL_POD_NAME"], "namespace": env["KERNEL_NAMESPACE"]}

    spec = pod["spec"]
    spec["restartPolicy"] = "Never"
    spec.update(placement(settings, spec))

    container = spec["containers"][0]
    # The last log lines then show in the pod's status, and no right to read logs is needed.
    container.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
    if settings.save_files and _can_save(env):
        env = {**env, SCRATCH_VARIABLE: ":".join(scratch_mounts(spec))}
    container["env"] = env_entries(env) + [entry for entry in container.get("env") or [] if entry["name"] not in env]
    if _saves(env, settings):
        if "preStop" not in (container.get("lifecycle") or {}):  # a site's own hook keeps the time that it had
            spec.setdefault("terminationGracePeriodSeconds", MAX_HOLD)
        add_pre_stop(container)
    resources = container["resources"] = container.get("resources") or {}
    for section, suffix in (("requests", ""), ("limits", "_LIMIT")):
        resources[section] = (resources.get(section) or {}) | _amounts(env, suffix)
    return pod


def _saves(env: Mapping[str, str], settings: KernelSettings) -> bool:
    return settings.save_variables and _can_save(env)


def _can_save(env: Mapping[str, str]) -> bool:
    return env.get("KERNEL_LANGUAGE", "").lower() in SAVING_LANGUAGES


def placement(settings: KernelSettings, spec: Json) -> Json:
    wanted = {
        "priorityClassName": settings.priority_class,
        "schedulerName": settings.scheduler_name,
        "nodeSelector": (spec.get("nodeSelector") or {}) | (settings.node_selector or {}),
        "tolerations": (spec.get("tolerations") or []) + (settings.tolerations or []),
    }
    return {key: value for key, value in wanted.items() if value}


def env_entries(env: Mapping[str, str]) -> list[Json]:
    return [{"name": name, "value": literal(value)} for name, value in env.items()]


def _amounts(env: Mapping[str, str], suffix: str) -> dict[str, str]:
    # Kubernetes refuses a GPU request that has no limit.
    gpus = read(env, f"KERNEL_GPUS{suffix}", parse_count) or read(env, "KERNEL_GPUS", parse_count)
    amounts = {
        "cpu": env.get(f"KERNEL_CPUS{suffix}"),
        "memory": env.get(f"KERNEL_MEMORY{suffix}"),
        GPU: gpus,
    }
    return {name: str(amount) for name, amount in amounts.items() if amount}


def with_settings(pod: Json, env: Mapping[str, str], settings: KernelSettings, volumes: Volumes) -> Json:
    """Add what the settings give a pod, ours or a template's. It changes `pod`, which must be built for this call."""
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
    """Apply `pod_overrides`.

    A template may name the kernel's container after the pod, so in the overrides it is always `kernel`.
    """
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


def as_waiting(pod: Json) -> Json:
    """Mark a pod as one of the warm pool.

    Autoscalers may evict it. It keeps a kernel's labels, so that a site's network and admission policies apply.
    """
    metadata = OwnerMetadata({POOL_LABEL: "waiting"}, {SAFE_TO_EVICT: "true"}).on(pod["metadata"])
    metadata["annotations"].pop(DO_NOT_DISRUPT, None)
    return pod | {"metadata": metadata}


def claim_changes(waiting: Json, wanted: Json, now: float) -> Json:
    """The patch from the first pod's metadata to the second's. What a webhook has added or changed stays."""
    changes = {}
    for part in ("labels", "annotations"):
        before, after = waiting["metadata"][part], wanted["metadata"][part]
        changes[part] = {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}
    changes["annotations"][CLAIMED_ANNOTATION] = f"{datetime.fromtimestamp(now, timezone.utc):%Y-%m-%dT%H:%M:%SZ}"
    return changes


def add_pre_stop(container: Json) -> None:
    """Add the hook that keeps a kernel alive for its save once its pod is told to stop, unless the site has one.

    The gateway ends the hook by killing the kernel, as it does in every stop of its own.
    """
    container["lifecycle"] = {"preStop": {"exec": {"command": _COMMAND}}} | (container.get("lifecycle") or {})
