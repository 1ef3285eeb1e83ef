"""What `eg-proxies check` warns of: things that the gateway accepts, and that do not do what was probably meant."""

import difflib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from eg_proxies.cli import kernel_json
from eg_proxies.config.precedence import FLAVOURS, GATEWAY_KEYS
from eg_proxies.config.settings import KERNELSPEC_SETTINGS, SETTINGS
from eg_proxies.launch.plan import LaunchKind, Plan
from eg_proxies.manifests.autoscalers import DO_NOT_DISRUPT
from eg_proxies.manifests.pod import GPU, OwnerMetadata, standard_pod
from eg_proxies.model.errors import quoted
from eg_proxies.model.types import Json
from eg_proxies.specs.dry_run import LANGUAGES, DryRun, proxy_stanza
from eg_proxies.specs.offered import states_rule, with_rule

_TOP_KEYS = ("argv", "display_name", "language", "env", "interrupt_mode", "metadata")
_PLACEMENT = ("priority_class", "scheduler_name", "node_selector", "tolerations", "labels", "annotations")
# The settings that do not reach the pods of each kind of launch.
_NOT_APPLIED = {
    LaunchKind.POD: (),
    LaunchKind.SPARK_APPLICATION: ("ephemeral_storage_limit", "pod_overrides"),
    LaunchKind.SPARK_SUBMIT: (*_PLACEMENT, "env_from", "ephemeral_storage_limit", "pod_overrides"),
}
_NOT_BY_SCRIPTS = (*_NOT_APPLIED[LaunchKind.SPARK_SUBMIT], "image_pull_secrets")


def in_policy(document: Json, found: DryRun, chosen: Json) -> Iterator[str]:
    """`chosen` are the settings of the kernelspec's flavour, which the operator has given knowingly."""
    plan = found.plan
    for name, theirs in plan.settings.shadowed.items():
        if name not in chosen:
            ours, theirs = (SETTINGS[name].describe(value) for value in (plan.settings.value(name), theirs))
            yield f"The kernelspec's {name}, {ours}, overrides the operator's {theirs}. Change it in {FLAVOURS}."
    for name in found.unchecked:
        yield f"{name} depends on a variable that the client sends, so it is checked only at a start."
    yield from _in_pod(plan)
    language = str(found.env.get("KERNEL_LANGUAGE", document.get("language", "")))
    if language.lower() not in LANGUAGES:
        yield f"The language is {quoted(language)}, and Enterprise Gateway's images start only python, R or scala."
    shown = document.get("display_name", "")
    if not shown.strip():
        yield "There is no display_name, so users see no name for this kernel."
    true = with_rule(shown, plan.settings.kernel, plan.policy, plan.kernelspec.language)
    if states_rule(shown) and true != shown:
        yield f"The display name is {quoted(shown)}, but the policy is {quoted(true)}."


def _in_pod(plan: Plan) -> Iterator[str]:
    values = {name: plan.settings.value(name) for name in _NOT_APPLIED.get(plan.kind, _NOT_BY_SCRIPTS)}
    if plan.kind is LaunchKind.SPARK_SUBMIT:  # whose driver does get Karpenter's annotation
        values["annotations"] = (values["annotations"] or {}).keys() - {DO_NOT_DISRUPT}
    idle = ", ".join(name for name, value in values.items() if value)
    if idle and plan.kind.runs_script:
        yield f"A launch script's pod does not get {idle}. See eg-proxies adopt --in-process."
    elif idle:
        yield f"The Spark operator's pods do not get {idle}."
    if plan.home and plan.home.access_mode == "ReadWriteOnce" and plan.kind is not LaunchKind.POD:
        yield (
            "Nothing keeps these pods on the node that has the user's ReadWriteOnce home, and on another they wait. "
            "Use a ReadWriteMany class, or set home_size to off for this kernelspec."
        )
    if plan.kind is LaunchKind.POD and plan.kernelspec.template and (missing := _left_out_by_template(plan)):
        yield f"Its pod template leaves out {', '.join(missing)}, which our own pod has. Add them to it."


def _left_out_by_template(plan: Plan) -> list[str]:
    """The container's own context counts too, since it may hold what ours has in the pod's."""

    def fields(pod: Json) -> Json:
        spec = pod["spec"]
        return (
            {name: spec[name] for name in ("enableServiceLinks", "shareProcessNamespace") if name in spec}
            | (spec.get("securityContext") or {})
            | (spec["containers"][0].get("securityContext") or {})
        )

    theirs = fields(plan.manifests(OwnerMetadata({}, {}))[-1])
    return [name for name in fields(standard_pod(plan.env, plan.settings.kernel)) if theirs.get(name) is None]


def in_shared_home(plan: Plan, others: Iterable[Plan]) -> Iterator[str]:
    """`others` is read only if the kernelspec has a home that attaches to one node at a time."""

    def shares_home(each: Plan) -> bool:
        has_home = each.home and each.home.access_mode == "ReadWriteOnce" and each.kind is LaunchKind.POD
        return bool(has_home) and each.placement.namespace == plan.placement.namespace

    def nodes(each: Plan) -> list[object]:
        spec = each.manifests(OwnerMetadata({}, {}))[-1]["spec"]
        has_gpu = GPU in spec["containers"][0]["resources"]["limits"]
        affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
        required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution")
        return [spec.get("nodeSelector"), spec.get("tolerations"), required, has_gpu]

    if not shares_home(plan):
        return
    if names := [each.kernelspec.name for each in others if shares_home(each) and nodes(each) != nodes(plan)]:
        yield (
            f"It shares a ReadWriteOnce home with {', '.join(names)}, but asks for other nodes. While a user's kernel "
            "of one kind runs, the other may find no node. Use a ReadWriteMany class, or another namespace for one."
        )


def in_file(folder: Path, document: Json) -> Iterator[str]:
    yield from _repeated(folder)
    yield from _ignored(document)


def _ignored(document: Json) -> Iterator[str]:
    """Keys that Jupyter passes over in silence, which leaves a kernel without the policy that was meant."""
    levels = (
        (document, _TOP_KEYS),
        (document.get("metadata", {}), ("process_proxy",)),
        (proxy_stanza(document), ("class_name", "config")),
    )
    if "process_proxy" in document:
        yield "process_proxy is ignored where it stands. Move it into metadata."
    for keys, known in levels:
        for key in (key for key in keys if key not in known):
            if key in KERNELSPEC_SETTINGS or key in GATEWAY_KEYS:
                yield f"{key} is ignored where it stands. Move it into metadata.process_proxy.config."
            elif close := difflib.get_close_matches(key[:100].lower(), known, n=1):
                yield f"{quoted(key)} is ignored. Did you mean {close[0]}?"


def _repeated(folder: Path) -> list[str]:
    repeated: list[str] = []

    def note(pairs: list[tuple[str, object]]) -> None:
        repeated.extend(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)

    json.loads((folder / kernel_json.NAME).read_bytes(), object_pairs_hook=note)
    return [f"{quoted(key)} is given more than once, and only the last counts." for key in repeated]
