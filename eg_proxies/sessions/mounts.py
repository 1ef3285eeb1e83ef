"""What the table of mounts tells of the volume under a path: whether it lasts, and how far its locks reach."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

MOUNTS = Path("/proc/self/mountinfo")
ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# With these options of NFS and SMB, and with most FUSE file systems, a lock succeeds and keeps out no other host.
_LOCAL_LOCKS = ("nolock", "nobrl", "local_lock=all", "local_lock=flock")
_LOCAL_RANGE_LOCKS = ("nolock", "nobrl", "local_lock=all", "local_lock=posix")


@dataclass(frozen=True)
class _Mount:
    point: Path
    root: str  # the folder of its file system that is mounted
    kind: str
    options: list[str]


def goes_with_pod(path: Path) -> bool:
    """True in a pod, for the container's own disk and for an `emptyDir`."""
    account, mount = _mount_of(ACCOUNT), _mount_of(path)
    # The kubelet gives a pod its token in memory.
    is_in_pod = account and account.point == ACCOUNT.resolve() and account.kind == "tmpfs"
    return bool(
        is_in_pod
        and mount
        and (mount.point == Path("/") or mount.kind == "tmpfs" or "/kubernetes.io~empty-dir/" in mount.root)
    )


def keeps_locks_local(path: Path, *, of_ranges: bool = False) -> str:
    """The mount option or the file system that does, or "". SQLite locks ranges, and the sessions whole files."""
    if (mount := _mount_of(path)) is None:
        return ""
    if mount.kind.partition(".")[0] == "fuse":
        return mount.kind
    return next((each for each in (_LOCAL_RANGE_LOCKS if of_ranges else _LOCAL_LOCKS) if each in mount.options), "")


def _mount_of(path: Path) -> _Mount | None:
    """The path need not exist. Of two mounts at one point, the later hides the earlier."""
    mounts = {}
    for line in os.fsdecode(MOUNTS.read_bytes()).splitlines() if MOUNTS.exists() else ():
        place, _, source = line.partition(" - ")
        root, point = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), each) for each in place.split()[3:5])
        kind, *_, options = source.split()
        mounts[Path(point)] = _Mount(Path(point), root, kind, options.split(","))
    path = path.resolve()
    return next((mounts[each] for each in (path, *path.parents) if each in mounts), None)
