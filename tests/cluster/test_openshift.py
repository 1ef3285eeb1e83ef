"""The settings of docs/clusters.md, under admission policies that refuse what OpenShift's SCCs refuse."""

import json
import subprocess

import pytest
import yaml
from eglab import kube, openshift
from eglab.kernelspecs import MANAGED
from eglab.paths import REPO

WHO = "import getpass, os; print(os.getuid(), 100 in os.getgroups(), getpass.getuser(), os.access('.', os.W_OK))"
READ_ONLY_HOME = {
    "KERNEL_VOLUMES": json.dumps([{"name": "home", "emptyDir": {}}]),
    "KERNEL_VOLUME_MOUNTS": json.dumps([{"name": "home", "mountPath": "/home/jovyan", "readOnly": True}]),
}


def test_anyuid(gateway, namespace):
    with openshift.constrained(namespace, "anyuid"):
        assert "seccomp may not be set" in gateway.launch(KERNEL_NAMESPACE=namespace).json["message"]
        kernel = gateway.start_kernel(gateway.spec("anyuid", seccomp_profile=False), KERNEL_NAMESPACE=namespace)
    assert gateway.notebook(kernel).run(WHO).text == "1000 True jovyan True"
    assert "seccompProfile" not in kube.pod(kernel)["spec"]["securityContext"]


def test_restricted_v2(make_gateway, namespace):
    gateway = make_gateway({"EG_PROXIES_CLUSTER_ASSIGNS_IDS": "true"}, only_in=namespace)
    with openshift.constrained(namespace, "restricted-v2"):
        as_by_default = gateway.launch(gateway.spec("fixed_ids", cluster_assigns_ids=False))
        for refused in (as_by_default, gateway.launch(KERNEL_UID="1000")):
            assert "runAsUser must be in the namespace's range" in refused.json["message"]
        assert "EG_PROHIBITED_UIDS" in gateway.launch(KERNEL_UID="0").json["message"]

        for spec in ("python_managed", gateway.stock_spec("script", MANAGED)):
            kernel = gateway.start_kernel(spec)
            assert gateway.notebook(kernel).run("6 * 7").text == "42"

        # The policy assigns no UID, so this start asks for the one that OpenShift would give.
        kernel = gateway.start_kernel(KERNEL_UID=str(openshift.FIRST_UID), **READ_ONLY_HOME)
    notebook = gateway.notebook(kernel)
    assert notebook.run(WHO).text == f"{openshift.FIRST_UID} True ada False"
    assert [error["ename"] for error in notebook.run("import pwd; pwd.getpwuid(os.getuid())").errors] == ["KeyError"]


def placeholder(*values):
    command = ["helm", "template", REPO / "etc/headroom", "--show-only", "templates/deployment.yaml", *values]
    spec = yaml.safe_load(subprocess.check_output(command))["spec"]["template"]["spec"]
    del spec["priorityClassName"]  # which only an install creates
    return spec


@pytest.mark.parametrize(
    ("scc", "value"), [("anyuid", "seccompProfile=false"), ("restricted-v2", "clusterAssignsIds=true")]
)
def test_the_headroom_chart(namespace, scc, value):
    with openshift.constrained(namespace, scc):
        assert scc in openshift.refusal(namespace, placeholder())
        assert openshift.refusal(namespace, placeholder("--set", value)) == ""
