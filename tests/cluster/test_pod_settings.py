"""What the settings put into a pod, as its kernel finds it."""

import json
import subprocess

import pytest
from eglab import kube
from eglab.scenes import history, name_of

from eg_proxies.manifests.names import user_slug
from eg_proxies.manifests.strategic_merge import merged


def create(kind, name, namespace, **content):
    kube.create({"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": namespace}, **content})


def test_volumes_variables_shared_memory_and_overrides(gateway, namespace, tmp_path):
    for user in ("ada", "bo"):
        create("Secret", f"login-{user_slug(user)}", namespace, stringData={"PASSWORD": f"of {user}"})
    spec = gateway.spec(
        "parts",
        namespace=namespace,
        volumes=f"[{{name: work, hostPath: {{path: {tmp_path}}}}}]",
        volume_mounts="[{name: work, mountPath: /work, subPath: {user}, readOnly: true}]",
        env_from="[{secretRef: {name: login-{user}}}]",
        shm_size="100Mi",
        pod_overrides={
            "spec": {
                "hostname": "desk",
                "containers": [
                    {"name": "helper", "image": "lab.test/pause:1"},
                    {
                        "name": "kernel",
                        "env": [{"name": "COURSE", "value": "stats"}],
                        "resources": {"limits": {"memory": "9Gi"}},
                    },
                ],
            }
        },
    )
    tmp_path.chmod(0o755)
    look = """import os, shutil, socket
print(*os.listdir('/work'), os.environ['PASSWORD'], os.environ['COURSE'], socket.gethostname())
print(shutil.disk_usage('/dev/shm').total // 2**20)"""
    for user in ("ada", "bo"):
        kernel = gateway.start_kernel(spec, KERNEL_USERNAME=user)
        (tmp_path / user_slug(user) / f"{user}.txt").touch()
        assert gateway.notebook(kernel).run(look).text == f"{user}.txt of {user} stats desk\n100"
    containers = kube.pod(kernel)["spec"]["containers"]
    assert [each["name"] for each in containers] == ["kernel", "helper"]
    assert containers[0]["resources"]["limits"]["memory"] == "2Gi"
    assert containers[0]["securityContext"]["allowPrivilegeEscalation"] is False
    assert not kube.items("rolebindings", namespace), "the site's namespace gets nothing of ours"


def test_a_kernel_that_writes_past_its_storage_limit_is_told(gateway):
    kernel = gateway.start_kernel(gateway.spec("small_disk", ephemeral_storage_limit="20Mi"))
    fill = "import time; open('/tmp/big', 'wb').write(b'x' * 40 * 2**20); time.sleep(280)"
    notebook = gateway.notebook(kernel)
    cells = notebook.run(fill, 280), notebook.run("pass")
    # Whether the save fits in the eviction's one second depends on the machine, and decides which cell is told.
    told = "".join(cell.stderr + "".join(error["evalue"] for error in cell.errors) for cell in cells)
    assert ("20Mi" in told, history(gateway, kernel)) == (True, [("end", "evicted")])


def test_a_misspelled_field_is_refused_and_not_dropped(make_gateway):
    gateway = make_gateway()
    mounts = [{"name": "data", "mountPath": "/data", "readonly": True}]
    gateway.spec("python_managed", volumes=[{"name": "data", "emptyDir": {}}], volume_mounts=mounts)
    reply = gateway.launch()
    assert reply.status == 400
    assert 'unknown field "spec.containers[0].volumeMounts[0].readonly"' in reply.json["message"]
    done = gateway.cli("doctor")
    assert (done.returncode, "volumeMounts[0].readonly" in done.stdout) == (1, True)


def test_a_template_placeholder_in_a_kernelspecs_mounts_is_refused(gateway):
    mounts = "[{name: data, mountPath: /data, subPath: '{{ kernel_username }}'}]"
    env = {"KERNEL_VOLUMES": "[{name: data, emptyDir: {}}]", "KERNEL_VOLUME_MOUNTS": mounts}
    reply = gateway.launch(gateway.spec("shared_by_mistake", env=env))
    assert reply.status == 400
    assert "volume_mounts, and write {user} there" in reply.json["message"]


