"""What the lab's images hold. The kernels run Enterprise Gateway's own launchers."""

import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from . import images
from .fetch import install_conda, pip
from .images import Config, add_busybox, add_host_libraries, copy
from .paths import UPSTREAM

TINI = ["tini", "-g", "--"]
PYTHON_KERNEL = ["ipykernel<7", "pycryptodomex"]
NO_PORT_CLASH = "# no port clash"  # ends the one line that the lab adds to a launcher

_SIGNAL_PORT_PICKED_IN = {"python": "launch_ipykernel.py", "R": "server_listener.py"}


def build(name: str, fill: Callable[[Path], Config], *sources: Path) -> None:
    """For an image of another module that is made with this one's functions, and so must follow their changes."""
    images.build(name, fill, Path(__file__), *sources)


def add_conda(root: Path, conda: list[str], pypi: list[str]) -> None:
    prefix = root / "opt/conda"
    install_conda(prefix, conda, final_prefix="/opt/conda")
    pip(prefix / "bin/python", "install", *pypi)
    for unused in ("include", "share/man", "share/doc", "conda-meta"):
        shutil.rmtree(prefix / unused, ignore_errors=True)
    # A kernel cannot write its bytecode, so without this every start compiles the standard library.
    # The status is not checked: some packages ship files that are not meant to compile.
    subprocess.run([prefix / "bin/python", "-Wignore", "-m", "compileall", "-qq", "-j0", prefix / "lib"])
    # A pod inherits the gateway's PATH, which need not name /opt/conda.
    (root / "usr/local/bin").mkdir(parents=True)
    for program in (prefix / "bin").glob("*"):
        (root / "usr/local/bin" / program.name).symlink_to(f"/opt/conda/bin/{program.name}")


def add_launcher(root: Path, language: str) -> Config:
    copy("/bin/bash", root / "bin/bash")
    copy("/usr/bin/tini-static", root / "bin/tini")
    add_host_libraries(root)
    add_busybox(root)
    launchers = UPSTREAM / "etc/kernel-launchers"
    launcher = root / "usr/local/bin/kernel-launchers" / language
    shutil.copytree(launchers / language, launcher)
    _prevent_port_clash(launcher / "scripts" / _SIGNAL_PORT_PICKED_IN[language])
    copy(launchers / "bootstrap/bootstrap-kernel.sh", root / "usr/local/bin/bootstrap-kernel.sh")
    for folder in ("tmp", "home/jovyan", "etc"):
        (root / folder).mkdir(parents=True, exist_ok=True)
        (root / folder).chmod(0o1777)
    (root / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\njovyan:x:1000:100::/home/jovyan:/bin/sh\n")
    return {
        "Cmd": ["/bin/bash", "/usr/local/bin/bootstrap-kernel.sh"],
        "Env": ["PATH=/usr/local/bin:/bin", "HOME=/home/jovyan", f"KERNEL_LANGUAGE={language}"],
        "User": "1000:100",
        "WorkingDir": "/home/jovyan",
    }


def _prevent_port_clash(script: Path) -> None:
    """Have the launcher pick its signal port again if that is one of the kernel's.

    The gateway would replace the pod, so any test that counts pods or launches would fail now and then.
    """
    lines = script.read_text().splitlines(keepends=True)
    [number] = [number for number, line in enumerate(lines) if line.startswith("    comm_sock = ")]
    again = f"    while comm_sock.getsockname()[1] in cf_json.values(): {lines[number].strip()}  {NO_PORT_CLASH}\n"
    lines.insert(number + 1, again)
    script.write_text("".join(lines))


def pause(root: Path) -> Config:
    add_busybox(root)
    return {"Entrypoint": ["/bin/sh", "-c", "trap 'exit 0' TERM; sleep 2147483647 & wait"]}


def bare(root: Path) -> Config:
    """Bash is PID 1, as in the many custom images that have no init."""
    add_conda(root, ["python=3.11", "pip"], PYTHON_KERNEL)
    return add_launcher(root, "python")


def python(root: Path) -> Config:
    """Under tini, like Enterprise Gateway's Python image."""
    return bare(root) | {"Entrypoint": TINI}
