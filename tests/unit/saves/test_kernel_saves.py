"""What `KernelSaves` promises its caller, with a real IPython on the other side."""

import asyncio
from dataclasses import replace

import pytest

from eg_proxies.in_kernel import frames
from eg_proxies.model.variables import Shortfall, Variables
from eg_proxies.saves.folder import FolderStore
from eg_proxies.saves.kernel_saves import with_losses_of
from eg_proxies.saves.store import SaveError

from ..builders import MIB
from .shells import saves_of, shell, stores_in, woken

# It does what another thread would, at a moment that a test can rely on.
CHANGES = """from collections import deque
class Changes:
    def __reduce__(self): {change}; return int, ()
value = {make}"""
ENDLESS = "class Endless:\n def __getattr__(self, _): return self.b\n def __reduce__(self): self.a\nvalue = Endless()"
# A library that turns a refused allocation into an error of its own, and keeps no trace of the first.
HIDES = """class Hides:
    nbytes = {nbytes}
    def __reduce__(self):
        held = []
        try:
            while True: held.append(b'x' * {step})
        except MemoryError: pass
        raise ValueError
value = Hides()"""


def files(folder):
    return list((folder / "saves").rglob("*.*"))


def names(variables):
    return [name for name, _ in variables.left_out]


@pytest.mark.parametrize(
    ("code", "limits", "shortfall"),
    [
        ("value = b'x' * 2**23", {"max_save_size": "4Mi"}, Shortfall.ROOM),
        ("value = b'x' * 2**23", {"save_store_limit": "9Mi"}, Shortfall.ROOM),
        (HIDES.format(nbytes=2**30, step=2**30), {"memory_limit": 256 * MIB}, Shortfall.MEMORY),
        (HIDES.format(nbytes=0, step=2**23), {"memory_limit": 256 * MIB}, Shortfall.MEMORY),
        (
            "import time\nclass Slow:\n def __reduce__(self): time.sleep(0.02); return bytes, (b'x' * 2**16,)\n"
            "value = [Slow() for _ in range(10**4)]",
            {"seconds": 5},
            Shortfall.TIME,
        ),
        ("value = []\nfor _ in range(10**5): value = [iter(value)]", {}, Shortfall.VALUE),
        (ENDLESS, {}, Shortfall.VALUE),
        (  # which takes the most stack for each call
            "class Sorts:\n def __reduce__(self): sorted([self], key=Sorts.__reduce__)\nvalue = Sorts()",
            {},
            Shortfall.VALUE,
        ),
        (
            "import time\nclass Hangs:\n def __reduce__(self): time.sleep(600)\nvalue = Hangs()",
            {"seconds": 5},
            Shortfall.VALUE,
        ),
        (CHANGES.format(make="{1: Changes(), 2: 0}", change="value[len(value) + 1] = 0"), {}, Shortfall.VALUE),
        (CHANGES.format(make="deque([Changes()] * 3)", change="value.append(0)"), {}, Shortfall.VALUE),
    ],
)
async def test_a_save_that_must_be_whole_stores_nothing_at_a_shortfall(tmp_path, code, limits, shortfall):
    async with shell(tmp_path) as kernel:
        await kernel.run(code)
        save, told = await kernel.save(must_be_whole=True, **limits)
        await kernel.run("value")
    assert (save, told.shortfall, names(told), files(tmp_path)) == (None, shortfall, ["value"], [])


async def test_an_error_between_two_values_is_named_and_a_lack_of_memory_is_a_shortfall(tmp_path):
    async with shell(tmp_path) as kernel:
        await kernel.run("import contextlib\ndef fail(_): raise MemoryError\ncontextlib.closing = fail")
        with pytest.raises(SaveError, match="the kernel raised MemoryError"):
            await kernel.trial()
        save, told = await kernel.save(must_be_whole=True)
    assert (save, told.shortfall, files(tmp_path)) == (None, Shortfall.MEMORY, [])


async def test_what_no_save_could_hold_is_no_shortfall(tmp_path):
    code = "import socket\nclass Raises:\n def __reduce__(self): 1 / 0\nconn, raises = socket.socket(), Raises()"
    async with woken(tmp_path, code, must_be_whole=True, memory_limit=256 * MIB) as (_, told):
        assert (told.is_whole, names(told)) == (True, ["conn", "raises"])


