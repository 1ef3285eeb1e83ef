"""A site's own kernel-pod.yaml.j2, rendered in-process."""

import json
import shutil

import pytest
from eglab import kube, node
from eglab.paths import UPSTREAM
from eglab.waiting import until

COMPANIONS = ("secrets", "configmaps", "services")

# The Secret and the Service keep one name, while the ConfigMap and the storage are named after the pod.
POD = """\
apiVersion: v1
kind: Pod
metadata:
  name: {{ kernel_pod_name | yaml_safe }}
  labels: {team: stats}
spec:
  securityContext: {runAsUser: {{ kernel_uid | int }}}
  containers:
    - name: notebook
      image: {{ kernel_image | yaml_safe }}
      envFrom:
        - secretRef: {name: login}
        - configMapRef: {name: {{ kernel_pod_name }}-notes}
  {% if kernel_mount %}
      volumeMounts: [{name: home, mountPath: /data}]
  volumes:
    - name: home
      persistentVolumeClaim: {claimName: {{ kernel_pod_name }}-home}
  {% endif %}
---
apiVersion: v1
kind: Secret
metadata: {name: login}
stringData:
  SITE_USER: {{ kernel_username | yaml_safe }}
  SITE_POD: {{ kernel_pod_name | yaml_safe }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ kernel_pod_name }}-notes}
data:
  SITE_TAG: {{ kernel_tag | default("none") }}
---
apiVersion: v1
kind: Service
metadata: {name: ui}
spec:
  selector: {kernel_id: {{ kernel_id | yaml_safe }}}
  ports: [{port: 4040}]
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: {{ kernel_pod_name }}-disk}
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  hostPath: {path: DISK}
  claimRef: {namespace: {{ kernel_namespace }}, name: {{ kernel_pod_name }}-home}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: {{ kernel_pod_name }}-home}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
"""


@pytest.fixture
def site(gateway, tmp_path):
    """Writes a kernelspec with a template beside it."""

    def write(template=POD, **config):
        spec = gateway.spec(f"site-{len(list(gateway.kernels_dir.iterdir()))}", **config)
        (gateway.kernels_dir / spec / "kernel-pod.yaml.j2").write_text(template.replace("DISK", str(tmp_path)))
        return spec

    tmp_path.chmod(0o777)
    yield write
    for volume in volumes(tmp_path):
        kube.delete("namespaces", volume["spec"]["claimRef"]["namespace"])
        kube.delete("persistentvolumes", volume["metadata"]["name"])


def volumes(disk):
    return [
        each for each in kube.items("persistentvolumes") if each["spec"].get("hostPath", {}).get("path") == str(disk)
    ]


def names(kind, kernel):
    return [each["metadata"]["name"] for each in kube.items(kind, labels=f"kernel_id={kernel}")]


def going(kind, name, namespace=None):
    found = kube.get(kind, name, namespace)
    return not found or "deletionTimestamp" in found["metadata"]


def variable(notebook, name):
    return json.loads(notebook.run(f"import json, os; print(json.dumps(os.environ[{name!r}]))").text)


def test_a_restart_keeps_the_claim_and_renews_the_rest(gateway, site, tmp_path):
    tag = "a: b\n---\nkind: Secret # {{ 7*7 }} $(HOME)"
    kernel = gateway.start_kernel(
        site(memory_limit="300Mi"), KERNEL_USERNAME="Zoë: 'z'", KERNEL_TAG=tag, KERNEL_MOUNT="yes"
    )
    notebook = gateway.notebook(kernel)
    assert (variable(notebook, "SITE_USER"), variable(notebook, "SITE_TAG")) == ("Zoë: 'z'", tag)
    assert not notebook.run("open('/data/kept', 'w').write('thesis'); open('/tmp/outside', 'w').close()").errors
    old, [claim] = kube.pod(kernel), kube.items("persistentvolumeclaims", labels=f"kernel_id={kernel}")

    assert gateway.restart(kernel).status == 200

    assert not node.live_pids(old)
    new = kube.pod(kernel)
    name, namespace = new["metadata"]["name"], new["metadata"]["namespace"]
    assert name != old["metadata"]["name"]
    assert new["metadata"]["labels"]["team"] == "stats"
    assert new["spec"]["containers"][0]["resources"]["limits"]["memory"] == "300Mi"
    assert (
        notebook.run("import os; open('/data/kept').read(), os.path.exists('/tmp/outside')").text == "('thesis', True)"
    )
    assert [each["metadata"]["uid"] for each in kube.items("persistentvolumeclaims", namespace)] == [
        claim["metadata"]["uid"]
    ]
    assert len(volumes(tmp_path)) == 1
    assert variable(notebook, "SITE_POD") == name
    assert [names(kind, kernel) for kind in COMPANIONS] == [["login"], [f"{name}-notes"], ["ui"]]

    assert gateway.delete(kernel).status == 204
    assert not node.live_pids(new)
    assert going("namespaces", namespace)


