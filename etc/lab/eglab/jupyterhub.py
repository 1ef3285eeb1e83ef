"""A real JupyterHub on loopback, whose users' servers send their kernels to a gateway."""

import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import requests

from .gateway import Gateway, Reply
from .kernelspecs import Env
from .notebook import Notebook
from .paths import JUPYTERHUB, STATE
from .ports import free_port
from .waiting import until

_CONFIG = """
c.JupyterHub.bind_url = "http://127.0.0.1:{port}"
c.JupyterHub.hub_bind_url = "http://127.0.0.1:{hub_port}"
c.ConfigurableHTTPProxy.api_url = "http://127.0.0.1:{proxy_port}"
c.JupyterHub.authenticator_class = "null"
c.JupyterHub.spawner_class = "simple"
c.SimpleLocalProcessSpawner.home_dir_template = "{folder}/{{username}}"
c.Spawner.args = ["--allow-root"]
c.Spawner.http_timeout = c.Spawner.start_timeout = 120
c.Spawner.environment = {{"JUPYTERHUB_SINGLEUSER_APP": "jupyter_server"}}
c.JupyterHub.services = [{{"name": "test", "api_token": "{token}"}}]
c.JupyterHub.load_roles = [{{"name": "admin", "services": ["test"]}}]
"""


class Client:
    def __init__(self, url: str, token: str) -> None:
        self.url = url
        self.headers = {"Authorization": f"token {token}"}

    def request(self, method: str, path: str, json: Any = None) -> Reply:
        with requests.Session() as session:
            session.trust_env = False
            response = session.request(method, self.url + path, json=json, headers=self.headers, timeout=180)
        is_json = response.content and "json" in response.headers.get("Content-Type", "")
        return Reply(response.status_code, response.json() if is_json else None, response.text)


class UserServer(Client):
    def open_notebook(self, spec: str) -> Notebook:
        """As JupyterLab does: a session, and then its kernel's websocket."""
        session = {"path": f"{secrets.token_hex(4)}.ipynb", "type": "notebook", "kernel": {"name": spec}}
        reply = self.request("POST", "/api/sessions", session)
        assert reply.status == 201, reply.text
        url = f"{self.url.replace('http', 'ws', 1)}/api/kernels/{reply.json['kernel']['id']}/channels"
        return Notebook(url, headers=self.headers)


class Hub(Client):
    def log_in(self, user: str) -> UserServer:
        """Make the user, and start their server."""
        path = f"/hub/api/users/{user}"
        assert self.request("POST", path).status == 201
        assert self.request("POST", f"{path}/server").status in (201, 202)
        until(lambda: self.request("GET", path).json["server"], 120, f"the server of {user}", every=0.3)
        server = self.request("GET", path).json["server"]
        return UserServer(self.url + server.rstrip("/"), self.request("POST", f"{path}/tokens").json["token"])

    def environment_of(self, user: str) -> Env:
        pid = self.request("GET", f"/hub/api/users/{user}").json["servers"][""]["state"]["pid"]
        return dict(line.split("=", 1) for line in Path(f"/proc/{pid}/environ").read_text().split("\0") if line)

    def answers(self) -> bool:
        with suppress(requests.ConnectionError):
            return self.request("GET", "/hub/api/").status == 200
        return False


@contextmanager
def jupyterhub(gateway: Gateway, config: str, env: Env) -> Iterator[Hub]:
    """`config` is added to its jupyterhub_config.py, and `env` to its environment."""
    ports, token = {name: free_port() for name in ("port", "hub_port", "proxy_port")}, secrets.token_hex(16)
    with tempfile.TemporaryDirectory(prefix="jupyterhub-", dir=STATE) as folder:
        Path(folder, "jupyterhub_config.py").write_text(_CONFIG.format(folder=folder, token=token, **ports) + config)
        env = {"PATH": f"{JUPYTERHUB}/bin:/usr/bin:/bin", "HOME": folder, "GATEWAY_URL": gateway.url, **env}
        with Path(folder, "log").open("w+") as log:
            process = subprocess.Popen(
                [JUPYTERHUB / "bin/jupyterhub"], cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            try:
                hub = Hub(f"http://127.0.0.1:{ports['port']}", token)
                until(lambda: process.poll() is not None or hub.answers(), 120, "JupyterHub to answer", every=0.3)
                assert process.poll() is None, "JupyterHub did not start"
                yield hub
            finally:
                process.terminate()  # it stops its proxy and its users' servers
                process.wait()
                print(Path(log.name).read_text(errors="replace")[-10_000:])  # pytest shows it if the test failed
