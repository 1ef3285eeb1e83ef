"""Another path to `eg_proxies.ManagedSparkOperatorProcessProxy`."""

from eg_proxies import ManagedSparkOperatorProcessProxy

__all__ = ["ManagedSparkOperatorProcessProxy"]
