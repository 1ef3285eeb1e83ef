"""What differs on the oldest and the newest Python that a kernel may have. Every case is saved and restored twice."""

import pytest
from eglab.paths import NEWEST_IPYTHON, OLDEST_IPYTHON

from .shells import shell, woken

SOURCE = {
    "source lines": (
        "import inspect, linecache, traceback\ndef fails():\n return 1 / 0",
        "linecache.checkcache()\nassert '1 / 0' in inspect.getsource(fails)\n"
        "try: fails()\nexcept ZeroDivisionError: assert 'return 1 / 0' in traceback.format_exc()",
    ),
    "annotations": (
        "import typing\ndef plain(x: int) -> 'str': pass\nclass Plain:\n x: int",
        "assert plain.__annotations__ == {'x': int, 'return': 'str'} and Plain.__annotations__ == {'x': int}",
    ),
}
LATE_TYPES = {
    "a dataclass that names itself": (
        "import dataclasses\n@dataclasses.dataclass\nclass Node:\n value: int\n next: Node | None = None\n"
        "chain = Node(1, Node(2))",
        "assert chain == Node(1, Node(2)) and typing.get_type_hints(Node)['next'] == Node | None\n"
        "assert dataclasses.fields(Node)[1].type.evaluate() == Node | None\n"
        "assert inspect.signature(Node).parameters['value'].annotation is int",
    ),
    "an abstract dataclass with slots": (
        "import abc\n@dataclasses.dataclass(slots=True)\nclass Link(abc.ABC):\n to: list[Link]\nlink = Link([])",
        "assert link == Link([]) and typing.get_type_hints(Link) == {'to': list[Link]}",
    ),
    "an abstract generic dataclass": (
        "@dataclasses.dataclass\nclass Branch[T](abc.ABC):\n Leaf = int\n rest: Branch[T] | Leaf",
        "assert dataclasses.fields(Branch)[0].type.evaluate() == Branch[Branch.__type_params__[0]] | int",
    ),
    "a name that is not defined yet": (
        "def later(x: Undefined) -> int: return 1\nclass Later:\n x: Undefined",
        "Undefined = str\nassert later.__annotations__ == {'x': str, 'return': int}\n"
        "assert Later.__annotations__ == {'x': str} and later(0) == 1",
    ),
    "annotations that were read and changed": (
        "Old = int\ndef read(x: Old): pass\nread.__annotations__['y'] = str; del Old",
        "assert read.__annotations__ == {'x': int, 'y': str}",
    ),
    "a method's annotations": (
        "class Shape(abc.ABC):\n Unit = float\n def grow(self, by: Unit) -> Shape: return self",
        "assert Shape.grow.__annotations__ == {'by': float, 'return': Shape}",
    ),
    "a wrapper": (
        "import functools\ndef inner(x: Missing): return 1\n@functools.wraps(inner)\ndef outer(x): return inner(x)",
        "Missing = int\nassert outer(0) == 1 and outer.__annotations__ == {'x': int}",
    ),
    "tuples, dicts and enums": (
        "import enum\nclass Pair(typing.NamedTuple):\n rest: Pair | None\nclass Tree(typing.TypedDict):\n up: Tree\n"
        "class Side(enum.Enum):\n label: str\n LEFT = 1\npair = Pair(Pair(None))",
        "assert pair.rest.rest is None and typing.get_type_hints(Pair) == {'rest': Pair | None}\n"
        "assert typing.get_type_hints(Tree) == {'up': Tree} and Side.__annotations__ == {'label': str}",
    ),
    "an alias": (
        "type Row = list[int]\nrows = [Row, Row | None]\ndef takes(row: Row): pass",
        "assert Row.__value__ == list[int] and rows == [Row, Row | None] and takes.__annotations__['row'] is Row\n"
        "assert (Row.__name__, Row.__module__) == ('Row', '__main__')",
    ),
    "an alias that holds itself, and an undefined name": (
        "type Json = list[Json] | NotYet",
        "NotYet = int\nassert Json.__value__ == list[Json] | int",
    ),
    "a generic alias": (
        "type Nest[T: int, K: (str, bytes), *Ts, **P = [int]] = tuple[T, Nest[T], *Ts] | typing.Callable[P, K]",
        "T, K, Ts, P = Nest.__type_params__\n"
        "assert (T.__bound__, K.__constraints__, P.__default__) == (int, (str, bytes), [int])\n"
        "assert Nest.__value__ == tuple[T, Nest[T], *Ts] | typing.Callable[P, K]",
    ),
    "aliases in a class and from a call": (
        "class Table(abc.ABC):\n Cell = int\n type Column = list[Cell]\nMade = typing.TypeAliasType('Made', set[int])",
        "assert Table.Column.__value__ == list[int] and (Made.__value__, Made.__module__) == (set[int], '__main__')",
    ),
    "a generic function and class": (
        "def first[T](items: list[T]) -> T: return items[0]\nclass Box[T]:\n item: T\nbox = Box[int]()",
        "assert first.__annotations__['return'] is first.__type_params__[0]\n"
        "assert Box.__annotations__['item'] is Box.__type_params__[0] and type(box) is Box",
    ),
}


@pytest.mark.parametrize(
    ("folder", "versions", "cases"),
    [
        (OLDEST_IPYTHON, "sys.version_info < (3, 9) and IPython.version_info < (8,)", SOURCE),
        (NEWEST_IPYTHON, "sys.version_info >= (3, 14)", SOURCE | LATE_TYPES),
    ],
    ids=["oldest", "newest"],
)
async def test_source_lines_and_types_come_back(tmp_path, folder, versions, cases):
    if not (python := folder / "bin/python").exists():
        pytest.skip("needs other Pythons: run `make prepare ARGS=other_ipythons` as root")
    code = "\n".join(before for before, _ in cases.values())
    async with woken(tmp_path, code, python=python) as (second, told), shell(tmp_path, python) as third:
        assert told.left_out == ()
        assert (await third.restore((await second.save())[0])).left_out == ()
        await third.run(f"import sys, IPython; assert {versions}")
        for _, after in cases.values():
            await second.run(after)
            await third.run(after)
