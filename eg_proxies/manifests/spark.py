"""Spark sizes a pod as heap plus overhead, in units of its own, and runs several pods for one kernel."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template

from eg_proxies.config.parsing.quantities import MIB, cpu_quantity, memory_text
from eg_proxies.config.parsing.structures import parse_objects
from eg_proxies.config.parsing.user_patterns import with_user
from eg_proxies.config.policy import Policy, memory_ceiling_name
from eg_proxies.config.settings import KernelSettings
from eg_proxies.config.variables import read
from eg_proxies.manifests.autoscalers import DO_NOT_DISRUPT, for_cluster_autoscaler
from eg_proxies.manifests.names import USER_ANNOTATION, user_slug
from eg_proxies.manifests.pod import OwnerMetadata, env_entries, placement
from eg_proxies.manifests.templates import mentions
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json

GROUP_VERSION = "sparkoperator.k8s.io/v1beta2"
TOTAL_MEMORY_ANNOTATION = "eg-proxies/total-memory"  # in bytes, for the driver and the executors that it will ask for

# Spark's own defaults, in MiB.
_HEAP = 1024
_LEAST_HEAP = 450
_LEAST_OVERHEAD = 384
_EXECUTORS = 2
_LAUNCHER = "local:///usr/local/bin/kernel-launchers/python/scripts/launch_ipykernel.py"
OPTION_VARIABLES = ("SPARK_OPTS", "__TOREE_SPARK_OPTS__")  # EG's Scala kernelspec has only the second


def is_spark(spec_env: Mapping[str, str]) -> bool:
    """Whether a kernelspec with this `env` runs spark-submit."""
    return any(name in spec_env for name in OPTION_VARIABLES)


def _overhead_factor(language: str) -> float:
    return 0.1 if language.lower() == "scala" else 0.4


def _heap_within(limit: int, language: str) -> int:
    """The largest heap, in MiB, that leaves room for Spark's overhead."""
    heap = min(int(limit / MIB / (1 + _overhead_factor(language))), limit // MIB - _LEAST_OVERHEAD)
    if heap < _LEAST_HEAP:
        raise Refusal(
            f"KERNEL_MEMORY_LIMIT={memory_text(limit)} is too little for Spark, "
            f"which needs {_LEAST_HEAP + _LEAST_OVERHEAD}Mi a pod with its overhead."
        )
    return heap


def script_variables(env: Mapping[str, str], policy: Policy) -> dict[str, str]:
    """Write the limits as Spark reads them.

    EG's run.sh copies these into Spark's options, which take no `Gi` and only whole cores.
    """
    env = {name: value for name, value in env.items() if name not in ("KERNEL_MEMORY", "KERNEL_CPUS")}
    if size := policy.memory.limit or policy.memory.request:
        env["KERNEL_MEMORY_LIMIT"] = f"{_heap_within(size, env['KERNEL_LANGUAGE'])}M"  # Spark reads M as MiB
    if policy.cpu.request and policy.cpu.request >= 1000:
        env["KERNEL_CPUS"] = str(policy.cpu.request // 1000)
    return env


def submit_options(name: str, owner: OwnerMetadata, pull_secrets: Sequence[str] = ()) -> str:
    """Give the driver its fresh name, and our marks. A shell reads this, so it holds nothing that a user wrote."""
    conf = {"pod.name": name}
    conf |= {f"label.{key}": value for key, value in owner.labels.items()}
    conf |= {f"annotation.{key}": value for key, value in owner.annotations.items() if value and key != USER_ANNOTATION}
    options = [f"spark.kubernetes.driver.{key}={value}" for key, value in conf.items()]
    options += [f"spark.kubernetes.container.image.pullSecrets={','.join(pull_secrets)}"] if pull_secrets else []
    return shlex.join(word for option in options for word in ("--conf", option))


def with_driver_protected(options: str, settings: KernelSettings, template: Path | None) -> str:
    """Ask Karpenter to leave the driver alone, unless the site says otherwise. It reads the template's file.

    Of two equal options the later wins, so ours goes first. Any option beats the pod template that run.sh renders.
    """
    chosen = (settings.annotations or {}).get(DO_NOT_DISRUPT)
    if chosen is None and template and mentions(template, DO_NOT_DISRUPT):
        return options
    conf = f"spark.kubernetes.driver.annotation.{DO_NOT_DISRUPT}={'true' if chosen is None else chosen}"
    return f"--conf {shlex.quote(conf)} {options}"


def check_ceiling(env: Mapping[str, str], policy: Policy) -> int:
    """Refuse at once what the options plainly ask for. The pods themselves are judged as they appear.

    Returns the memory of the driver and the executors together, or 0 if there is no ceiling to hold it to.
    """
    if not policy.memory.ceiling:
        return 0
    options = Template(next(filter(None, map(env.get, OPTION_VARIABLES)), "")).safe_substitute(env)
    conf = dict(re.findall(r"""spark\.([\w.]+)=['"]?(\w+)""", options))
    flags = dict(re.findall(r"""--([\w-]+)[ =]+['"]?(\w+)""", options))
    size = policy.memory.limit or policy.memory.request
    factors = re.findall(r"""spark\.kubernetes\.memoryOverheadFactor=['"]?([0-9]{0,3}\.?[0-9]{1,9})""", options)
    factor = float(factors[-1]) if factors else _overhead_factor(env["KERNEL_LANGUAGE"])

    def pod(role: str) -> int:
        # A flag beats any --conf, and run.sh puts the policy's --conf last.
        heap = _heap_within(size, env["KERNEL_LANGUAGE"]) if size else _mebibytes(conf.get(f"{role}.memory")) or _HEAP
        heap = _mebibytes(flags.get(f"{role}-memory")) or heap
        usual = max(_LEAST_OVERHEAD, int(heap * factor))
        return heap + (_mebibytes(conf.get(f"{role}.memoryOverhead")) or usual)

    count = flags.get("num-executors") or conf.get("executor.instances", "")
    executors = int(count) if re.fullmatch(r"[0-9]{1,9}", count) else _EXECUTORS
    total = (pod("driver") + executors * pod("executor")) * MIB
    if total > policy.memory.ceiling:
        raise Refusal(
            f"Above {memory_ceiling_name(policy.memory)}={memory_text(policy.memory.ceiling)}: Spark's driver and "
            f"{executors} executors need {memory_text(total)}, overhead included. "
            "Lower KERNEL_MEMORY_LIMIT, or what KERNEL_EXTRA_SPARK_OPTS asks for."
        )
    return total


def _mebibytes(text: str | None) -> int | None:
    match = re.fullmatch(r"([0-9]{1,18})([kmgt]?)b?", (text or "").lower())
    return math.ceil(int(match[1]) * 1024.0 ** ("kmgt".index(match[2] or "m") - 1)) if match else None


def application(env: Mapping[str, str], settings: KernelSettings, policy: Policy, owner: OwnerMetadata) -> Json:
    """A SparkApplication for the Spark operator, with the policy's limit on each of its pods."""
    size = policy.memory.limit or policy.memory.request
    pod: Json = {
        "env": env_entries(env),
        "memory": f"{_heap_within(size, 'python') if size else _HEAP}m",
        "cores": max(1, (policy.cpu.request or 0) // 1000),
        "coreRequest": cpu_quantity(policy.cpu.request or policy.cpu.limit or 1000),
        "volumeMounts": read(env, "KERNEL_VOLUME_MOUNTS", parse_objects) or [],
        **owner.on({"labels": settings.labels, "annotations": settings.annotations}),
        **placement(settings, {}),
    }
    if policy.cpu.limit:
        pod["coreLimit"] = cpu_quantity(policy.cpu.limit)
    if settings.env_from:
        pod["envFrom"] = with_user(settings.env_from, user_slug(env["KERNEL_USERNAME"]))
    arguments = {
        "--kernel-id": env["KERNEL_ID"],
        "--spark-context-initialization-mode": "lazy",
        "--response-address": env["RESPONSE_ADDRESS"],
        "--port-range": env["PORT_RANGE"],
        "--public-key": env["PUBLIC_KEY"],
    }
    return {
        "apiVersion": GROUP_VERSION,
        "kind": "SparkApplication",
        "metadata": owner.on({"name": env["KERNEL_POD_NAME"], "namespace": env["KERNEL_NAMESPACE"]}),
        "spec": {
            "type": "Python",
            "mode": "cluster",
            "pythonVersion": "3",
            "sparkVersion": "3.2.1",
            "restartPolicy": {"type": "Never"},
            "image": env["KERNEL_IMAGE"],
            **({"imagePullSecrets": settings.image_pull_secrets} if settings.image_pull_secrets else {}),
            "mainApplicationFile": _LAUNCHER,
            "arguments": [word for pair in arguments.items() for word in pair],
            "volumes": read(env, "KERNEL_VOLUMES", parse_objects) or [],
            "driver": pod
            | {
                "serviceAccount": env["KERNEL_SERVICE_ACCOUNT_NAME"],
                "annotations": for_cluster_autoscaler(pod) | {DO_NOT_DISRUPT: "true"} | pod["annotations"],
            },
            "executor": pod
            | {
                "image": env["KERNEL_EXECUTOR_IMAGE"],
                "instances": _EXECUTORS,
                "labels": pod["labels"] | {"component": "worker"},
            },
        },
    }
