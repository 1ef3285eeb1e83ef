"""Files and packages that outlast a pod. tests/unit/files has each kind of file."""

import pytest
from eglab.kernelspecs import SCIENCE_IMAGE
from eglab.layers import SITE_PACKAGES, add_layer, distribution, own_tag, wheel
from eglab.scenes import sleep

UNTIDY = r"""import gzip, os, stat
os.makedirs('out/empty'); os.chdir('out')
for name in ('plain.csv', 'two\nlines', 'é ü', b'\xff\xfe', '/tmp/scratch'):
    with open(name, 'w') as file: file.write(ascii(name))
os.link('plain.csv', 'same.csv'); os.symlink('../nowhere', 'broken'); os.mkfifo('pipe')
os.chmod('é ü', 0o751); os.utime('plain.csv', ns=(1, 1_234_567_890_123_456_789))
with open('sparse', 'wb') as file: file.seek(2**32); file.write(b'end')
os.mkdir('shut'); open('shut/inside', 'w').close(); os.chmod('shut', 0o500)
def described():
    paths = [os.path.join(folder, name) for folder, folders, files in os.walk('.') for name in folders + files]
    found = {path: os.lstat(path) for path in paths}
    return {path: (s.st_mode, s.st_mtime_ns, stat.S_ISREG(s.st_mode) and s.st_nlink) for path, s in found.items()}
before = described()
log = open('/tmp/log', 'w'); log.write('unflushed')
packed = gzip.open('/tmp/rows.gz', 'wt'); packed.write('a,b')"""
MAPS = """import mmap, os
def map_of(path, content):
    with open(path, 'w+b') as file:
        file.truncate(4); made = mmap.mmap(file.fileno(), 4); made.write(content); return made
mapped, nameless = map_of('/dev/shm/data', b'ab'), map_of('/dev/shm/gone', b'efgh'); os.remove('/dev/shm/gone')
from multiprocessing.shared_memory import ShareableList, SharedMemory
numbers, done = ShareableList([1, 2]), SharedMemory(create=True, size=1); done.close(); done.unlink()"""
DEMO_1 = distribution("demo", "1", {"demo/__init__.py": "V = 1", "demo/old/__init__.py": ""})
DEMO_2 = distribution("demo", "2", {"demo/__init__.py": "V = 2"})
DEMO_3 = distribution("demo", "3", {"demo/__init__.py": "V = 3", "demo/later/__init__.py": ""})
DOOMED = distribution("doomed", "1", {"doomed/__init__.py": ""})
TOOL = distribution(
    "tool",
    "1",
    {"tool.py": "def main(): print('ran')", "tool.pth": "tool_src", "tool_src/linked.py": ""},
    "[console_scripts]\ntool = tool:main",
)
NEWER_PLATFORMDIRS = distribution("platformdirs", "99", {"platformdirs/__init__.py": "__version__ = '99'"})
PACKAGES = """import importlib.metadata, importlib.util, os, demo
print(demo.V, [each.version for each in importlib.metadata.distributions(name='demo')],
      os.popen('/opt/conda/bin/tool').read().strip(),
      [name for name in ('demo.old', 'demo.later', 'doomed', 'linked') if importlib.util.find_spec(name)],
      os.path.exists('sample.txt'))"""


def opened(gateway, code, **settings):
    kernel = gateway.start_kernel(gateway.spec("files", **settings))
    notebook = gateway.notebook(kernel)
    assert not notebook.run(code).errors
    return kernel, notebook


def in_image(*distributions):
    """Enterprise Gateway's images let their user write to /opt/conda."""
    files = {f"{SITE_PACKAGES}/{path}": text for each in distributions for path, text in each.items()}
    return files | {"opt/conda/bin/.keep": "", "home/jovyan/sample.txt": "sample"}