def test_forgetting_a_suspended_kernel_keeps_a_namespace_with_a_claim(gateway, site):
    kernel = gateway.start_kernel(site(cull_idle_timeout=2, suspend_timeout=4), KERNEL_MOUNT="yes")
    notebook = gateway.notebook(kernel)
    assert not notebook.run("open('/data/kept', 'w').write('thesis')").errors
    [namespace] = names("namespaces", kernel)
    until(lambda: not kube.pods(kernel), what="the kernel to be suspended")
    assert notebook.run("print(open('/data/kept').read())").text == "thesis"

    until(lambda: not gateway.model(kernel), what="the kernel to be forgotten")

    [claim] = names("persistentvolumeclaims", kernel)
    assert f"keeps namespace {namespace} of kernel {kernel}: it holds volume claim {claim}" in gateway.log
    assert not going("namespaces", namespace)
    assert not going("persistentvolumeclaims", claim, namespace)
    assert [names(kind, kernel) for kind in ("pods", *COMPANIONS)] == [[]] * 4


def test_what_a_namespace_already_holds_is_used_and_left_alone(gateway, site, namespace):
    metadata = {"name": "login", "namespace": namespace}
    theirs = kube.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"SITE_USER": "x"}})
    kernel = gateway.start_kernel(site(), KERNEL_NAMESPACE=namespace)
    assert gateway.restart(kernel).status == 200
    assert variable(gateway.notebook(kernel), "SITE_USER") == "x"

    assert gateway.delete(kernel).status == 204

    assert kube.get("secrets", "login", namespace) == theirs
    assert [names(kind, kernel) for kind in ("pods", *COMPANIONS)] == [[]] * 4
    [claim] = names("persistentvolumeclaims", kernel)
    assert not going("persistentvolumeclaims", claim, namespace)


def test_two_kernels_never_share_a_secret_that_was_rendered_for_one(gateway, site, namespace):
    spec = site()
    first = gateway.start_kernel(spec, KERNEL_NAMESPACE=namespace)

    reply = gateway.launch(spec, KERNEL_NAMESPACE=namespace, KERNEL_USERNAME="bob")

    assert reply.status == 409
    assert reply.json["message"].startswith("Secret login ")
    assert [names(kind, first) for kind in ("secrets", "services")] == [["login"], ["ui"]]


def test_a_failed_start_takes_back_all_that_it_made(gateway, site, namespace, tmp_path):
    reply = gateway.launch(site(POD.replace("name: notebook", "name: Not_A_Name")), KERNEL_NAMESPACE=namespace)

    assert reply.status == 400
    assert "Not_A_Name" in reply.json["message"]
    kinds = ("pods", "persistentvolumeclaims", *COMPANIONS)
    until(lambda: not any(kube.items(kind, namespace, "kernel_id") for kind in kinds), what="its objects to go")
    until(lambda: not volumes(tmp_path), what="its volume to go")


def test_a_template_cannot_pass_the_ceiling(gateway, site):
    template = """\
kind: Pod
apiVersion: v1
spec:
  containers:
    - {name: notebook, image: {{ kernel_image }}, resources: {limits: {memory: 64Gi}}}
"""
    kernel = gateway.start_kernel(site(template, memory_limit=None, max_memory_limit="512Mi"))
    assert kube.pod(kernel)["spec"]["containers"][0]["resources"]["limits"]["memory"] == "512Mi"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("kind: Pod\n{% if kernel_uid %}", "kernel-pod.yaml.j2, line 2: "),
        ("kind: Pod\nspec: [", "kernel-pod.yaml.j2 renders to invalid YAML"),
        (f"{POD}---\nkind: Deployment", "kernel-pod.yaml.j2 declares 1 of kind 'Deployment'"),
    ],
    ids=["jinja", "yaml", "kind"],
)
def test_a_broken_template_is_named_before_anything_is_made(gateway, site, template, cause):
    spec, audit = site(template), gateway.audit()
    reply = gateway.launch(spec)
    assert reply.status == 400
    assert reply.json["message"].startswith(cause)
    assert audit.created() == []


def test_enterprise_gateways_own_template_gives_the_pod_that_its_script_does(gateway):
    scripted, direct = gateway.stock_spec("scripted"), gateway.spec("direct")
    shutil.copytree(UPSTREAM / "etc/kernel-launchers/kubernetes/scripts", gateway.kernels_dir / direct / "scripts")
    request = {
        "KERNEL_UID": "1001",
        "KERNEL_CPUS": "100m",
        "KERNEL_MEMORY": "200Mi",
        "KERNEL_MEMORY_LIMIT": "400Mi",
        "KERNEL_VOLUMES": "[{name: scratch, emptyDir: {}}]",
        "KERNEL_VOLUME_MOUNTS": '[{"name": "scratch", "mountPath": "/scratch"}]',
    }

    def made(spec):
        pod = kube.pod(gateway.start_kernel(spec, **request))
        [container] = pod["spec"]["containers"]
        return {
            "source": pod["metadata"]["labels"]["source"],
            "named after the pod": container["name"] == pod["metadata"]["name"],
            "security": pod["spec"]["securityContext"],
            "volume": pod["spec"]["volumes"][0],
            "mount": container["volumeMounts"][0],
            "resources": container["resources"],
            "variables": {each["name"] for each in container["env"] if each["name"].startswith("KERNEL_")},
        }

    assert made(direct) == made(scripted)
