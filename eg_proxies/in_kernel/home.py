"""Finds out whether the kernel may write to its user's home, which only the volume's own driver decides."""

from __future__ import annotations

import os
import stat
from pathlib import Path


def main(path: str) -> str:
    """Returns what stands in the way, or an empty string."""
    if os.access(path, os.W_OK | os.X_OK):
        return ""
    if os.statvfs(path).f_flag & os.ST_RDONLY:
        return "its volume is mounted read-only"
    folder, groups = Path(path).stat(), sorted({os.getgid(), *os.getgroups()})
    return (
        f"it belongs to user {folder.st_uid} and group {folder.st_gid} ({stat.filemode(folder.st_mode)}), "
        f"while this kernel is user {os.getuid()} with the groups {groups}"
    )
