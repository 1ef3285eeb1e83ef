"""The rule that a kernelspec's display name states, as in "Python (2 GiB, sleeps after 1 h)"."""

import re
from collections.abc import Iterable

from eg_proxies.config.parsing.durations import duration_label
from eg_proxies.config.parsing.quantities import memory_label
from eg_proxies.config.policy import Policy
from eg_proxies.config.settings import KernelSettings

_RULE = re.compile(r" \((?:[0-9.]+ \w*B|(?:[0-9.]+ \w*B, )?(?:(?:sleeps|stops) after [^()]+|no idle timeout))\)$")


def states_rule(display_name: str) -> bool:
    return bool(_RULE.search(display_name))


def surely_states_rule(display_name: str, limits: Iterable[int]) -> bool:
    """A size alone, as in "A100 (80 GB)", is a rule only if it is one of the kernelspec's own memory `limits`."""
    found = _RULE.search(display_name)
    return bool(found and (not found[0].endswith("B)") or found[0] in (f" ({memory_label(size)})" for size in limits)))


def with_rule(display_name: str, settings: KernelSettings, policy: Policy) -> str:
    return without_rule(display_name) + rule(settings, policy)


def without_rule(display_name: str) -> str:
    return _RULE.sub("", display_name)


def rule(settings: KernelSettings, policy: Policy) -> str:
    parts = [memory_label(policy.memory.limit)] if policy.memory.limit else []
    if policy.idle_timeout:
        verb = "sleeps" if settings.idle_action == "suspend" else "stops"
        parts.append(f"{verb} after {duration_label(policy.idle_timeout)}")
    elif policy.idle_timeout == 0:
        parts.append("no idle timeout")
    return f" ({', '.join(parts)})" if parts else ""
