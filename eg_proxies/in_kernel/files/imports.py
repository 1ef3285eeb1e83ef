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
    try:
        os.getcwd()
    except FileNotFoundError:  # the restore has removed the folder in which a kernel starts
        os.chdir(home if os.path.isdir(home := os.path.expanduser("~")) else "/")
    importlib.invalidate_caches()
    sites = {os.path.realpath(each): each for each in sys.path if each.endswith("-packages")}
    for path in sorted(os.fsdecode(each) for each in written if each.endswith(b".pth")):
        folder, name = os.path.split(path)
        if folder in sites and not name.startswith("."):
            site.addpackage(sites[folder], name, None)
    changed = {os.fsdecode(each) for each in written | removed if each.endswith((b".py", b".so"))}
    if changed and losses:
        _forget_outdated(changed, list(sites.values()), losses)


def _forget_outdated(changed: set[str], sites: list[str], losses: Losses) -> None:
    """Have the next import load the restored version of each package that this process has imported already."""
    real = lru_cache(None)(os.path.realpath)
    packages: dict[str, dict[str, str]] = defaultdict(dict)
    for name, module in list(sys.modules.items()):
        file = getattr_static(module, "__file__", None)  # which does not wake a lazy module
        folder, last = os.path.split(file if isinstance(file, str) else "")
        packages[name.partition(".")[0]][name] = f"{real(folder)}/{last}" if folder else ""
    names = {os.path.basename(path[:-12] if path.endswith("/__init__.py") else path).split(".")[0] for path in changed}
    standard = real(os.path.dirname(os.__file__)) + "/"
    for top, files in packages.items():
        own = files.get(top, "")
        is_hidden = top in names and "-packages/" in own and _first_on(sites, top) in changed  # by `pip install --user`
        if top == "__main__" or (changed.isdisjoint(files.values()) and not is_hidden):
            continue
        is_standard = any(each.startswith(standard) and "-packages/" not in each for each in files.values())
        if is_standard or top in KERNELS_OWN or any(each.endswith(".so") for each in files.values()):
            name = "python" if is_standard else top
            losses.add([f"package {name}"], "the kernel starts with the image's version", LeftOut())
        else:
            for name in files:
                del sys.modules[name]


def _first_on(sites: list[str], name: str) -> str:
    spec = PathFinder.find_spec(name, sites)
    return os.path.realpath(spec.origin) if spec and spec.origin else ""
