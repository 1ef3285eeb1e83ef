"""The state of libraries and of the process. `cases/settings*.txt` has each kind of it."""

import pytest
from eglab.paths import NEWEST_IPYTHON, OLDEST_IPYTHON, SCIENCE

from eg_proxies.messaging.kernel_code import run_in_kernel

from .shells import shell, woken

CAPTURE = """import os, sys
os.dup2(os.open('heard', os.O_CREAT | os.O_WRONLY), 1); os.dup2(1, 2); sys.stdout.reconfigure(line_buffering=True)"""


async def restored(folder, code, **limits):
    """Returns the remarks of a wake, and what its next cell shows."""
    async with shell(folder) as first, shell(folder) as second:
        await first.run(f"kept = 1\n{code}")
        saved, _ = await first.save()
        await second.run(CAPTURE)
        told = await second.restore(saved, **limits)
        await second.run("assert kept == 1")
    assert (told.left_out, told.failure) == ((), "")
    return told.remarks, (folder / "heard").read_text()


async def test_on_wake_sees_the_variables_and_settings_and_what_it_sets_stays(tmp_path):
    code = (
        "import json, warnings\njson.RATE = 2; calls = []\n"
        "def on_wake(): calls.append(json.RATE); warnings.filterwarnings('error', 'mine')"
    )
    async with woken(tmp_path, code) as (second, told), shell(tmp_path) as third:
        await second.run("assert calls == [2] and warnings.filters[0][1].pattern == 'mine'")
        await second.restore(second.saved, only=[])
        await second.trial()
        await third.restore((await second.save())[0])
        await third.run("assert calls == [2, 2]")
    assert told.remarks == ()


async def test_on_wakes_output_and_traceback_come_under_the_next_cell(tmp_path):
    remarks, shown = await restored(tmp_path, "def on_wake():\n print('connecting'); raise ValueError('no route')")
    assert remarks == ("on_wake() raised ValueError.",)
    assert shown.startswith("connecting\nTraceback") and shown.endswith("ValueError: no route\n")
    assert "eg_proxies" not in shown


@pytest.mark.parametrize(
    ("code", "remark"),
    [
        ("def on_wake(): time.sleep(600)", "was stopped"),
        ("def on_wake():\n while True:\n  try: time.sleep(600)\n  except: pass", "was stopped"),
        ("def on_wake():\n while True: print('more')", "was stopped"),
        ("def on_wake(): raise SystemExit", "raised SystemExit"),
        ("def on_wake(needed): pass", "raised TypeError"),
        ("async def on_wake(): pass", "was not called"),
    ],
)
async def test_an_on_wake_that_goes_wrong_costs_nothing_else(tmp_path, code, remark):
    [said], _ = await restored(tmp_path, f"import time\n{code}", seconds=2)
    assert remark in said


async def test_a_loss_is_named_at_one_sleep_and_not_at_the_next(tmp_path):
    code = "import atexit\natexit.register(print); bucket = hash('a') % 9"
    async with woken(tmp_path, code) as (second, told):
        assert [name for name, _ in told.left_out] == ["the effect of atexit.register()", "hash() of strings"]
        assert (await second.trial()).left_out == ()


async def test_a_setting_that_cannot_be_put_back_is_named_and_costs_no_other(tmp_path):
    (tmp_path / "gone.py").write_text("RATE = 1\ndef load_ipython_extension(shell): pass")
    code = "import sys, json; sys.path.append('.')\n%load_ext gone\njson.RATE = 2"
    async with woken(tmp_path, code, (tmp_path / "gone.py").unlink) as (second, told):
        await second.run("assert json.RATE == 2")
    assert told.left_out == (("the extension gone", "module gone is not in the new pod"),)


async def test_an_edit_during_the_sleep_counts_only_from_a_reload(tmp_path):
    text = "RATE, LIMIT, SEEN = 1, {}, []\ndef see(x): SEEN.append(x)"
    (helper := tmp_path / "helper.py").write_text(text.format(1))
    code = "import sys; sys.path.append('.')\nimport helper\nhelper.RATE = 2; helper.see('a')"
    async with woken(tmp_path, code, lambda: helper.write_text(text.format(100))) as (second, _):
        await second.run("assert (helper.RATE, helper.LIMIT, helper.SEEN) == (2, 1, ['a'])")
        await second.run("import importlib; importlib.reload(helper); assert helper.LIMIT == 100")


async def test_autoreload_takes_an_edit_during_the_sleep_whole(tmp_path):
    text = "RATE = int('{0}'); COLUMNS = list('{0}')"
    (helper := tmp_path / "helper.py").write_text(text.format(1))
    code = "import sys; sys.path.append('.')\n%load_ext autoreload\n%autoreload 2\nimport helper"
    async with woken(tmp_path, code, lambda: helper.write_text(text.format(22))) as (second, _):
        await second.run("assert (helper.RATE, helper.COLUMNS) == (22, ['2', '2'])")


