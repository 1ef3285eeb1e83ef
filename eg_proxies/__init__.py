"""Kubernetes process proxies for Jupyter Enterprise Gateway.

The names below are the whole Python interface. They load on first use, because importing
Enterprise Gateway's Kubernetes proxy fails outside a cluster, where the CLI must still work.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eg_proxies.gateway.mapping_manager import ManagedMappingKernelManager
    from eg_proxies.gateway.process_proxy import ManagedKubernetesProcessProxy, ManagedSparkOperatorProcessProxy

__all__ = ["ManagedKubernetesProcessProxy", "ManagedMappingKernelManager", "ManagedSparkOperatorProcessProxy"]

_MODULES = {
    "ManagedKubernetesProcessProxy": "process_proxy",
    "ManagedMappingKernelManager": "mapping_manager",
    "ManagedSparkOperatorProcessProxy": "process_proxy",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"eg_proxies has no {name!r}; it offers {', '.join(__all__)}")
    module = "unsupported" if import_module("eg_proxies.gateway.compatibility").mismatch() else _MODULES[name]
    return getattr(import_module(f"eg_proxies.gateway.{module}"), name)
