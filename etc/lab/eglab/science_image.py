"""A Python kernel image with the libraries whose objects people most often keep in their variables."""

from pathlib import Path

from .images import Config
from .kernel_images import PYTHON_KERNEL, TINI, add_conda, add_launcher


def fill(root: Path) -> Config:
    add_conda(root, ["python=3.11", "pip"], [*PYTHON_KERNEL, "numpy", "pandas", "scikit-learn", "matplotlib"])
    return add_launcher(root, "python") | {"Entrypoint": TINI}
