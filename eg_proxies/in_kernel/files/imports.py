"""Makes a running Python see the packages that have just been restored, as if they had been there at its start."""

from __future__ import annotations

import importlib
import os
import site
import sys
from collections import defaultdict
from functools import lru_cache
from importlib.machinery import PathFinder
from inspect import getattr_static

from eg_proxies.in_kernel.reasons import LeftOut, Losses

# A second copy of one of these would not know the running kernel.
KERNELS_OWN = frozenset(
    {"IPython", "ipykernel", "jupyter_client", "jupyter_core", "traitlets", "tornado", "zmq", "comm", "debugpy"}
)


def refresh_imports(written: set[bytes], removed: set[bytes], losses: Losses | None) -> None:
    """Without `losses` the kernel is in use, and keeps the modules that it has, as after `pip install`."""
    importlib.invalidate_caches()
    sites = {os.path.realpath(each): each for each in sys.path if os.path.basename(each).endswith("-packages")}
    for path in sorted(os.fsdecode(each) for each in written if each.endswith(b".pth")):
        folder, name = os.path.split(path)
        if folder in sites and not name.startswith("."):
            site.addpackage(sites[folder], name, None)
    if losses:
        _forget_outdated({os.fsdecode(each) for each in written | removed if each.endswith((b".py", b".so"))}, losses)


def _forget_outdated(changed: set[str], losses: Losses) -> None:
    """Have the next import load the restored version of each package that this process has imported already."""
    if not changed:
        return
    packages: dict[str, dict[str, str]] = defaultdict(dict)
    for name, module in list(sys.modules.items()):
        file = getattr_static(module, "__file__", "")  # which does not wake a lazy module
        packages[name.partition(".")[0]][name] = file if isinstance(file, str) else ""
    real = lru_cache(None)(os.path.realpath)
    tops = {os.path.basename(path[:-12] if path.endswith("/__init__.py") else path).split(".")[0] for path in changed}
    for top, files in packages.items():
        is_replaced = any(f"{real(folder)}/{name}" in changed for folder, name in map(os.path.split, files.values()))
        if top == "__main__" or not (is_replaced or (top in tops and _is_hidden(top, files.get(top, ""), changed))):
            continue
        if top in KERNELS_OWN or any(file.endswith(".so") for file in files.values()):
            losses.add([f"package {top}"], "the kernel starts with the image's version", LeftOut())
        else:
            for name in files:
                del sys.modules[name]


def _is_hidden(name: str, file: str, changed: set[str]) -> bool:
    """Whether a restored package comes earlier on the path, as after `pip install --user`.

    A notebook's own `random.py` or `six.py` in the working folder does not count, as it never hid the loaded one.
    """
    spec = PathFinder.find_spec(name, [each for each in sys.path if each not in ("", os.getcwd())])
    return bool("-packages/" in file and spec and spec.origin and os.path.realpath(spec.origin) in changed)
