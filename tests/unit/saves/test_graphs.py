"""What variables share, however much data that is, and in which order they load."""

import os
from pathlib import Path

import pytest
from eglab.paths import NEWEST_IPYTHON, OLDEST_IPYTHON

from ..builders import MIB
from .shells import shell, woken

SEEDS = int(os.environ.get("GRAPH_SEEDS", 30))
GRAPHS = (
    Path(__file__).with_name("random_graphs.py").read_text().replace(", strict=False", "").replace(", strict=True", "")
)
SAME_HASHES = {"PYTHONHASHSEED": "0"}  # as in a kernel's pods
RESIDENT = "int(open('/proc/self/statm').read().split()[1]) * 4096"
ROW = "class Row:\n def __init__(self, n): self.n, self.name = n, f'row {n}'\n"


@pytest.mark.parametrize(
    ("python", "seeds"), [(None, SEEDS), (OLDEST_IPYTHON, SEEDS // 4), (NEWEST_IPYTHON, SEEDS // 4)]
)
async def test_random_graphs_come_back_with_the_same_contents_and_identities(tmp_path, python, seeds):
    if python and not python.exists():
        pytest.skip("needs other Pythons: run `make prepare ARGS=other_ipythons` as root")
    which = [python / "bin/python"] if python else []
    async with shell(tmp_path, *which, **SAME_HASHES) as first, shell(tmp_path, *which, **SAME_HASHES) as second:
        await first.run(GRAPHS)
        for seed in range(seeds):
            await first.run(f"made = make_graph({seed}); globals().update(made); names = list(made); del made")
            saved, _ = await first.save(must_be_whole=True)
            assert (await second.restore(saved)).left_out == (), seed
            described = "'\\n'.join(describe({name: globals().pop(name) for name in names}))"
            for number, each in enumerate((first, second)):
                await each.run(f"__import__('pathlib').Path('{number}.txt').write_text({described})\nNone")
            before, after = ((tmp_path / f"{number}.txt").read_text().splitlines() for number in range(2))
            assert next((pair for pair in zip(before, after, strict=False) if pair[0] != pair[1]), None) is None, seed
            assert len(before) == len(after), seed


@pytest.mark.parametrize(
    ("code", "check"),
    [
        (f"{ROW}rows = [Row(n) for n in range(10**6)]", "rows[-1].name == 'row 999999' and type(rows[0]) is Row"),
        (
            f"{ROW}rows = [Row(n) for n in range(400_000)]; train, test = rows[:300_000], rows[::-4]",
            "test[-1] is train[3] is rows[3]",
        ),
        (
            f"{ROW}rows = [Row(n) for n in range(400_000)]\n"
            "for row in rows: row.table = rows; row.up = rows[row.n // 2]",
            "rows[9].up is rows[4] and rows[-1].table is rows",
        ),
        (
            "texts = [f'{n}é' + 'x' * 1000 for n in range(100_000)]\n"
            "ordered, index, pairs = sorted(texts), dict.fromkeys(texts[::2]), list(enumerate(texts))",
            "ordered[0] is texts[0] is next(iter(index)) is pairs[0][1]",
        ),
        ("a = {'blob': b'x' * 10**8}; b, c = dict(a), [dict(a)]", "a['blob'] is b['blob'] is c[0]['blob']"),
        ("grid = [[0.5] * 3000 for _ in range(3000)]; flat = [n / 3 for n in range(10**6)]", "grid[9] is not grid[8]"),
        (
            "records = [{'id': n, 'tags': [f't{n}', None], 'at': (n / 2, 1)} for n in range(300_000)]",
            "records[4]['at']",
        ),
    ],
    ids=["instances", "halves", "cycles", "texts", "bytes", "numbers", "records"],
)
async def test_a_woken_kernel_uses_no_more_memory_and_a_save_takes_little(tmp_path, code, check):
    async with shell(tmp_path) as first, shell(tmp_path) as second:
        await first.run(f"{code}\nused = {RESIDENT}")
        saved, _ = await first.save(must_be_whole=True)
        assert (await second.restore(saved)).left_out == ()
        await second.run(f"assert {check}\nassert (now := {RESIDENT}) < 1.1 * used, (now, used)")


@pytest.mark.parametrize(
    "code",
    [
        f"{ROW}rows = [Row(n) for n in range(10**6)]; words = [f'wörd {{n}}' for n in range(10**6)]",
        "texts = [f'some text number {n}' for n in range(4 * 10**6)]; backwards, half = texts[::-1], texts[::2]",
    ],
    ids=["held once", "shared"],
)
async def test_small_objects_are_saved_near_the_limit_and_the_memory_is_given_back(tmp_path, code):
    async with shell(tmp_path) as kernel:
        await kernel.run(f"{code}\nused = {RESIDENT}; open('used', 'w').write(str(used))")
        limit = int((tmp_path / "used").read_text()) * 4 // 3
        saved, told = await kernel.save(must_be_whole=True, memory_limit=limit, seconds=300)
        assert saved and told.left_out == ()
        await kernel.run(f"assert (now := {RESIDENT}) < 1.1 * used, (now, used)")


async def test_each_shared_object_is_tried_as_often_however_many_variables_hold_it(tmp_path):
    code = (
        "import os\nos.calls = 0\nclass Counted:\n def __reduce__(self): os.calls += 1; return int, ()\n"
        "shared = [[Counted()] for _ in range(100)]; globals().update({f'v{n}': [shared, n] for n in range(300)})"
    )
    async with shell(tmp_path) as kernel:
        await kernel.run(code)
        await kernel.save()
        await kernel.run("assert 100 <= os.calls <= 300, os.calls")


async def test_random_halves_of_a_list_make_a_small_save_of_few_parts(tmp_path):
    code = (
        "import random\nrows = [{'n': n, 'text': str(n) * 20} for n in range(50_000)]\n"
        "globals().update({f'half{n}': random.Random(n).sample(rows, 25_000) for n in range(20)})"
    )
    async with woken(tmp_path, code) as (kernel, told):
        await kernel.run("assert all(row is rows[row['n']] for row in half7)")
    assert told.size < 8 * MIB


async def test_one_bad_row_costs_only_the_variables_that_hold_it(tmp_path):
    code = (
        f"{ROW}import socket\nrows = [Row(n) for n in range(5000)]; rows[4000].link = [socket.socket()]\n"
        "head, tail, some = rows[:3000], rows[3000:], [rows[5], rows[4001]]"
    )
    async with woken(tmp_path, code) as (kernel, told):
        await kernel.run("assert head[5] is some[0] and some[1].n == 4001")
    assert dict(told.left_out) == {"rows": "holds a socket", "tail": "holds a socket"}


async def test_an_object_that_only_a_reducer_shows_to_be_shared_stays_shared(tmp_path):
    code = (
        "class Cursor:\n def __getstate__(self): return {'row': rows[7]}\n"
        "rows = [[n] for n in range(2000)]; cursors = [[None] * 3000, [Cursor()]] + [0] * 3000"
    )
    async with woken(tmp_path, code) as (kernel, _):
        await kernel.run("assert cursors[1][0].row is rows[7]")


async def test_a_chain_of_any_depth_comes_back(tmp_path):
    code = (
        f"{ROW}nested = []\nfor n in range(30_000): nested = [n, nested]\n"
        "last = first = Row(0)\nfor n in range(1, 10_000): last.next = Row(n); last.next.back = last; last = last.next"
    )
    async with woken(tmp_path, code) as (kernel, told):
        await kernel.run("assert nested[1][1][0] == 29_997 and last.back.next is last and first.next.back is first")
    assert told.left_out == ()


@pytest.mark.parametrize(
    "loading",
    [
        "def __setstate__(self, state): self.n = len(VOCAB)",
        "def __setstate__(self, state): self.n = self.count()\n def count(self): return helper()",
        "def __setstate__(self, state): self.n = len(globals()['VOC' + 'AB'])",
        "def __reduce__(self): return remake, ()",
    ],
)
async def test_a_value_loads_after_the_variables_that_its_loading_code_reads(tmp_path, loading):
    code = (
        "RATE = list(range(5000))\nclass Vocab(dict):\n def __setstate__(self, state): self.rate = len(RATE)\n"
        "VOCAB = Vocab({str(n): n for n in range(1000)}); VOCAB.rate = 0\ndef helper(): return len(VOCAB)\n"
        "def remake():\n made = Model(); made.n = helper(); return made\n"
        f"class Model:\n {loading}\nmodels = [Model()]; models[0].a = 1"
    )
    async with woken(tmp_path, code) as (kernel, told):
        assert told.left_out == ()
        await kernel.run("assert models[0].n == 1000 and VOCAB.rate == 5000")


async def test_a_trial_holds_on_to_nothing_and_says_what_only_a_wake_can_show(tmp_path):
    code = (
        f"{ROW}import gc, weakref\nclass Model:\n def __setstate__(self, state): pass\n"
        "row = Row(1); rows = [row, row]; models = [Model()]; gc.disable()"
    )
    async with shell(tmp_path) as kernel:
        await kernel.run(code)
        [remark] = (await kernel.trial()).remarks
        await kernel.run("watched = weakref.ref(row); del row, rows; assert watched() is None")
    assert remark.endswith(": models.")


async def test_sets_are_whole_where_the_hashes_have_changed(tmp_path):
    code = "few, many = set('abcdefgh'), [frozenset(map(str, range(n))) for n in range(600)]; many[9] = few"
    async with shell(tmp_path, PYTHONHASHSEED="1") as first, shell(tmp_path, PYTHONHASHSEED="2") as second:
        await first.run(code)
        await second.restore((await first.save())[0])
        await second.run("assert many[9] is few and all(letter in few for letter in 'abcdefgh')")
        await second.run("assert all(str(n) in many[599] for n in range(599)) and len(many[599]) == 599")
