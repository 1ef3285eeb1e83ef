"""Situations that several tests set up, and what they look at afterwards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import kube, node
from .gateway import Gateway
from .kube import Json
from .ledger import Ledger
from .notebook import Notebook
from .waiting import until

EAT_MEMORY = "hoard = []\nwhile True: hoard.append(b'x' * 2**24)"
# With the pod's own token, as a dry run. It prints the API server's status.
CREATE_A_POD = """import json, os, pathlib, ssl, urllib.request
account = pathlib.Path('/var/run/secrets/kubernetes.io/serviceaccount')
token, namespace = ((account / name).read_text() for name in ('token', 'namespace'))
pod = {'metadata': {'name': 'mine'}, 'spec': {'containers': [{'name': 'mine', 'image': 'lab.test/pause:1'}]}}
url = f"https://{os.environ['KUBERNETES_SERVICE_HOST']}/api/v1/namespaces/{namespace}/pods?dryRun=All"
headers = {'Authorization': f'Bearer {token}', 'Content-Type': 'application/json'}
request = urllib.request.Request(url, json.dumps(pod).encode(), headers)
print(urllib.request.urlopen(request, context=ssl.create_default_context(cafile=account / 'ca.crt')).status)"""


def name_of(item: Json) -> str:
    return str(item["metadata"]["name"])


def place_of(pod: Json) -> tuple[str, str]:
    return pod["metadata"]["name"], pod["metadata"]["namespace"]


def row(gateway: Gateway, kernel_id: str) -> Json:
    """The kernel's line in `eg-proxies kernels`, or nothing."""
    return next((each for each in gateway.get("/api/eg-proxies/kernels").json if each["id"] == kernel_id), {})


def await_state(gateway: Gateway, kernel_id: str, state: str) -> None:
    until(lambda: row(gateway, kernel_id).get("state") == state, what=f"the kernel to be {state}", every=0.1)


def sleep(gateway: Gateway, kernel_id: str, notebook: Notebook, *, force: bool = False) -> str:
    """Put the kernel to sleep, and return what its user reads. A sleep that loses variables needs `force`."""
    cell = notebook.run("%kernel sleep force" if force else "%kernel sleep", 180)
    assert not cell.errors, cell.errors
    await_state(gateway, kernel_id, "suspended")
    return cell.text


def saves(gateway: Gateway) -> list[Path]:
    """Those in the default folder of a gateway with no persistence."""
    return list((gateway.home / ".local/share/jupyter/eg-proxies/saves").glob("*/*"))


def history(gateway: Gateway, kernel_id: str) -> list[tuple[str, str]]:
    records = gateway.get("/api/eg-proxies/history").json
    return [(each["event"], each["cause"]) for each in records if each["kernel"] == kernel_id]


def await_nothing_left(kernel_id: str) -> None:
    """A namespace that is terminating is as good as gone, and Kubernetes takes 5 s or more to finish it."""

    def left() -> list[Json]:
        spaces = kube.items("namespaces", labels=f"kernel_id={kernel_id}")
        return kube.pods(kernel_id) + [each for each in spaces if "deletionTimestamp" not in each["metadata"]]

    until(lambda: not left(), what=f"the pods and namespace of {kernel_id} to go", every=0.1)


def quota(namespace: str, **hard: str) -> None:
    kube.apply(
        {
            "apiVersion": "v1",
            "kind": "ResourceQuota",
            "metadata": {"name": "room", "namespace": namespace},
            "spec": {"hard": hard},
        }
    )
    until(lambda: (kube.get("resourcequotas", "room", namespace) or {}).get("status", {}).get("hard") == hard)


@contextmanager
def never_two_pods(kernel_id: str) -> Iterator[Callable[[], int]]:
    """Fails if a pod is made while an earlier one lives. Yields a count of the kernel's pods so far."""
    with Ledger() as ledger:

        def catch_up() -> None:
            latest = set(map(name_of, kube.pods(kernel_id)))
            until(lambda: latest <= set(map(name_of, ledger.pods(kernel_id))), what="the ledger to catch up")

        catch_up()
        yield lambda: len(ledger.pods(kernel_id))
        catch_up()
        assert not ledger.overlaps(kernel_id), ledger.overlaps(kernel_id)


def has_keeper(pod: Json) -> bool:
    """Whether the process that closes a kernel's ports runs in the pod, and the launcher's own listener does not."""
    commands = []
    for pid in node.live_pids(pod):
        with suppress(OSError):
            commands.append(Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"))
    launchers = sum(b"python" in each[0] and each[1].endswith(b"launch_ipykernel.py") for each in commands if each[0])
    return launchers == 1 and any(b"eg-proxies-keeper" in each for each in commands)


def sockets_to(pid: int, ip: str) -> int:
    """How many TCP sockets of a process point at that address."""
    remote = bytes(map(int, reversed(ip.split(".")))).hex().upper()
    owned = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        owned.add(descriptor.resolve().name)
    table = [line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]]
    return sum(fields[2].startswith(remote) and f"socket:[{fields[9]}]" in owned for fields in table)