@pytest.mark.parametrize("outcome", [False, ZeroDivisionError, asyncio.CancelledError])
async def test_the_kernel_is_held_during_the_commit_and_a_save_that_it_refuses_is_deleted(tmp_path, outcome):
    async with shell(tmp_path) as kernel:
        cells = []

        async def commit(save, variables):
            cells.append(asyncio.ensure_future(kernel.run("pass")))
            await asyncio.wait(cells, timeout=0.2)
            cells.append((cells[0].done(), files(tmp_path) == [tmp_path / "saves" / save.name]))
            if outcome:
                raise outcome
            return outcome

        saving = saves_of(kernel.stores).save(kernel.pod(), must_be_whole=True, commit=commit)
        await asyncio.gather(saving, return_exceptions=True)
        await cells[0]
        await kernel.stores.flush(60)
    assert (cells[1], files(tmp_path)) == ((False, True), [])


async def test_another_gateway_finds_a_rescue_whole_although_its_own_has_failed(tmp_path):
    async with shell(tmp_path) as first, shell(tmp_path) as second:
        await first.run("data = b'x' * 5 * 2**20; rows = (n for n in [7, 7]); assert next(rows)")
        other, pod = saves_of(second.stores), first.pod()
        assert await other.find_rescued("secret", pod.settings) is None
        save, saved = await saves_of(first.stores).rescue(pod, "secret")
        with pytest.raises(SaveError) as raised:
            await other.rescue(replace(pod, seconds=0.1), "secret")
        await second.stores.flush(60)
        found = await other.find_rescued("secret", pod.settings)
        assert (raised.value.shortfall, found) == (Shortfall.KERNEL, replace(save, files_end=save.size, closing_at=0))
        assert await second.restore(save) == replace(saved, is_restored=True, size=pytest.approx(saved.size, 0.001))
    assert names(saved) == ["rows"]


def test_what_a_save_left_out_is_named_once_whether_or_not_its_file_says_so():
    saved = Variables(left_out=(("conn", "a socket"),), unnamed=2)
    merged = with_losses_of(saved, Variables(1, left_out=(("model", "gone"),), unnamed=1))
    assert (merged.count, names(merged), merged.unnamed) == (1, ["conn", "model"], 3)
    assert with_losses_of(saved, merged) == merged


