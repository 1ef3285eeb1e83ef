"""How the watchdog counts memory. The files are written as Linux and gVisor give them."""

import resource
import time
from unittest.mock import patch

import pytest

from eg_proxies.in_kernel import watchdog
from eg_proxies.in_kernel.usage import memory_use
from eg_proxies.in_kernel.watchdog import Watchdog, unrefused

MIB = 2**20
LINUX = {"proc/self/statm": "900 300 100 1 0 500 0\n"}
V1 = "cache 700\nrss 1\ntotal_cache 700\ntotal_rss 200\ntotal_shmem 50\n"
V2 = "anon 200\nfile 700\nshmem 50\nactive_file 400\ninactive_file 250\nslab_reclaimable 30\n"
SYSTEMS = {
    "v1": (
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/kubepods/a\n4:memory:/kubepods/a\n0::/\n",
            "sys/fs/cgroup/memory/memory.stat": V1,
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
        },
        (250, 1000),
    ),
    "v2": (
        {
            "proc/self/cgroup": "0::/\n",
            "sys/fs/cgroup/memory.stat": V2,
            "sys/fs/cgroup/memory.current": "940\n",
            "sys/fs/cgroup/memory.max": "1000\n",
        },
        (260, 1000),
    ),
    "v2 with the node's whole tree and no limit": (
        {
            "proc/self/cgroup": "0::/kubepods/a:b\n",
            "sys/fs/cgroup/memory.stat": V2,
            "sys/fs/cgroup/kubepods/a:b/memory.stat": V2,
            "sys/fs/cgroup/kubepods/a:b/memory.current": "940\n",
            "sys/fs/cgroup/kubepods/a:b/memory.max": "max\n",
        },
        (260, 2**63),
    ),
    "gVisor": (
        {"proc/self/statm": "900 300 0 0 0 0 0\n", "proc/meminfo": "MemTotal:  9 kB\nAnonPages:      2 kB\n"},
        (2048, 0),
    ),
    "no cgroup mounted": ({"proc/self/cgroup": "0::/\n"}, None),
}


@pytest.mark.parametrize(("files", "expected"), SYSTEMS.values(), ids=SYSTEMS)
def test_the_file_cache_does_not_count(tmp_path, files, expected):
    for name, text in (LINUX | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_use(str(tmp_path)) == expected


@pytest.fixture
def guard():
    """A running watchdog, in a container of 1 TiB that others have filled but for 100 MiB."""
    limit = 2**40
    with patch.object(watchdog, "memory_use", return_value=(limit - 100 * MIB, limit)):
        made = Watchdog(60, 60, limit, lambda: False, time.monotonic)
        with made.running(), made.refusing_large_allocations():
            yield made


def test_an_allocation_is_refused_for_what_other_processes_use(guard):
    assert guard.attempt(lambda: bytes(20 * MIB)) is None
    assert isinstance(guard.attempt(lambda: bytes(200 * MIB)), MemoryError)


def test_a_library_that_would_abort_is_never_refused(guard):
    def call(size):
        with unrefused(size):
            assert resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY

    assert guard.attempt(lambda: call(20 * MIB)) is None
    assert isinstance(guard.attempt(lambda: call(200 * MIB)), MemoryError)
    assert isinstance(guard.attempt(lambda: bytes(200 * MIB)), MemoryError)


def test_any_failure_near_the_bound_is_for_memory():
    def is_short(left):
        with patch.object(watchdog, "memory_use", return_value=(2**40 - left, 2**40)):
            made = Watchdog(60, 60, 2**40, lambda: False)
            assert isinstance(made.attempt(lambda: 1 / 0), ZeroDivisionError)
            return made.was_short_of_memory(0)

    assert (is_short(40 * MIB), is_short(100 * MIB)) == (True, False)