def pip_install(*distributions, options=""):
    names = [
        f"/tmp/{next(each for each in files if 'METADATA' in each)[:-19]}-py3-none-any.whl" for files in distributions
    ]
    writes = (f"open({name!r}, 'wb').write({wheel(files)!r})" for name, files in zip(names, distributions, strict=True))
    return "\n".join([*writes, f"%pip install -q --no-index --disable-pip-version-check {options} {' '.join(names)}"])


@pytest.fixture
def tag():
    with own_tag() as made:
        yield made


def test_untidy_and_open_files_are_the_same_after_two_sleeps(gateway):
    kernel, notebook = opened(gateway, UNTIDY)
    for _ in range(2):
        sleep(gateway, kernel, notebook)
        cell = notebook.run(
            "assert described() == before\n"
            "print(open('/tmp/log').read(), gzip.open('/tmp/rows.gz', 'rt').read(), open(b'\\xff\\xfe').read(),"
            " open('/tmp/scratch').read(), os.path.getsize('sparse'), os.stat('sparse').st_blocks < 100)"
        )
        assert (cell.errors, cell.text) == ([], r"unflushed a,b b'\xff\xfe' '/tmp/scratch' 4294967299 True")


@pytest.mark.parametrize("size", [{}, {"shm_size": "128Mi"}], ids=["default", "shm_size"])
def test_shared_memory_outlasts_a_sleep_and_is_freed_and_named_by_a_restart(gateway, size):
    kernel, notebook = opened(gateway, MAPS, **size)
    sleep(gateway, kernel, notebook)
    cell = notebook.run("mapped[2:] = b'cd'; print(open('/dev/shm/data').read(), nameless[:], numbers[1], done.buf)")
    assert (cell.text, "Not kept" in cell.stderr) == ("abcd b'efgh' 2 None", False)
    gateway.restart(kernel)
    cell = notebook.run("import os; print(os.listdir('/dev/shm'))")
    assert (cell.text, "the files in /dev/shm (that volume ends with its pod)" in cell.stderr) == ("[]", True)


def test_an_empty_dir_is_named_once_the_kernel_has_written_there(gateway):
    volume = {"volumes": [{"name": "s", "emptyDir": {}}], "volume_mounts": [{"name": "s", "mountPath": "/scratch/"}]}
    kernel, notebook = opened(gateway, "x = 1", **volume)
    assert "/scratch" not in notebook.run("%kernel").text
    notebook.run("open('/scratch/spill', 'w').close()")
    named = "the files in /scratch (that volume ends with its pod)"
    status = notebook.run("%kernel").text
    assert named in status and "needs a file of yours in /scratch will not load" in status
    sleep(gateway, kernel, notebook)
    assert named in notebook.run("open('/scratch/spill', 'w').close()").stderr
    sleep(gateway, kernel, notebook)
    gateway.restart(kernel)
    assert named in notebook.run("pass").stderr


def test_a_notebooks_own_module_is_back_before_its_instances(gateway):
    kernel, notebook = opened(gateway, "%%writefile helper.py\nRATE = 1\nclass Model:\n    def fee(self): return RATE")
    notebook.run("import helper; results = {'model': helper.Model()}; helper.RATE = 2")
    assert "1 file" in notebook.run("%kernel").text
    sleep(gateway, kernel, notebook)
    assert notebook.run("print(results['model'].fee(), type(results['model']) is helper.Model)").text == "2 True"


def test_installs_upgrades_and_uninstalls_outlast_sleeps_and_a_restart(gateway, tag):
    add_layer(tag, in_image(DEMO_1, DOOMED))
    changes = f"{pip_install(DEMO_2, TOOL)}\n%pip uninstall -qy doomed\n%rm sample.txt"
    kernel, notebook = opened(gateway, changes, image_name=tag)
    sleep(gateway, kernel, notebook)
    assert notebook.run(PACKAGES).text == "2 ['2'] ran ['linked'] False"
    gateway.restart(kernel)
    assert notebook.run("print('demo' in dir(), end=' ')\n" + PACKAGES).text == "False 2 ['2'] ran ['linked'] False"


