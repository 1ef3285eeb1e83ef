"""Turns a kernelspec and a start request into everything that one launch needs, before anything is created.

The gateway and `eg-proxies check` both call `plan_launch`, so they accept and refuse the same things.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path

from eg_proxies.config.choices import allowed_part
from eg_proxies.config.parsing.names import check_name
from eg_proxies.config.policy import Adjustments, Policy, adjusted, decide, policy_variables
from eg_proxies.config.precedence import Origin, Settings
from eg_proxies.config.settings import WAKE_TIMEOUT
from eg_proxies.config.tokens import CREDENTIALS
from eg_proxies.config.variables import (
    LAUNCH_SCRIPTS,
    VOLUME_LISTS,
    checked,
    launch_timeout,
    literal,
    without_case_variants,
)
from eg_proxies.launch.placement import Placement, first_placement, home_in, is_private, namespace_to_keep
from eg_proxies.launch.usernames import check_proven, check_username
from eg_proxies.manifests import spark
from eg_proxies.manifests.homes import Home
from eg_proxies.manifests.isolation import check_spark, gets_token, hiding_token
from eg_proxies.manifests.names import fresh_name
from eg_proxies.manifests.pod import ID_FIELDS, OwnerMetadata, kernel_objects
from eg_proxies.manifests.volumes import Volumes, check_filled
from eg_proxies.model.errors import Refusal, quoted
from eg_proxies.model.types import Json

_METACHARACTER = re.compile(r"""[\s;&|<>()$`\\"'#~!*?\[\]{}]""")
_OPTION_LISTS = ("KERNEL_EXTRA_SPARK_OPTS",)
_IN_SCALA_IMAGE = ("KERNEL_USERNAME", "KERNEL_LAUNCHERS_DIR", "KERNEL_SPARK_CONTEXT_INIT_MODE")
_IN_RUN_SCRIPT = ("KERNEL_USERNAME", "KERNEL_LAUNCHERS_DIR", *_OPTION_LISTS)


class LaunchKind(Enum):
    POD = "the gateway creates the pod"
    SCRIPT = "the kernelspec's script creates the pod"
    SPARK_SUBMIT = "the kernelspec's script runs spark-submit"
    SPARK_APPLICATION = "the gateway creates a SparkApplication"
    SPARK_APPLICATION_SCRIPT = "the kernelspec's script creates a SparkApplication"

    @property
    def runs_script(self) -> bool:
        return self not in (LaunchKind.POD, LaunchKind.SPARK_APPLICATION)

    @property
    def uses_operator(self) -> bool:
        return self in (LaunchKind.SPARK_APPLICATION, LaunchKind.SPARK_APPLICATION_SCRIPT)

    @property
    def is_spark(self) -> bool:
        return self not in (LaunchKind.POD, LaunchKind.SCRIPT)


@dataclass(frozen=True)
class Kernelspec:
    name: str
    language: str
    env: Mapping[str, str]
    command: list[str]  # empty unless it has a launch script
    template: Path | None
    uses_operator: bool
    settings: Settings

    @property
    def kind(self) -> LaunchKind:
        if self.uses_operator:
            return LaunchKind.SPARK_APPLICATION_SCRIPT if self.command else LaunchKind.SPARK_APPLICATION
        if not self.command:
            return LaunchKind.POD
        return LaunchKind.SPARK_SUBMIT if spark.is_spark(self.env) else LaunchKind.SCRIPT


@dataclass(frozen=True)
class StartRequest:
    kernel_id: str
    sent: Mapping[str, str]  # the variables that the client sent
    env: Mapping[str, str]  # those over the kernelspec's, as Jupyter merges them
    adjustments: Adjustments = field(default_factory=Adjustments)


@dataclass(frozen=True)
class GatewayRules:
    """What Enterprise Gateway (EG) itself contributes to a launch."""

    # Applies EG's checks of the user and the ids, and returns the variables with its defaults and the images.
    apply: Callable[[dict[str, str]], dict[str, str]]
    shared_namespace: str  # empty if each kernel gets a namespace of its own
    service_account: str
    cull_idle_timeout: float
    launch_timeout: float
    callback_env: Mapping[str, str]  # how a launcher reports its ports, which a script takes from its arguments
    script_env: Mapping[str, str]  # how a script finds the API server
    gateway_namespace: str = "default"
    gateway_user: str = ""  # the name that EG gives a start that has none
    believes_names: bool = True  # a username is proven by a token, or the operator trusts the clients
    inherited: Mapping[str, str] = field(default_factory=dict)  # its own variables, which EG adds to the client's
    addresses: Sequence[str] = ()  # of its host, from which it connects to kernels


@dataclass(frozen=True)
class Plan:
    kernelspec: Kernelspec
    start: StartRequest
    rules: GatewayRules
    placement: Placement
    policy: Policy
    timeout: float
    user: str
    request: dict[str, str]  # the variables that the client sent, checked
    env: dict[str, str]  # those that the pod, or the launch script, gets
    volumes: Volumes  # those of the settings
    total_memory: int  # the limits of all its pods, which is known wherever a ceiling applies
    hears_spot_notices: bool = True  # which only a launch finds out

    @property
    def kind(self) -> LaunchKind:
        return self.kernelspec.kind

    @property
    def settings(self) -> Settings:
        return self.kernelspec.settings

    @property
    def name(self) -> str:
        return self.env["KERNEL_POD_NAME"]

    @property
    def image(self) -> str:
        return self.env["KERNEL_IMAGE"]

    @property
    def home(self) -> Home | None:
        return self.volumes.home

    @property
    def is_python(self) -> bool:
        return self.env["KERNEL_LANGUAGE"].lower() == "python"

    @property
    def is_r(self) -> bool:
        return self.env["KERNEL_LANGUAGE"].lower() == "r"

    @property
    def has_token(self) -> bool:
        """Whether its pod gets a service account's token, and with it the kernel role in a namespace of ours."""
        return gets_token(self.settings.kernel, is_spark=self.kind.is_spark)

    @property
    def is_first(self) -> bool:
        return self.name == self.placement.first_name

    @property
    def wake_timeout(self) -> float:
        return wake_timeout(self.settings, self.timeout)

    @property
    def namespace_to_keep(self) -> Json | None:
        return namespace_to_keep(self.placement, self.user, self.settings.kernel, self.rules.shared_namespace)

    @property
    def is_strict(self) -> bool:
        """Whether a field that Kubernetes does not know is refused, so that a misspelled `readOnly` is not ignored."""
        kernel = self.settings.kernel
        return bool(kernel.volumes or kernel.volume_mounts or kernel.env_from or kernel.pod_overrides)

    def renamed(self) -> "Plan":
        """The same launch under a new pod name."""
        return plan_launch(self.kernelspec, self.start, self.rules, self.placement)

    def adjusted(self, adjustments: Adjustments) -> "Plan":
        if adjustments == self.start.adjustments:
            return self
        return replace(self, start=replace(self.start, adjustments=adjustments)).renamed()

    def manifests(self, owner: OwnerMetadata) -> list[Json]:
        """What the gateway creates, in order: the pod or the application is last. Raises a Refusal."""
        if self.kind is LaunchKind.POD:
            return kernel_objects(
                self.kernelspec.template,
                self.env,
                self.placement.first_name,
                self.settings.kernel,
                owner,
                self.volumes,
                hears_spot_notices=self.hears_spot_notices,
            )
        if self.kind is LaunchKind.SPARK_APPLICATION:
            return [spark.application(self.env, self.settings.kernel, self.policy, owner)]
        return []

    def checked(self) -> "Plan":
        """Build the manifests for a dry run, to meet a broken template as a real launch would."""
        self.manifests(OwnerMetadata({}, {}))
        return self


def plan_launch(spec: Kernelspec, start: StartRequest, rules: GatewayRules, placement: Placement | None) -> Plan:
    """Check a start, and plan one pod for it. `placement` is None at a kernel's first start. Raises a Refusal."""
    settings, kind = spec.settings.checked(), spec.kind
    sent = allowed_part(start.sent, settings.kernel.client_may_choose, rules.inherited)
    request = checked({name: value for name, value in sent.items() if name not in CREDENTIALS})
    if not (placement or rules.believes_names):  # a kernel that exists is kept apart by its id
        check_proven(settings.kernel, spec.env, spec.template)
    env = _variables(spec, start, request, rules)
    user = env["KERNEL_USERNAME"]

    name = env["KERNEL_POD_NAME"] = fresh_name(env, for_operator=kind.uses_operator)
    placement = placement or first_placement(env, settings.kernel, rules.shared_namespace)
    env["KERNEL_NAMESPACE"] = placement.namespace
    account = env.setdefault("KERNEL_SERVICE_ACCOUNT_NAME", rules.service_account)
    check_name("KERNEL_SERVICE_ACCOUNT_NAME", account, dots=True)
    if home := home_in(placement, user, settings.kernel):
        env.setdefault("KERNEL_WORKING_DIR", home.path)
        env["HOME"] = env["HOME"] if "HOME" in spec.env else home.path
    volumes = Volumes.of(env, settings.kernel, home)
    if kind is not LaunchKind.POD:
        env |= volumes.as_variables(env)
    if kind.is_spark:
        private = is_private(placement, user, settings.kernel, rules.shared_namespace)
        check_spark(settings.kernel, placement.namespace, is_private=private)
    elif kind.runs_script and not gets_token(settings.kernel, is_spark=False):
        env |= hiding_token(env)

    policy = decide(settings, env, rules.cull_idle_timeout, spark=kind.is_spark)
    policy = adjusted(policy, start.adjustments, settings, rules.cull_idle_timeout)
    env |= policy_variables(policy)
    memory = policy.memory.limit or policy.memory.ceiling or 0
    if kind in (LaunchKind.SPARK_SUBMIT, LaunchKind.SPARK_APPLICATION):
        memory = spark.check_ceiling(env, policy)
    elif kind is LaunchKind.SPARK_APPLICATION_SCRIPT:  # whose template alone decides its pods
        memory = policy.memory.ceiling or 0
    if kind.uses_operator:
        env["KERNEL_RESOURCE_NAME"] = name
    timeout = launch_timeout(env, rules.launch_timeout)
    if kind.runs_script or spec.template:
        env = without_case_variants(env)
    if kind.runs_script:
        env = _for_script(spec, env, request, policy) | dict(rules.script_env)
    else:
        env = {"KERNEL_NAME": spec.name, "KERNEL_SPARK_CONTEXT_INIT_MODE": "none", **rules.callback_env} | env
    return Plan(spec, start, rules, placement, policy, timeout, user, request, env, volumes, memory)


def _variables(spec: Kernelspec, start: StartRequest, request: dict[str, str], rules: GatewayRules) -> dict[str, str]:
    """The request's variables over the kernelspec's, checked, and with what EG adds to them."""
    settings, blank = spec.settings.kernel, start.sent.keys() - request.keys()
    merged = {**start.env, **{name: spec.env[name] for name in blank if name in spec.env}}
    given = checked({name: value for name, value in merged.items() if name not in CREDENTIALS})
    check_username(given.get("KERNEL_USERNAME", ""), settings, rules.gateway_user)
    check_filled({name: value for name, value in spec.env.items() if name not in request})
    # Without the ids that EG fills in, its own pod template leaves them to the cluster too.
    left_out = ID_FIELDS.keys() - given.keys() if settings.cluster_assigns_ids else set()
    env = {name: value for name, value in rules.apply(given).items() if name not in left_out}
    env.setdefault("KERNEL_LANGUAGE", spec.language.lower() or "unknown-kernel-language")
    env["KERNEL_ID"] = start.kernel_id
    if settings.save_variables and env["KERNEL_LANGUAGE"].lower() == "python":
        env.setdefault("PYTHONHASHSEED", "0")  # or a wake would change `hash` of a string, and the order of each set
    check_evaluated(request, spec.env, spec.language)
    return env


def wake_timeout(settings: Settings, launch_timeout: float) -> float:
    """How long a wake may take. A site that allows its starts longer than the default needs as long for its wakes."""
    timeout = settings.kernel.wake_timeout
    is_default = timeout == WAKE_TIMEOUT and settings.origin("wake_timeout") is Origin.DEFAULT
    return max(timeout, launch_timeout) if is_default else timeout or math.inf


def _for_script(spec: Kernelspec, env: dict[str, str], request: dict[str, str], policy: Policy) -> dict[str, str]:
    submits = spec.kind is LaunchKind.SPARK_SUBMIT
    if submits or any(word.endswith(LAUNCH_SCRIPTS) for word in spec.command):
        texts = request.keys() & env.keys() - {*VOLUME_LISTS, "KERNEL_WORKING_DIR"}
        env = env | {name: literal(env[name]) for name in texts if env[name] == request[name]}
    return spark.script_variables(env, policy) if submits else env


def check_evaluated(request: Mapping[str, str], spec_env: Mapping[str, str], language: str) -> None:
    """Refuse what a shell would act on, in the variables that EG's Spark run.sh and its Scala image pass to `eval`.

    `request` holds the user's variables only: the kernelspec's author may write what they like.
    """
    evaluated: dict[str, str] = {}
    if request.get("KERNEL_LANGUAGE", language).lower() == "scala":
        evaluated |= dict.fromkeys(_IN_SCALA_IMAGE, "Scala image")
    if spark.is_spark(spec_env):
        options = " ".join(value for name, value in spec_env.items() if "_OPTS" in name)
        evaluated |= dict.fromkeys((*_IN_RUN_SCRIPT, *re.findall(r"\$\{?(\w+)", options)), "Spark launch script")
    for name, where in evaluated.items():
        value = request.get(name, "")
        if found := _METACHARACTER.search(value.replace(" ", "") if name in _OPTION_LISTS else value):
            raise Refusal(
                f"{name} holds the shell metacharacter {quoted(found[0])}, "
                f"which Enterprise Gateway's {where} would evaluate. Leave it out."
            )
