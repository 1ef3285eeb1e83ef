"""Where each setting's value comes from: the kernelspec, traitlets config, the environment, the default."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from traitlets import TraitError

from eg_proxies.config.parsing.scalars import is_blank
from eg_proxies.config.settings import Settings
from eg_proxies.model.errors import Refusal, quoted

PREFIX = "EG_PROXIES_"
GATEWAY_KEYS = ("image_name", "executor_image_name", "authorized_users", "unauthorized_users", "port_range")


class Origin(IntEnum):
    """Strongest first."""

    REQUEST = 0
    KERNELSPEC = 1
    CONFIG = 2
    ENVIRONMENT = 3
    DEFAULT = 4


@dataclass
class Resolution:
    origins: dict[str, Origin] = field(default_factory=dict)
    shadowed: list[str] = field(default_factory=list)  # operator's settings that the kernelspec overrides

    def origin(self, name: str) -> Origin:
        return self.origins.get(name, Origin.DEFAULT)


def variable(name: str) -> str:
    return PREFIX + name.upper()


def resolve(
    settings: Settings, kernelspec: Mapping[str, Any], config: Mapping[str, Any], environ: Mapping[str, str]
) -> Resolution:
    """Give `settings` its values. Every value given is checked, even one that loses."""
    names = settings.trait_names(config=True)
    _check_keys(kernelspec, [*names, *GATEWAY_KEYS], "the kernelspec's process_proxy.config")
    _check_keys(config, names, "the gateway's traitlets config")
    for key in GATEWAY_KEYS:
        if not isinstance(kernelspec.get(key) or "", str):
            raise Refusal(f"{key}={quoted(kernelspec[key])} in the kernelspec must be one string.")

    resolution = Resolution()
    for name in names:
        given = {
            Origin.KERNELSPEC: kernelspec.get(name),
            Origin.CONFIG: config.get(name),
            Origin.ENVIRONMENT: environ.get(variable(name)),
        }
        values = {origin: _parsed(settings, name, raw, origin) for origin, raw in given.items() if not is_blank(raw)}
        if not values:
            continue
        winner = min(values)
        if name.startswith("max_"):  # 0 is "no ceiling", so it is the highest
            winner = min((value or float("inf"), origin) for origin, value in values.items())[1]
        setattr(settings, name, values[winner])
        resolution.origins[name] = winner
        if winner is Origin.KERNELSPEC and any(value != values[winner] for value in values.values()):
            resolution.shadowed.append(name)
    return resolution


def unknown_variables(environ: Mapping[str, str]) -> list[str]:
    """A sentence for each EG_PROXIES_ variable that sets nothing.

    These only warn: Kubernetes itself makes such variables for a Service named eg-proxies.
    """
    known = [variable(name) for name in Settings.class_trait_names(config=True)]
    strays = [name for name in environ if name.startswith(PREFIX) and name not in known]
    return [f"{name} is not a setting.{_suggestion(name, known)}" for name in sorted(strays)]


def _parsed(settings: Settings, name: str, raw: object, origin: Origin) -> Any:
    try:
        setattr(settings, name, raw)
    except TraitError as error:
        where = {
            Origin.KERNELSPEC: "the kernelspec",
            Origin.CONFIG: "the gateway's traitlets config",
            Origin.ENVIRONMENT: variable(name),
        }
        raise Refusal(f"{error} It is set in {where[origin]}.") from None
    return getattr(settings, name)


def _check_keys(given: Iterable[str], known: list[str], where: str) -> None:
    for key in given:
        if key not in known:
            raise Refusal(f"Unknown setting {quoted(key)}.{_suggestion(key, known)} It is set in {where}.")


def _suggestion(key: str, known: list[str]) -> str:
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(key[:100].lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""
