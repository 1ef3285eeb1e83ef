"""A node that runs nothing, so that one machine can hold thousands of pods on the real API server.

It schedules a namespace's pods onto itself, reports them as running, calls the gateway back as a launcher
would, and confirms deletions. All its kernels are one endpoint, which answers `kernel_info` and runs no code.
"""

import base64
import json
import multiprocessing
import os
import socket
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial

import zmq
from Cryptodome.Cipher import AES, PKCS1_v1_5
from Cryptodome.PublicKey import RSA
from Cryptodome.Util.Padding import pad
from eglab import kube, node
from eglab.kube import Json
from eglab.ports import free_port, listening
from eglab.waiting import until
from jupyter_client.session import Session

SCHEDULER = "simulated"
_KEY = "simulated"


@dataclass(frozen=True)
class SimulatedNode:
    namespace: str  # also the node's name
    connection: Json  # as in a kernel's connection file


@contextmanager
def simulated_node() -> Iterator[SimulatedNode]:
    ports = {f"{name}_port": free_port() for name in ("shell", "control", "stdin", "iopub", "hb", "comm")}
    connection = ports | {"ip": node.IP, "key": _KEY, "transport": "tcp", "signature_scheme": "hmac-sha256"}
    with kube.namespace() as name:
        simulated = SimulatedNode(name, connection)
        kube.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": {"unschedulable": True}})
        # In a process of its own, so that it shares no interpreter lock with the meters.
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=[simulated], daemon=True)
        process.start()
        try:
            until(lambda: listening(ports["comm_port"]), what="the simulated node")
            yield simulated
            assert process.is_alive(), "The simulated node died"
        finally:
            process.kill()
            kube.request("DELETE", kube.path("pods", None, name), json={"gracePeriodSeconds": 0}, timeout=300)
            kube.delete("nodes", name)


def _serve(simulated: SimulatedNode) -> None:
    version = kube.request("GET", kube.path("pods", None, simulated.namespace)).json()["metadata"]["resourceVersion"]
    jobs: list[Callable[[SimulatedNode], None]] = [_beat, _greet_subscribers, _accept_signals]
    jobs += [partial(_answer_kernel_info, channel) for channel in ("shell", "control", "stdin")]
    for job in jobs:
        threading.Thread(target=_vital, args=[partial(job, simulated)], daemon=True).start()
    with ThreadPoolExecutor(8) as pool:
        for kind, pod in _events(simulated.namespace, version):
            if kind == "ADDED":
                pool.submit(_vital, partial(_start, simulated, pod))
            elif kind == "MODIFIED" and pod["metadata"].get("deletionGracePeriodSeconds"):
                pool.submit(_vital, partial(kube.delete, "pods", pod["metadata"]["name"], simulated.namespace, 0))


def _vital(job: Callable[[], None]) -> None:
    """A node that half works would be measured as a slow gateway."""
    try:
        job()
    except Exception:
        traceback.print_exc()
        os._exit(1)


def _events(namespace: str, version: str) -> Iterator[tuple[str, Json]]:
    while True:
        query = {"watch": "true", "resourceVersion": version}
        with kube.request("GET", kube.path("pods", None, namespace), params=query, stream=True, timeout=None) as stream:
            for event in map(json.loads, stream.iter_lines(2**16)):
                version = event["object"]["metadata"]["resourceVersion"]
                yield event["type"], event["object"]


def _now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def _beat(simulated: SimulatedNode) -> None:
    """Kubernetes evicts the pods of a node that falls silent."""
    while True:
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": _now()}
        kube.patch("nodes", simulated.namespace, None, {"status": {"conditions": [ready]}}, "status")
        time.sleep(10)


def _start(simulated: SimulatedNode, pod: Json) -> None:
    name, container = pod["metadata"]["name"], pod["spec"]["containers"][0]
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}}
    running = {"name": container["name"], "image": container["image"], "imageID": "", "restartCount": 0, "ready": True}
    status = {
        "phase": "Running",
        "podIP": node.IP,
        "hostIP": node.IP,
        "startTime": _now(),
        "containerStatuses": [running | {"state": {"running": {"startedAt": _now()}}}],
    }
    try:
        target = {"target": {"kind": "Node", "name": simulated.namespace}}
        kube.request("POST", kube.path("pods", name, simulated.namespace) + "/binding", json=binding | target)
        kube.patch("pods", name, simulated.namespace, {"status": status}, "status")
    except kube.ApiError as error:
        if error.status not in (404, 409):  # deleted meanwhile
            raise
        return
    _call_back(simulated.connection, {each["name"]: each.get("value", "") for each in container["env"]})


def _call_back(connection: Json, env: dict[str, str]) -> None:
    """Version 1 of the launchers' protocol: JSON under an AES key, which goes under the gateway's RSA key."""
    key = os.urandom(16)
    info = json.dumps(connection | {"kernel_id": env["KERNEL_ID"]}).encode()
    sealed = {
        "key": PKCS1_v1_5.new(RSA.import_key(base64.b64decode(env["PUBLIC_KEY"]))).encrypt(key),
        "conn_info": AES.new(key, AES.MODE_ECB).encrypt(pad(info, 16)),
    }
    payload = {"version": 1, **{name: base64.b64encode(part).decode() for name, part in sealed.items()}}
    host, port = env["RESPONSE_ADDRESS"].split(":")
    with suppress(ConnectionError), socket.create_connection((host, int(port))) as gateway:
        gateway.sendall(base64.b64encode(json.dumps(payload).encode()))


def _bound(simulated: SimulatedNode, channel: str, kind: int) -> "zmq.Socket[bytes]":
    bound: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    bound.bind(f"tcp://{node.IP}:{simulated.connection[f'{channel}_port']}")
    return bound


def _answer_kernel_info(channel: str, simulated: SimulatedNode) -> None:
    requests, session = _bound(simulated, channel, zmq.ROUTER), Session(key=_KEY.encode(), digest_history_size=0)
    while True:
        sender, request = session.recv(requests, mode=0)
        if request["msg_type"] == "kernel_info_request":
            reply = {"status": "ok", "protocol_version": "5.3", "language_info": {"name": "python"}}
            session.send(requests, "kernel_info_reply", reply, request, sender)
        elif request["msg_type"] == "execute_request":  # the gateway then leaves the ports open
            session.send(requests, "execute_reply", {"status": "ok"}, request, sender)


def _greet_subscribers(simulated: SimulatedNode) -> None:
    """Each gets a topic of its own, since a broadcast would make every start a message for every kernel."""
    iopub, session = _bound(simulated, "iopub", zmq.XPUB), Session(key=_KEY.encode())
    iopub.xpub_manual = True
    while True:
        if iopub.recv().startswith(b"\x01"):
            topic = uuid.uuid4().bytes
            iopub.setsockopt(zmq.SUBSCRIBE, topic)
            session.send(iopub, "status", {"execution_state": "idle"}, ident=topic)


def _accept_signals(simulated: SimulatedNode) -> None:
    with socket.create_server(("", simulated.connection["comm_port"]), backlog=4096) as listener:
        while True:
            with listener.accept()[0] as gateway, suppress(ConnectionError):
                gateway.recv(1024)
