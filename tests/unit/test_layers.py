"""What the package needs from outside."""

import ast
import subprocess
import sys
from importlib import metadata

from eglab.paths import REPO
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def test_the_core_loads_without_enterprise_gateway():
    blocked = "import sys; sys.modules.update(enterprise_gateway=None, jupyter_server=None)"
    subprocess.run([sys.executable, "-c", f"{blocked}; import eg_proxies.runtime.listing"], cwd=REPO, check=True)


def test_every_package_that_is_imported_is_declared():
    imported = set()
    for file in (REPO / "eg_proxies").rglob("*.py"):
        if "in_kernel" in file.parts:  # which runs on the kernel's packages
            continue
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            imported.update(
                name.split(".")[0] for name in ([node.module] if isinstance(node, ast.ImportFrom) else names)
            )
    lines = (REPO / "pyproject.toml").read_text().split("dependencies = [")[1].split("]")[0].split()
    declared = {canonicalize_name(Requirement(line.strip('",')).name) for line in lines}
    providers = {"jwt": "pyjwt", "yaml": "pyyaml", "zmq": "pyzmq", "enterprise_gateway": "jupyter-enterprise-gateway"}
    needed = {canonicalize_name(providers.get(name, name)) for name in imported - sys.stdlib_module_names}
    assert needed - {"eg-proxies", "obstore"} == declared
    assert all(map(metadata.version, declared))
