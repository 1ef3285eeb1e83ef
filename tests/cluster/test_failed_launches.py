"""A launch that cannot work says why and leaves nothing. One that still may keeps waiting, and then says for what."""

import json
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from eglab import kube, node
from eglab.kernel_images import NO_PORT_CLASH
from eglab.kernelspecs import MANAGED
from eglab.scenes import await_nothing_left, history, name_of, never_two_pods, quota
from eglab.waiting import until

POD = "{kind: Pod, apiVersion: v1, spec: {containers: [{name: kernel, image: {{ kernel_image }}, command: %s}]}}"
WITH_CLAIM = """
kind: PersistentVolumeClaim
apiVersion: v1
metadata: {name: home}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
---
kind: Pod
apiVersion: v1
spec:
  containers: [{name: kernel, image: {{ kernel_image }} }]
  volumes: [{name: home, persistentVolumeClaim: {claimName: home}}]
"""


def fails(gateway, spec="python_managed", **env):
    user = f"u{uuid.uuid4().hex[:8]}"
    reply = gateway.launch(spec, KERNEL_USERNAME=user, **env)
    assert reply.status >= 400

    def left():
        spaces = [each for each in kube.items("namespaces") if "deletionTimestamp" not in each["metadata"]]
        return [each for each in kube.items("pods") + spaces if name_of(each).startswith(user)]

    until(lambda: not left(), every=0.1)
    return reply.json["message"]


def running(gateway, name, command):
    spec = gateway.spec(name)
    (gateway.kernels_dir / spec / "kernel-pod.yaml.j2").write_text(POD % json.dumps(["bash", "-c", command]))
    return spec


def volume(source):
    return {
        "KERNEL_VOLUMES": json.dumps([{"name": "data", **source}]),
        "KERNEL_VOLUME_MOUNTS": "[{name: data, mountPath: /data}]",
    }


def test_what_is_missing_is_named_first(gateway, namespace, registry):
    cases = {
        "No Such Image": {"KERNEL_IMAGE": "No Such Image"},
        f"{registry.host}/absent:1": {"KERNEL_IMAGE": f"{registry.host}/absent:1"},
        "no-such-namespace": {"KERNEL_NAMESPACE": "no-such-namespace"},
        "no-such-account": {"KERNEL_NAMESPACE": namespace, "KERNEL_SERVICE_ACCOUNT_NAME": "no-such-account"},
        "no-such-secret": volume({"secret": {"secretName": "no-such-secret"}}),
        "no-such-claim": volume({"persistentVolumeClaim": {"claimName": "no-such-claim"}}),
    }
    with ThreadPoolExecutor(len(cases)) as pool:
        messages = pool.map(lambda env: fails(gateway, **env), cases.values())
    for value, message in zip(cases, messages, strict=True):
        assert value in message[:60]
        assert "timed out" not in message


@pytest.mark.parametrize("script", [False, True])
def test_quotas_and_admission_are_quoted(gateway, make_namespace, script):
    spec = gateway.stock_spec("scripted", class_name=MANAGED) if script else "python_managed"
    full, guarded = make_namespace(), make_namespace({"pod-security.kubernetes.io/enforce": "baseline"})
    quota(full, pods="0")
    assert fails(gateway, spec, KERNEL_NAMESPACE=full).startswith("Exceeded quota: room")
    assert (
        "PodSecurity" in fails(gateway, spec, KERNEL_NAMESPACE=guarded, **volume({"hostPath": {"path": "/tmp"}}))[:60]
    )


def test_an_exit_quotes_the_last_log_line_but_never_a_variable(gateway):
    message = fails(gateway, running(gateway, "broken", "env; echo no module named ipykernel; exit 3"))
    assert message.startswith("Kernel exited with code 3 at start: no module named ipykernel")
    message = fails(gateway, running(gateway, "leaky", "env | grep KERNEL_TAG; exit 3"), KERNEL_TAG="hunter2")
    assert "code 3" in message
    assert "hunter2" not in message + gateway.get("/api/eg-proxies/history").text