async def test_a_late_restore_joins_the_live_objects_in_a_later_pod_and_overwrites_nothing(tmp_path):
    (module := tmp_path / "gone.py").write_text(source := "class Model: pass")
    code = (
        "import sys, os; sys.path.append('.'); import gone\nclass Row: pass\n"
        "options, changed, large = {}, [1], b'x' * 2**20; taken = gone.Model(); os.environ['MODE'] = 'old'\n"
        "model = gone.Model(); model.parts = [options, changed, Row()]; model.data = b'y' * 2**21"
    )
    async with woken(tmp_path, code, module.unlink) as (second, told), shell(tmp_path) as third:
        assert (sorted(names(told)), len(second.missing), told.size // MIB) == (["gone", "model", "taken"], 3, 1)
        await second.run("changed = [2]; taken = 5; del large; os.environ['MODE'] = 'new'")
        await third.restore((await second.save())[0])
        module.write_text(source)
        await third.run("import importlib; importlib.invalidate_caches(); import gone")

        told = await third.restore(second.saved, second.missing)
        await third.run("assert model.parts[0] is options and model.parts[1] == [1] and type(model.parts[2]) is Row")
        await third.run("assert taken == 5 and os.environ['MODE'] == 'new' and 'large' not in globals()\ndel taken")
        assert (told.count, names(told), len(third.missing)) == (1, ["taken"], 1)
        told = await third.restore(second.saved, third.missing)
        await third.run("assert type(taken) is gone.Model and not get_ipython().meta['eg_proxies_held']")
        assert (told.count, told.left_out, third.missing) == (1, (), ())


async def test_a_late_instance_keeps_its_class_although_the_notebook_has_defined_another(tmp_path):
    (module := tmp_path / "gone.py").write_text(source := "class Model: pass")
    code = "import sys; sys.path.append('.'); import gone\nclass Scaler: by = 2\nmodel = [gone.Model(), Scaler()]"
    async with woken(tmp_path, code, module.unlink) as (kernel, _):
        module.write_text(source)
        await kernel.run("import importlib; importlib.invalidate_caches()\nclass Scaler: by = 100")
        await kernel.restore(kernel.saved, kernel.missing)
        await kernel.run("assert model[1].by == 2")


async def test_a_folder_that_is_away_for_a_while_costs_no_save(tmp_path):
    async with shell(tmp_path) as first, shell(tmp_path) as second:
        await first.run("x = 1")
        saved, _ = await first.save()
        (tmp_path / "saves").rename(tmp_path / "away")
        with pytest.raises(SaveError) as raised:
            await second.restore(saved)
        assert raised.value.is_stores_fault
        (tmp_path / "away").rename(tmp_path / "saves")
        await second.restore(saved)
        await second.run("assert x == 1")


async def test_a_late_restore_of_everything_leaves_the_setup_alone(tmp_path):
    async with shell(tmp_path) as first, shell(tmp_path) as second:
        await first.run("import os; os.environ['MODE'] = 'old'; one = [1]; both = [one]")
        told = await second.restore((await first.save())[0], ())
        await second.run("assert both[0] is one and 'MODE' not in os.environ")
    assert (told.count, second.missing) == (2, ())


class SlowStore(FolderStore):
    """It answers for one block at a time."""

    pause = 0.6

    def __init__(self, location):
        super().__init__(location)
        self._one = asyncio.Lock()

    async def read(self, name, start, size):
        async with self._one:
            await asyncio.sleep(self.pause if start else 0)
        return await super().read(name, start, size)


async def test_a_slow_store_costs_a_restore_nothing_and_a_frozen_one_is_blamed(tmp_path, monkeypatch):
    async with shell(tmp_path) as kernel:
        await kernel.run("data = b'x' * 13 * 2**20")
        save, _ = await kernel.save()
        kernel.stores = stores_in(tmp_path, SlowStore)
        assert (await kernel.restore(save, seconds=4)).left_out == ()
        monkeypatch.setattr(SlowStore, "pause", 600)
        with pytest.raises(SaveError) as raised:
            await kernel.restore(save, seconds=2)
    assert raised.value.is_stores_fault


async def test_a_trial_answers_while_the_store_is_frozen(tmp_path, monkeypatch):
    monkeypatch.setattr("eg_proxies.saves.kernel_saves.TRIAL_STORE_WAIT", 0.01)
    monkeypatch.setattr(FolderStore, "sizes", lambda *_: asyncio.sleep(600))
    async with shell(tmp_path) as kernel:
        await kernel.run("x = 1")
        told = await kernel.trial()
    assert (told.count, told.shortfall) == (1, Shortfall.STORE)


async def test_a_save_that_is_cancelled_before_it_connects_leaves_no_port_open(tmp_path):
    async with shell(tmp_path) as kernel:
        await kernel.run("import os; before = os.listdir('/proc/self/fd')")

        async def cancel(port):
            saving.cancel()
            await asyncio.sleep(600)

        kernel.open_stream = cancel
        await asyncio.wait([saving := asyncio.ensure_future(kernel.save())])
        await kernel.run("assert os.listdir('/proc/self/fd') == before")


async def test_empty_frames_end_a_save_at_once(tmp_path):
    code = f"""import sys
class Floods:
    def __reduce__(self):
        frame = sys._getframe()
        while frame and 'writer' not in frame.f_locals: frame = frame.f_back
        while frame: frame.f_locals['writer']._channel.send({frames.HEAD.pack(frames.DATA, 0)!r})
        return int, ()
floods = Floods()"""
    async with shell(tmp_path) as kernel:
        await kernel.run(code)
        with pytest.raises(SaveError) as raised:
            await kernel.save(seconds=3600)
    assert raised.value.shortfall is Shortfall.KERNEL
