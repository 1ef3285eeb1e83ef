"""Runs eg-proxies in this process, apart from the machine's own Jupyter and gateway settings."""

import json
import os
import tempfile

from eglab.paths import REPO
from typer.testing import CliRunner

from eg_proxies.cli.main import app

PACKAGED = REPO / "kernelspecs"


def cli(*arguments, typed=None, **env):
    cleared = dict.fromkeys(name for name in os.environ if name.startswith(("EG_", "JUPYTER", "KUBERNETES_")))
    given = {name: str(value) for name, value in env.items()}
    with tempfile.TemporaryDirectory() as config:  # where `install` and `adopt` may write
        env = cleared | {"JUPYTER_CONFIG_DIR": config} | given
        return CliRunner().invoke(app, list(map(str, arguments)), typed, env=env, catch_exceptions=False)


def kernel_json(folder):
    return json.loads((folder / "kernel.json").read_text())


def config_of(folder):
    return kernel_json(folder)["metadata"]["process_proxy"]["config"]


def kernelspec(folder, class_name=None, config=None, **top):
    """python_managed with changes. In `config`, None removes a key."""
    document = kernel_json(PACKAGED / "python_managed")
    proxy = document["metadata"]["process_proxy"]
    proxy["class_name"] = class_name or proxy["class_name"]
    proxy["config"] = {key: value for key, value in (proxy["config"] | (config or {})).items() if value is not None}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "kernel.json").write_text(json.dumps(document | top, indent=2))
    return folder
