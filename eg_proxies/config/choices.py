"""What a start request may choose, as the setting `client_may_choose` lists it."""

import difflib
from collections.abc import Collection, Mapping

from eg_proxies.config.parsing.scalars import OFF, tidy
from eg_proxies.config.parsing.structures import parse_words
from eg_proxies.model.errors import Failure, Refusal, quoted

CHOICES = {
    "memory": ("KERNEL_MEMORY", "KERNEL_MEMORY_LIMIT"),
    "cpu": ("KERNEL_CPUS", "KERNEL_CPUS_LIMIT"),
    "gpu": ("KERNEL_GPUS", "KERNEL_GPUS_LIMIT"),
    "idle_timeout": ("KERNEL_CULL_IDLE_TIMEOUT",),
    "image": ("KERNEL_IMAGE", "KERNEL_EXECUTOR_IMAGE"),
    "uid": ("KERNEL_UID", "KERNEL_GID"),
    "namespace": ("KERNEL_NAMESPACE",),
    "service_account": ("KERNEL_SERVICE_ACCOUNT_NAME",),
    "volumes": ("KERNEL_VOLUMES", "KERNEL_VOLUME_MOUNTS"),
    "pod_name": ("KERNEL_POD_NAME",),
    "spark_options": ("KERNEL_EXTRA_SPARK_OPTS",),
}
# These are bounded by ceilings, or give nothing away. Each of the others can reach another user's pod or the node.
HARMLESS = ("memory", "cpu", "gpu", "idle_timeout", "pod_name")


def parse_choices(value: object) -> list[str]:
    words = [tidy(word).replace("-", "_") for word in parse_words(value)]
    if words == ["all"]:
        return list(CHOICES)
    if len(words) == 1 and words[0] in (*OFF, "nothing"):
        return []
    for word in words:
        if word not in CHOICES:
            close = difflib.get_close_matches(word, CHOICES, n=1)
            advice = f"Write {close[0]}" if close else f"Choose from {', '.join(CHOICES)}"
            raise ValueError(f"has {quoted(word)}, which is not a choice. {advice}")
    return [choice for choice in CHOICES if choice in words]


def allowed_part(sent: Mapping[str, str], allowed: Collection[str], inherited: Mapping[str, str]) -> dict[str, str]:
    """Refuses a choice that is not allowed. A blank one is only left out, so that it cannot erase the kernelspec's.

    The gateway adds its `inherited` variables to the client's. A pod template gets all of them in lower case, so to it
    `KERNEL_image` is `KERNEL_IMAGE`.
    """
    closed = {name for choice, names in CHOICES.items() if choice not in allowed for name in names}
    chosen = {name: str(value or "").strip() for name, value in sent.items() if name.upper() in closed}
    if refused := [name for name, value in chosen.items() if value != inherited.get(name, "").strip()]:
        choices = ", ".join(allowed or ["no choice"])
        raise Refusal(
            f"{', '.join(refused)} cannot be chosen here. Start without {'it' if len(refused) == 1 else 'them'}, "
            f"or pick another kernel. The operator's client_may_choose allows {choices}.",
            403,
            Failure.REFUSED,
        )
    return {name: value for name, value in sent.items() if chosen.get(name) != ""}