async def test_an_edited_module_whose_old_code_is_gone_has_only_what_the_notebook_set(tmp_path):
    text = "RATE, LIMIT, SEEN = {0}, {0}, [{0}]\ndef see(): SEEN.append({0})"
    (tmp_path / "helper.py").write_text(text.format(1))
    code = f"""import sys, py_compile; sys.path.append('.')
import helper
helper.LIMIT = 5; helper.see()
with open('helper.py', 'w') as file: file.write({text.format(22)!r})
py_compile.compile('helper.py')"""
    async with woken(tmp_path, code) as (second, told):
        await second.run("helper.see(); assert (helper.RATE, helper.LIMIT, helper.SEEN) == (22, 5, [22, 22])")
    assert [name for name, _ in told.left_out] == ["the old code of module helper"]


async def test_an_edited_module_does_not_clear_its_folder_again(tmp_path):
    text = (
        "import os, shutil\nshutil.rmtree('ckpt', ignore_errors=True); os.mkdir('ckpt')\nRATE = [1, {}]\nRATE.remove(1)"
    )
    (tmp_path / "prep.py").write_text(text.format(1))
    code = f"""import sys, pathlib; sys.path.append('.')
import prep
pathlib.Path('ckpt/best.pt').touch(); pathlib.Path('prep.py').write_text({text.format(22)!r})"""
    async with woken(tmp_path, code) as (second, told):
        await second.run("assert prep.RATE == [22] and pathlib.Path('ckpt/best.pt').exists()")
    assert [name for name, _ in told.left_out] == ["the old code of module prep"]


async def test_a_module_that_the_new_kernel_imports_by_itself_keeps_what_it_computed(tmp_path):
    (tmp_path / "site_setup.py").write_text("import os\nWHO = os.getpid() + 0\nKEYS = [os.urandom(8)]")
    start = "import sys; sys.path.append('.'); import site_setup"
    async with shell(tmp_path) as first, shell(tmp_path) as second:
        await first.run(start)
        await second.run(f"{start}; fresh = repr(site_setup.KEYS)")
        await second.restore((await first.save())[0])
        await second.run("assert repr(site_setup.KEYS) == fresh")


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("__version__ = '1.0'", "__version__ = '2'", ["version 1.0 of tiny"]),
        ("class Gone: pass", "class Other: pass", ["the old version of tiny"]),
        ("def f(): return 1", "def f(): return 22", ["the old version of tiny"]),
        ("__version__ = '1'", "__version__ = '1'", []),
        ("class Same: pass", "class Same: pass", []),
    ],
)
async def test_a_package_that_was_upgraded_after_its_import_is_named_beforehand(tmp_path, old, new, named):
    (tmp_path / "site-packages/tiny-2.dist-info").mkdir(parents=True)
    (tmp_path / "site-packages/tiny.py").write_text(old)
    files = {"tiny.py": new, "tiny-2.dist-info/METADATA": "Version: 2", "tiny-2.dist-info/RECORD": "tiny.py,,"}
    code = f"""import os, sys, pathlib; sys.path.append(os.path.abspath('site-packages'))
import tiny
for name, text in {files}.items(): pathlib.Path('site-packages', name).write_text(text)  # as pip does"""
    async with shell(tmp_path) as first, shell(tmp_path) as second:
        await first.run(code)
        assert [name for name, _ in (await first.trial()).left_out] == named
        await second.restore((await first.save())[0])
        assert (await second.trial()).left_out == ()


async def test_the_newest_results_are_kept_when_all_do_not_fit(tmp_path):
    async with shell(tmp_path) as first, shell(tmp_path) as second:
        await first.run("rows = [1]; Out[0] = rows; Out.update({n: bytes([n]) * 200_000 for n in range(1, 40)})")
        await second.restore((await first.save())[0])
        await second.run("assert list(Out) == [0, *range(29, 40)] and Out[0] is rows")


async def test_libraries_that_a_warm_pod_has_imported_are_neither_changed_nor_imported_again(tmp_path):
    heavy = ["pandas", "matplotlib.pyplot", "numpy.random", "duckdb", "scipy.special", "torch"]
    python = SCIENCE / "bin/python"
    async with shell(tmp_path, python) as first, shell(tmp_path, python) as second:
        assert await run_in_kernel(first.connection, "warm_imports", {"modules": heavy}) == []
        await first.run(
            "import sys, logging, warnings\nlogging.root.setLevel(1); warnings.simplefilter('error')\n"
            "before = {*sys.modules}"
        )
        saved, _ = await first.save()
        await first.run("assert not [x for x in {*sys.modules} - before if '-packages' in repr(sys.modules[x])]")
        await second.restore(saved)
        await second.run("assert not {*sys.modules} & {'numpy', 'duckdb'}")


