"""Installs the releases from git history, so that tests can upgrade a gateway from each."""

import subprocess
import sys
import sysconfig
import venv
from functools import partial
from pathlib import Path

from . import fetch
from .paths import LAST_RELEASE, REPO, TOOLS

FIRST_RELEASE = TOOLS / "first-release"
COMMITS = {FIRST_RELEASE: "ff99bf8", LAST_RELEASE: "5ae5a23"}  # by the environment, for `Gateway(venv=...)`
SOURCE = LAST_RELEASE / "source"


def last_release() -> None:
    """Install each. It borrows this environment's packages, so pip adds only the release and what that alone needs."""
    borrowed = sysconfig.get_path("purelib")
    for folder, commit in COMMITS.items():
        recipe = commit, borrowed, (REPO / "pyproject.toml").read_text()
        fetch.once(folder, recipe, partial(_install, folder, commit, borrowed))


def _install(folder: Path, commit: str, borrowed: str) -> None:
    archive = subprocess.run(["git", "-C", REPO, "archive", commit], stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"The rollout tests need commit {commit}. In a shallow clone, run: git fetch --unshallow")
    source = folder / SOURCE.name
    source.mkdir()
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)

    venv.create(folder, symlinks=True)
    # Python does not read the .pth files in a folder that a .pth file names, so the editable checkout stays out.
    (next(folder.glob("lib/python*/site-packages")) / "borrowed.pth").write_text(borrowed)
    python = folder / "bin/python"
    fetch.pip(python, "install", source)

    gateway = folder / "bin/jupyter-enterprisegateway"
    launch = "from enterprise_gateway.enterprisegatewayapp import launch_instance\n\nlaunch_instance()\n"
    gateway.write_text(f"#!{python}\n{launch}")
    gateway.chmod(0o755)
