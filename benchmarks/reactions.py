"""How soon ours acts: on a death, at an idle deadline, and on a launch that cannot work. Stock does none of these."""

import json
import time
from functools import partial

from eglab import kube
from eglab.kube import Json
from eglab.registry import slow_registry
from eglab.scenes import EAT_MEMORY, quota
from eglab.waiting import until

from .meters import seconds
from .sites import OURS, Site, failure, in_turns, site
from .tables import Figures, Table, at_most

EVICTION = "From an eviction to the error under the cell (s)"
OUT_OF_MEMORY = "From the pod showing an OOM kill to that error (s)"
CULL = "From an idle deadline until the pod is gone (s)"
FAILURE = "Failed start: {} (s)"

IDLE = 3
EXITS = "{kind: Pod, apiVersion: v1, spec: {containers: [{name: k, image: {{ kernel_image }}, command: ['false']}]}}"


def run(rounds: int = 3) -> Table:
    table = Table(f"Reactions (rounds: {rounds})", [OURS])
    with site(OURS) as where:
        measured = in_turns(rounds, lambda _: _deaths(where) | _cull(where) | _failures(where), [OURS])
        where.clear()
    targets = dict.fromkeys(measured[OURS][0], at_most(10)) | dict.fromkeys((EVICTION, OUT_OF_MEMORY, CULL), at_most(2))
    table.add_rounds(measured, targets)
    return table


def _deaths(where: Site) -> Figures:
    kernel, notebook = where.first_result(where.spec(save_variables=False), KERNEL_MEMORY_LIMIT="300Mi")
    cell, pod = notebook.execute("import time; time.sleep(600)"), kube.pod(kernel)
    notebook.wait_for("execute_input", cell)
    evicted = time.monotonic()
    kube.evict(pod)
    figures = {EVICTION: notebook.wait_for("error", cell)["received"] - evicted}

    notebook.run("pass")
    pod, cell = kube.pod(kernel), notebook.execute(EAT_MEMORY)
    last_alive = time.monotonic()
    while True:  # the pod shows the kill some time after the last look that found it running
        looked = time.monotonic()
        found = kube.get("pods", pod["metadata"]["name"], pod["metadata"]["namespace"])
        if not found or "running" not in found["status"]["containerStatuses"][0]["state"]:
            break
        last_alive = looked
    figures[OUT_OF_MEMORY] = notebook.wait_for("error", cell)["received"] - last_alive
    where.gateway.delete(kernel)
    return figures


def _cull(where: Site) -> Figures:
    kernel, notebook = where.first_result(where.spec(cull_idle_timeout=IDLE))
    deadline = time.monotonic() + IDLE
    notebook.run("pass")
    until(lambda: not kube.pods(kernel))
    return {CULL: time.monotonic() - deadline}


def _failures(where: Site) -> Figures:
    def fail(spec: str, env: dict[str, str], words: str) -> None:
        message = failure(where.launch(spec, 0, **env))
        assert words in message, message

    def mounting(**source: Json) -> dict[str, str]:
        volumes = json.dumps([{"name": "v", **source}])
        return {"KERNEL_VOLUMES": volumes, "KERNEL_VOLUME_MOUNTS": "[{name: v, mountPath: /v}]"}

    plain, exiting = where.spec(), where.spec()
    (where.gateway.kernels_dir / exiting / "kernel-pod.yaml.j2").write_text(EXITS)
    baseline = {"pod-security.kubernetes.io/enforce": "baseline"}
    with kube.namespace() as full, kube.namespace(baseline) as guarded, slow_registry() as registry:
        quota(full, pods="0")
        inside = {"KERNEL_NAMESPACE": guarded}
        cases = {
            "an invalid image": (plain, {"KERNEL_IMAGE": "Not An Image"}, "Not An Image"),
            "a missing image": (plain, {"KERNEL_IMAGE": f"{registry.host}/absent:1"}, "absent"),
            "a missing namespace": (plain, {"KERNEL_NAMESPACE": "absent"}, "absent"),
            "a missing service account": (plain, inside | {"KERNEL_SERVICE_ACCOUNT_NAME": "absent"}, "absent"),
            "a missing Secret": (plain, mounting(secret={"secretName": "absent"}), "absent"),
            "a missing volume claim": (plain, mounting(persistentVolumeClaim={"claimName": "absent"}), "absent"),
            "a full quota": (plain, {"KERNEL_NAMESPACE": full}, "quota"),
            "an admission refusal": (plain, inside | mounting(hostPath={"path": "/tmp"}), "PodSecurity"),
            "a container that exits": (exiting, {}, "exited with code 1"),
        }
        return {FAILURE.format(kind): seconds(partial(fail, *case)) for kind, case in cases.items()}
