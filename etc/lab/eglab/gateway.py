"""A real Enterprise Gateway process on the node, with the stock chart's rights and environment."""

import copy
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import requests
from prometheus_client.parser import text_string_to_metric_families

from . import kernelspecs, kube, last_release, node
from .accounts import Account
from .kernelspecs import Env
from .kube import Json
from .notebook import Notebook
from .paths import LAST_RELEASE, REPO, STATE
from .ports import free_port, listening
from .waiting import until

MANAGER = "--EnterpriseGatewayApp.kernel_manager_class=eg_proxies.ManagedMappingKernelManager"

# Most tests list kernels, and choose a namespace or an image. A gateway that is given NOTHING_SET allows neither.
OPEN = {"EG_PROXIES_TRUST_CLIENTS": "true", "EG_PROXIES_CLIENT_MAY_CHOOSE": "all"}
NOTHING_SET = dict.fromkeys(OPEN, "")

# The client library reads its token from a fixed path, so each gateway gets a mount of its own there.
_WITH_ACCOUNT = 'mount --bind "$0" /run/secrets/kubernetes.io/serviceaccount && exec "$@"'


class Reply(NamedTuple):
    status: int
    json: Any  # None if the body is not JSON
    text: str


class Gateway:
    """Serves `stock_python` and `python_managed`, and whatever kernelspecs are written later.

    `only_in` confines its rights, and its kernels, to one namespace. `api_port` sends its API calls to a
    TLS proxy on loopback. `env` and `options` may be changed between a stop and a start. With
    `venv=LAST_RELEASE` it runs the last release, and writes its kernelspecs from those that the release packaged.
    """

    def __init__(
        self,
        env: Env | None = None,
        options: Sequence[str] = (),
        *,
        only_in: str | None = None,
        api_port: int | None = None,
        venv: Path = Path(sys.prefix),
    ) -> None:
        self.home = Path(tempfile.mkdtemp(prefix="gateway-", dir=STATE))
        self.kernels_dir = self.home / "share/jupyter/kernels"
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.account = Account(self.home / "account", only_in)
        self.command = [str(venv / "bin/jupyter-enterprisegateway")]
        self.options = list(options)
        self.env = {
            "PATH": f"{venv}/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin",
            "HOME": str(self.home),
            "JUPYTER_PATH": str(self.kernels_dir.parent),
            "KUBERNETES_SERVICE_HOST": "127.0.0.1" if api_port else kube.API_HOST,
            "KUBERNETES_SERVICE_PORT": str(api_port or 443),
            "EG_NAMESPACE": self.account.namespace,
            "EG_SHARED_NAMESPACE": str(bool(only_in)),
            "EG_KERNEL_CLUSTER_ROLE": kube.KERNEL_ROLE,
            "EG_INHERITED_ENVS": "PATH",
            "EG_KERNEL_LAUNCH_TIMEOUT": "60",
            "EG_LIST_KERNELS": "True",
            "EG_RESPONSE_IP": node.IP,
            "EG_RESPONSE_PORT": str(free_port()),
            **OPEN,
            **(env or {}),
        }
        if venv == LAST_RELEASE:  # which ignores a SIGTERM that interrupts a write to a buffered log
            self.env["PYTHONUNBUFFERED"] = "1"
        self._checkout = last_release.SOURCE if venv == LAST_RELEASE else REPO
        self._process: subprocess.Popen[bytes] | None = None
        self._notebooks: list[Notebook] = []
        (self.home / "log").touch()
        self.stock_spec("stock_python")
        self.spec("python_managed")

    def spec(self, name: str, base: str = "python_managed", env: Env | None = None, **config: Any) -> str:
        """Write a kernelspec from a packaged one, and return its name."""
        kernelspecs.packaged(self.kernels_dir / name, base, config, env or {}, self._checkout)
        return name

    def stock_spec(
        self,
        name: str,
        class_name: str = kernelspecs.STOCK,
        base: str = "python_kubernetes",
        env: Env | None = None,
        **config: Any,
    ) -> str:
        """Write a kernelspec from one of Enterprise Gateway's, and return its name."""
        kernelspecs.upstream(self.kernels_dir / name, base, class_name, config, env or {})
        return name

    def spark_spec(self, name: str, class_name: str = kernelspecs.STOCK, env: Env | None = None, **config: Any) -> str:
        kernelspecs.spark(self.kernels_dir / name, class_name, config, env or {})
        return name

    def start(self) -> "Gateway":
        assert not self.running, "The gateway is already running"
        address = ["--ip=127.0.0.1", f"--port={self.port}", "--port_retries=0"]
        with (self.home / "log").open("a") as log:
            self._process = subprocess.Popen(
                [*self._isolated, *self.command, *address, *self.options],
                env=self.env,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C must reach the caller alone, which then cleans up in order
            )
        until(lambda: listening(self.port) or not self.running, what="the gateway to listen")
        if not self.running:
            raise RuntimeError(f"The gateway did not start:\n{self.log}")
        self.get("/api")  # it listens before it handles signals
        return self

    def run_beside(self, *command: str | Path) -> "subprocess.CompletedProcess[str]":
        """Run another program with this gateway's account, variables and kernelspecs."""
        return subprocess.run([*self._isolated, *command], env=self.env, cwd=self.home, capture_output=True, text=True)

    def cli(self, *arguments: str | Path) -> "subprocess.CompletedProcess[str]":
        """Run `eg-proxies` as in this gateway's pod."""
        return self.run_beside(Path(self.command[0]).with_name("eg-proxies"), *arguments)

    @property
    def _isolated(self) -> list[str]:
        return ["unshare", "--mount", "sh", "-c", _WITH_ACCOUNT, str(self.account.folder)]

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def pid(self) -> int:
        assert self._process
        return self._process.pid

    @property
    def log(self) -> str:
        """The output of every run so far."""
        return (self.home / "log").read_text(errors="replace")

    def stop(self, timeout: float = 60) -> int:
        """Send SIGTERM, and return the exit code."""
        assert self._process
        self._process.terminate()
        return self.wait(timeout)

    def wait(self, timeout: float = 60) -> int:
        """Wait for the gateway to exit, and return the exit code."""
        assert self._process
        return self._process.wait(timeout)

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def close(self) -> None:
        """End the gateway, and remove whatever its kernels left."""
        self.kill()
        self._close_notebooks()
        kernel_ids = set(re.findall(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", self.log))
        for kind in ("pods", "namespaces"):
            for metadata in (each["metadata"] for each in kube.items(kind, labels="kernel_id")):
                if metadata["labels"]["kernel_id"] in kernel_ids and "deletionTimestamp" not in metadata:
                    kube.delete(kind, metadata["name"], metadata.get("namespace"), grace=1)
        self.account.remove()
        shutil.rmtree(self.home)

    def __enter__(self) -> "Gateway":
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    def holding(self, token: str) -> "Gateway":
        """The same gateway, as a client that sends this token sees it."""
        client = copy.copy(self)
        client.env = self.env | {"EG_AUTH_TOKEN": token}
        return client

    @property
    def _headers(self) -> dict[str, str]:
        token = self.env.get("EG_AUTH_TOKEN")
        return {"Authorization": f"token {token}"} if token else {}

    def request(self, method: str, path: str, json: object = None, **options: Any) -> Reply:
        """It carries EG_AUTH_TOKEN, unless `headers` are given."""
        with requests.Session() as session:
            session.trust_env = False
            options = {"timeout": 180, "headers": self._headers, **options}
            response = session.request(method, self.url + path, json=json, **options)
        try:
            return Reply(response.status_code, response.json(), response.text)
        except requests.JSONDecodeError:
            return Reply(response.status_code, None, response.text)

    def get(self, path: str, **options: Any) -> Reply:
        return self.request("GET", path, **options)

    def launch(self, spec: str = "python_managed", **env: str) -> Reply:
        return self.request("POST", "/api/kernels", {"name": spec, "env": {"KERNEL_USERNAME": "ada", **env}})

    def start_kernel(self, spec: str = "python_managed", **env: str) -> str:
        """A launch that must succeed. Returns the kernel's id."""
        reply = self.launch(spec, **env)
        assert reply.status == 201, f"The start failed with {reply.status}: {reply.text}"
        return str(reply.json["id"])

    def model(self, kernel_id: str) -> Json | None:
        reply = self.get(f"/api/kernels/{kernel_id}")
        assert reply.status in (200, 404), reply.text
        return reply.json if reply.status == 200 else None

    def restart(self, kernel_id: str) -> Reply:
        return self.request("POST", f"/api/kernels/{kernel_id}/restart")

    def interrupt(self, kernel_id: str) -> Reply:
        return self.request("POST", f"/api/kernels/{kernel_id}/interrupt")

    def delete(self, kernel_id: str) -> Reply:
        return self.request("DELETE", f"/api/kernels/{kernel_id}")

    def delete_kernels(self) -> None:
        self._close_notebooks()
        listing = self.get("/api/kernels")
        if listing.status == 200:
            with ThreadPoolExecutor(32) as pool:
                list(pool.map(self.delete, [kernel["id"] for kernel in listing.json]))

    def channels_url(self, kernel_id: str) -> str:
        return f"{self.url.replace('http', 'ws', 1)}/api/kernels/{kernel_id}/channels"

    def notebook(self, kernel_id: str, session_id: str | None = None, *, v1: bool = False) -> Notebook:
        """With `v1`, it speaks the binary subprotocol `v1.kernel.websocket.jupyter.org` in place of JSON."""
        notebook = Notebook(self.channels_url(kernel_id), session_id, self._headers, v1=v1)
        self._notebooks.append(notebook)
        return notebook

    def _close_notebooks(self) -> None:
        while self._notebooks:
            self._notebooks.pop().close()

    def metrics(self) -> dict[str, float]:
        """Samples by name, as in `eg_proxies_kernels{state="running"}`, with labels in alphabetical order."""
        reply = self.get("/metrics")
        assert reply.status == 200, reply.text
        found = {}
        for family in text_string_to_metric_families(reply.text):
            for sample in family.samples:
                labels = ",".join(f'{key}="{value}"' for key, value in sorted(sample.labels.items()))
                found[f"{sample.name}{{{labels}}}" if labels else sample.name] = sample.value
        return found

    def audit(self) -> node.Audit:
        return node.Audit(self.account.user)
