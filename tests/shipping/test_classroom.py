"""docs/classroom.md and its values, on the README's install."""

import json

import pytest
from eglab import kube
from eglab.release import OUR_CHART
from eglab.scenes import CREATE_A_POD, EAT_MEMORY

ADA, BO = "ada@school.example", "bo@school.example"
NOTES = "import glob; print(*glob.glob('*.txt'))"


@pytest.fixture
def classroom(image, storage, site):
    """Its gateway's claim is provisioned too, as on a cloud, where a disk waits for its first pod."""
    site.helm("install", "eg-proxies", OUR_CHART, "--set", f"image={image},claim.storageClass={storage.name}")
    site.install(image)
    site.follow("Set up the class", "docs/classroom.md", STORAGE_CLASS=storage.name)
    yield site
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
    ada = classroom.holding(her_token := classroom.token_of(ADA))
    small = ada.start_kernel("small", KERNEL_USERNAME=ADA)
    notebook = ada.notebook(small)
    notebook.run("open('homework.txt', 'w').close()")
    [error] = notebook.run(EAT_MEMORY, 120).errors
    told = "\n".join(error["traceback"])
    assert "home folder, /home/jovyan, are kept" in told
    assert "%kernel memory" not in told, "she may not choose it"
    assert notebook.run(NOTES).text == "homework.txt"
    large = ada.start_kernel("large", KERNEL_USERNAME=ADA)
    assert ada.notebook(large).run(NOTES).text == "homework.txt"
    refused = ada.launch("medium", KERNEL_USERNAME=ADA)
    assert (refused.status, f"Shut down large ({large[:8]})" in refused.json["message"]) == (403, True)
    assert ada.delete(small).status == 204
    medium = ada.start_kernel("medium", KERNEL_USERNAME=ADA)
    assert ada.delete(medium).status == 204, "a change between the two fits"

    # A classmate, who has a token of his own
    bo = classroom.holding(classroom.token_of(BO))
    his = bo.start_kernel("small", KERNEL_USERNAME=BO)
    his_notebook = bo.notebook(his)
    assert his_notebook.run(NOTES).text == ""
    her_claim = next(each for each in kube.pod(large)["spec"]["volumes"] if "persistentVolumeClaim" in each)
    ways_round = [
        ("python_kubernetes", {}),
        ("python_managed", {}),
        ("python3", {}),
        ("small", {"KERNEL_MEMORY_LIMIT": "4Gi"}),
        ("small", {"KERNEL_CPUS_LIMIT": "64"}),
        ("small", {"KERNEL_GPUS": "1"}),
        ("small", {"KERNEL_CULL_IDLE_TIMEOUT": "never"}),
        ("small", {"KERNEL_IMAGE": "lab.test/pause:1"}),
        ("small", {"KERNEL_NAMESPACE": classroom.namespace}),
        ("small", {"KERNEL_VOLUMES": json.dumps([her_claim | {"name": "hers"}])}),
    ]
    statuses = [bo.launch(spec, KERNEL_USERNAME=BO, **env).status for spec, env in ways_round]
    assert statuses == [403] * len(ways_round)
    assert [each["id"] for each in bo.get("/api/kernels").json] == [his]
    assert his_notebook.run(CREATE_A_POD).errors[0]["ename"] == "FileNotFoundError"
    assert len(kube.items("pods", "classroom")) == 2

    # The teacher, whose command has the admin token
    listed = classroom.follow("Check it", "docs/classroom.md")
    for kernel, student in ((large, ADA), (his, BO)):
        [row] = [line for line in listed.splitlines() if kernel[:8] in line]
        assert student in row
    assert classroom.doctor() == {}
    assert her_token not in classroom.log