async def test_a_cell_that_is_kept_out_of_the_history_counts_too(tmp_path):
    async with shell(tmp_path) as first, shell(tmp_path) as second, shell(tmp_path) as third:
        code = "import atexit, json; json.RATE = 2; atexit.register(print)"
        await first.connection.ask("shell", "execute_request", {"code": code, "silent": True})
        told = await second.restore((await first.save())[0])
        again = await third.restore((await second.save())[0])
        await third.run("assert json.RATE == 2")
    assert (len(told.left_out), again.left_out) == (1, ())


async def test_a_callback_of_a_start_up_file_is_not_doubled(tmp_path):
    (tmp_path / "start.py").write_text("def count(_): pass\nget_ipython().events.register('post_run_cell', count)")
    start = "get_ipython().safe_execfile('start.py', globals())"
    async with shell(tmp_path) as first, shell(tmp_path) as second:
        await first.run(start)
        await second.run(start)
        await second.restore((await first.save())[0])
        await second.run("assert get_ipython().events.callbacks['post_run_cell'].count(count) == 1")
        await second.run("assert str(get_ipython().events.callbacks).count('function count') == 1")


async def test_a_cell_that_is_mostly_data_is_still_read(tmp_path):
    code = f"import json\ndata = {list(range(50_000))}\njson.RATE = 2"
    async with woken(tmp_path, code) as (second, _):
        await second.run("assert json.RATE == 2")


@pytest.mark.parametrize("python", [OLDEST_IPYTHON, NEWEST_IPYTHON], ids=["oldest", "newest"])
async def test_settings_come_back_on_every_python(tmp_path, python):
    (tmp_path / "helper.py").write_text("RATE, SEEN = 1, {}\ndef see(x): SEEN[x] = RATE")
    code = """import sys, decimal, html.entities, logging, socket, warnings
sys.path.append('.')
import helper
from IPython.core.magic import register_line_magic
%load_ext autoreload
%autoreload 2
%precision 2
%xmode Plain
%alias greet echo hello
%config IPCompleter.use_jedi = False
@register_line_magic
def shout(line): return line.upper()
del shout
helper.RATE = 2; helper.see('a'); html.entities.entitydefs['mine'] = 'x'; socket.setdefaulttimeout(99)
decimal.getcontext().prec = 3; logging.getLogger('etl').setLevel(5); warnings.filterwarnings('error', 'mine')
sys.setrecursionlimit(4321)
def on_wake(): woke.append(1)
woke = []
6 * 7"""
    check = """shell = get_ipython(); plain = shell.display_formatter.formatters['text/plain']
assert (helper.RATE, helper.SEEN, html.entities.entitydefs['mine']) == (2, {'a': 2}, 'x')
assert (socket.getdefaulttimeout(), decimal.getcontext().prec, sys.getrecursionlimit()) == (99, 3, 4321)
assert (logging.getLogger('etl').level, warnings.filters[0][1].pattern, woke, _) == (5, 'mine', [1, 1], 42)
assert (plain(3.14159), shell.Completer.use_jedi, shell.InteractiveTB.mode) == ('3.14', False, 'Plain')
assert (shell.run_line_magic('shout', 'a'), shell.alias_manager.retrieve_alias('greet')) == ('A', 'echo hello')
assert shell.magics_manager.registry['AutoreloadMagics']._reloader.enabled"""
    python = python / "bin/python"
    async with woken(tmp_path, code, python=python) as (second, told), shell(tmp_path, python) as third:
        again = await third.restore((await second.save())[0])
        assert (told.left_out, again.left_out) == ((), ())
        for line in check.splitlines():
            await third.run(line)


async def test_an_import_that_would_remove_results_in_a_way_that_nobody_foresaw_is_stopped(tmp_path):
    (tmp_path / "prep.py").write_text("import shutil\nclass Run:\n vars(shutil)['rm' + 'tree']('results', True)")
    code = (
        "import os, sys; sys.path.append(os.getcwd()); import prep\nrun, other = prep.Run(), 1\n"
        "os.mkdir('results'); open('results/best', 'w').write('kept'); os.utime('results', (1, 1))"
    )
    async with woken(tmp_path, code) as (kernel, told):
        await kernel.run("assert other == 1")
    assert (tmp_path / "results/best").read_text() == "kept"
    assert dict(told.left_out)["run"] == "importing prep again would remove results"
