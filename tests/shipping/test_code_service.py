"""docs/code-service.md, its values and its client, on the stock chart."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from eglab import kube, manual
from eglab.label_selectors import selects
from eglab.pools import await_pool, outcomes

PAGE = "docs/code-service.md"
KERNELS_NAMESPACE = "code-service"
HAS_A_TOKEN = "import os; os.path.exists('/var/run/secrets/kubernetes.io/serviceaccount/token')"


@pytest.fixture
def service(release):
    try:
        release.follow("Set it up", PAGE)
        yield release
    finally:
        kube.delete("namespaces", KERNELS_NAMESPACE)


def check_network_policies(service, pod):
    policies = {
        each["spec"]["policyTypes"][0]: each["spec"] for each in kube.items("networkpolicies", KERNELS_NAMESPACE)
    }
    assert [selects(policies[each]["podSelector"], pod) for each in ("Ingress", "Egress")] == [True, True]
    [outward], [gateway] = policies["Egress"]["egress"], service.pods()
    [peer] = outward["to"]
    assert selects(peer["namespaceSelector"], kube.get("namespaces", service.namespace))
    assert [selects(peer["podSelector"], each) for each in (gateway, pod)] == [True, False]
    [port] = outward["ports"]
    env = {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}
    assert env["RESPONSE_ADDRESS"] == f"{gateway['status']['podIP']}:{port['port']}"


def test_the_client_runs_code_within_the_limits_and_leaves_no_kernel(service, tmp_path, monkeypatch):
    monkeypatch.setenv("URL", service.url)
    [get_token] = manual.blocks(PAGE, "Get the token")
    token = subprocess.check_output(
        ["bash", "-ec", f'NAMESPACE={service.namespace}\n{get_token}echo "$TOKEN"'], text=True
    )
    monkeypatch.setenv("TOKEN", token.strip())
    (tmp_path / "code_client.py").write_text(*manual.blocks(PAGE, "The client", "python"))
    (tmp_path / "example.py").write_text(*manual.blocks(PAGE, "Check it", "python"))
    await_pool(service, 2, "code")

    printed = manual.follow(PAGE, "Check it", tmp_path, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    assert [printed] == manual.blocks(PAGE, "Check it", "text")
    assert "oom_killed" in service.follow("See what it used", PAGE)
    assert outcomes(service, "code").get("hit")

    client = runpy.run_path(tmp_path / "code_client.py")
    with client["kernel"]("client-2") as run:
        assert run("print('x' in dir())") == "False\n"
        assert run(HAS_A_TOKEN) == "False"
        for code, error in [("1 / 0", "ZeroDivisionError"), ("%kernel memory 4Gi", "KernelCommandError")]:
            with pytest.raises(client["CodeError"], match=error):
                run(code)
        kernel = run("print(os.environ['KERNEL_ID'], end='')")
        pod = kube.pod(kernel)
        limits = {"cpu": "1", "memory": "512Mi", "ephemeral-storage": "256Mi"}
        assert pod["spec"]["containers"][0]["resources"]["limits"] == limits
        check_network_policies(service, pod)
        with pytest.raises(TimeoutError):
            run("while True: pass", seconds=0.5)
    assert not kube.pods(kernel)
    assert service.model(kernel) is None

    assert service.launch("code", KERNEL_MEMORY_LIMIT="4Gi").status == 403
    assert service.launch("python_kubernetes").status == 403
    assert service.get("/api/kernelspecs", headers={}).status == 401
