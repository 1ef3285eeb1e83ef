"""Gives a kernel that has waited in the warm pool the id and the variables of the start that claims it."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from ipykernel.kernelapp import IPKernelApp
from IPython import get_ipython

OFF_THE_DISK = Path("/dev/shm")  # a new name in /tmp would be a change, which every restart would have to store


def main(variables: dict[str, str]) -> None:
    waited_as, kernel_id = os.environ["KERNEL_ID"], variables["KERNEL_ID"]
    os.environb.update({name.encode(): value.encode() for name, value in variables.items()})
    # For environment.py, which must not save these as changes that the notebook has made.
    get_ipython().meta.setdefault("eg_proxies_environ", {}).update({name: os.environ[name] for name in variables})
    sys.argv[:] = [word.replace(waited_as, kernel_id) for word in sys.argv]

    # Libraries read a kernel's id from this file's name. The first name stays, for the pod's preStop hook.
    app = IPKernelApp.instance()
    file = Path(app.abs_connection_file)
    if waited_as in file.name:
        folder = OFF_THE_DISK if os.access(OFF_THE_DISK, os.W_OK) else file.parent
        (link := folder / file.name.replace(waited_as, kernel_id)).symlink_to(file)
        app.connection_file = str(link)
