"""What a kernelspec finds by its user's name, such as a home, and so may give only to a name that is known."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from eg_proxies.config.access import PROVE_NAMES
from eg_proxies.config.parsing.user_patterns import names_user
from eg_proxies.config.settings import KernelSettings
from eg_proxies.config.variables import VOLUME_LISTS
from eg_proxies.model.errors import Failure, Refusal

_SETTINGS = ("namespace", "volumes", "volume_mounts", "env_from", "pod_overrides")
_VARIABLES = (*VOLUME_LISTS, "KERNEL_NAMESPACE", "KERNEL_SERVICE_ACCOUNT_NAME")
_USERNAME = re.compile(r"\$\{?KERNEL_USERNAME\b")
_SPARK_OPTION = re.compile(rf"spark\.kubernetes\.\S*(?:volumes|namespace|ecret|serviceAccount)\S*{_USERNAME.pattern}")
# The parts of a pod template in which a name is only text: comments, labels, annotations and variables' values.
_ONLY_TEXT = re.compile(
    r"^( *)(?:labels|annotations):.*(?:\n\1 .*|\n *\{%-? *(?:if|else|end).*)*|^ *(?:#|value:).*", re.MULTILINE
)


def _found_by_name(settings: KernelSettings | None, spec_env: Mapping[str, str], template: Path | None) -> str:
    """Which part of a kernelspec depends on whose kernel it is, or "". Another proxy's kernelspec has no settings."""
    found = _settings_by_name(settings) if settings else []
    found += [name for name in _VARIABLES if _USERNAME.search(spec_env.get(name, ""))]
    found += [name for name, value in spec_env.items() if _SPARK_OPTION.search(value)]
    with suppress(OSError):  # the launch fails on it too, and says why
        if template and "kernel_username" in _ONLY_TEXT.sub("", template.read_text("utf-8-sig", "replace")):
            found.append(template.name)
    return ", ".join(found)


def check_proven(settings: KernelSettings | None, spec_env: Mapping[str, str], template: Path | None) -> None:
    """On a gateway that cannot tell its users apart, refuse a start that would get something by its username."""
    if what := _found_by_name(settings, spec_env, template):
        raise Refusal(
            f"This kernelspec finds things by KERNEL_USERNAME, in {what}, and any client here could send another's "
            f"name. {PROVE_NAMES}",
            403,
            Failure.REFUSED,
        )


def check_username(username: str, settings: KernelSettings, gateway_user: str) -> None:
    """Refuse a start with no username, if the kernelspec keeps users' files apart.

    Enterprise Gateway gives its own account's name to every start that has none, before a proxy can see that.
    """
    if _settings_by_name(settings) and (not username.strip() or username == gateway_user):
        own = f", or is the gateway's own name, {username}" if username.strip() else ""
        raise Refusal(
            f"KERNEL_USERNAME is missing{own}. This kernelspec keeps each user's files apart, so it needs to know "
            "whose kernel this is. Set KERNEL_USERNAME where your Jupyter server runs."
        )


def _settings_by_name(settings: KernelSettings) -> list[str]:
    homes = ["home_size"] if settings.home_size else []
    return homes + [name for name in _SETTINGS if names_user(getattr(settings, name))]
