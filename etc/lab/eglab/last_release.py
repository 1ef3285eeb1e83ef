"""Installs the last release from git history, so that tests can roll a gateway over from it and back."""

import subprocess
import sys
import sysconfig
import venv

from . import fetch
from .paths import LAST_RELEASE, REPO

COMMIT = "ff99bf8"
SOURCE = LAST_RELEASE / "source"


def last_release() -> None:
    """It borrows this environment's packages, so pip installs only the release and what that alone needs."""
    borrowed = sysconfig.get_path("purelib")
    fetch.once(LAST_RELEASE, (COMMIT, borrowed, (REPO / "pyproject.toml").read_text()), lambda: _install(borrowed))


def _install(borrowed: str) -> None:
    archive = subprocess.run(["git", "-C", REPO, "archive", COMMIT], stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"The rollout tests need commit {COMMIT}. In a shallow clone, run: git fetch --unshallow")
    SOURCE.mkdir()
    subprocess.run(["tar", "-x", "-C", SOURCE], input=archive.stdout, check=True)

    venv.create(LAST_RELEASE, symlinks=True)
    # Python does not read the .pth files in a folder that a .pth file names, so the editable checkout stays out.
    (next(LAST_RELEASE.glob("lib/python*/site-packages")) / "borrowed.pth").write_text(borrowed)
    python = LAST_RELEASE / "bin/python"
    fetch.pip(python, "install", SOURCE)

    gateway = LAST_RELEASE / "bin/jupyter-enterprisegateway"
    launch = "from enterprise_gateway.enterprisegatewayapp import launch_instance\n\nlaunch_instance()\n"
    gateway.write_text(f"#!{python}\n{launch}")
    gateway.chmod(0o755)
