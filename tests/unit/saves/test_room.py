"""The places in the queue of saves, and the room in their store."""

import asyncio
from collections import namedtuple
from types import SimpleNamespace

import pytest

from eg_proxies.config.precedence import resolve
from eg_proxies.saves import folder
from eg_proxies.saves.file_format import BLOCK_SIZE, content_size, stored_size
from eg_proxies.saves.queue import SaveQueue
from eg_proxies.saves.stores import new_name

from .shells import stores_in

GIB = 2**30


class Line:
    """Saves that hold their places until they are ended. Each is named by its user's letter and a number."""

    def __init__(self, places):
        self._queue, self._tasks, self.running = SaveQueue(places), {}, []

    async def add(self, *names, is_drain=False):
        async def save(name):
            async with self._queue.turn(name[0], is_drain=is_drain):
                self.running.append(name)
                await asyncio.Event().wait()

        self._tasks |= {name: asyncio.ensure_future(save(name)) for name in names}
        return await self.end()

    async def end(self, *names):
        for name in names:
            self._tasks[name].cancel()
        for _ in range(5):
            await asyncio.sleep(0)
        self.running[:] = [name for name in self.running if name not in names]
        return self.running


async def test_no_user_holds_every_place_and_users_take_turns():
    line = Line(3)
    assert await line.add("a1", "a2", "a3", "a4") == ["a1", "a2"]
    assert await line.add("b1", "b2", "c1") == ["a1", "a2", "b1"]
    assert await line.end("a1") == ["a2", "b1", "c1"]
    assert await line.end("a3", "c1") == ["a2", "b1", "a4"]


async def test_drains_wait_for_no_other_save_and_hold_the_others_back():
    line = Line(1)
    assert await line.add("a1", "b1") == ["a1"]
    assert await line.add("a2", "c1", is_drain=True) == ["a1", "a2", "c1"]
    assert await line.end("a1", "a2") == ["c1"]
    assert await line.end("c1") == ["b1"]


async def test_a_save_that_is_cancelled_as_it_is_admitted_gives_its_place_on():
    line = Line(1)
    await line.add("a1", "b1", "c1")
    assert await line.end("a1", "b1") == ["c1"]


async def test_a_user_has_a_share_of_what_others_leave_and_no_save_waits_to_hear_of_other_replicas(tmp_path):
    (tmp_path / "saves/lab").mkdir(parents=True)
    here, elsewhere, new = (new_name("lab") for _ in range(3))
    for name, size in ((here, 300), (elsewhere, 400)):
        (tmp_path / "saves" / name).write_bytes(bytes(size))
    stores, answer = stores_in(tmp_path), asyncio.Future()
    stores.kernels = SimpleNamespace(users_of_saves=lambda: {here: "ada"}, users_of_saves_elsewhere=lambda: answer)
    ledger = stores.ledger(resolve({}, {"save_store_limit": "1Mi"}, {}).checked(), "lab")
    await ledger.refresh()
    assert (ledger.room("ada"), ledger.room("bob")) == (0.8 * (2**20 - 400) - 300, 0.8 * (2**20 - 700))
    with ledger.in_hand(new, "ada"):
        ledger.writing[new] = 100
        assert (ledger.room("ada", new), ledger.room("bob")) == (0.8 * (2**20 - 400) - 300, 0.8 * (2**20 - 800))
    answer.set_result({elsewhere: "bob"})
    await ledger.refresh()
    assert (ledger.used, ledger.room("bob")) == (700, 0.8 * (2**20 - 300) - 400)


@pytest.mark.parametrize("size", [1, BLOCK_SIZE - 1, BLOCK_SIZE, BLOCK_SIZE + 1, 7 * BLOCK_SIZE])
def test_a_files_size_gives_that_of_its_save(size):
    assert content_size(stored_size(size)) == size


@pytest.mark.parametrize(
    ("kind", "nodes_disk", "free"), [("ext4", 100, 83 * GIB), ("ext4", 50, 98 * GIB), ("tmpfs", 50, GIB)]
)
async def test_a_folder_leaves_what_the_kubelet_and_the_gateway_need(tmp_path, monkeypatch, kind, nodes_disk, free):
    usage = namedtuple("usage", "total free")
    (tmp_path / "mounts").write_text(f"overlay / overlay rw 0 0\nvolume {tmp_path} {kind} rw 0 0\n")
    (tmp_path / "limit").write_text(f"{3 * GIB}\n")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setattr(folder, "MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(folder, "MEMORY_LIMITS", [tmp_path / "limit"])
    monkeypatch.setattr(
        "shutil.disk_usage", lambda path: usage((nodes_disk if path in folder.NODE_PATHS else 100) * GIB, 100 * GIB)
    )
    assert await folder.FolderStore(str(tmp_path / "saves")).free() == pytest.approx(free)