def test_a_changed_image_gets_the_packages_and_loses_nothing_by_guess(gateway, tag):
    add_layer(tag, in_image(DEMO_1, DOOMED))
    kernel, notebook = opened(gateway, f"{pip_install(DEMO_2, TOOL)}\n%pip uninstall -qy doomed", image_name=tag)
    sleep(gateway, kernel, notebook)
    add_layer(tag, in_image(DEMO_3, DOOMED))
    cell = notebook.run(PACKAGES)
    assert cell.text == "2 ['2'] ran ['doomed', 'linked'] True"
    assert "removals were not repeated. It has doomed, doomed-1.dist-info." in cell.stderr


def test_pip_install_user_works_at_once_and_hides_what_the_next_kernel_has_imported(gateway):
    kernel, notebook = opened(gateway, "import sys; assert 'platformdirs' in sys.modules")
    notebook.run(pip_install(TOOL, NEWER_PLATFORMDIRS, options="--user"))
    assert notebook.run("import os, tool; print(os.popen('tool').read())").text == "ran"
    sleep(gateway, kernel, notebook)
    cell = notebook.run("import linked, platformdirs; print(platformdirs.__version__, os.popen('tool').read())")
    assert cell.text == "99 ran"


def test_what_an_entrypoint_makes_is_fresh_in_each_pod(gateway, tag):
    add_layer(tag, {"home/jovyan/sample.txt": ""}, Entrypoint=["sh", "-c", 'hostname >/tmp/token; exec "$@"', "-"])
    kernel, notebook = opened(gateway, "open('/tmp/mine', 'w').close()", image_name=tag)
    sleep(gateway, kernel, notebook)
    cell = notebook.run(
        "import os; print(os.path.exists('/tmp/mine'), open('/tmp/token').read() == os.uname()[1] + '\\n')"
    )
    assert cell.text == "True True"


def test_imports_and_plots_leave_no_file_to_save(gateway):
    code = "import pandas, matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()"
    kernel, notebook = opened(gateway, code, image_name=SCIENCE_IMAGE)
    for _ in range(2):
        sleep(gateway, kernel, notebook)
        cell = notebook.run("plt.plot([2, 1]); plt.show()")
        assert ("state_kept" in cell.notices, " file" in cell.stderr) == (True, False)


def test_a_file_that_does_not_fit_keeps_the_kernel_awake_and_costs_nothing_else_by_force(gateway):
    code = "from pathlib import Path; Path('big').write_bytes(bytes(2**23)); Path('small').write_text('s'); x = 1"
    kernel, notebook = opened(gateway, code, max_save_size="4Mi")
    assert "/home/jovyan/big" in notebook.run("%kernel sleep").reply["evalue"]
    assert "/home/jovyan/big" in sleep(gateway, kernel, notebook, force=True)
    assert notebook.run("print(x, Path('small').read_text(), Path('big').exists())").text == "1 s False"


def test_a_file_that_the_new_pod_refuses_waits_for_kernel_restore(gateway, tag):
    add_layer(tag, {"home/jovyan/sample.txt": ""}, Entrypoint=["sh", "-c", 'ulimit -Sf 2048; exec "$@"', "-"])
    lift = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1)); from pathlib import Path\n"
    code = "Path('big').write_bytes(bytes(2**22)); Path('notes').write_text('old')"
    kernel, notebook = opened(gateway, lift + code, image_name=tag)
    sleep(gateway, kernel, notebook)
    assert "/home/jovyan/big (it cannot be written: file too large)" in notebook.run("pass").stderr
    notebook.run(lift + "Path('notes').write_text('new')")
    assert not notebook.run("%kernel restore").errors
    assert notebook.run("print(Path('big').stat().st_size, Path('notes').read_text())").text == "4194304 new"
