"""Another path to `eg_proxies.ManagedKubernetesProcessProxy`."""

from eg_proxies import ManagedKubernetesProcessProxy

__all__ = ["ManagedKubernetesProcessProxy"]
