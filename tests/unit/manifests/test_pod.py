import copy

import pytest

from eg_proxies.manifests.ownership import GatewayIdentity, read_owner, read_user_and_kernelspec
from eg_proxies.manifests.pod import completed, standard_pod
from eg_proxies.manifests.volumes import scratch_mounts

from ..builders import IMAGE, LAUNCH, refusal
from ..builders import settings as settings_of

MAKER = GatewayIdentity("instance-1", "gateway:8888", "eg/gateway/uid", persists=False)
STAMP = MAKER.owner_metadata("site", "k1", "Дарья", "python")


def manifest(settings=None, **env):
    settings = settings_of(**settings or {})
    return completed(standard_pod(LAUNCH | env, settings), LAUNCH | env, settings, STAMP)


def at(item, path):
    for key in path.split():
        item = item[int(key) if key.isdigit() else key]
    return item


# Every variable in Enterprise Gateway 3.3's kernel-pod.yaml.j2, and where that template puts it.
@pytest.mark.parametrize(
    ("name", "typed", "path", "value"),
    [
        ("KERNEL_POD_NAME", "etl-1", "metadata name", "etl-1"),
        ("KERNEL_NAMESPACE", "42", "metadata namespace", "42"),
        ("KERNEL_ID", "k1", "metadata labels kernel_id", "k1"),
        ("KERNEL_SERVICE_ACCOUNT_NAME", "robot", "spec serviceAccountName", "robot"),
        ("KERNEL_UID", "1234", "spec securityContext runAsUser", 1234),
        ("KERNEL_GID", "567", "spec securityContext runAsGroup", 567),
        ("KERNEL_IMAGE", "other:2", "spec containers 0 image", "other:2"),
        ("KERNEL_CPUS", "250m", "spec containers 0 resources requests cpu", "250m"),
        ("KERNEL_MEMORY", "1Gi", "spec containers 0 resources requests memory", "1Gi"),
        ("KERNEL_GPUS", "1", "spec containers 0 resources requests nvidia.com/gpu", "1"),
        ("KERNEL_CPUS_LIMIT", "2", "spec containers 0 resources limits cpu", "2"),
        ("KERNEL_MEMORY_LIMIT", "2Gi", "spec containers 0 resources limits memory", "2Gi"),
        ("KERNEL_GPUS_LIMIT", "2", "spec containers 0 resources limits nvidia.com/gpu", "2"),
        ("KERNEL_WORKING_DIR", "/a: b", "spec containers 0 workingDir", "/a: b"),
        ("KERNEL_VOLUME_MOUNTS", "[{mountPath: /d}]", "spec containers 0 volumeMounts", [{"mountPath": "/d"}]),
        ("KERNEL_VOLUMES", '[{"name": "d"}]', "spec volumes", [{"name": "d"}]),
    ],
)
def test_each_of_the_stock_templates_variables_is_honoured(name, typed, path, value):
    assert at(manifest(**{name: typed}), path) == value


def test_the_stock_templates_constants_are_kept():
    pod = manifest()
    assert pod["metadata"]["labels"].items() >= {"app": "enterprise-gateway", "component": "kernel"}.items()
    assert (pod["spec"]["restartPolicy"], pod["spec"]["securityContext"]["fsGroup"]) == ("Never", 100)


@pytest.mark.parametrize(
    ("text", "escaped"),
    [("$(HOME)", "$$(HOME)"), ("$$", "$$$$"), *[(text, text) for text in ("a: b", "yes", "1e3", "{{ 7*7 }}", "a\nb")]],
)
def test_text_is_escaped_for_the_kubelet_and_for_nothing_else(text, escaped):
    assert {"name": "KERNEL_TAG", "value": escaped} in at(manifest(KERNEL_TAG=text), "spec containers 0 env")


@pytest.mark.parametrize("name", ["KERNEL_VOLUMES", "KERNEL_VOLUME_MOUNTS", "KERNEL_GPUS", "KERNEL_GPUS_LIMIT"])
@pytest.mark.parametrize("typed", ["data", "[{name: data}", "{name: data}", "-1"])
def test_an_unreadable_variable_is_a_400_that_names_it(name, typed):
    refused = refusal(manifest, **{name: typed})
    assert (str(refused).partition("=")[0], refused.status) == (name, 400)


def test_a_gpu_request_brings_its_limit():
    assert at(manifest(KERNEL_GPUS="1"), "spec containers 0 resources limits") == {"nvidia.com/gpu": "1"}
    assert at(manifest(KERNEL_GPUS="0"), "spec containers 0 resources limits") == {}


def test_root_can_run_where_the_gateway_allows_it():
    assert at(manifest(), "spec securityContext runAsNonRoot") is True
    assert at(manifest(KERNEL_UID="0"), "spec securityContext runAsNonRoot") is False


