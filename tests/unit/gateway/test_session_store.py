import asyncio
import errno
import fcntl
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from enterprise_gateway.services.sessions.kernelsessionmanager import FileKernelSessionManager, KernelSessionManager

from eg_proxies.gateway.session_store import GatewaySessionStore
from eg_proxies.sessions.record import KernelRecord, State, StoredSession, StoreError


class SitesFiles(FileKernelSessionManager):
    pass


FILES = pytest.mark.parametrize("kind", [FileKernelSessionManager, SitesFiles])


def replica(root, kind=FileKernelSessionManager):
    sessions = kind(None, persistence_root=str(root))
    sessions.enable_persistence = True  # as an availability mode does, so that no folder is made yet
    return GatewaySessionStore(SimpleNamespace(kernel_manager=None, kernel_session_manager=sessions))


async def create(store, kernel_id):
    store.keep(kernel_id, {"kernel_id": kernel_id, "process_info": {}})
    await store.update(kernel_id, lambda _: StoredSession(KernelRecord(State.SUSPENDED)))


def count_up(found):
    return replace(found, generation=found.generation + 1)


def fail_locks(monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)


@FILES
async def test_only_the_gateways_user_can_read_the_sessions(tmp_path, kind):
    (folder := tmp_path / "kernel_sessions").mkdir(0o755)
    await create(replica(tmp_path, kind), "k")
    assert folder.stat().st_mode & 0o777 == 0o700
    assert kind is SitesFiles or (folder / "k.json").stat().st_mode & 0o777 == 0o600


@FILES
async def test_another_replica_may_make_the_folder_at_the_same_moment(tmp_path, kind, monkeypatch):
    make = os.makedirs
    monkeypatch.setattr(os, "makedirs", lambda *arguments: make(*arguments) or make(*arguments))
    await create(store := replica(tmp_path, kind), "k")
    assert await store.read("k")


@FILES
async def test_replicas_lose_none_of_each_others_updates(tmp_path, kind):
    stores = [replica(tmp_path, kind) for _ in range(3)]
    await create(stores[0], "k")
    updates = [store.update("k", count_up) for store in stores * 50]
    assert all(await asyncio.gather(*updates, *(store.read("k") for store in stores * 50)))
    assert ((await stores[1].read("k")).generation, await stores[1].is_atomic()) == (150, True)


@FILES
async def test_the_listing_shows_which_sessions_have_changed_or_gone(tmp_path, kind):
    first, second = replica(tmp_path, kind), replica(tmp_path, kind)
    for kernel_id in ("same", "changed", "gone"):
        await create(first, kernel_id)
    before = await second.versions()
    await first.update("changed", count_up)
    await first.delete("gone")
    after = await second.versions()
    assert {name: after[name] == before[name] for name in after} == {"same": True, "changed": False}
    assert list(await second.read_all(but={"same"})) == ["changed"]


async def test_a_store_that_is_not_files_has_no_atomic_update(tmp_path):
    assert not await replica(tmp_path, KernelSessionManager).is_atomic()


async def test_a_volume_that_has_no_locks_keeps_sessions_and_is_not_atomic(tmp_path, monkeypatch):
    fail_locks(monkeypatch, errno.ENOSYS)
    await create(store := replica(tmp_path), "k")
    assert (await store.is_atomic(), list(await store.read_all())) == (False, ["k"])


@pytest.mark.parametrize(
    ("mount", "is_atomic"),
    [
        ("nfs4 server:/a rw,vers=4.1,local_lock=none", True),
        ("nfs server:/a rw,vers=3,nolock,local_lock=all", False),
        ("cifs //server/a rw,nobrl", False),
        ("fuse.gcsfuse bucket rw", False),
    ],
)
async def test_locks_that_reach_no_other_host_do_not_count(tmp_path, monkeypatch, mount, is_atomic):
    lines = ["1 0 0:0 / / rw - cifs //a/b nobrl", f"2 1 0:1 / {tmp_path} rw - {mount}"]
    (tmp_path / "mounts").write_text("\n".join(lines))
    monkeypatch.setattr("eg_proxies.sessions.mounts.MOUNTS", tmp_path / "mounts")
    assert await replica(tmp_path).is_atomic() is is_atomic


async def test_a_lock_server_that_is_down_decides_nothing_and_lets_no_write_through(tmp_path, monkeypatch):
    running, new = replica(tmp_path), replica(tmp_path)
    await create(running, "k")
    with monkeypatch.context() as patch:
        fail_locks(patch, errno.ENOLCK)
        with pytest.raises(StoreError):
            await new.is_atomic()
        with pytest.raises(StoreError):
            await running.update("k", count_up)
    assert (await new.is_atomic(), (await new.read("k")).generation) == (True, 0)


HANGING = """
import asyncio, threading, types
from eg_proxies.gateway.session_store import GatewaySessionStore

entered = threading.Event()
sessions = types.SimpleNamespace(
    save_session=None, delete_sessions=None, load_session=lambda _: entered.set() or threading.Event().wait()
)

async def main():
    store = GatewaySessionStore(types.SimpleNamespace(kernel_manager=None, kernel_session_manager=sessions))
    reading = asyncio.ensure_future(store.read("k"))
    await asyncio.to_thread(entered.wait)

asyncio.run(main())
"""


def test_a_store_that_hangs_does_not_keep_the_process_from_exiting():
    subprocess.run([sys.executable, "-c", HANGING], check=True, timeout=60)
