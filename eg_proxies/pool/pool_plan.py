"""What a kernelspec's waiting pods are like, and whether one of them can serve a launch.

Both questions are answered by comparing a waiting pod with the one that a launch would create, so a new setting or a
site's template needs no rule here. The gateway, `check` and `doctor` share this, so they refuse the same pools.
"""

import json
import re
from dataclasses import dataclass, field, replace
from enum import Enum
from string import Template

from eg_proxies.launch.plan import LaunchKind, Plan, plan_launch
from eg_proxies.manifests.autoscalers import DO_NOT_DISRUPT
from eg_proxies.manifests.names import POOL_LABEL, USER_LABEL
from eg_proxies.manifests.pod import ID_FIELDS, OwnerMetadata
from eg_proxies.model.errors import ExpectedError, Refusal
from eg_proxies.model.types import Json

POOL_USER = "warm-pool"  # the KERNEL_USERNAME of a waiting kernel, with which its pod's name begins
SAMPLE_NAME = "warm-pool-sample"
NO_RIGHT = "It needs the right to patch pods in namespace {}. Add the optional role (docs/install.md)."

# What the C library, the image's shell, Python, IPython or EG's launcher reads or sets as the kernel starts.
_READ_AT_START = re.compile(
    r"(LD|LC|MALLOC|GLIBC|OPENSSL|BASH|CONDA|MAMBA|XDG|NB|EG|JPY|JUPYTER|IPY|IPYKERNEL|PYDEVD|DEBUGPY|ZMQ|TINI|NVIDIA)_.*"
    r"|(PYTHON|IPYTHON|CLICOLOR|LANG).*|PATH|HOME|PWD|SHELL|SHELLOPTS|SHLVL|TZ|TZDIR|TMP|TMPDIR|TEMP|LOCPATH"
    r"|VIRTUAL_ENV|TERM|FORCE_COLOR|NO_COLOR|PAGER|GIT_PAGER|LOG_LEVEL|MIN_PORT_RANGE_SIZE|MAX_PORT_RANGE_RETRIES"
    r"|PORT_RANGE|PUBLIC_KEY|RESPONSE_ADDRESS|KERNEL_(LANGUAGE|CLASS_NAME|LAUNCHERS_DIR|SPARK_CONTEXT_INIT_MODE)"
)
_OURS = re.compile(r"KERNEL_.*|USER")
_EXPANDED = re.compile(r"(?<!\$)(?:\$\$)*\$\(([^)]+)\)")  # by the kubelet, in a command, a variable or a mount's path
_FROM_METADATA = re.compile(r"metadata\.(?:labels|annotations)\['([^']+)'\]")
_OWN_KEYS = ("kernel_id", USER_LABEL, POOL_LABEL)  # the labels and annotations that every claim changes


@dataclass(frozen=True)
class PoolPlan:
    """What one pool's pods are like. Two are equal if their pods could stand in for each other."""

    sample: Json  # such a pod, under a fixed name and id
    imports: list[str]
    installation: str | None
    plan: Plan = field(compare=False)

    @property
    def size(self) -> int:
        return self.plan.settings.kernel.warm_pool

    @property
    def namespace(self) -> str:
        return self.plan.placement.namespace

    def for_pod(self, kernel_id: str) -> Plan:
        return _replanned(self.plan, POOL_USER, kernel_id)


def plan_pool(plan: Plan) -> PoolPlan:
    """Plan a kernelspec's pool.

    `plan` is that of a start which sends only a username. The Refusal says what is missing, and the remedy.
    """
    off = "Set warm_pool to 0 for this kernelspec"
    if not plan.is_python or plan.kind.is_spark:
        raise Refusal(f"Only plain Python kernels can wait in a pool. {off}.")
    if plan.kind is not LaunchKind.POD:
        raise Refusal("A launch script makes its pods. Convert it with eg-proxies adopt --in-process.")
    if plan.home:
        raise Refusal(f"Each user has a home, which a running pod cannot mount. {off}, or home_size to off.")
    if plan.placement.owns_namespace:
        raise Refusal("It needs a fixed namespace, and each kernel gets its own. Set namespace to a name like kernels.")
    if others := plan.manifests(OwnerMetadata({}, {}))[:-1]:
        raise Refusal(f"Its pod template declares a {others[0]['kind']}, which a claim cannot pass on. {off}.")
    waiting, imports = _replanned(plan, POOL_USER, "warm-sample"), plan.settings.kernel.warm_imports or []
    try:
        sample = pod_named(waiting, SAMPLE_NAME)
        other = pod_named(_replanned(plan, "another-user", "another-kernel"), SAMPLE_NAME)
        variables_to_set(sample, other, has_imports=bool(imports))
    except MismatchError as error:
        why = f"Its pods differ by user or by kernel in {error}, which a claim cannot change."
        raise Refusal(f"{why} {off}, or make that the same for all.") from None
    if "activeDeadlineSeconds" in sample["spec"]:
        raise Refusal("Its pods have activeDeadlineSeconds, which would count their wait. Use max_age in its place.")
    return PoolPlan(sample, imports, plan.settings.gateway.installation, waiting)


