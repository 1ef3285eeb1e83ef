"""`make lab`: a JupyterLab for a person, with our kernels and the stock one to compare them with."""

import asyncio
import signal
from contextlib import suppress

from . import doorway, kernelspecs
from .gateway import MANAGER, Gateway
from .jupyterlab import JupyterLab

SPECS = ("python_managed", "python_small", "stock_python")

TOUR = (
    "# Run this, press Restart, and run it again: the pod has a new name.\n"
    "import socket\n"
    "ballast = b'x' * 10**9\n"
    "socket.gethostname()",
    "# Pass the memory limit of 2 GiB, and read why the kernel died.\nballast = b'x' * 3 * 10**9",
    "answer = 6 * 7",
    "%kernel",
    "%kernel sleep",
    "# This wakes the kernel in a new pod, with its variables.\nanswer",
)


def main() -> None:
    door = doorway.inherited()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options = [MANAGER, *(f"--KernelSpecManager.allowed_kernelspecs={name}" for name in SPECS)]
    with suppress(KeyboardInterrupt), Gateway({"EG_DEFAULT_KERNEL_NAME": SPECS[0]}, options) as gateway:
        small = gateway.spec("python_small", memory_limit="512Mi", cull_idle_timeout="1m")
        kernelspecs.set_display_name(gateway.kernels_dir / small, "Python (512 MiB, sleeps after 1 min)")
        kernelspecs.set_display_name(gateway.kernels_dir / "stock_python", "Python (stock proxy)")
        with JupyterLab(gateway) as lab:
            link = lab.write_notebook("tour", SPECS[0], *TOUR)
            print(f"Open {link.replace(lab.url, f'http://127.0.0.1:{door.getsockname()[1]}')}")
            print("Watch the pods with: etc/lab/cluster run kubectl get pods -A --watch")
            print(f"The gateway is {gateway.url} inside the lab, and logs to {gateway.home / 'log'}")
            print("Ctrl-C stops it all, and deletes the notebooks.", flush=True)
            asyncio.run(doorway.relay(door, lab.port))


if __name__ == "__main__":
    main()
