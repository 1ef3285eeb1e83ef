"""Refuses every `class_name` under `eg_proxies.proxies`, where Python's own error would name no remedy."""

from eg_proxies.gateway.errors import Refused
from eg_proxies.model.errors import Refusal

raise Refused(
    Refusal(
        "eg_proxies.proxies holds no classes. Write eg_proxies.ManagedKubernetesProcessProxy or "
        "eg_proxies.ManagedSparkOperatorProcessProxy, in a kernelspec's class_name or in an import."
    )
)
