"""Changes to a kernelspec's settings, from `eg-proxies install` or from a flavour."""

import math
import re
from contextlib import suppress

from eg_proxies.config.parsing.durations import parse_duration
from eg_proxies.config.parsing.scalars import is_blank
from eg_proxies.config.settings import SETTINGS
from eg_proxies.model.types import Json

_ASCENDING = (("memory_request", "memory_limit", "max_memory_limit"), ("cpu_request", "cpu_limit", "max_cpu_limit"))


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
