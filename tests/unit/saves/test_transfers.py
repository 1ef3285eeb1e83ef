"""A save and a restore as a whole: what goes with the variables, and what bounds them."""

import asyncio

import pytest

from ..builders import MIB
from .shells import shell, woken

HANGS = "import time\nclass Hangs:\n def __reduce__(self): time.sleep(600)\n"


async def test_the_notebooks_setup_comes_back_and_the_old_pods_own_variables_do_not(tmp_path):
    async with shell(tmp_path, POD="old", DROPPED="1") as first, shell(tmp_path, POD="new", DROPPED="1") as second:
        await first.run(
            "import os, sys, random, inspect\nos.mkdir('work'); os.chdir('work'); sys.path.insert(0, '/mine')\n"
            "os.environ['TOKEN'] = 'é'; del os.environ['DROPPED']\ndef f(): return 'source'"
        )
        await first.run("random.seed(1); count = get_ipython().execution_count")
        saved, _ = await first.save()
        (tmp_path / "work").rmdir()
        await second.restore(saved)
        await second.run(
            "assert get_ipython().execution_count == count + 1 and In[2].startswith('random.seed')\n"
            "assert os.getcwd().endswith('/work') and sys.path[0] == '/mine'\n"
            "assert [os.getenv(name) for name in ('TOKEN', 'DROPPED', 'POD')] == ['é', None, 'new']\n"
            "assert random.random() == random.Random(1).random() and 'source' in inspect.getsource(f)"
        )


async def test_it_leaves_no_name_module_descriptor_or_limit_behind(tmp_path):
    state = (
        "([name for name in globals() if not name.startswith('_i')], os.listdir('/proc/self/fd'),"
        " [name for name in sys.modules if 'eg_proxies' in name or 'cloudpickle' in name],"
        " resource.getrlimit(resource.RLIMIT_DATA), signal.getsignal(signal.SIGINT), signal.getitimer(0),"
        " sys.getrecursionlimit(), resource.getrlimit(resource.RLIMIT_STACK))"
    )
    async with shell(tmp_path) as kernel:
        await kernel.run(f"import os, sys, resource, signal\nos.before = {state}")
        saved, told = await kernel.save(memory_limit=2**40)
        await kernel.restore(saved)
        await kernel.run(f"assert os.before == {state}")
    assert told.count == 0


async def test_a_module_that_is_gone_costs_only_the_variables_that_need_it(tmp_path):
    (tmp_path / "gone.py").write_text("class Model:\n def __init__(self, options): self.options = options")
    code = (
        "import sys; sys.path.append('.'); import gone\n"
        "options = {}; model = gone.Model(options); both = [model, 1]; uses = [options]"
    )
    async with woken(tmp_path, code, (tmp_path / "gone.py").unlink) as (kernel, told):
        await kernel.run("assert uses[0] is options")
    assert dict(told.left_out) == dict.fromkeys(["gone", "model", "both"], "module gone is not in the new pod")
    assert told.count == 2


async def test_a_value_that_hangs_in_saving_or_in_loading_costs_no_other(tmp_path):
    code = f"{HANGS}class Sleeps:\n def __reduce__(self): return time.sleep, (600,)\na, b, c = Hangs(), Sleeps(), 1"
    async with woken(tmp_path, code, seconds=5) as (kernel, told):
        await kernel.run("assert c == 1")
    assert told.left_out == (("a", "saving it hung"), ("b", "loading it hung"))


async def test_over_the_size_the_largest_go_and_what_is_shared_counts_once(tmp_path):
    code = "huge = b'x' * 9 * 2**20; large = bytearray(3 * 2**20); holder = [large]; alias = large; small = 1"
    async with woken(tmp_path, code, max_save_size="4Mi") as (kernel, told):
        await kernel.run("assert holder[0] is large is alias and small == 1")
    assert (told.left_out, not told.is_whole, told.count) == ((("huge", "too large: a save holds 4Mi"),), True, 4)
    assert 3 * MIB < told.size < 4 * MIB


@pytest.mark.parametrize(
    "code",
    [
        "class R:\n def __init__(self, i): self.i = i\nx = [R(i) for i in range(20_000)]",
        "cfg = {'a': 1}; x = [(i, cfg) for i in range(20_000)]",
        "class Grows:\n size = 0\n def __reduce__(self):\n  Grows.size += 2**23\n"
        "  return bytes, (bytes(Grows.size),)\nx = [Grows()] * 20_000",
    ],
)
async def test_a_save_that_outgrows_its_estimate_is_whole(tmp_path, code):
    async with woken(tmp_path, code) as (kernel, told):
        await kernel.run("assert len(x) == 20_000")
    assert (told.left_out, told.shortfall) == ((), None)


async def test_what_variables_share_counts_once_in_the_estimate(tmp_path):
    async with shell(tmp_path) as kernel:
        await kernel.run("X = bytearray(2**22); globals().update({f'col{n}': [X, n] for n in range(20)})")
        assert 4 * MIB < (await kernel.trial()).size < 4.1 * MIB


async def test_a_value_that_changes_after_its_trial_is_named_and_garbles_no_other(tmp_path):
    code = (
        "import os\nos.calls = 0\nclass Fickle:\n def __reduce__(self):\n  os.calls += 1\n"
        "  return int, (1 // (2 - os.calls),)\nfickle = [b'x' * 2**20, Fickle()]; later = b'y' * 2**21"
    )
    async with woken(tmp_path, code) as (kernel, told):
        await kernel.run("assert len(later) == 2**21 and 'fickle' not in globals()")
    assert told.left_out == (("fickle", "saving it raised ZeroDivisionError"),)


async def test_a_value_whose_saving_would_pass_the_memory_limit_is_left_out(tmp_path):
    code = "class Copies:\n def __reduce__(self): return bytes, (b'x' * 2**30,)\ncopies = Copies(); fine = b'y' * 2**26"
    async with woken(tmp_path, code, memory_limit=256 * MIB) as (kernel, told):
        await kernel.run("assert len(fine) == 2**26")
    assert (told.left_out, not told.is_whole) == ((("copies", "saving it needs more memory"),), True)


async def test_many_names_are_counted_past_the_first_two_hundred(tmp_path):
    code = "from hashlib import md5\nglobals().update({f'g\\x1b{n}': md5() for n in range(500)})"
    async with woken(tmp_path, code) as (_, told):
        assert (told.left_out[0], len(told.left_out), told.unnamed) == (("g?0", "a digest in progress"), 200, 300)


async def test_cancelling_a_save_frees_the_kernel_and_leaves_no_file(tmp_path):
    async with shell(tmp_path) as kernel:
        await kernel.run(f"{HANGS}Hangs.__reduce__ = lambda self: (open('began', 'w'), time.sleep(600))\nx = Hangs()")
        saving = asyncio.ensure_future(kernel.save(seconds=3600))
        while not (tmp_path / "began").exists():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        saving.cancel()
        await kernel.run("assert x")
    assert list((tmp_path / "saves").rglob("*.*")) == []
