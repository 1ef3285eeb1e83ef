"""Where each setting's value comes from: the kernelspec, traitlets config, the environment, the default."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from typing import Any, TypeVar

from eg_proxies.config import kinds
from eg_proxies.config.parsing.scalars import is_blank
from eg_proxies.config.settings import (
    KERNELSPEC_SETTINGS,
    SETTINGS,
    AccessSettings,
    GatewaySettings,
    KernelSettings,
    MessageLimits,
)
from eg_proxies.model.errors import Refusal, quoted
from eg_proxies.model.types import Json

Group = TypeVar("Group", KernelSettings, GatewaySettings, AccessSettings, MessageLimits)

PREFIX = "EG_PROXIES_"
FLAVOURS = "EG_PROXIES_KERNELSPECS"
GATEWAY_KEYS = ("image_name", "executor_image_name", "authorized_users", "unauthorized_users", "port_range")
KUBERNETES = "ManagedKubernetesProcessProxy"
SPARK_OPERATOR = "ManagedSparkOperatorProcessProxy"

# A value that cannot be read may have been meant for any setting. These defaults then cost no running kernel.
_CAUTIOUS_DEFAULTS = {"idle_action": "suspend", "keep_kernels_on_exit": True}


class Origin(IntEnum):
    """Strongest first."""

    REQUEST = 0
    KERNELSPEC = 1
    CONFIG = 2
    ENVIRONMENT = 3
    DEFAULT = 4


@dataclass(frozen=True, slots=True)
class Settings:
    """Every value that holds for one kernelspec, and where it came from."""

    kernel: KernelSettings
    gateway: GatewaySettings
    access: AccessSettings
    limits: MessageLimits
    origins: Mapping[str, Origin]
    shadowed: Mapping[str, Any]  # the operator's values that the kernelspec overrides
    problem: str  # the first key or value that could not be read. All the others still apply.

    def checked(self) -> "Settings":
        """For whatever must not go ahead on settings that were only partly understood, such as a launch."""
        if self.problem:
            raise Refusal(self.problem)
        return self

    def origin(self, name: str) -> Origin:
        return self.origins.get(name, Origin.DEFAULT)

    def value(self, name: str) -> Any:
        return getattr(getattr(self, _PARTS[SETTINGS[name].group]), name)

    def with_value(self, name: str, typed: object) -> "Settings":
        value = None if typed is None else _parsed(name, typed, "the process proxy's code")
        part = _PARTS[SETTINGS[name].group]
        return replace(self, **{part: replace(getattr(self, part), **{name: value})})


_PARTS: dict[type, str] = {
    KernelSettings: "kernel",
    GatewaySettings: "gateway",
    AccessSettings: "access",
    MessageLimits: "limits",
}


def variable(name: str) -> str:
    return PREFIX + name.upper()


def traitlets_values(config: Mapping[str, Any], subclasses: Iterable[str] = ()) -> Json:
    """Our part of a gateway's traitlets config. As in traitlets, a subclass's section beats those of its bases."""
    sections = ("Settings", KUBERNETES, *subclasses)
    return {name: value for section in sections for name, value in config.get(section, {}).items()}


def resolve(kernelspec: Mapping[str, Any], config: Mapping[str, Any], environ: Mapping[str, str]) -> Settings:
    """Every value given is checked, even one that loses. A bad one is left out, and becomes the `problem`."""
    problems = list(_key_problems(kernelspec, config))
    values: Json = {}
    origins, shadowed = {}, {}
    for name in SETTINGS:
        given = {}
        for origin, typed, where in (
            (Origin.KERNELSPEC, kernelspec.get(name) if name in KERNELSPEC_SETTINGS else None, "the kernelspec"),
            (Origin.CONFIG, config.get(name), "the gateway's traitlets config"),
            (Origin.ENVIRONMENT, environ.get(variable(name)), variable(name)),
        ):
            try:
                if not is_blank(typed):
                    given[origin] = _parsed(name, typed, where)
            except Refusal as refusal:
                problems.append(str(refusal))
        if not given:
            continue
        winner = min(given)
        if name.startswith("max_"):
            winner = min((_as_ceiling(name, value), origin) for origin, value in given.items())[1]
        values[name], origins[name] = given[winner], winner
        if winner is Origin.KERNELSPEC and (others := [value for value in given.values() if value != given[winner]]):
            shadowed[name] = others[0]
    if problems:
        values = _CAUTIOUS_DEFAULTS | values

    def filled(group: type[Group]) -> Group:
        return group(**{item.name: values[item.name] for item in fields(group) if item.name in values})

    groups = filled(KernelSettings), filled(GatewaySettings), filled(AccessSettings), filled(MessageLimits)
    return Settings(*groups, origins, shadowed, next(iter(problems), ""))


def resolve_access(config: Mapping[str, Any], environ: Mapping[str, str]) -> Settings:
    """Only `access` is filled in. It holds for other proxies' kernels too, which a mistake elsewhere must not stop."""
    names = [item.name for item in fields(AccessSettings)]
    return resolve(
        {}, {name: config.get(name) for name in names}, {name: environ.get(name, "") for name in map(variable, names)}
    )


