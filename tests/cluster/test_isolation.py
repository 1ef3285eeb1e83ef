"""What a kernel's pod can reach through the Kubernetes API, on our proxy and on the stock one."""

import pytest
from eglab import kube
from eglab.gateway import MANAGER
from eglab.kernelspecs import MANAGED
from eglab.together import side_by_side

HAS_A_TOKEN = "import os; os.path.exists('/var/run/secrets/kubernetes.io/serviceaccount/token')"


def namespace_of(kernel):
    return kube.pods(kernel)[0]["metadata"]["namespace"]


@pytest.fixture
def guarded(make_gateway):
    """A gateway that has loaded eg-proxies before any start, and may make network policies."""
    gateway = make_gateway(options=[MANAGER])
    gateway.account.grant_optional_role()
    return gateway


def test_no_kind_of_plain_kernel_has_a_token_or_a_role(guarded):
    specs = ["python_managed", guarded.stock_spec("script", MANAGED), "stock_python"]
    for kernel in side_by_side(*(lambda spec=spec: guarded.start_kernel(spec) for spec in specs)):
        assert guarded.notebook(kernel).run(HAS_A_TOKEN).text == "False"
        assert not kube.items("rolebindings", namespace_of(kernel))
        assert len(kube.items("networkpolicies", namespace_of(kernel))) == 1