@pytest.mark.parametrize("lasting", [False, True], ids=["a namespace for the kernel", "a namespace for the user"])
def test_a_pull_secret_reaches_our_namespaces_and_follows_its_rotation(
    make_gateway, registry, storage, namespace, lasting
):
    gateway = make_gateway({"EG_NAMESPACE": namespace})
    registry.password = "first"
    settings = {"namespace": storage.settings["namespace"] if lasting else None, "breaker_threshold": 0}
    settings |= {
        "image_name": registry.image(0),
        "pod_overrides": "spec: {containers: [{name: kernel, imagePullPolicy: Always}]}",
    }
    assert "authoriz" in gateway.launch(gateway.spec("public", **settings)).json["message"].lower()

    spec = gateway.spec("private", image_pull_secrets="registry", **settings)
    assert f"Pull secret registry does not exist in namespace {namespace}" in gateway.launch(spec).json["message"]
    kube.apply(registry.pull_secret("registry", namespace))
    kernel = gateway.start_kernel(spec)

    registry.password = "second"
    kube.apply(registry.pull_secret("registry", namespace))
    assert gateway.restart(kernel).status == 200
    assert gateway.notebook(kernel).run("6 * 7").text == "42"


def test_only_a_pull_secret_is_copied_and_only_to_a_namespace_of_ours(make_gateway, registry, make_namespace):
    beside, sites = make_namespace(), make_namespace()
    gateway = make_gateway({"EG_NAMESPACE": beside})
    create("Secret", "database", beside, stringData={"password": "not for kernels"})
    assert "is of type Opaque" in gateway.launch(gateway.spec("wrong", image_pull_secrets="database")).json["message"]
    assert "Secret database is of type Opaque" in gateway.cli("doctor").stdout
    kube.apply(registry.pull_secret("registry", beside))
    gateway.start_kernel(gateway.spec("private", image_pull_secrets="registry"), KERNEL_NAMESPACE=sites)
    assert list(map(name_of, kube.items("secrets", sites))) == []


POD = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"name": "pod", "labels": {"a": "1", "b": "2"}, "finalizers": ["lab.test/a"]},
    "spec": {
        "containers": [
            {
                "name": "kernel",
                "image": "kernel:1",
                "args": ["a", "b"],
                "env": [{"name": "A", "value": "1"}, {"name": "B", "value": "2"}],
                "volumeMounts": [{"name": "a", "mountPath": "/a"}],
                "ports": [{"containerPort": 1}],
            }
        ],
        "volumes": [{"name": "a", "emptyDir": {}}],
        "tolerations": [{"key": "a"}],
        "hostAliases": [{"ip": "192.0.2.1", "hostnames": ["a"]}],
        "imagePullSecrets": [{"name": "a"}],
        "securityContext": {"runAsUser": 1, "supplementalGroups": [1]},
    },
}


def kernel(**fields):
    return {"spec": {"containers": [{"name": "kernel", **fields}]}}


def unordered(value):
    """kubectl puts a list's new items first, and we put them last."""
    if isinstance(value, list):
        return sorted(map(unordered, value), key=json.dumps)
    return {key: unordered(value[key]) for key in sorted(value)} if isinstance(value, dict) else value


@pytest.mark.parametrize(
    "patch",
    [
        {"metadata": {"labels": {"a": None, "c": "3"}, "finalizers": ["lab.test/b"]}},
        kernel(args=["c"], env=[{"name": "B", "value": "3"}, {"name": "C", "value": "4"}]),
        kernel(
            env=[{"name": "A", "$patch": "delete"}], ports=[{"containerPort": 1, "name": "x"}, {"containerPort": 2}]
        ),
        kernel(env=[{"$patch": "replace"}, {"name": "C", "value": "4"}]),
        kernel(volumeMounts=[{"mountPath": "/a", "readOnly": True}, {"name": "a", "mountPath": "/b"}]),
        {"spec": {"containers": [{"name": "helper", "image": "helper:1"}], "tolerations": [{"key": "b"}]}},
        {"spec": {"volumes": [{"name": "a", "emptyDir": None, "hostPath": {"path": "/"}}, {"name": "b"}]}},
        {"spec": {"hostAliases": [{"ip": "192.0.2.1", "hostnames": ["b"]}], "imagePullSecrets": [{"name": "b"}]}},
        {"spec": {"securityContext": {"supplementalGroups": [2]}}},
        {"spec": {"securityContext": {"$patch": "replace", "runAsGroup": 2}}},
    ],
)
def test_overrides_merge_as_kubectl_merges(patch):
    command = ["kubectl", "patch", "--local", "-f", "-", "-o", "json", "--type", "strategic", "-p", json.dumps(patch)]
    theirs = json.loads(subprocess.check_output(command, input=json.dumps(POD), text=True))
    assert theirs != POD
    assert unordered(merged(POD, patch)) == unordered(theirs)
