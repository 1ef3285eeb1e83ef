"""Counts a container's memory as its limit does. It imports nothing, so that the keeper can use it too."""

from __future__ import annotations


def memory_use(root: str = "") -> tuple[int, int] | None:
    """The bytes that the container uses and its limit, or None if neither can be read.

    Child processes and /dev/shm count. The file cache does not, since Linux gives that up before it kills anything.
    gVisor tells no limit, so there it is 0.
    """
    try:
        if _read(f"{root}/proc/self/statm").split()[5] == "0":  # only gVisor gives a process no data
            return 1024 * _numbers(f"{root}/proc/meminfo")["AnonPages:"], 0  # which there includes tmpfs
        groups = dict(line.split(":", 2)[1:] for line in _read(f"{root}/proc/self/cgroup").splitlines())
    except (OSError, LookupError, ValueError):
        return None
    is_v1 = "memory" in groups
    mount, own = (
        (f"{root}/sys/fs/cgroup/memory", groups["memory"]) if is_v1 else (f"{root}/sys/fs/cgroup", groups.get(""))
    )
    for folder in (f"{mount}{own}", mount):  # A container usually has its own cgroup mounted at the top.
        try:
            stat = _numbers(f"{folder}/memory.stat")
            if is_v1:  # whose total includes the caches of names and inodes, and does not say how large they are
                return stat["total_rss"] + stat["total_shmem"], int(_read(f"{folder}/memory.limit_in_bytes"))
            cache = stat["active_file"] + stat["inactive_file"] + stat.get("slab_reclaimable", 0)
            limit = _read(f"{folder}/memory.max").strip()
            return int(_read(f"{folder}/memory.current")) - cache, 2**63 if limit == "max" else int(limit)
        except (OSError, LookupError, ValueError):
            continue
    return None


def _read(path: str) -> str:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return file.read().decode("latin-1")


def _numbers(path: str) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, _read(path).splitlines())}
