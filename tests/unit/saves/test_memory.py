"""Large values are saved once and with no copy, and take no more memory after a wake than they did before it."""

import pytest
import pytest_asyncio

from .differential import Kernels

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.xdist_group("memory")]

MB = 10**6
SLACK = 25 * MB  # for our own code, and for what a library sets up when it is first used
PRELOAD = ("numpy", "pandas", "pyarrow", "polars", "torch")
IMPORTS = "import numpy as np, pandas as pd, pyarrow as pa, polars as pl, torch\n"
FREE = """for _name in [name for name in globals() if name[0] != '_' and name not in get_ipython().user_ns_hidden]:
    del globals()[_name]
__import__("ctypes").CDLL(None).malloc_trim(0)"""

# The code, the megabytes of its save, and what must be true after the wake.
LARGE = {
    "numpy": (
        "a = np.arange(15e6); windows = [a[n:] for n in range(1000)]; columns = a.reshape(-1, 10).T",
        120,
        "windows[7][-1] == columns[-1, -1] == 15e6 - 1",
    ),
    "many arrays": ("rows = [np.full(5000, n + 1.) for n in range(3000)]", 120, "rows[-1].sum() == 15e6"),
    "an array of the standard library": ("import array; a = array.array('d', [1]) * 15 * 10**6", 120, "a[-1] == 1"),
    "a slice of a base with no name": ("top = np.arange(15e6)[5:1000]", 0, "top[0] == 5"),
    "zeros that are hardly touched": (
        "a = np.zeros(10**9); a[:: 10**8] = 1; t = torch.empty(10**9, dtype=torch.uint8); t[-1] = 1",
        0,
        "a[:: 10**7].sum() == 10 and t[-1] == 1",
    ),
    "a mapped file": ("m = np.memmap('m', 'f8', 'w+', shape=10**8); m[-1] = 2; tail = m[5:]", 0, "tail[-1] == 2"),
    "pandas": (
        "d = pd.DataFrame(np.random.rand(1_500_000, 10), copy=False); train, test = d.iloc[:10**6], d.iloc[10**6:]\n"
        "for _n in range(14): globals()[f'd{_n}'] = d.rename(columns=str)",
        120,
        "test.iloc[-1, -1] == d.iloc[-1, -1] == d13.iloc[-1, -1]",
    ),
    "pandas' own types": (
        "d = pd.DataFrame({'t': np.arange(4 * 10**6).view('M8[s]'), 'i': pd.array(np.arange(4 * 10**6))})\n"
        "d['z'] = d.t.dt.tz_localize('UTC'); d['c'] = pd.Categorical.from_codes(np.ones(len(d), 'i1'), [1, 2])\n"
        "by = d.set_index('z'); parts = [d.iloc[n::2] for n in range(2)] + [by.iloc[n:] for n in range(5)]",
        100,
        "parts[1].i.iloc[-1] == parts[-1].i.iloc[-1] == 4 * 10**6 - 1",
    ),
    "Arrow's strings": (
        "s = pd.Series(pa.chunked_array([pa.repeat(pa.scalar(x * 112, pa.large_string()), 500_000) for x in 'ab']),"
        " dtype='str'); parts = [s.iloc[n:] for n in range(9)]; table = pa.table({'s': s})",
        120,
        "parts[-1].iloc[-1] == table['s'][-1].as_py() == 'b' * 112",
    ),
    "torch": (
        "x = torch.rand(400_000, 64); batches = list(x.split(4096)); n = x[1:].numpy()\n"
        "model = torch.nn.Linear(2000, 2500); state = model.state_dict()",
        122,
        "batches[-1][-1, -1] == x[-1, -1] == n[-1, -1]",
    ),
    "polars": (
        "s = pl.int_range(15 * 10**6, eager=True); d = s.to_frame('n').with_columns(k=pl.lit('x'))\n"
        "parts = [d[n:] for n in range(9)]; plan = d.lazy(); n = s.to_numpy()",
        120,
        "parts[-1][-1:].row(0) == plan.tail(1).collect().row(0) == (n[-1], 'x')",
    ),
    "polars' own types": (
        "n = pl.int_range(1, 2 * 10**6, eager=True); d = pl.DataFrame({'s': n.cast(str), 't': n.cast(pl.Datetime),"
        " 'c': (n % 9).cast(str).cast(pl.Categorical), 'l': n.reshape((-1, 1)).arr.to_list(),"
        " 'r': n.to_frame().to_struct()}); parts = [d[at:] for at in range(9)]",
        72,
        "parts[-1].row(-1) == d.row(-1) and d['c'][-1] == '1'",
    ),
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def forks(tmp_path_factory):
    made = Kernels(tmp_path_factory.mktemp("memory"))
    yield made
    await made.close()


@pytest_asyncio.fixture(loop_scope="module")
async def kernels(forks):
    await forks.prepare(PRELOAD)
    return forks


async def memory(kernel):
    """The bytes that it uses, without mapped files, and the most since the last call."""
    code = "print(open('/proc/self/status').read()); open('/proc/self/clear_refs', 'w').write('5')"
    reply = await kernel.connection.ask("shell", "execute_request", {"code": code})
    lines = (line.split() for line in reply.content["shown"][0][1].splitlines() if line.endswith("kB"))
    sizes = {name[:-1]: 1024 * int(size) for name, size, _ in lines}
    return sizes["RssAnon"], sizes["VmHWM"] - sizes["RssFile"]


@pytest.mark.parametrize(("code", "megabytes", "check"), LARGE.values(), ids=LARGE)
async def test_it_is_saved_once_and_with_no_copy(kernels, code, megabytes, check):
    async with kernels.kernel(0) as kernel:
        empty, _ = await memory(kernel)
        await kernel.run(IMPORTS + code)
        before, _ = await memory(kernel)
        limit = max(int(before / 0.8), before + 70 * MB)
        foretold = await kernel.trial(memory_limit=limit)
        save, saved = await kernel.save(memory_limit=limit)
        _, peak = await memory(kernel)
    assert (foretold.left_out, saved.left_out) == ((), ())
    assert [foretold.size / MB, save.size / MB] == pytest.approx([megabytes] * 2, abs=6)
    assert peak < before + SLACK
    async with kernels.kernel(1) as kernel:
        assert (await kernel.restore(save, memory_limit=limit)).left_out == ()
        after, peak = await memory(kernel)
        await kernel.run(f"assert {check}")
        await kernel.run(f"import gc; gc.disable()\n{FREE}")
        freed, _ = await memory(kernel)
    assert max(after, peak) < min(1.1 * before, empty + megabytes * MB + SLACK)
    assert freed < empty + SLACK


@pytest.mark.parametrize(
    "value",
    [
        "pl.int_range(10**7, eager=True).to_frame().lazy().filter(pl.first() > 1)",
        "pl.col('a').is_in(pl.int_range(10**7, eager=True).implode())",
        "pl.LazyFrame({'a': [1]}).filter(pl.col('a').is_in(pl.int_range(10**7, eager=True).implode()))",
        "Copies()",
    ],
    ids=[
        "a plan over a large frame",
        "an expression with a series",
        "a plan with a series",
        "a copy that torch is refused",
    ],
)
async def test_a_value_that_needs_a_copy_is_named_for_memory_and_kills_nothing(kernels, value):
    copies = "class Copies:\n def __reduce__(self): return len, (torch.empty(10**8),)\n"
    async with kernels.kernel(0) as kernel:
        await kernel.run(f"{IMPORTS}{copies}large = {value}; small = pl.Series([1])")
        told = await kernel.trial(memory_limit=(await memory(kernel))[0] + 100 * MB)
        assert (told.left_out, told.shortfall) == ((("large", "saving it needs more memory"),), "memory")
        assert (await kernel.trial(memory_limit=2**32)).left_out == ()


async def test_copies_that_values_make_of_themselves_do_not_pile_up(kernels):
    copies = "class Copies:\n def __reduce__(self): return len, (np.ones(5 * 10**6),)\n"
    async with kernels.kernel(0) as kernel:
        await kernel.run(f"{IMPORTS}{copies}a, b, c, d, e = (Copies() for _ in range(5))")
        assert (await kernel.trial(memory_limit=(await memory(kernel))[0] + 100 * MB)).left_out == ()


async def test_a_backward_pass_through_a_lost_graph_fails(kernels):
    async with kernels.kernel(0) as kernel:
        await kernel.run(f"{IMPORTS}w = torch.ones(2, requires_grad=True); hidden = w * 2; held = [hidden[0], w.sum()]")
        save, _ = await kernel.save()
    async with kernels.kernel(1) as kernel:
        await kernel.restore(save)
        await kernel.run("assert [each.item() for each in held] == [2, 2] and hidden.tolist() == [2, 2]")
        for loss in ("held[0]", "held[1]", "(hidden + w).sum()"):
            with pytest.raises(AssertionError, match="autograd graph was not kept"):
                await kernel.run(f"{loss}.backward()")
        assert (await kernel.trial()).left_out == ()


async def test_a_mapped_file_that_has_gone_is_named(kernels):
    async with kernels.kernel(0) as kernel:
        await kernel.run(f"{IMPORTS}m = np.memmap('numbers', 'u1', 'w+', shape=9)")
        save, _ = await kernel.save()
        await kernel.run("import os; os.remove('numbers')")
    async with kernels.kernel(1) as kernel:
        assert (await kernel.restore(save)).left_out == (("m", "its mapped file numbers is gone, or shorter"),)


async def test_a_device_s_storage_goes_through_the_host_in_slices(kernels):
    """There is no GPU, so this storage only says that it is not the host's."""
    code = """class Elsewhere(str):
    type = 'cuda'
class Storage(torch.UntypedStorage):
    device = Elsewhere('cpu')
storage = Storage(40 * 10**6 + 8); torch.empty(0, dtype=torch.int64).set_(storage).copy_(torch.arange(5 * 10**6 + 1))"""
    async with kernels.kernel(0) as kernel:
        await kernel.run(IMPORTS + code)
        before, _ = await memory(kernel)
        save, _ = await kernel.save()
        assert (await memory(kernel))[1] < before + SLACK
    async with kernels.kernel(1) as kernel:
        await kernel.restore(save)
        await kernel.run("assert torch.empty(0, dtype=torch.int64).set_(storage).equal(torch.arange(5 * 10**6 + 1))")


RANDOM_VIEWS = """
import random
def views(seed):
    '''Random views of views, across the libraries.'''
    rng = random.Random(seed)
    size = rng.choice([48, 4800, 240_000])
    numbers = np.arange(size) * (np.arange(size) // 1500 % 2 if rng.random() < 0.5 else 1)
    found = [rng.choice([
        lambda: numbers, lambda: torch.tensor(numbers), lambda: pl.Series(numbers) + 0,
        lambda: pa.array(numbers.tolist()), lambda: bytearray(numbers), lambda: numbers.reshape(4, -1).copy('F'),
    ])()]
    def cut(value, steps=(1,)):
        low, high = sorted(rng.sample(range(len(value) + 1), 2))
        return value[low:high][:: rng.choice(steps)]
    ways = {
        np.ndarray: [
            lambda a: cut(a, (1, 1, 2, -1, -3)), lambda a: a.T, lambda a: a.reshape(-1), lambda a: a.reshape(-1, 1),
            lambda a: np.broadcast_to(a, (2, *a.shape))[1], lambda a: a.view(np.ma.MaskedArray).data,
            lambda a: torch.from_numpy(a) if a.flags.writeable and min(a.strides) > 0 else a,
            lambda a: pa.array(a.ravel()), lambda a: pl.Series(a.ravel()), lambda a: memoryview(a.ravel()),
            lambda a: pd.Series(a.ravel(), copy=False),
        ],
        torch.Tensor: [lambda t: cut(t, (1, 2)), lambda t: t.numpy(), lambda t: t.detach(), lambda t: t[None]],
        pa.Int64Array: [cut, lambda a: a.to_numpy(), pl.Series],
        pl.Series: [cut, lambda s: s.to_numpy(), lambda s: s.to_arrow()],
        pd.Series: [lambda s: cut(s.values), lambda s: s.iloc[::2]],
        bytearray: [lambda b: np.frombuffer(b, 'i8'), lambda b: torch.frombuffer(b, dtype=torch.int64)],
        memoryview: [lambda m: cut(m, (1, -2)), np.asarray],
    }
    for _ in range(10):
        value = rng.choice(found)
        found.append(rng.choice(ways[type(value)])(value))
    return rng.sample(found, rng.randint(2, 8))

def seen(values):
    '''What each shows after a write through each of the others.'''
    arrays = [np.frombuffer(each, 'i8') if type(each) is bytearray else np.asarray(each) for each in values]
    found = [(type(value), each.shape, each.flags.writeable) for value, each in zip(values, arrays)]
    for number, target in enumerate(arrays):
        if target.flags.writeable:
            target += number + 1
        found += [each.tobytes() for each in arrays]
    return found
"""


async def test_random_views_share_as_before(kernels):
    """The values of one seed are spread over several variables."""
    spread = "for _seed in range(150): a[_seed], b[_seed], *c[_seed] = views(_seed)"
    async with kernels.kernel(0) as kernel:
        await kernel.run(f"{IMPORTS}{RANDOM_VIEWS}a, b, c = {{}}, {{}}, {{}}\n{spread}")
        save, _ = await kernel.save()
    async with kernels.kernel(1) as kernel:
        assert (await kernel.restore(save)).left_out == ()
        await kernel.run("for n in a: assert seen([a[n], b[n], *c[n]]) == seen(views(n)), n")


RANDOM_COLUMNS = """
import random
def column(seed):
    '''A random slice of a random nested column, with nulls.'''
    rng = random.Random(seed)
    def kind(depth):
        plain = [
            (pl.Int16, lambda: rng.randrange(99)), (pl.Boolean, lambda: rng.random() < 0.5),
            (pl.String, lambda: 'x' * rng.randrange(30)), (pl.Categorical, lambda: rng.choice('abc')),
        ]
        if not depth or rng.random() < 0.2:
            dtype, make = rng.choice(plain)
        else:
            (one, first), (two, second) = kind(depth - 1), kind(depth - 1)
            dtype, make = rng.choice([
                (pl.List(one), lambda: [first() for _ in range(rng.randrange(4))]),
                (pl.Array(one, 2), lambda: [first(), first()]),
                (pl.Struct({'a': one, 'b': two}), lambda: {'a': first(), 'b': second()}),
            ])
        return dtype, lambda: None if rng.random() < 0.2 else make()
    dtype, make = kind(2)
    whole = pl.DataFrame([{'c': make()} for _ in range(40)], {'c': dtype})['c']
    return pl.concat([whole.slice(rng.randrange(30), rng.randrange(20)) for _ in range(2)], rechunk=False)
"""


async def test_very_many_tiny_polars_values(kernels):
    code = "frames = [pl.DataFrame({'a': [n]}) for n in range(1100)]; columns = [each['a'] for each in frames]"
    async with kernels.kernel(0) as kernel:
        await kernel.run(IMPORTS + code)
        save, _ = await kernel.save()
    async with kernels.kernel(1) as kernel:
        await kernel.restore(save)
        await kernel.run("assert pl.concat(frames)['a'].to_list() == pl.concat(columns).to_list() == list(range(1100))")


async def test_random_polars_columns_are_as_before(kernels):
    async with kernels.kernel(0) as kernel:
        await kernel.run(f"{IMPORTS}{RANDOM_COLUMNS}columns = [column(seed) for seed in range(300)]")
        save, _ = await kernel.save()
    async with kernels.kernel(1) as kernel:
        assert (await kernel.restore(save)).left_out == ()
        await kernel.run(
            "for n, each in enumerate(columns):\n"
            " assert (each.dtype, each.to_list()) == (column(n).dtype, column(n).to_list()), n"
        )
