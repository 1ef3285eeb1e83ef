"""The R kernel image: Debian's R and IRkernel under Enterprise Gateway's R launcher."""

import shutil
from pathlib import Path

from .images import Config
from .kernel_images import TINI, add_conda, add_launcher

_FOR_LAUNCHER = ("irkernel", "argparse", "base64enc", "digest", "jsonlite", "stringr")
DEBIAN_PACKAGES = [f"r-cran-{name}" for name in (*_FOR_LAUNCHER, "data.table")]


def fill(root: Path) -> Config:
    # The launcher's listener imports `imp`, which Python 3.12 removed.
    add_conda(root, ["python=3.11", "pip"], ["jupyter_client", "pycryptodomex"])
    for folder in ("usr/lib/R", "usr/share/R", "etc/R", "usr/lib/locale/C.utf8"):
        shutil.copytree(Path("/", folder), root / folder, symlinks=True)
    shutil.copy("/usr/bin/Rscript", root / "usr/local/bin")
    config = add_launcher(root, "R")
    for program in ("sed", "which"):  # R has their Debian paths built in
        (root / "usr/bin" / program).symlink_to("/bin/busybox")
    return config | {"Entrypoint": TINI, "Env": [*config["Env"], "LANG=C.UTF-8", "TZ=UTC"]}
