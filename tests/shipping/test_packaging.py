"""The pip commands of docs/install.md, and the oldest versions that we support."""

import json
import os
import shutil
import subprocess

import pytest
from eglab import manual
from eglab.kernelspecs import MANAGED, PYTHON_IMAGE
from eglab.paths import PYTHON_310, REPO
from eglab.release import PAGE
from eglab.shipping import OLDEST, OLDEST_CLIENT, WHEELS

OFFLINE = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(WHEELS), "PIP_NO_CACHE_DIR": "1", "PYTHONPATH": ""}


def run(*command, **options):
    done = subprocess.run(command, env=os.environ | OFFLINE, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-10_000:] + done.stderr
    return done.stdout.strip()


def git_url(folder):
    """Of the working tree as a commit would hold it, so a file that .gitignore hides is missed."""
    run("git", "init", folder)
    git = ["git", f"--git-dir={folder}/.git", f"--work-tree={REPO}", "-c", "user.name=lab", "-c", "user.email=lab@test"]
    run(*git, "add", "--all")
    run(*git, "commit", "--no-gpg-sign", "--message", "Snapshot")
    return f"git+{folder.as_uri()}"


def test_a_fresh_environment_restarts_a_kernel(tmp_path, make_gateway, check_restart):
    """From a git URL, for which pip builds and installs the wheel."""
    venv = tmp_path / "venv"
    run(PYTHON_310 / "bin/python", "-m", "venv", venv)
    shell = OFFLINE | {"PATH": f"{venv}/bin:/usr/bin:/bin", "PIP_COMPILE": "0"}
    source = git_url(tmp_path / "source")
    manual.follow(PAGE, "Install with pip", tmp_path, PACKAGE=source, KERNEL_IMAGE=PYTHON_IMAGE, **shell)

    installed = venv / "lib/python3.10/site-packages"
    assert (installed / "eg_proxies/py.typed").exists()
    assert list(installed.glob("eg_proxies-*.dist-info/licenses/LICENSE"))
    run(venv / "bin/eg-proxies", "install", "--all", "--prefix", tmp_path, cwd=tmp_path)
    written = {folder.name for folder in (tmp_path / "share/jupyter/kernels").iterdir()}
    assert written == {folder.name for folder in (REPO / "kernelspecs").iterdir()}

    gateway = make_gateway(venv=venv)
    shutil.rmtree(gateway.kernels_dir / "python_managed")  # the lab's would hide the installed one
    check_restart(gateway)

    adopted = gateway.kernels_dir / "stock_python"
    manual.follow(PAGE, "Switch a kernelspec that you have", tmp_path, KERNELSPEC=str(adopted), **shell)
    assert json.loads((adopted / "kernel.json").read_text())["metadata"]["process_proxy"]["class_name"] == MANAGED


def test_the_oldest_environment_is_what_the_package_declares():
    versions = "import sys, kubernetes; print(*sys.version_info[:2], kubernetes.__version__)"
    assert run(OLDEST / "bin/python", "-c", versions) == f"3 10 {OLDEST_CLIENT}"
    declared = (REPO / "pyproject.toml").read_text()
    assert 'requires-python = ">=3.10"' in declared
    assert f'"kubernetes>={OLDEST_CLIENT},!=36.0.0"' in declared


@pytest.mark.off_cluster
def test_unit_tests_pass_on_the_oldest_versions():
    """Without the long ones that test what runs in a pod, where the gateway's versions make no difference."""
    in_pods = [
        f"--ignore=tests/unit/saves/test_{name}.py" for name in ("differential", "graphs", "memory", "r", "work")
    ]
    assert " passed" in run(OLDEST / "bin/pytest", "-q", "-p", "no:cacheprovider", "tests/unit", *in_pods, cwd=REPO)


def test_a_restart_on_the_oldest_versions(make_gateway, check_restart):
    gateway = make_gateway(venv=OLDEST)
    assert gateway.delete(check_restart(gateway)).status == 204