def _replanned(plan: Plan, user: str, kernel_id: str) -> Plan:
    """Plan the same start for another user and id.

    As Jupyter does, it fills in the kernelspec's `env` from what was sent.
    """
    spec, sent = plan.kernelspec, {**plan.rules.inherited, **plan.start.sent, "KERNEL_USERNAME": user}
    personal = {name: text for name, text in spec.env.items() if "KERNEL_USERNAME" in text and name not in sent}
    filled = {name: Template(text).safe_substitute(sent) for name, text in personal.items()}
    env = {**plan.start.env, **filled, "KERNEL_USERNAME": user}
    return plan_launch(spec, replace(plan.start, kernel_id=kernel_id, sent=sent, env=env), plan.rules, None)


class Miss(str, Enum):
    """The `reason` label of the metric for misses."""

    EMPTY = "empty"
    UNAVAILABLE = "unavailable"  # the kernelspec can have no pool, or the gateway may not patch pods
    CLAIM_FAILED = "claim_failed"
    NAMESPACE = "namespace"
    IMAGE = "image"
    LIMITS = "limits"
    UID = "uid"
    VOLUMES = "volumes"
    VARIABLE = "variable"
    POD = "pod"  # any other part of it


class MismatchError(ExpectedError):
    """A waiting pod cannot serve a launch. Its message names what differs, and no value."""

    def __init__(self, reason: Miss, what: str) -> None:
        super().__init__(what)
        self.reason = reason


def pod_named(plan: Plan, name: str) -> Json:
    """The pod that this plan would create under that name, with no owner. Raises a MismatchError."""
    if plan.kind is not LaunchKind.POD:
        raise MismatchError(Miss.POD, "how it is launched")
    *others, pod = replace(plan, env=plan.env | {"KERNEL_POD_NAME": name}).manifests(OwnerMetadata({}, {}))
    if others:
        raise MismatchError(Miss.POD, f"the {others[0]['kind']} that its template declares")
    return pod


def variables_to_set(waiting: Json, wanted: Json, *, has_imports: bool) -> dict[str, str]:
    """What turns the first pod's kernel into the second's. Raises a MismatchError if variables alone cannot."""
    for (reason, what, part), (_, _, other) in zip(_parts(waiting), _parts(wanted), strict=True):
        if part != other:
            raise MismatchError(reason, what)
    before, after, text = _variables(waiting), _variables(wanted), json.dumps(wanted["spec"])
    for key in _FROM_METADATA.findall(text):
        if key in _OWN_KEYS or waiting["metadata"]["labels"].get(key) != wanted["metadata"]["labels"].get(key):
            raise MismatchError(Miss.POD, f"{key}, which the pod reads as it starts")

    expanded, variables = set(_EXPANDED.findall(text)), {}
    for name in (name for name in before | after if before.get(name) != after.get(name)):
        value = after.get(name, {}).get("value")  # where it is missing, the image may have one that we cannot know
        # A module may read any variable as it is imported. Those that describe a start are taken not to matter.
        is_read = _READ_AT_START.fullmatch(name) or name in expanded or (has_imports and not _OURS.fullmatch(name))
        if is_read or not isinstance(value, str) or _EXPANDED.search(value):
            raise MismatchError(Miss.VARIABLE, f"the variable {name}")
        variables[name] = value.replace("$$", "$")
    return variables


def _variables(pod: Json) -> Json:
    return {entry["name"]: entry for entry in pod["spec"]["containers"][0]["env"]}


def _parts(pod: Json) -> list[tuple[Miss, str, object]]:
    """All that a claim cannot change. Webhooks act on annotations only as a pod is created, so those count too."""
    spec, (kernel, *sidecars) = pod["spec"], pod["spec"]["containers"]
    ids = [(spec.get("securityContext") or {}).get(field) for field in ID_FIELDS.values()]
    annotations = pod["metadata"]["annotations"] | {DO_NOT_DISRUPT: None}  # which no waiting pod has
    metadata = pod["metadata"] | {"labels": None, "annotations": annotations}
    rest = metadata, spec | {"containers": [kernel | {"env": None}, *sidecars]}
    return [
        (Miss.NAMESPACE, "the namespace", pod["metadata"]["namespace"]),
        (Miss.IMAGE, "the image", kernel["image"]),
        (Miss.LIMITS, "a request or a limit", kernel["resources"]),
        (Miss.UID, "the UID or the GID", ids),
        (Miss.VOLUMES, "a volume", (spec.get("volumes") or [], kernel.get("volumeMounts") or [])),
        (Miss.POD, "the working directory", kernel.get("workingDir")),
        (Miss.POD, "the service account", spec.get("serviceAccountName")),
        (Miss.POD, "env_from", kernel.get("envFrom")),
        (Miss.POD, "a part that pod_overrides or the pod template sets", rest),
    ]
