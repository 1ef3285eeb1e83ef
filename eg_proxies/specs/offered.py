"""The kernelspec that users get: the installed one, with its flavour's changes and a display name that is true."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from eg_proxies.config.precedence import KUBERNETES, resolve
from eg_proxies.config.settings import KERNELSPEC_SETTINGS
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json
from eg_proxies.specs.display_names import rule, surely_states_rule, without_rule
from eg_proxies.specs.dry_run import OUR_CLASSES, dry_run_of, is_stock, proxy_stanza
from eg_proxies.specs.flavours import Flavour, Flavours
from eg_proxies.specs.gateway_config import GatewayConfig


@dataclass(frozen=True)
class Spec:
    folder: Path
    document: Json  # as kernel.json has it


def with_flavour(base: Spec, flavour: Flavour, gateway: GatewayConfig) -> Spec:
    """Raises a Refusal if the entry cannot work. What is wrong without it too is left for a start to report."""
    if is_stock(proxy_stanza(base.document).get("class_name", "")):
        if ours := [key for key in flavour.config if key in KERNELSPEC_SETTINGS]:
            raise Refusal(f"{flavour.base} is not managed, so nothing would apply {ours[0]}. See eg-proxies adopt.")
        return replace(base, document=flavour.applied_to(base.document))
    spec = replace(base, document=flavour.applied_to(base.document))
    if (refusal := _refusal(spec, gateway)) and str(refusal) != str(_refusal(base, gateway)):
        raise refusal
    needs_rule = flavour.base != flavour.name and not flavour.display_name
    return _named(spec, gateway, [*_own_limit(base), *_own_limit(spec)], needs_rule=needs_rule)


def with_true_name(spec: Spec, gateway: GatewayConfig) -> Spec:
    """For a kernelspec that has no entry. A site's subclass may decide the policy in its code, so it keeps its name."""
    with suppress(Refusal):
        if proxy_stanza(spec.document).get("class_name") in OUR_CLASSES:
            return _named(spec, gateway, _own_limit(spec), needs_rule=False)
    return spec


def no_base(flavour: Flavour, flavours: Flavours) -> Refusal:
    if flavour.base == flavour.name:
        return Refusal("No kernelspec of that name is installed. For a new one, name an installed one with from.")
    other = ", and a flavour cannot build on another" if flavour.base in flavours.entries else ""
    return Refusal(f"No kernelspec {flavour.base} is installed{other}. Correct its from.")


def _named(spec: Spec, gateway: GatewayConfig, limits: list[int], *, needs_rule: bool) -> Spec:
    name = spec.document.get("display_name", "")
    if surely_states_rule(name, limits):
        name, needs_rule = without_rule(name), True
    with suppress(Refusal):
        if needs_rule and (found := dry_run_of(spec.folder, _with_our_class(spec.document), gateway)):
            name += rule(found.plan.settings.kernel, found.plan.policy)
            return replace(spec, document=spec.document | {"display_name": name})
    return spec


def _own_limit(spec: Spec) -> list[int]:
    limit = resolve(proxy_stanza(spec.document).get("config", {}), {}, {}).kernel.memory_limit
    return [limit] if limit else []


def _refusal(spec: Spec, gateway: GatewayConfig) -> Refusal | None:
    try:
        dry_run_of(spec.folder, _with_our_class(spec.document), gateway)
    except Refusal as refusal:
        return refusal
    return None


def _with_our_class(document: Json) -> Json:
    """A site's class that is given our settings is taken for a subclass of ours."""
    stanza = proxy_stanza(document)
    if stanza.get("class_name") in OUR_CLASSES:
        return document
    return document | {"metadata": {"process_proxy": stanza | {"class_name": f"eg_proxies.{KUBERNETES}"}}}