def test_settings_cannot_replace_the_labels_that_find_a_kernel():
    labels = at(manifest({"labels": {"kernel_id": "other", "team": "ml"}}), "metadata labels")
    assert (labels["kernel_id"], labels["team"]) == ("k1", "ml")


def test_who_made_a_pod_can_be_read_back():
    assert read_owner(manifest()["metadata"]) == MAKER
    assert read_user_and_kernelspec(manifest()["metadata"]) == ("Дарья", "python")
    assert read_owner({}).persists  # what cannot be read must not make an orphan


def test_a_sites_pod_keeps_what_is_its_own_and_takes_the_policy():
    container = {
        "image": IMAGE,
        "env": [{"name": "SITE", "value": "$(KERNEL_ID)"}, {"name": "KERNEL_ID", "value": "stale"}],
        "resources": {"limits": {"memory": "64Gi", "ephemeral-storage": "1Gi"}, "requests": None},
    }
    site = {
        "metadata": {"generateName": "x-", "namespace": "elsewhere", "labels": None},
        "spec": {
            "restartPolicy": "Always",
            "nodeSelector": {"disk": "ssd"},
            "tolerations": [{"key": "a"}],
            "containers": [container],
        },
    }
    before = copy.deepcopy(site)
    settings = settings_of(
        node_selector={"pool": "spot"}, tolerations=[{"key": "b"}], priority_class="high", scheduler_name="packer"
    )
    pod = completed(site, LAUNCH | {"KERNEL_MEMORY_LIMIT": "2Gi"}, settings, STAMP)

    assert site == before
    assert pod["metadata"].keys() == {"name", "namespace", "labels", "annotations"}
    assert pod["metadata"]["namespace"] == "team"
    [container] = pod["spec"].pop("containers")
    assert pod["spec"] == {
        "restartPolicy": "Never",
        "nodeSelector": {"disk": "ssd", "pool": "spot"},
        "tolerations": [{"key": "a"}, {"key": "b"}],
        "priorityClassName": "high",
        "schedulerName": "packer",
        "terminationGracePeriodSeconds": 120,
    }
    assert container["resources"]["limits"] == {"memory": "2Gi", "ephemeral-storage": "1Gi"}
    assert [entry["value"] for entry in container["env"] if entry["name"] == "KERNEL_ID"] == ["k1"]
    assert container["env"][-1] == {"name": "SITE", "value": "$(KERNEL_ID)"}  # last, so that it can refer to ours


def test_only_a_kernel_that_saves_gets_the_hook_and_a_sites_own_is_kept():
    def hooks(language, **settings):
        return at(manifest(settings, KERNEL_LANGUAGE=language), "spec containers 0").get("lifecycle")

    assert list(hooks("python")) == list(hooks("R")) == ["preStop"]
    assert (hooks("python", save_variables=False), hooks("scala", save_variables=True)) == (None, None)
    own = {"spec": {"containers": [{"lifecycle": {"preStop": {"sleep": {"seconds": 1}}}}]}}
    pod = completed(own, LAUNCH | {"KERNEL_LANGUAGE": "python"}, settings_of(save_variables=True), STAMP)
    assert at(pod, "spec containers 0 lifecycle") == at(own, "spec containers 0 lifecycle")


def mounted(path, **source):
    return {"volumes": [{"name": "v", **source}], "containers": [{"volumeMounts": [{"name": "v", "mountPath": path}]}]}


SIDECAR = {"restartPolicy": "Always", "volumeMounts": [{"name": "v", "mountPath": "/out"}]}


@pytest.mark.parametrize(
    ("spec", "paths"),
    [
        ({"containers": [{}]}, ["/dev/shm"]),
        ({"containers": [{}], "hostIPC": True}, []),
        (mounted("/dev/shm", hostPath={"path": "/dev/shm"}), []),
        (mounted("/dev/shm/", emptyDir={"medium": "Memory"}), ["/dev/shm"]),
        (mounted("/home", persistentVolumeClaim={"claimName": "home"}), ["/dev/shm"]),
        (mounted("tmp/", emptyDir=None), ["/dev/shm", "/tmp"]),
        (mounted("/a b"), ["/dev/shm", "/a b"]),
        (mounted("/spill", ephemeral={}), ["/dev/shm", "/spill"]),
        (
            mounted("/given", emptyDir={}) | {"initContainers": [SIDECAR | {"restartPolicy": None}]},
            ["/dev/shm", "/given"],
        ),
        (mounted("/tokens", emptyDir={}) | {"initContainers": [SIDECAR]}, ["/dev/shm"]),
    ],
)
def test_which_mounts_end_with_the_pod_and_are_the_kernels_alone(spec, paths):
    assert scratch_mounts(spec) == paths
