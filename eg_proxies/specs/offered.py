"""The kernelspec that users get: the installed one, with its flavour's changes and a display name that is true."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from eg_proxies.config.parsing.durations import duration_label
from eg_proxies.config.parsing.quantities import memory_label
from eg_proxies.config.policy import Policy
from eg_proxies.config.precedence import KUBERNETES, resolve
from eg_proxies.config.settings import SETTINGS, KernelSettings
from eg_proxies.launch.plan import Plan
from eg_proxies.manifests.pod import SAVING_LANGUAGES
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json
from eg_proxies.specs.dry_run import OUR_CLASSES, dry_run_of, is_stock, proxy_stanza
from eg_proxies.specs.flavours import REFUSED_AT_START, Flavour, Flavours
from eg_proxies.specs.gateway_config import GatewayConfig

# The rule that a display name states, as in "Python (2 GiB, sleeps after 1 h)"
_RULE = re.compile(r" \((?:[0-9.]+ \w*B|(?:[0-9.]+ \w*B, )?(?:(?:sleeps|stops) after [^()]+|no idle timeout))\)$")
_LOSS = " (a sleep loses its variables)"  # for a name that states no rule


@dataclass(frozen=True)
class Spec:
    folder: Path
    document: Json  # as kernel.json has it


def with_flavour(base: Spec, flavour: Flavour, gateway: GatewayConfig) -> Spec:
    """Raises a Refusal if the entry cannot work. What is wrong without it too is left for a start to report."""
    is_managed = not is_stock(proxy_stanza(base.document).get("class_name", ""))
    if not is_managed and (ours := [key for key in flavour.config if key in SETTINGS]):
        raise Refusal(f"{flavour.base} is not managed, so nothing would apply {ours[0]}. See eg-proxies adopt.")
    spec = replace(base, document=flavour.applied_to(base.document))
    if not is_managed or any(flavour.config.get(key) is not None for key in REFUSED_AT_START):
        return spec
    outcome = _try(spec, gateway)
    if isinstance(outcome, Refusal):
        without_entry = _try(base, gateway)
        if isinstance(without_entry, Refusal) and str(without_entry) == str(outcome):
            return spec
        raise outcome
    name = spec.document["display_name"]
    if surely_states_rule(name, [*_own_limit(base), *_own_limit(spec)]):
        return _named(spec, without_rule(name), outcome)
    if flavour.base != flavour.name and not flavour.display_name:
        return _named(spec, name, outcome)
    return _with_loss(spec, outcome)


def with_true_name(spec: Spec, gateway: GatewayConfig) -> Spec:
    """For a kernelspec that has no entry. A site's subclass may decide the policy in its code, so it keeps its name."""
    name = spec.document.get("display_name", "")
    with suppress(Refusal):
        is_ours = proxy_stanza(spec.document).get("class_name") in OUR_CLASSES
        has_rule = surely_states_rule(name, _own_limit(spec))
        can_save = str(spec.document.get("language")).lower() in SAVING_LANGUAGES
        if is_ours and (has_rule or not can_save) and isinstance(plan := _try(spec, gateway), Plan):
            return _named(spec, without_rule(name), plan) if has_rule else _with_loss(spec, plan)
    return spec


def no_base(flavour: Flavour, flavours: Flavours) -> Refusal:
    if flavour.base == flavour.name:
        return Refusal("No kernelspec of that name is installed. For a new one, name an installed one with from.")
    other = ", and a flavour cannot build on another" if flavour.base in flavours.entries else ""
    return Refusal(f"No kernelspec {flavour.base} is installed{other}. Correct its from.")


def _named(spec: Spec, stem: str, plan: Plan) -> Spec:
    name = stem + rule(plan.settings.kernel, plan.policy, plan.kernelspec.language)
    return _with_loss(replace(spec, document=spec.document | {"display_name": name}), plan)


def _with_loss(spec: Spec, plan: Plan) -> Spec:
    """Have the name of a kernel that cannot save say so. With no idle timeout of its own, the gateway's may apply."""
    name, language = spec.document.get("display_name", ""), plan.kernelspec.language
    may_sleep = plan.policy.idle_timeout != 0 and plan.settings.kernel.idle_action == "suspend"
    if language.lower() in SAVING_LANGUAGES or not may_sleep or "loses its variables" in name:
        return spec
    return replace(spec, document=spec.document | {"display_name": name + _LOSS})


def _own_limit(spec: Spec) -> list[int]:
    limit = resolve(proxy_stanza(spec.document).get("config", {}), {}, {}).kernel.memory_limit
    return [limit] if limit else []


def _try(spec: Spec, gateway: GatewayConfig) -> Plan | Refusal:
    try:
        found = dry_run_of(spec.folder, _with_our_class(spec.document), gateway)
    except Refusal as refusal:
        return refusal
    assert found, "it names our class"
    return found.plan


def _with_our_class(document: Json) -> Json:
    """A site's class that is given our settings is taken for a subclass of ours."""
    stanza = proxy_stanza(document)
    if stanza.get("class_name") in OUR_CLASSES:
        return document
    return document | {"metadata": {"process_proxy": stanza | {"class_name": f"eg_proxies.{KUBERNETES}"}}}


def states_rule(display_name: str) -> bool:
    return bool(_RULE.search(display_name))


def surely_states_rule(display_name: str, limits: Iterable[int]) -> bool:
    """A size alone, as in "A100 (80 GB)", is a rule only if it is one of the kernelspec's own memory `limits`."""
    found = _RULE.search(display_name)
    return bool(found and (not found[0].endswith("B)") or found[0] in (f" ({memory_label(size)})" for size in limits)))


def with_rule(display_name: str, settings: KernelSettings, policy: Policy, language: str) -> str:
    return without_rule(display_name) + rule(settings, policy, language)


def without_rule(display_name: str) -> str:
    return _RULE.sub("", display_name)


def rule(settings: KernelSettings, policy: Policy, language: str) -> str:
    parts = [memory_label(policy.memory.limit)] if policy.memory.limit else []
    if policy.idle_timeout:
        verb = "sleeps" if settings.idle_action == "suspend" else "stops"
        loss = " and loses its variables" if verb == "sleeps" and language.lower() not in SAVING_LANGUAGES else ""
        parts.append(f"{verb} after {duration_label(policy.idle_timeout)}{loss}")
    elif policy.idle_timeout == 0:
        parts.append("no idle timeout")
    return f" ({', '.join(parts)})" if parts else ""
