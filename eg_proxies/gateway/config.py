"""How this gateway is set up, as far as our kernels depend on it."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eg_proxies.gateway.response_server import responses

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True)
class Site:
    namespace: str  # EG_NAMESPACE
    shares_namespace: bool
    cluster_role: str
    service_account: str
    pod_templates: Path  # where EG's Spark script leaves a file for each kernel
    response_address: str
    host: str
    address: Callable[[], str]  # unique among running gateways, once this one has bound its port
    pod_namespace: str


def read_site(app: Any) -> Site:
    from enterprise_gateway.services.processproxies import k8s  # it cannot be imported outside a cluster

    host, response_address = socket.gethostname(), responses().address
    return Site(
        namespace=k8s.enterprise_gateway_namespace,
        shares_namespace=k8s.share_gateway_namespace,
        cluster_role=k8s.kernel_cluster_role,
        service_account=k8s.default_kernel_service_account_name,
        pod_templates=Path(k8s.kpt_dir),
        response_address=response_address,
        host=host,
        address=lambda: f"{host}/{response_address.rpartition(':')[0]}/{app.ip}:{app.port}",
        pod_namespace=_OWN_NAMESPACE.read_text().strip() if _OWN_NAMESPACE.exists() else "",
    )
