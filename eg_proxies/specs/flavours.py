"""Changes to an installed kernelspec: by an entry of EG_PROXIES_KERNELSPECS, or by `eg-proxies install`."""

import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from eg_proxies.config.parsing.durations import parse_duration
from eg_proxies.config.parsing.names import check_image
from eg_proxies.config.parsing.scalars import is_blank, unpadded
from eg_proxies.config.parsing.structures import YamlText, parse_members, parse_structure
from eg_proxies.config.parsing.user_patterns import masked, unmasked
from eg_proxies.config.precedence import FLAVOURS, GATEWAY_KEYS, check_kernelspec_key
from eg_proxies.config.settings import SETTINGS, GatewaySettings
from eg_proxies.config.variables import checked
from eg_proxies.model.errors import Refusal, quoted
from eg_proxies.model.types import Json

_OWN_KEYS = ("from", "display_name", "env")
# An entry with one of these stays in, and its starts are refused. Left out, it could not keep its running kernels.
REFUSED_AT_START = frozenset(name for name, setting in SETTINGS.items() if setting.group is GatewaySettings)
# In a kernelspec's `env`, each of these beats its setting. So an inherited one goes when an entry gives the setting.
_VARIABLES = {
    "image_name": "KERNEL_IMAGE",
    "namespace": "KERNEL_NAMESPACE",
    "memory_request": "KERNEL_MEMORY",
    "memory_limit": "KERNEL_MEMORY_LIMIT",
    "cpu_request": "KERNEL_CPUS",
    "cpu_limit": "KERNEL_CPUS_LIMIT",
    "cull_idle_timeout": "KERNEL_CULL_IDLE_TIMEOUT",
}
_ASCENDING = (("memory_request", "memory_limit", "max_memory_limit"), ("cpu_request", "cpu_limit", "max_cpu_limit"))


@dataclass(frozen=True)
class Flavour:
    """In `env` and `config`, None removes what the installed kernelspec has."""

    name: str
    base: str  # the installed kernelspec, which is `name` itself for an entry with no `from`
    display_name: str
    env: dict[str, str | None]
    config: Json

    def applied_to(self, document: Json) -> Json:
        metadata = document.get("metadata", {})
        proxy = metadata.get("process_proxy", {})
        replaced = {_VARIABLES[setting]: None for setting in self.config if setting in _VARIABLES}
        env = document.get("env", {}) | replaced | self.env
        return document | {
            "display_name": self.display_name or document.get("display_name", ""),
            "env": {name: value for name, value in env.items() if value is not None},
            "metadata": metadata | {"process_proxy": proxy | {"config": edited(proxy.get("config", {}), self.config)}},
        }


@dataclass(frozen=True)
class Flavours:
    entries: dict[str, Flavour] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)  # by the entry's name
    unreadable: str = ""  # why the text as a whole could not be read

    @property
    def names(self) -> set[str]:
        """Of all the entries, good and bad."""
        return {*self.entries, *self.problems}


def read_flavours(text: str) -> Flavours:
    """One bad entry costs none of the others."""
    flavours = Flavours()
    try:
        members = parse_members(masked(text))
    except ValueError as error:
        return Flavours(unreadable=f"{FLAVOURS} {error}. None of its entries applies.")
    names = [unpadded(name).lower() for name, _ in members]
    for name, (_, entry) in zip(names, members, strict=True):
        try:
            if names.count(name) > 1:
                raise Refusal("It is given more than once. Merge the entries.")
            flavours.entries[name] = _flavour(name, entry)
        except Refusal as refusal:
            flavours.problems[name] = left_out(name, refusal)
    return flavours


def left_out(name: str, refusal: Refusal) -> str:
    return f"The entry {quoted(name)} of {FLAVOURS} is left out. {refusal}"


def _flavour(name: str, text: str | None) -> Flavour:
    given = _mapping("It", text)
    for key in (key for key in given if key not in REFUSED_AT_START):
        check_kernelspec_key(key, _OWN_KEYS)
    env = {name: value and unmasked(value) for name, value in _mapping("env", given.pop("env", None)).items()}
    checked(env)
    base, display_name = (_text(key, given.pop(key, None)) for key in ("from", "display_name"))
    config = {key: None if value is None else _setting(key, value) for key, value in given.items()}
    return Flavour(_name("Its name", name), _name("from", base or name), display_name, env, config)


def _mapping(what: str, text: str | None) -> dict[str, str | None]:
    try:
        members = parse_members(text or "")
    except ValueError as error:
        raise Refusal(f"{what} {error}.") from None
    for key, count in Counter(key for key, _ in members).items():
        if count > 1:
            raise Refusal(f"{quoted(key)} is given more than once.")
    return dict(members)


def _text(key: str, value: str | None) -> str:
    if isinstance(value, YamlText):
        raise Refusal(f"{key} must be text. Put it in quotes.")
    return unmasked(value or "").strip()


def _name(what: str, typed: str) -> str:
    try:
        return parse_kernelspec_name(unpadded(typed))
    except ValueError as error:
        raise Refusal(f"{what} {quoted(typed)} {error}.") from None


def _setting(key: str, value: str) -> object:
    if key.endswith("authorized_users") and isinstance(value, YamlText):  # Enterprise Gateway wants one string
        users = parse_structure(value, as_typed=True)
        if isinstance(users, list) and all(isinstance(user, str) for user in users):
            return ",".join(users) or None
    if key in GATEWAY_KEYS or SETTINGS[key].kind.name == "text":
        value = _text(key, value)
    if is_blank(value):
        return None
    if key in GATEWAY_KEYS:
        return check_image(key, value) if key.endswith("image_name") else value
    try:
        return stored_form(key, unmasked(value))
    except ValueError as error:
        raise Refusal(f"{key}={quoted(unmasked(value))} {error}.") from None


def parse_kernelspec_name(typed: str) -> str:
    name = typed.strip().lower()  # as Jupyter lists it
    if not re.fullmatch(r"[a-z0-9_][a-z0-9._-]{0,254}", name):
        raise ValueError("is not a kernelspec name. Write it like python_large or r-4.3")
    return name


def stored_form(setting: str, typed: str) -> object:
    """What kernel.json is to hold: JSON's own form where it has one, or else the text as typed. Raises ValueError."""
    if is_blank(typed):
        return None
    value = SETTINGS[setting].kind.parse(typed)
    return value if isinstance(value, bool | dict | list) else typed.strip()


def edited(config: Json, changes: Json) -> Json:
    """None removes a setting. Request, limit and ceiling must ascend, so the old ones make room for those changed."""
    config = dict(config)
    for names in _ASCENDING:
        kind = SETTINGS[names[0]].kind
        for position, name in enumerate(names):
            below = [kind.parse(changes[other]) for other in names[:position] if changes.get(other)]
            above = [kind.parse(changes[other]) for other in names[position:] if changes.get(other)]
            with suppress(KeyError, ValueError):  # it is not set, or whoever reads the settings will report it
                old = kind.parse(config[name])
                if (new := min([max([old, *below]), *above])) != old:
                    config[name] = kind.show(new)
    with suppress(KeyError, ValueError):
        timeout, ceiling = parse_duration(changes["cull_idle_timeout"]), parse_duration(config["max_cull_idle_timeout"])
        if 0 < ceiling < (timeout or math.inf):
            del config["max_cull_idle_timeout"]  # which then is the timeout itself
    return {name: value for name, value in (config | changes).items() if value is not None}
