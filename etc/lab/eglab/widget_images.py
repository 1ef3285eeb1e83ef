"""Python kernel images with ipywidgets and debugpy, one for each major version of ipykernel.

Enterprise Gateway's images pin ipykernel 6. A site's own image gets 7, which can take widget messages in a subshell.
"""

from pathlib import Path

from .images import Config
from .kernel_images import TINI, add_conda, add_launcher


def ipykernel_6(root: Path) -> Config:
    return _fill(root, "ipykernel==6.*")


def ipykernel_7(root: Path) -> Config:
    """Not the newest: 7.4 picks the subshell for a widget's message itself, which hides an id from an earlier pod."""
    return _fill(root, "ipykernel==7.1.*")


def _fill(root: Path, ipykernel: str) -> Config:
    add_conda(root, ["python=3.11", "pip"], [ipykernel, "ipywidgets==8.*", "debugpy", "pycryptodomex"])
    return add_launcher(root, "python") | {"Entrypoint": TINI}
