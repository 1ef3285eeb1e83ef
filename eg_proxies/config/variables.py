"""The KERNEL_* variables of a start request, and the environment that a pod gets."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from eg_proxies.config.parsing.durations import parse_duration
from eg_proxies.config.parsing.scalars import is_blank
from eg_proxies.model.errors import Refusal, quoted

T = TypeVar("T")

MAX_VARIABLES = 512
MAX_USERNAME = 256  # characters, which holds any email address
MAX_VARIABLE_SIZE = 130_000  # bytes; Linux runs no program that has one over 128 KiB
# A pod is one etcd value, which may have 1.5 MiB by default. The rest is left for the pod's other fields.
MAX_VARIABLES_SIZE = 1_400_000  # bytes
VOLUME_LISTS = ("KERNEL_VOLUMES", "KERNEL_VOLUME_MOUNTS")
# EG's scripts that copy their environment into a pod, where the kubelet expands it.
LAUNCH_SCRIPTS = ("launch_kubernetes.py", "launch_custom_resource.py")
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASS|PWD|KEY|CREDENTIAL|AUTH", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"^\S+=|\b[A-Z][A-Z0-9_]*=")
# EG's Kubernetes launchers read these, so an empty one would be an empty name or amount.
LAUNCH_VARIABLES = frozenset(
    f"KERNEL_{name}"
    for name in (
        *("MEMORY", "MEMORY_LIMIT", "CPUS", "CPUS_LIMIT", "GPUS", "GPUS_LIMIT", "VOLUMES", "VOLUME_MOUNTS"),
        *("IMAGE", "EXECUTOR_IMAGE", "NAMESPACE", "POD_NAME", "SERVICE_ACCOUNT_NAME", "UID", "GID"),
        *("WORKING_DIR", "LAUNCH_TIMEOUT", "CULL_IDLE_TIMEOUT", "ON_STATE_LOSS"),
    )
)


def read(env: Mapping[str, str], name: str, parse: Callable[[object], T]) -> T | None:
    if is_blank(env.get(name)):
        return None
    try:
        return parse(env[name])
    except ValueError as error:
        raise Refusal(f"{name}={quoted(env[name])} {error}.") from None


def launch_timeout(env: Mapping[str, str], default: float) -> float:
    timeout = read(env, "KERNEL_LAUNCH_TIMEOUT", parse_duration)
    if timeout == 0:
        raise Refusal("KERNEL_LAUNCH_TIMEOUT cannot be turned off. Write it like 60 or 5m.")
    return timeout or default


def without_gateway(env: Mapping[str, str], gateway: Mapping[str, str], kept: Collection[str]) -> dict[str, str]:
    """Undo jupyter_client's default for a start without `env`, which is the gateway's whole environment."""
    return {name: value for name, value in env.items() if name in kept or gateway.get(name) != value}


def checked(env: Mapping[str, object]) -> dict[str, str]:
    """The variables that a process can carry, with padding and blanks dropped from those that name things."""
    if len(env) > MAX_VARIABLES:
        raise Refusal(f"The start has {len(env)} variables, and the most is {MAX_VARIABLES}.")
    # A program that uses EG as a library may pass a number, or the list of volumes itself.
    texts = {name: raw if isinstance(raw, str) else json.dumps(raw) for name, raw in env.items() if raw is not None}
    for name, value in texts.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]{0,255}", name):
            raise Refusal(f"{quoted(name)} is not a variable name. Use letters, digits and underscores.")
        if re.search("[\0\ud800-\udfff]", value):
            raise Refusal(f"{name} holds a NUL or half a surrogate pair, which no process can be given.")
        if len(value.encode()) > MAX_VARIABLE_SIZE:
            raise Refusal(f"{name} is longer than {MAX_VARIABLE_SIZE} bytes, which no process can be given.")
    if (length := len(texts.get("KERNEL_USERNAME", ""))) > MAX_USERNAME:
        raise Refusal(f"KERNEL_USERNAME has {length} characters, and the most is {MAX_USERNAME}.")
    kept = {
        name: value.strip() if name in LAUNCH_VARIABLES else value
        for name, value in texts.items()
        if value.strip() or name not in LAUNCH_VARIABLES
    }
    _check_total_size(kept)
    return kept


def _check_total_size(env: Mapping[str, str]) -> None:
    sizes = {name: len(name) + len(literal(value).encode()) for name, value in env.items()}
    if (total := sum(sizes.values())) > MAX_VARIABLES_SIZE:
        largest = max(sizes, key=sizes.__getitem__)
        raise Refusal(
            f"The start's variables take {total} bytes together, and the most that a pod can hold is "
            f"{MAX_VARIABLES_SIZE}. The largest is {largest}. Pass large values in a file on a volume."
        )


def without_case_variants(env: Mapping[str, str]) -> dict[str, str]:
    """A pod template gets the variables in lower case, so there `KERNEL_uid` could replace a checked `KERNEL_UID`."""
    taken = {*env, *LAUNCH_VARIABLES, "KERNEL_ID", "KERNEL_USERNAME"}
    return {
        name: value
        for name, value in env.items()
        if name.isupper() or not name.startswith("KERNEL_") or name.upper() not in taken
    }


def literal(value: str) -> str:
    """Escape what the kubelet would expand: `$(NAME)` and `$$`."""
    return value.replace("$", "$$")


def redacted(text: str, env: Mapping[str, str]) -> str:
    for name, value in env.items():
        if _SECRET_NAME.search(name) and len(value) >= 6:
            text = text.replace(value, f"<{name}>")
    return text


def quotable(line: str, env: Mapping[str, str]) -> str:
    """A log line that is safe to repeat, or "". EG's images begin their log with their whole environment."""
    if _ASSIGNMENT.search(line) or any(line in value for value in env.values()):
        return ""
    return redacted(line, env)[:300]
