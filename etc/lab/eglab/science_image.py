"""A Python kernel image with the libraries whose objects people most often keep in their variables."""

import shutil
from pathlib import Path

from .images import Config
from .kernel_images import PYTHON_KERNEL, TINI, add_conda, add_launcher

LIBRARIES = ["numpy", "pandas", "polars", "pyarrow", "torch==2.13.0", "scikit-learn", "matplotlib"]
NEVER_RUN = ["torch/include", "torch/test", "pyarrow/include", "pyarrow/tests", "pandas/tests"]


def fill(root: Path) -> Config:
    add_conda(root, ["python=3.11", "pip"], [*PYTHON_KERNEL, *LIBRARIES])
    for folder in NEVER_RUN:
        shutil.rmtree(root / "opt/conda/lib/python3.11/site-packages" / folder, ignore_errors=True)
    return add_launcher(root, "python") | {"Entrypoint": TINI}
