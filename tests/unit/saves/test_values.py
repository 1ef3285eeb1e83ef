"""Each value either comes back true, or is left out and named. Every case is saved and restored twice."""

import re
import shutil

import pytest
import pytest_asyncio
from eglab.paths import SCIENCE

from .shells import shell, woken

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.xdist_group("saved-values")]

# What the notebook runs before the sleep, and what must hold after it. No two cases use one name.
KEPT = {
    "live globals": ("rate = 1\ndef fee(): return rate", "rate = 2\nassert fee() == 2"),
    "a global that is assigned": ("def bump():\n global bumped\n bumped = 1", "bump()\nassert bumped == 1"),
    "a method's globals": (
        "tax = 1\nclass Bill:\n def total(self): return tax\nbill = Bill()",
        "tax = 5\nassert bill.total() == 5 and type(bill) is Bill",
    ),
    "two names": ("one = [1]; other = one", "assert one is other"),
    "a shared part": ("inner = {}; left = [inner]; right = {'k': inner}; del inner", "assert left[0] is right['k']"),
    "a cycle": ("ping = []; pong = [ping]; ping.append(pong)", "assert ping[0] is pong and pong[0] is ping"),
    "shared instances": (
        "class Row: pass\nall_rows = [Row() for _ in range(9)]; some_rows = all_rows[::2]; a_row = all_rows[0]",
        "assert some_rows[1] is all_rows[2] and a_row is some_rows[0] and type(a_row) is Row",
    ),
    "a long text": ("text = 'x' * 5000; texts = [text]", "assert texts[0] is text"),
    "a shared closure": (
        "def counter():\n n = 0\n def up():\n  nonlocal n\n  n += 1\n return up, lambda: n\nup, count = counter()",
        "up()\nassert count() == 1",
    ),
    "a recursive closure": (
        "def outer():\n def fact(n): return n and n * fact(n - 1) or 1\n return fact\nfactorial = outer()",
        "assert factorial(4) == 24",
    ),
    "defaults and attributes": (
        "def tuned(a: int = 1, *, b=2):\n 'Doc'\n return a + b\ntuned.tag = 7",
        "assert (tuned(), tuned.tag, tuned.__doc__, tuned.__annotations__) == (3, 7, 'Doc', {'a': int})",
    ),
    "super": (
        "class Base:\n def name(self): return 'a'\nclass Child(Base):\n def name(self): return super().name() + 'b'",
        "assert Child().name() == 'ab' and issubclass(Child, Base)",
    ),
    "a dataclass": (
        "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass Point:\n x: int\n"
        " tags: tuple = dataclasses.field(default_factory=tuple)\npoints = {Point(1): 2}",
        "assert points[Point(1)] == 2 and dataclasses.asdict(Point(1)) == {'x': 1, 'tags': ()}",
    ),
    "an enum and a named tuple": (
        "import enum, collections\nclass Hue(enum.Enum):\n RED = 1\n"
        "Pair = collections.namedtuple('Pair', 'a b'); pair = Pair(Hue.RED, 2)",
        "assert pair.a is Hue.RED is Hue(1) and type(pair) is Pair",
    ),
    "an enum whose members hold more": (
        "class Size(enum.Enum):\n S = 1, 'small'\n def __init__(self, rank, label): self.label = label\n"
        "class Mode(enum.IntFlag):\n R = 1\n W = 2\n RW = 3\n READ = 1",
        "assert Size.S.label == 'small' and Mode.READ is Mode.R and Mode.RW is Mode.R | Mode.W",
    ),
    "a typed named tuple": (
        "import typing\nclass Run(typing.NamedTuple):\n seed: int\n rate: float = 0.5\n"
        " def twice(self): return 2 * self.seed\nruns = {'first': Run(1)}",
        "assert type(runs['first']) is Run and runs['first'].twice() == 2 and Run(3) == (3, 0.5)",
    ),
    "a dataclass that is extended later": (
        "@dataclasses.dataclass\nclass Plain:\n x: int",
        "@dataclasses.dataclass\nclass Wider(Plain):\n y: int\n"
        "assert Wider(1, 2).y == 2 and dataclasses.fields(Plain)[0].default is dataclasses.MISSING",
    ),
    "a dict whose keys are its attributes": (
        "class Options(dict):\n def __init__(self, **given): super().__init__(given); self.__dict__ = self\n"
        "options = Options(depth=1)",
        "assert options.depth == 1\noptions.depth = 2\nassert options == {'depth': 2}",
    ),
    "a cached property": (
        "import functools\nclass Costly:\n @functools.cached_property\n def value(self): return []\n"
        "costly = Costly(); costly.value.append(1)",
        "assert costly.value == [1] and Costly().value == []",
    ),
    "a variable that a module uses too": (
        "from mimetypes import suffix_map\nsuffix_map['.before'] = '.txt'",
        "suffix_map['.after'] = '.txt'\nassert {'.before', '.after'} <= __import__('mimetypes').suffix_map.keys()",
    ),
    "slots": (
        "class Slim:\n __slots__ = ('x',)\nslim = Slim(); slim.x = 1",
        "assert slim.x == 1 and not hasattr(slim, '__dict__')",
    ),
    "an abstract class": (
        "import abc\nclass Shape(abc.ABC):\n @abc.abstractmethod\n def area(self): ...",
        "assert Shape.__abstractmethods__ == {'area'}",
    ),
    "a cached function": (
        "import functools\n@functools.lru_cache(maxsize=9)\ndef fib(n): return n if n < 2 else fib(n-1) + fib(n-2)",
        "assert fib(20) == 6765 and fib.cache_info().maxsize == 9",
    ),
    "a library's decorator": (
        "import contextlib\nunit = 'm'\n@contextlib.contextmanager\ndef measured(): yield unit",
        "unit = 'km'\nwith measured() as got: assert got == 'km'",
    ),
    "an exception": (
        "class Failed(Exception):\n def __init__(self, code): super().__init__(f'code {code}')\nfailed = Failed(5)",
        "assert str(failed) == 'code 5'",
    ),
    "a dict's view": ("stock = {'a': 1}; keys = stock.keys()", "stock['b'] = 2\nassert list(keys) == ['a', 'b']"),
    "an iterator": ("letters = iter('abc'); next(letters)", "assert next(letters) == 'b'"),
    "text in memory": ("import io; buffer = io.StringIO('ab'); buffer.read(1)", "assert buffer.read() == 'b'"),
    "open files": (
        "with open('out.txt', 'w') as closed: closed.write('mine')\nreading = open('out.txt'); reading.read(1)\n"
        "logs = {'file': open('out.txt', 'a')}",
        "assert reading.read() == 'ine' and logs['file'].tell() == 4",
    ),
    "imports": (
        "import os.path as osp, xml.dom.minidom\nfrom math import sqrt",
        "assert osp.join('a') and xml.dom.minidom.parseString('<a/>') and sqrt(4) == 2",
    ),
    "a module's own objects": (
        "import os, sys, random, _compat_pickle\nfrom os import environ\nfrom sys import path, stdout\n"
        "from random import randint\nfrom functools import _initial_missing as marker\nscope = globals()",
        "assert environ is os.environ and path is sys.path and stdout is sys.stdout and scope is globals()\n"
        "assert randint is random.randint and marker is __import__('functools')._initial_missing",
    ),
    "shadowed builtins": ("exec = compile = 1", "assert exec == compile == 1"),
    "a private name": ("_mine = 3", "assert _mine == 3"),
    "loading that uses the notebook": (
        "import json\nclass Lazy:\n def __getstate__(self): return '1'\n"
        " def __setstate__(self, state): self.value = json.loads(state)\nlazy = Lazy()",
        "assert lazy.value == 1",
    ),
    "views": (
        "import numpy as np\nbase = np.arange(12.).reshape(3, 4); column = base[::-1, 1]; turned = base.T",
        "base[0, 1] = -1\nassert column[2] == turned[1, 0] == -1 and column[0] == 9",
    ),
    "views of an array with no name": (
        "whole = np.zeros(4); front, back = whole[:3], whole[2:]; del whole",
        "front[2] = 1\nassert back[0] == 1",
    ),
    "windows": (
        "signal = np.arange(9); windows = np.lib.stride_tricks.sliding_window_view(signal, 3)",
        "signal[2] = 50\nassert windows[1].tolist() == [1, 50, 3] and not windows.flags.writeable",
    ),
    "kinds of array": (
        "days = np.arange('2020-01', '2020-02', dtype='M8[D]'); week = days[7:14]\n"
        "records = np.array([(1, 2.5)], 'i4,>f8'); field = records['f1']\n"
        "scalar = np.array(3); empty = np.zeros((0, 2))\n"
        "fortran = np.asfortranarray(np.arange(6).reshape(2, 3)); frozen = np.ones(2); frozen.flags.writeable = False\n"
        "mixed = np.empty_like(np.zeros((2, 3, 4)).transpose(1, 0, 2)); mixed[:] = np.arange(24).reshape(3, 2, 4)",
        "field[0] = 4\nassert records[0][1] == 4 and str(week[0]) == '2020-01-08' and np.shares_memory(days, week)\n"
        "assert scalar == 3 and empty.shape == (0, 2) and fortran.flags.f_contiguous and fortran[1, 0] == 3\n"
        "assert not frozen.flags.writeable and mixed.ravel().tolist() == list(range(24))",
    ),
    "arrays of objects": (
        "member = [1]; things = np.array([member, 'a', None], object); tail = things[1:]",
        "tail[0] = 'b'\nassert things[1] == 'b' and things[0] is member",
    ),
    "subclasses of array": (
        "raw = np.arange(4.); masked = np.ma.masked_array(raw, [0, 1, 0, 0], fill_value=7)\n"
        "table = np.matrix([[1, 2]])",
        "raw[0] = 9\nassert masked.sum() == 14 and masked.filled()[1] == 7 and (table * table.T).item() == 5",
    ),
    "a data frame": (
        "import pandas as pd\ndef make(): return pd.DataFrame({'n': [1, 2], 's': ['a', None],"
        " 'c': pd.Categorical([1, 2]),"
        " 't': pd.to_datetime(['2020-01-01'] * 2, utc=True), 'i': pd.array([1, None])}).set_index('n')\nframe = make()",
        "pd.testing.assert_frame_equal(frame, make())\nframe.iloc[0, 3] = 5",
    ),
    "a long chain and a tangled graph": (
        "import random\nclass Link:\n def __init__(self, to): self.to = to\nchain = None\n"
        "for _n in range(1000): chain = Link(chain)\ngraph = [Link([]) for _n in range(500)]\n"
        "for _n in range(500): graph[_n].to += [graph[_n - 1], *random.Random(_n).sample(graph, 3)]",
        "assert chain.to.to.to and all(graph[n].to[0] is graph[n - 1] for n in range(500))",
    ),
    "a wrapper that passes attributes on": (
        "class Wraps:\n def __init__(self, inner): self.inner = inner\n"
        " def __getattr__(self, name): return getattr(self.inner, name)\nwraps = Wraps([7])",
        "assert wraps.index(7) == 0",
    ),
    "missing values": (
        "blanks = pd.read_csv(io.StringIO('a,b\\nx,1\\n,2\\n,3')); labels = {np.nan: 'none'}",
        "assert len(set(blanks.a)) == 2 and labels[np.nan] == 'none'",
    ),
    "numpy's own generator, as scipy's distributions hold it": (
        "draws = [np.random.mtrand._rand]",
        "assert draws[0].rand() != np.random.rand() and draws[0] is np.random.mtrand._rand",
    ),
    "frames that share until written to": (
        "sales = pd.DataFrame({'a': [1., 2.], 'b': [3., 4.]}); series = sales['a']\n"
        "renamed = sales.rename(columns=str.upper)",
        "series.iloc[0] = 9; sales.iloc[1, 1] = 8\n"
        "assert sales.iloc[0, 0] == (9 if pd.__version__ < '3' else 1)\n"  # in pandas 2 a column is a view
        "assert (renamed.iloc[0, 0], renamed.iloc[1, 1], sales.iloc[1, 1]) == (1, 4, 8)",
    ),
}
LEFT_OUT = {
    "conn": ("import socket; conn = socket.socket()", "a socket"),
    "rows": ("rows = (n for n in range(3)); next(rows)", "a generator that has begun"),
    "held": ("held = {'socket': conn}", "holds a socket"),
    "pipe": ("import multiprocessing; pipe = multiprocessing.Pipe()[0]", "a link to another process"),
    "raises": ("class Raises:\n def __reduce__(self): 1 / 0\nraises = Raises()", "saving it raised ZeroDivisionError"),
    "exits": ("class Exits:\n def __reduce__(self): raise SystemExit\nexits = Exits()", "saving it raised SystemExit"),
    "deep": ("deep = []\nfor _n in range(10**5): deep = [iter(deep)]", "nested too deeply"),
    "unloadable": (
        "class Bad:\n def __reduce__(self): return int, ('x',)\nunloadable = [one, Bad()]",
        "loading it raised ValueError",
    ),
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("values")
    code = "\n".join(before for before, _ in (*KEPT.values(), *LEFT_OUT.values()))
    async with woken(folder, code) as (second, told), shell(folder) as third:
        again, _ = await second.save()
        assert not (await third.restore(again)).left_out
        yield (second, third), dict(told.left_out), folder


@pytest.mark.parametrize("case", KEPT)
async def test_it_comes_back_true(notebook, case):
    for each in notebook[0]:
        await each.run(KEPT[case][1])


@pytest.mark.parametrize("name", LEFT_OUT)
async def test_it_is_left_out_and_named(notebook, name):
    assert notebook[1][name] == LEFT_OUT[name][1]
    await notebook[0][0].run(f"assert {name!r} not in globals()")


async def test_what_needs_a_file_that_has_gone_is_named_and_makes_none(tmp_path):
    code = """import duckdb, sqlalchemy, sqlite3, tempfile
log, lite, duck = open('data/log', 'a'), sqlite3.connect('data/lite'), duckdb.connect('data/duck')
engine, folder = sqlalchemy.create_engine('sqlite:///data/lite'), tempfile.TemporaryDirectory(dir='data')"""
    (data := tmp_path / "data").mkdir()

    def empty():
        shutil.rmtree(data)
        data.mkdir()

    async with woken(tmp_path, code, empty, SCIENCE / "bin/python") as (_, told):
        assert dict(told.left_out).keys() == {"log", "lite", "duck", "engine", "folder"}
        assert all(re.fullmatch("the file .*data/.* is not in the new pod", why) for _, why in told.left_out)
    assert not list(data.iterdir())


async def test_nothing_else_is_left_out_and_no_file_is_touched(notebook):
    assert notebook[1].keys() == LEFT_OUT.keys()
    assert (notebook[2] / "out.txt").read_text() == "mine"
