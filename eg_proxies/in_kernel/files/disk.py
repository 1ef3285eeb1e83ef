"""The container's own file system: when the kernel began to use it, and which paths are not the kernel's to save."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from typing import NamedTuple

from eg_proxies.in_kernel import proc
from eg_proxies.in_kernel.proc import SECOND, TICK

HEAD_START = 5 * SECOND  # a runtime may write to a container's root shortly before it starts the first process
BYTECODE = b"__pycache__"
DEVICES, SHARED_MEMORY = b"/dev", b"/dev/shm"
SCRATCH_VARIABLE = "EG_PROXIES_SCRATCH"  # the mounts that end with the pod, between colons, which no mount's path has
ENDS_WITH_POD = "that volume ends with its pod"

_UUID = rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# Each is the end of a folder's path, and a name in it.
_NEVER_SAVED = (
    (rb"", rb"kernel-" + _UUID + rb"\w*\.json|(spark|blockmgr|artifacts)-" + _UUID),
    (rb"/tmp(/Rtmp\w+)?|/dev/shm", rb"kernel-.+_\w{8,}\.json"),
    (rb"/tmp", rb"hsperfdata_.+|lib(lz4|zstd)-j.+\.so.*|snappy-.+libsnappyjava\.so"),
    (rb"/tmp|/dev/shm", rb"ipykernel_\d+|pymp-\w{8}|joblib_memmapping_folder_.+|torchinductor_.+"),
    (rb"/dev/shm", rb"sem\..+|__KMP_REGISTERED_LIB_.+|torch_\d+_[\d_]+|nccl-\w{6}|cuda\.shm\..+"),
    (rb"/\.cache", rb"pip|uv|conda|matplotlib|fontconfig|jedi|parso"),
    (rb"/\.nv", rb"ComputeCache"),
    (rb"/jupyter", rb"runtime"),
    (rb"/profile_[^/]+(/db)?", rb"history\.sqlite(-\w+)?|dhist"),
)
_MAY_BE_IGNORED = re.compile(b"|".join(name for _, name in _NEVER_SAVED)).fullmatch
_IS_SCAFFOLDING = re.compile(rb"/(\.ipython/profile_[^/]+(/db)?|__pycache__)\Z|\A/dev/shm\Z").search


class Disk(NamedTuple):
    """Times are those of files, in nanoseconds."""

    root: bytes  # empty in a pod
    mounts: frozenset[bytes]
    container_began: int  # what is older belongs to the image
    kernel_began: int  # what lies between is the work of an entrypoint, which the next pod does again
    is_overlay: bool
    scratch: frozenset[bytes] = frozenset()  # the mounts that end with the pod

    @property
    def untouched_before(self) -> int:
        """A folder that is older has no change anywhere below it, since overlayfs copies each ancestor of one."""
        return self.container_began - HEAD_START if self.is_overlay else 0

    def is_ignored(self, folder: bytes, name: bytes) -> bool:
        """Whether it belongs to one process, or is a cache that rebuilds itself."""
        if name == b"pkgs":  # conda's downloads
            return os.path.exists(self.root + folder + b"/pkgs/urls.txt")
        return _is_never_saved(folder, name)


def _is_never_saved(folder: bytes, name: bytes) -> bool:
    if not _MAY_BE_IGNORED(name):
        return False
    return any(re.search(end + rb"\Z", folder) and re.fullmatch(names, name) for end, names in _NEVER_SAVED)


def is_saved_memory(path: bytes) -> bool:
    """Whether that is a file in /dev/shm which a save of this process's variables holds."""
    if not (path.startswith(SHARED_MEMORY + b"/") and SHARED_MEMORY in _scratch_of(os.getpid())):
        return False
    return not _is_never_saved(SHARED_MEMORY, path.split(b"/")[3]) and os.path.exists(path)


def is_scaffolding(folder: bytes) -> bool:
    """Whether Python or IPython makes or changes that folder unasked, so that it matters only for the files in it."""
    return bool(_IS_SCAFFOLDING(folder))


def shown(path: bytes, longest: int = 60) -> str:
    """Word a path for a notice. Its end says most."""
    text = path.decode(errors="replace")
    return text if len(text) <= longest else "..." + text[3 - longest :]


def files_in(mount: bytes) -> str:
    return f"the files in {shown(mount, 40)}"


def disk_of(kernel: int, *, with_memory: bool = False) -> Disk:
    """Describe the disk of the kernel with that process id, which is in the caller's container.

    The pod's own /dev/shm is memory. It goes with the variables, so that a restart frees it.
    """
    table = [line.split(b" ") for line in proc.read("self/mountinfo").split(b"\n") if line]
    kinds = {_unescaped(row[4]): row[row.index(b"-") + 1] for row in table}
    is_overlay = kinds.pop(b"/", b"") == b"overlay"
    scratch = _scratch_of(kernel) & kinds.keys()
    if with_memory and SHARED_MEMORY in scratch:
        del kinds[SHARED_MEMORY]
        scratch.remove(SHARED_MEMORY)
    first = min(_processes_with(b" ".join(table[0])), key=_start_of, default=kernel)
    boot = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    with suppress(OSError):  # If the clock has been put forward since, the process's folder still has the old time.
        boot = min(boot, os.stat(f"/proc/{first}").st_ctime_ns - _start_of(first))
    grain = 1 if os.stat("/").st_ctime_ns % SECOND else SECOND
    container_began, kernel_began = ((boot + each) // grain * grain for each in (_start_of(first), _ready(kernel)))
    return Disk(b"", frozenset(kinds), container_began, kernel_began, is_overlay, frozenset(scratch))


def _scratch_of(kernel: int) -> set[bytes]:
    """Only the pod's manifest tells its own /dev/shm from the node's, or an `emptyDir` in memory from a secret."""
    variables = dict(each.partition(b"=")[::2] for each in proc.read(f"{kernel}/environ").split(b"\0"))
    return set(variables.get(SCRATCH_VARIABLE.encode(), b"").split(b":"))


def _ready(kernel: int) -> int:
    """When the kernel opened its sockets. Its process may be older: an entrypoint that ends in `exec` hands it on."""
    threads = [f"{kernel}/task/{each}" for each in proc.numbers_in(f"{kernel}/task")]
    starts = [_start_of(each) for each in threads if proc.read(f"{each}/comm").startswith(b"ZMQbg")]
    return min(starts, default=_start_of(kernel)) + TICK  # Linux rounds down


def _processes_with(first_mount: bytes) -> list[int]:
    """Those of this container. A pod's containers may see each other's."""
    return [each for each in proc.numbers_in() if proc.read(f"{each}/mountinfo", len(first_mount)) == first_mount]


def _start_of(process: int | str) -> int:
    """Nanoseconds since the boot. One that has just ended counts as starting now."""
    with suppress(OSError):
        return proc.Stat(process).started * TICK
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)


def _unescaped(path: bytes) -> bytes:
    return re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), path)
