"""A kernel that has slept behaves as one that has not, or its user is told. `differential.py` explains the cases.

Run one file of cases with `-k "stdlib:"`, and one case with words of its title, joined by `_`.
"""

import re

import pytest
import pytest_asyncio
from eglab.paths import NEWEST_IPYTHON, OLDEST_IPYTHON, SCIENCE

from .differential import Kernels, all_cases, faults, parse

pytestmark = pytest.mark.asyncio(loop_scope="module")

CASES = sorted(all_cases(), key=lambda case: case.preload)
LEAST_CASES, LEAST_TRUE = 200, 0.9


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def kernels(request, tmp_path_factory):
    made = Kernels(tmp_path_factory.mktemp("differential"), getattr(request, "param", SCIENCE))
    yield made
    await made.close()


def _parameter(case):
    group = pytest.mark.xdist_group("-".join(["differential", *case.preload]))
    return pytest.param(case, id=re.sub(r"[^\w:]+", "_", case.title.replace(": ", ":", 1)), marks=group)


@pytest.mark.parametrize("case", [_parameter(case) for case in CASES])
async def test_it_is_true_or_named(kernels, case):
    if found := await faults(kernels, case):
        pytest.fail("\n".join(found), pytrace=False)


@pytest.mark.parametrize("case", [_parameter(case) for case in CASES if case.is_for_every_python])
@pytest.mark.parametrize("kernels", [OLDEST_IPYTHON, NEWEST_IPYTHON], ids=["oldest", "newest"], indirect=True)
async def test_on_other_pythons(kernels, case):
    await test_it_is_true_or_named(kernels, case)


async def test_nearly_all_are_true():
    assert len({case.title for case in CASES}) == len(CASES) >= LEAST_CASES
    assert sum(not case.named for case in CASES) >= LEAST_TRUE * len(CASES)


LOSSY = "class Lossy:\n def __reduce__(self): return {}\nx = Lossy()\n# sleep\n"


@pytest.mark.xdist_group("differential")
@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (LOSSY.format("int, ()") + "type(x).__name__", "Awake it shows result"),
        (LOSSY.format("int, ()") + "print(type(x))", "Awake it shows stdout"),
        (LOSSY.format("int, ()") + "# raises\nx.missing", "Awake it shows error"),
        (LOSSY.format("1 / 0") + "1", "Not expected to be named: x"),
        (LOSSY.format("eval, ('1 / 0',)") + "1\n# named: x", "%kernel named []"),
        ("x = 1\n# sleep\nx\n# named: x", "Not named: x"),
        ("x = 1\n# sleep\ny", "The case is broken"),
        ("x = 1\n# sleep\ny = x", "The case is broken"),
    ],
    ids=["result", "output", "error", "named", "not foretold", "not named", "fails awake", "shows nothing"],
)
async def test_the_comparison_can_fail(kernels, text, fault):
    [found] = await faults(kernels, *parse(f"## a fault\n{text}"))
    assert found.startswith(fault)