def test_a_launcher_that_cannot_call_back_names_the_address_and_the_mesh(gateway):
    spec = running(gateway, "early", "RESPONSE_ADDRESS=127.0.0.1:1 exec bash /usr/local/bin/bootstrap-kernel.sh")
    template = gateway.kernels_dir / spec / "kernel-pod.yaml.j2"
    sidecar = "}, {name: mesh, image: {{ kernel_image }}, command: [tini, --, sleep, '600']}]}}"
    template.write_text(template.read_text().removesuffix("}]}}") + sidecar)
    message = fails(gateway, spec)
    assert f"It had not called back to {node.IP}:{gateway.env['EG_RESPONSE_PORT']}" in message
    assert "holdApplicationUntilProxyStarts" in message


def test_a_pod_that_the_kubelet_rejects_is_tried_again(gateway):
    label, kernel = f"lab.test/{uuid.uuid4().hex[:8]}", str(uuid.uuid4())
    spec = gateway.spec("bound", node_selector={label: "yes"})
    # With a nodeName the pod skips the scheduler, so it is the kubelet that finds the label missing.
    pod = (POD % "null").replace("spec: {", f"spec: {{nodeName: {node.NAME}, ")
    (gateway.kernels_dir / spec / "kernel-pod.yaml.j2").write_text(pod)
    with ThreadPoolExecutor() as pool, never_two_pods(kernel):
        start = pool.submit(gateway.start_kernel, spec, KERNEL_ID=kernel)
        until(lambda: f"Node {node.NAME} rejected the pod: Predicate NodeAffinity failed" in gateway.log)
        with node.labelled(label, "yes"):
            start.result()
    assert set(history(gateway, kernel)) == {("end", "launch_failed")}
    assert gateway.notebook(kernel).run("6 * 7").text == "42"


