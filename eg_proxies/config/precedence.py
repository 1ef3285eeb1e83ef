"""Where each setting's value comes from: a subclass, the kernelspec, traitlets config, the environment, the default.

Only `Settings.kernel` differs between kernels. The other parts are read from the operator's config and environment
alone, so that they are the same throughout one gateway.

Reading never fails. A mistake becomes the `problem`, which refuses every launch, while the values that could be read
still apply to the kernels that exist. So a mistake costs no running kernel.
"""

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
_IN_CONFIG = "the gateway's traitlets config"


class Origin(IntEnum):
    """Strongest first."""

    REQUEST = 0
    SUBCLASS = 1
    KERNELSPEC = 2
    CONFIG = 3
    ENVIRONMENT = 4
    DEFAULT = 5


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

    def overridden(self, overrides: Mapping[str, object], where: str) -> "Settings":
        """A copy with other values for some of the kernel's settings. None is the default. Raises a Refusal."""
        values: Json = {}
        for name, typed in overrides.items():
            if problem := _key_problem(str(name), list(KERNELSPEC_SETTINGS), where):
                raise Refusal(problem)
            values[name] = SETTINGS[name].default if is_blank(typed) else _parsed(name, typed, where)
        origins = {**self.origins, **dict.fromkeys(values, Origin.SUBCLASS)}
        return replace(self, kernel=replace(self.kernel, **values), origins=origins)

    def cautious(self) -> "Settings":
        """A copy that keeps kernels, for when some values are not known. Mending those takes the gateway's restart."""
        return replace(self, gateway=replace(self.gateway, keep_kernels_on_exit=True))

    def with_problem(self, problem: str) -> "Settings":
        """A copy that refuses launches. A sleeping kernel cannot wake meanwhile, so it is not forgotten either."""
        if not problem:
            return self
        cautious = self.cautious()
        return replace(cautious, kernel=replace(cautious.kernel, suspend_timeout=0), problem=self.problem or problem)


_PARTS: dict[type, str] = {
    KernelSettings: "kernel",
    GatewaySettings: "gateway",
    AccessSettings: "access",
    MessageLimits: "limits",
}


def variable(name: str) -> str:
    return PREFIX + name.upper()


def traitlets_values(config: Mapping[str, Any], subclasses: Iterable[str] = ()) -> Json:
    """Our part of a gateway's traitlets config. As in traitlets, a subclass's section beats those of its bases.

    A setting in a section that cannot hold it keeps that section in its key, for `resolve` to refuse.
    """
    values = {f"Settings.{name}": value for name, value in config.get("Settings", {}).items() if name in SETTINGS}
    for section in (KUBERNETES, *subclasses):
        for name, value in config.get(section, {}).items():
            is_misplaced = section != KUBERNETES and name in SETTINGS and name not in KERNELSPEC_SETTINGS
            values[f"{section}.{name}" if is_misplaced else name] = value
    return values


def resolve(kernelspec: Mapping[str, Any], config: Mapping[str, Any], environ: Mapping[str, str]) -> Settings:
    """Every value given is checked, even one that loses. A bad one is left out, and becomes the `problem`."""
    problems = list(_key_problems(kernelspec, config))
    values: Json = {}
    origins, shadowed = {}, {}
    for name in SETTINGS:
        given = {}
        for origin, typed, where in (
            (Origin.KERNELSPEC, kernelspec.get(name) if name in KERNELSPEC_SETTINGS else None, "the kernelspec"),
            (Origin.CONFIG, config.get(name), _IN_CONFIG),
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

    def filled(group: type[Group]) -> Group:
        return group(**{item.name: values[item.name] for item in fields(group) if item.name in values})

    groups = filled(KernelSettings), filled(GatewaySettings), filled(AccessSettings), filled(MessageLimits)
    return Settings(*groups, origins, shadowed, "").with_problem(next(iter(problems), ""))


def resolve_access(config: Mapping[str, Any], environ: Mapping[str, str]) -> Settings:
    """Only `access` is filled in. It holds for other proxies' kernels too, which a mistake elsewhere must not stop."""
    names = [item.name for item in fields(AccessSettings)]
    given = {key: value for key, value in config.items() if key.rpartition(".")[2] in names}
    return resolve({}, given, {name: environ.get(name, "") for name in map(variable, names)})


def unknown_variables(environ: Mapping[str, str]) -> list[str]:
    """A sentence for each EG_PROXIES_ variable that sets nothing.

    These only warn: Kubernetes itself makes such variables for a Service named eg-proxies.
    """
    known = [*map(variable, SETTINGS), FLAVOURS]
    strays = [name for name in environ if name.startswith(PREFIX) and name not in known]
    return [f"{name} is not a setting.{_suggestion(name, known)}" for name in sorted(strays)]


def needing_our_manager(environ: Mapping[str, str]) -> str:
    """What is lost if the gateway loads us only at the first managed start."""
    flavours = "" if is_blank(environ.get(FLAVOURS)) else f" {FLAVOURS} is not applied."
    return f"Until the first managed start, no request is guarded, and a local kernel can read the secrets.{flavours}"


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
    source = where and f" It is set in {where}."
    if key in SETTINGS:
        return f"{key} holds for the whole gateway, and not for some kernels. Set {variable(key)} there.{source}"
    section, _, name = key.rpartition(".")
    if section and name in SETTINGS and where == _IN_CONFIG:
        return f"c.{key} is not read. Write c.{KUBERNETES}.{name} in its place.{source}"
    return f"Unknown setting {quoted(key)}.{_suggestion(key, known)}{source}"


def _key_problems(kernelspec: Mapping[str, Any], config: Mapping[str, Any]) -> Iterator[str]:
    for given, known, where in (
        (kernelspec, [*KERNELSPEC_SETTINGS, *GATEWAY_KEYS], "the kernelspec's process_proxy.config"),
        (config, list(SETTINGS), _IN_CONFIG),
    ):
        yield from filter(None, (_key_problem(key, known, where) for key in given))
    for key in GATEWAY_KEYS:
        if not isinstance(kernelspec.get(key) or "", str):
            yield f"{key}={quoted(kernelspec[key])} in the kernelspec must be one string."


def _suggestion(key: str, known: list[str]) -> str:
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(key[:100].lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""
