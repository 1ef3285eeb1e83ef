"""The process proxy for kernels that the Spark operator runs."""

from enterprise_gateway.services.processproxies.spark_operator import SparkOperatorProcessProxy

from eg_proxies.gateway.process_proxy import ManagedKubernetesProcessProxy


class ManagedSparkOperatorProcessProxy(ManagedKubernetesProcessProxy, SparkOperatorProcessProxy):
    """The same lifecycle, with a fresh SparkApplication for each launch, and confirmed deletion of it and its pods."""