def unknown_variables(environ: Mapping[str, str]) -> list[str]:
    """A sentence for each EG_PROXIES_ variable that sets nothing.

    These only warn: Kubernetes itself makes such variables for a Service named eg-proxies.
    """
    known = [*map(variable, SETTINGS), FLAVOURS]
    strays = [name for name in environ if name.startswith(PREFIX) and name not in known]
    return [f"{name} is not a setting.{_suggestion(name, known)}" for name in sorted(strays)]


def needing_our_manager(operator: Settings, environ: Mapping[str, str]) -> str:
    """What is lost if the gateway loads us only at the first managed start, or "" if nothing is."""
    late = [name for name in ("managed_only", "user_signing_key") if operator.value(name)]
    losses = [f"Starts before the first managed one escape {' and '.join(late)}."] if late else []
    if operator.origin("admin_token") is Origin.ENVIRONMENT:
        losses.append("Until the first managed start, a stock kernel can inherit admin_token.")
    return " ".join(losses + ([] if is_blank(environ.get(FLAVOURS)) else [f"{FLAVOURS} is not applied."]))


def _as_ceiling(name: str, value: float) -> float:
    """0 is "no ceiling", and so the highest, except that a kernel can well have no GPU."""
    return value if name == "max_gpus" else value or float("inf")


def _parsed(name: str, typed: object, where: str) -> Any:
    kind = SETTINGS[name].kind
    try:
        return kind.parse(typed)
    except ValueError as error:
        what = name if kind is kinds.KEY else f"{name}={quoted(typed)}"
        raise Refusal(f"{what} {error}. It is set in {where}.") from None


def check_kernelspec_key(key: str, also: Iterable[str] = ()) -> None:
    if problem := _key_problem(key, [*KERNELSPEC_SETTINGS, *GATEWAY_KEYS, *also]):
        raise Refusal(problem)


def _key_problem(key: str, known: list[str], where: str = "") -> str:
    if key in known:
        return ""
    if key in SETTINGS:
        return f"{key} holds for the whole gateway, so a kernelspec cannot set it. Set {variable(key)} there."
    return f"Unknown setting {quoted(key)}.{_suggestion(key, known)}" + (where and f" It is set in {where}.")


def _key_problems(kernelspec: Mapping[str, Any], config: Mapping[str, Any]) -> Iterator[str]:
    for given, known, where in (
        (kernelspec, [*KERNELSPEC_SETTINGS, *GATEWAY_KEYS], "the kernelspec's process_proxy.config"),
        (config, list(SETTINGS), "the gateway's traitlets config"),
    ):
        yield from filter(None, (_key_problem(key, known, where) for key in given))
    for key in GATEWAY_KEYS:
        if not isinstance(kernelspec.get(key) or "", str):
            yield f"{key}={quoted(kernelspec[key])} in the kernelspec must be one string."


def _suggestion(key: str, known: list[str]) -> str:
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(key[:100].lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""
