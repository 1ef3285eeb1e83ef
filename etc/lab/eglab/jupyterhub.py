"""A real JupyterHub on loopback, whose users' servers send their kernels to a gateway."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser

from .gateway import Gateway
from .jupyterlab import SETTINGS, Tab, chromium, new_window, notebook_of
from .kernelspecs import Env
from .paths import JUPYTERHUB, STATE
from .ports import free_port, listening
from .waiting import until

_CONFIG = """
c.JupyterHub.bind_url = "http://127.0.0.1:{port}"
c.JupyterHub.hub_bind_url = "http://127.0.0.1:{hub_port}"
c.ConfigurableHTTPProxy.api_url = "http://127.0.0.1:{proxy_port}"
c.JupyterHub.authenticator_class = "dummy"
c.JupyterHub.spawner_class = "simple"
c.SimpleLocalProcessSpawner.home_dir_template = "{folder}/{{username}}"
c.Spawner.args = ["--allow-root", "--LabApp.expose_app_in_browser=True", "--LabApp.app_settings_dir={folder}"]
c.Spawner.args += ["--LabApp.extension_manager=readonly", "--LanguageServerManager.autodetect=False"]
c.Spawner.http_timeout = c.Spawner.start_timeout = 120
"""


class Hub:
    def __init__(self, url: str, folder: Path, browser: Browser) -> None:
        self.url = url
        self._folder = folder
        self._browser = browser

    def log_in(self, user: str, spec: str = "python_managed") -> Tab:
        """Log in through the form, in a window with its own cookies, and open a notebook. Its name is everyone's."""
        (self._folder / user).mkdir()
        (self._folder / user / "work.ipynb").write_text(json.dumps(notebook_of(spec, "")))
        page = new_window(self._browser)
        page.goto(f"{self.url}/hub/user-redirect/lab/tree/work.ipynb")
        page.locator("#username_input").fill(user)
        page.locator("#password_input").fill("any")
        page.locator("#login_submit").click(timeout=120_000)
        page.wait_for_url(f"{self.url}/user/{user}/lab/**", timeout=120_000)
        tab = Tab(page)
        tab.wait_for_status("Idle")
        return tab


@contextmanager
def jupyterhub(gateway: Gateway, config: str, env: Env) -> Iterator[Hub]:
    """`config` is added to its jupyterhub_config.py, and `env` to its environment."""
    ports = {name: free_port() for name in ("port", "hub_port", "proxy_port")}
    with tempfile.TemporaryDirectory(prefix="jupyterhub-", dir=STATE) as name, chromium() as browser:
        folder = Path(name)
        (folder / "jupyterhub_config.py").write_text(_CONFIG.format(folder=folder, **ports) + config)
        (folder / "overrides.json").write_text(json.dumps(SETTINGS))
        (folder / "page_config.json").write_text(json.dumps({"buildCheck": False}))
        env = {"PATH": f"{JUPYTERHUB}/bin:/usr/bin:/bin", "HOME": name, "GATEWAY_URL": gateway.url, **env}
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                [JUPYTERHUB / "bin/jupyterhub"], cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

        def is_up() -> bool:
            assert process.poll() is None, "JupyterHub did not start"
            return listening(ports["port"]) and "JupyterHub is now running" in (folder / "log").read_text()

        try:
            until(is_up, 120, "JupyterHub to start", every=0.3)
            yield Hub(f"http://127.0.0.1:{ports['port']}", folder, browser)
        finally:
            process.terminate()  # it stops its proxy and its users' servers
            process.wait()
            print((folder / "log").read_text(errors="replace")[-10_000:])  # pytest shows it if the test failed
