"""Values that are tied to files or to the kernel's event loop. tests/unit/saves/cases has each kind of value."""

from eglab.scenes import sleep

BEFORE = r"""import asyncio, contextvars, os, queue, sqlite3, tempfile
folder = tempfile.TemporaryDirectory()
log = open(f'{folder.name}/log', 'w'); log.write('one\ntwo\n'); log.flush()
lines = open(log.name); next(lines); log.write('three\n')
in_file, in_memory = sqlite3.connect(f'{folder.name}/db'), sqlite3.connect(':memory:')
for db in (in_file, in_memory): db.executescript('create table t(x); insert into t values (1)')
jobs, user = queue.Queue(), contextvars.ContextVar('user'); jobs.put(2)
task = asyncio.ensure_future(asyncio.sleep(0, 3)); await task"""
AFTER = r"""log.write('four\n'); log.close()
print(lines.read().split(), [db.execute('select x from t').fetchall() for db in (in_file, in_memory)])
print(jobs.get(), await task, task.get_loop() is asyncio.get_running_loop(), user.get(4))
name = folder.name; del folder; print(os.path.exists(name))"""


def test_open_files_databases_and_locks_carry_on_in_the_next_pod(gateway):
    kernel = gateway.start_kernel(gateway.spec("objects"))
    notebook = gateway.notebook(kernel)
    assert not notebook.run(BEFORE).errors
    sleep(gateway, kernel, notebook)
    cell = notebook.run(AFTER)
    assert cell.text == "['two', 'three', 'four'] [[(1,)], [(1,)]]\n2 3 True 4\nFalse"
    assert "Not kept" not in cell.stderr
