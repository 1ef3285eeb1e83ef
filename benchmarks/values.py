"""Saving many small objects, beside `pickle.dump` to a file in the same pod, and how the time grows with the input."""

from eglab.kernelspecs import SCIENCE_IMAGE
from eglab.notebook import Notebook
from eglab.scenes import await_state

from .meters import rest, seconds
from .sites import OURS, Site, compute, in_turns, site
from .tables import Figures, Table, median_at_most

ROW = "class Row:\n def __init__(self, n): self.n, self.name = n, f'row {n}'\n"
SHARED = "data = [{'n': n} for n in range(N // 10)]\n"
# Each makes `data` from N objects.
VALUES = {
    "Short strings": "data = [f'word {n}' for n in range(N)]",
    "Small dicts": "data = [{'id': n, 'name': f'user {n}', 'score': n / 7} for n in range(N)]",
    "Instances": ROW + "data = [Row(n) for n in range(N)]",
    "Three columns of strings": "import pandas\n"
    "data = pandas.DataFrame({c: pandas.Series([f'{c} {n}' for n in range(N)], dtype=object) for c in 'abc'})",
}
# Each makes V variables, for the smaller V given here and for ten times as many.
GROWING = {
    "Variables that share with a neighbour": (
        1000,
        "data = [[n] for n in range(V + 1)]\nglobals().update({f'v{n}': data[n : n + 2] for n in range(V)}); del data",
    ),
    "Variables that cannot be saved": (
        1000,
        "globals().update({f'v{n}': __import__('hashlib').md5() for n in range(V)})",
    ),
    "Variables that hold one list": (10, SHARED + "globals().update({f'v{n}': [data] for n in range(V)})"),
    "Random halves of one list": (
        4,
        SHARED + "import random\nglobals().update({f'v{n}': random.sample(data, len(data) // 2) for n in range(V)})",
    ),
}
AGAINST_PICKLE, MEMORY, TENFOLD = "{}: save ÷ pickle.dump", "{}: woken ÷ former memory", "{}: ten times as many ÷ one"
DUMP = "import pickle\nwith open('/tmp/data', 'wb') as file: pickle.dump(data, file, 5)"
RESIDENT = "print(open('/proc/self/statm').read().split()[1])"


def run(rounds: int = 5, objects: int = 2_000_000) -> Table:
    targets = {TENFOLD.format(name): median_at_most(11) for name in GROWING}
    for name in VALUES:
        targets |= {AGAINST_PICKLE.format(name): median_at_most(1.5), MEMORY.format(name): median_at_most(1.1)}
    with site(OURS) as where:
        where.warm_up()
        spec = where.spec(SCIENCE_IMAGE, memory_limit="2Gi")
        measured = in_turns(rounds, lambda _: _round(where, spec, objects), [OURS])
    table = Table(f"Saves of {objects:,} small objects, and of many variables (rounds: {rounds})", [OURS])
    table.add_rounds(measured, targets)
    return table


def _round(where: Site, spec: str, objects: int) -> Figures:
    figures: Figures = {}
    for name, code in VALUES.items():
        # pickle.dump has a kernel of its own, since it leaves each instance a dict.
        notebook = _holding(where, spec, f"N = {objects}\n{code}")[1]
        dump = seconds(lambda: compute(notebook, DUMP))  # noqa: B023
        kernel, notebook = _holding(where, spec, f"N = {objects}\n{code}")
        former = _resident(notebook)
        figures[f"{name}: save (s)"] = save = _save(where, kernel, notebook)
        figures[AGAINST_PICKLE.format(name)] = save / dump
        figures[MEMORY.format(name)] = _resident(notebook) / former
        where.gateway.delete_kernels()
    for name, (count, code) in GROWING.items():
        few, many = (
            _save(where, *_holding(where, spec, f"N, V = {objects}, {n}\n{code}")) for n in (count, 10 * count)
        )
        figures |= {f"{name}: save of {10 * count:,} (s)": many, TENFOLD.format(name): many / few}
    where.clear()
    return figures


def _holding(where: Site, spec: str, code: str) -> tuple[str, Notebook]:
    kernel, notebook = where.first_result(spec)
    compute(notebook, code)
    rest()
    return kernel, notebook


def _save(where: Site, kernel: str, notebook: Notebook) -> float:
    """From the gateway's first request until the save is in the store."""
    earlier = where.gateway.metrics()["eg_proxies_save_seconds_sum"]
    notebook.run("%kernel sleep", 180)
    await_state(where.gateway, kernel, "suspended")
    return where.gateway.metrics()["eg_proxies_save_seconds_sum"] - earlier


def _resident(notebook: Notebook) -> int:
    return int(notebook.run(RESIDENT, 180).text.split()[-1])
