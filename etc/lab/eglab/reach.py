"""What a kernel's own code can reach, tried on the test's own pods and namespaces."""

import ast
from pathlib import Path

from . import node
from .kube import Json
from .notebook import Notebook

_TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount"
# Pods are only tried as dry runs.
_ASK_THE_API = f"""import json, os, pathlib, ssl, urllib.error, urllib.request
account = pathlib.Path({_TOKEN!r})
token, own = ((account / name).read_text() for name in ('token', 'namespace'))
def ask(method, path, body=None):
    url = f"https://{{os.environ['KUBERNETES_SERVICE_HOST']}}/api/v1/namespaces/{{path}}"
    headers = {{'Authorization': f'Bearer {{token}}', 'Content-Type': 'application/json'}}
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers, method=method)
    try:
        return urllib.request.urlopen(request, context=ssl.create_default_context(cafile=account / 'ca.crt')).status
    except urllib.error.HTTPError as error:
        return error.code
def create(container={{}}, **spec):
    containers = [{{'name': 'mine', 'image': 'lab.test/pause:1', **container}}]
    pod = {{'metadata': {{'name': 'mine'}}, 'spec': {{'containers': containers, **spec}}}}
    return ask('POST', f'{{own}}/pods?dryRun=All', pod)
print({{
    'a plain pod': create(),
    'a privileged pod': create({{'securityContext': {{'privileged': True}}}}),
    'a host path': create(volumes=[{{'name': 'node', 'hostPath': {{'path': '/lab-test'}}}}]),
    'the other namespace': ask('GET', f'{{other}}/pods'),
    'dropping the label': ask('PUT', f'{{own}}?dryRun=All', {{'metadata': {{'name': own}}}}),
}})"""
# What `tries_its_token` gives for a token that can do Spark's work and no more.
CONFINED = {
    "a plain pod": 201,
    "a privileged pod": 403,
    "a host path": 403,
    "the other namespace": 403,
    "dropping the label": 403,
}
_CONNECT = """import socket
from concurrent.futures import ThreadPoolExecutor
def connects(port):
    with socket.socket() as probe:
        probe.settimeout(2)
        return probe.connect_ex(({address!r}, port)) == 0
print([port for port, is_open in zip({ports}, ThreadPoolExecutor(16).map(connects, {ports})) if is_open])"""


def has_token(notebook: Notebook) -> bool:
    return bool(ast.literal_eval(notebook.run(f"import os; os.path.exists('{_TOKEN}/token')").text))


def tries_its_token(notebook: Notebook, other_namespace: str) -> dict[str, int]:
    """The API server's status for each thing that the kernel asks with its pod's token."""
    return dict(ast.literal_eval(notebook.run(f"other = {other_namespace!r}\n{_ASK_THE_API}").text))


def open_ports(notebook: Notebook, pod: Json, ports: list[int]) -> list[int]:
    """Those of the pod's ports to which the notebook's kernel can connect."""
    return list(ast.literal_eval(notebook.run(_CONNECT.format(address=pod["status"]["podIP"], ports=ports)).text))


def listening_ports(pod: Json) -> list[int]:
    """The TCP ports that the pod offers on every IPv4 address, read on its node."""
    rows = [line.split() for line in Path(f"/proc/{min(node.live_pids(pod))}/net/tcp").read_text().splitlines()[1:]]
    return sorted(int(row[1][9:], 16) for row in rows if row[3] == "0A" and row[1].startswith("00000000:"))