def test_a_full_home_still_gives_a_kernel_to_delete_files_with(gateway, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k,nr_inodes=2,mode=777", "tmpfs", tmp_path], check=True)
    try:
        (tmp_path / "big").write_bytes(bytes(4096))
        home = volume({"hostPath": {"path": str(tmp_path)}})
        kernel = gateway.start_kernel(**home | {"KERNEL_VOLUME_MOUNTS": "[{name: data, mountPath: /home/jovyan}]"})
        cell = gateway.notebook(kernel).run("import os; os.remove('big'); os.listdir()")
        assert (cell.text, cell.errors) == ("[]", [])
        assert cell.stderr.startswith("The disk that holds your home folder is full (No space left on device)")
        assert gateway.delete(kernel).status == 204
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_timeout_says_what_it_waited_for(gateway, registry):
    nowhere, mute = (
        gateway.spec("nowhere", node_selector={"pool": "none"}),
        running(gateway, "mute", "exec tini -- sleep 600"),
    )
    registry.fail_with = 503
    with ThreadPoolExecutor() as pool:
        waits = {
            "didn't match Pod's node affinity/selector": pool.submit(
                fails, gateway, nowhere, KERNEL_LAUNCH_TIMEOUT="10"
            ),
            f"never called back to 10.88.0.1:{gateway.env['EG_RESPONSE_PORT']}": pool.submit(
                fails, gateway, mute, KERNEL_LAUNCH_TIMEOUT="10"
            ),
            "keeps failing to pull": pool.submit(
                fails, gateway, KERNEL_IMAGE=registry.image(0), KERNEL_LAUNCH_TIMEOUT="10"
            ),
        }
    for words, wait in waits.items():
        assert words in wait.result()
        assert "timed out after 10 s" in wait.result()


def test_the_breaker_opens_for_one_image_and_closes_by_itself(gateway, registry):
    name = f"late-{uuid.uuid4().hex[:6]}"
    spec = gateway.spec("late", image_name=f"{registry.host}/{name}:1", breaker_threshold=2, breaker_cooldown=3)
    for _ in range(3):  # one user's bad input counts for nothing
        assert gateway.launch(spec, KERNEL_NAMESPACE="no-such-namespace").status == 400
    assert gateway.launch(spec).status == gateway.launch(spec).status == 400

    audit = gateway.audit()
    refused = gateway.launch(spec, KERNEL_USERNAME="grace")
    assert refused.status == 503
    assert "cannot be pulled" in refused.json["message"]
    assert audit.created() == []
    assert gateway.metrics()["eg_proxies_open_breakers"] == 1

    registry.image(0, name)
    until(lambda: gateway.launch(spec).status == 201, every=0.5)
    assert gateway.metrics()["eg_proxies_open_breakers"] == 0


def test_a_failed_start_removes_only_a_claim_that_it_made_and_nobody_uses(gateway, namespace):
    spec = gateway.spec("homely", node_selector={"pool": "none"})
    (gateway.kernels_dir / spec / "kernel-pod.yaml.j2").write_text(WITH_CLAIM)
    kernel = str(uuid.uuid4())

    def launch(timeout, **env):
        reply = gateway.launch(spec, KERNEL_NAMESPACE=namespace, KERNEL_LAUNCH_TIMEOUT=timeout, **env)
        assert "timed out" in reply.json["message"]

    def kept():
        claim = kube.get("persistentvolumeclaims", "home", namespace)
        return claim and "deletionTimestamp" not in claim["metadata"]

    launch("1")
    until(lambda: not kube.get("persistentvolumeclaims", "home", namespace))
    with ThreadPoolExecutor() as pool:
        maker = pool.submit(launch, "3", KERNEL_ID=kernel)
        until(kept)
        launch("4")
        maker.result()
    assert kept()
    launch("1", KERNEL_ID=kernel)
    assert kept()


def clashing(gateway, name, port, when, *, stock=True):
    """If the shell test `when` passes, the launcher's first pick for its own port is the kernel's nth."""
    pick = f"_get_candidate_port = lambda *_, picks=iter([ports[{port}]]): next(picks, 0)"
    edit = rf"s/^( +)comm_socket = return_conn/\1{pick}\n&/" + (f"; /{NO_PORT_CLASH}/d" if stock else "")
    script = f"""
        cp -r /usr/local/bin/kernel-launchers /tmp/ && export KERNEL_LAUNCHERS_DIR=/tmp/kernel-launchers
        {when} && sed -Ei '{edit}' $KERNEL_LAUNCHERS_DIR/python/scripts/launch_ipykernel.py
        exec bash /usr/local/bin/bootstrap-kernel.sh"""
    return running(gateway, name, script)


@pytest.mark.parametrize("port", [0, 1], ids=["the kernel exits", "the kernel hangs"])
def test_a_pod_whose_launcher_took_a_kernel_port_is_replaced(gateway, port):
    spec = clashing(gateway, f"clash-{port}", port, '[ "$KERNEL_POD_NAME" = "$KERNEL_NAMESPACE" ]')
    kernel = str(uuid.uuid4())
    with never_two_pods(kernel):
        gateway.start_kernel(spec, KERNEL_ID=kernel)
    assert gateway.notebook(kernel).run("print(6 * 7)").text == "42"
    assert history(gateway, kernel) == [("end", "port_clash")]
    assert gateway.delete(kernel).status == 204
    await_nothing_left(kernel)


def test_the_labs_own_launcher_picks_again_so_that_no_other_test_meets_a_clash(gateway):
    kernel = gateway.start_kernel(clashing(gateway, "no-clash", 0, "true", stock=False))
    assert gateway.notebook(kernel).run("print(6 * 7)").text == "42"
    assert history(gateway, kernel) == []


def test_a_launch_replaces_only_one_pod_for_its_ports(gateway):
    kernel = gateway.start_kernel(clashing(gateway, "unlucky", 0, "false"))
    clashing(gateway, "unlucky", 0, "true")
    with never_two_pods(kernel):
        assert gateway.restart(kernel).status == 500
    assert gateway.model(kernel)["reason"].startswith("Kernel exited with code 0 at start")
    ends = [("end", cause) for cause in ("restarted", "port_clash", "launch_failed")]
    assert history(gateway, kernel) == [*ends, ("restart_failed", "exit")]


def test_a_pod_that_is_deleted_while_it_starts_is_not_held_for_a_save(gateway):
    spec = running(gateway, "slow", "trap exit TERM; sleep 600 & wait")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gateway.launch, spec, KERNEL_ID=(kernel := str(uuid.uuid4())), KERNEL_LAUNCH_TIMEOUT="100")
        [pod] = until(lambda: [each for each in kube.pods(kernel) if each["status"]["phase"] == "Running"], 60)
        assert "preStop" in pod["spec"]["containers"][0]["lifecycle"]
        kube.delete("pods", name_of(pod), pod["metadata"]["namespace"])
        until(lambda: not kube.get("pods", name_of(pod), pod["metadata"]["namespace"]), 60)
        gateway.delete(kernel)
