"""Finds out whether the kernel may write to its user's home, and lets it use what pip installs there."""

from __future__ import annotations

import os
import site
import stat
import sys
from importlib import machinery
from pathlib import Path
from typing import Any


def use_own_packages(shell: Any) -> None:
    """Make what `pip install --user` installs work at once. Python itself looks for that folder only as it starts."""
    if not site.ENABLE_USER_SITE:
        return
    if (packages := site.getusersitepackages()) not in sys.path:
        images = (number for number, entry in enumerate(sys.path) if entry in site.getsitepackages())
        sys.path.insert(next(images, len(sys.path)), packages)
        # Python would note for good that there is no such folder. A finder looks again at each import.
        sys.path_importer_cache[packages] = machinery.FileFinder(
            packages,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )
    if (commands := f"{site.getuserbase()}/bin") not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([commands, *os.get_exec_path()])
        shell.meta.setdefault("eg_proxies_environ", {})["PATH"] = os.environ[
            "PATH"
        ]  # which is not the notebook's doing


def main(path: str) -> str:
    """Return what stands in the way of writing, or an empty string. Only the volume's own driver knows."""
    if os.access(path, os.W_OK | os.X_OK):
        return ""
    if os.statvfs(path).f_flag & os.ST_RDONLY:
        return "its volume is mounted read-only"
    folder, groups = Path(path).stat(), sorted({os.getgid(), *os.getgroups()})
    return (
        f"it belongs to user {folder.st_uid} and group {folder.st_gid} ({stat.filemode(folder.st_mode)}), "
        f"while this kernel is user {os.getuid()} with the groups {groups}"
    )
