"""docs/classroom.md and its values, on the stock chart."""

import json

import pytest
from eglab import kube
from eglab.label_selectors import selects
from eglab.scenes import CREATE_A_POD, EAT_MEMORY
from eglab.signing import KEY, signed

ADA, BO = signed("ada@school.example"), signed("bo@school.example")
NOTES = "import glob; print(*glob.glob('*.txt'))"


@pytest.fixture
def classroom(kernelspec_image, storage, release):
    variables = {"IMAGE": kernelspec_image, "TOKEN": release.token, "KEY": KEY, "STORAGE_CLASS": storage.name}
    release.follow("Set up the class", "docs/classroom.md", **variables)
    yield release
    kube.delete("namespaces", "classroom")


def test_a_students_day_and_each_way_round_the_limits(classroom):
    listing = classroom.get("/api/kernelspecs").json
    assert listing["default"] == "small"
    assert {name: each["spec"]["display_name"] for name, each in listing["kernelspecs"].items()} == {
        "small": "Python (1 GiB, sleeps after 1 h)",
        "medium": "Python (2 GiB, sleeps after 1 h)",
        "large": "Python (4 GiB, sleeps after 30 min)",
    }

    # She writes a file, runs out of memory, moves to the large kernel, and shuts the small one down.
    small = classroom.start_kernel("small", **ADA)
    notebook = classroom.notebook(small)
    notebook.run("open('homework.txt', 'w').close()")
    [error] = notebook.run(EAT_MEMORY, 120).errors
    told = "\n".join(error["traceback"])
    assert "home folder, /home/jovyan, are kept" in told
    assert "%kernel memory" not in told, "she may not choose it"
    assert notebook.run(NOTES).text == "homework.txt"
    large = classroom.start_kernel("large", **ADA)
    assert classroom.notebook(large).run(NOTES).text == "homework.txt"
    refused = classroom.launch("medium", **ADA)
    assert (refused.status, f"Shut down large ({large[:8]})" in refused.json["message"]) == (403, True)
    assert classroom.delete(small).status == 204
    assert classroom.delete(classroom.start_kernel("medium", **ADA)).status == 204, "a change between the two fits"
    assert classroom.restart(large).status == 200

    # A classmate, who has the token and his own signature
    his = classroom.start_kernel("small", **BO)
    his_notebook = classroom.notebook(his)
    assert his_notebook.run(NOTES).text == ""
    her_claim = next(each for each in kube.pod(large)["spec"]["volumes"] if "persistentVolumeClaim" in each)
    ways_round = [
        ("small", BO | {"KERNEL_USERNAME": ADA["KERNEL_USERNAME"]}),
        ("small", {"KERNEL_USERNAME": "a new name"}),
        ("python_kubernetes", BO | {"KERNEL_MEMORY_LIMIT": "12Gi"}),
        ("python_managed", BO),
        ("python3", BO),
        ("small", BO | {"KERNEL_MEMORY_LIMIT": "4Gi"}),
        ("small", BO | {"KERNEL_CPUS_LIMIT": "64"}),
        ("small", BO | {"KERNEL_GPUS": "1"}),
        ("small", BO | {"KERNEL_CULL_IDLE_TIMEOUT": "never"}),
        ("small", BO | {"KERNEL_IMAGE": "lab.test/pause:1"}),
        ("small", BO | {"KERNEL_UID": "1"}),
        ("small", BO | {"KERNEL_NAMESPACE": classroom.namespace}),
        ("small", BO | {"KERNEL_SERVICE_ACCOUNT_NAME": "enterprise-gateway-sa"}),
        ("small", BO | {"KERNEL_VOLUMES": json.dumps([her_claim | {"name": "hers"}])}),
    ]
    assert [classroom.launch(spec, **env).status for spec, env in ways_round] == [403] * len(ways_round)
    for path in ("/api/kernels", "/api/sessions", "/api/eg-proxies/kernels", "/api/eg-proxies/history"):
        assert classroom.get(path).status == 403
    assert his_notebook.run(CREATE_A_POD).errors[0]["ename"] == "FileNotFoundError"
    assert len(kube.items("pods", "classroom")) == 2

    [policy] = kube.items("networkpolicies", "classroom")
    [[peer]] = [rule["from"] for rule in policy["spec"]["ingress"]]
    assert selects(policy["spec"]["podSelector"], kube.pod(large))
    assert selects(peer["namespaceSelector"], kube.get("namespaces", classroom.namespace))
    assert [selects(peer["podSelector"], pod) for pod in (*classroom.pods(), kube.pod(his))] == [True, False]
    port = classroom.notebook(large).run("print(get_ipython().kernel.parent.iopub_port)").text
    connect = f"import socket; socket.create_connection(({kube.pod(large)['status']['podIP']!r}, {port}), 10).close()"
    assert not his_notebook.run(connect).errors, "docs/lab.md says that the lab does not enforce the policy"

    # The teacher, who has the admin token
    listed = classroom.follow("Check it", "docs/classroom.md")
    for kernel, student in ((large, ADA), (his, BO)):
        [row] = [line for line in listed.splitlines() if kernel[:8] in line]
        assert student["KERNEL_USERNAME"] in row
    assert classroom.admin_token not in classroom.log

    doctor = json.loads(classroom.shell("/usr/local/share/jupyter/kernels/_bin/eg-proxies doctor --json"))
    assert [each for each in doctor if each["status"] != "ok"] == []
    assert {"small", "medium", "large", "homes", "security"} <= {each["subject"] for each in doctor}
    assert KEY not in classroom.log
    assert ADA["KERNEL_USER_SIGNATURE"] not in classroom.log

    # The next day, on a new gateway
    classroom.follow("Roll the gateway")
    assert classroom.notebook(classroom.start_kernel("medium", **ADA)).run(NOTES).text == "homework.txt"
