"""Files and packages that outlast a pod. tests/unit/files has each kind of file."""

from eglab import kube
from eglab.waiting import until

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


def opened(gateway, code, **settings):
    kernel = gateway.start_kernel(gateway.spec("files", **settings))
    notebook = gateway.notebook(kernel)
    assert not notebook.run(code).errors
    return kernel, notebook


def slept(kernel, notebook):
    assert notebook.run("%kernel sleep").reply["status"] == "ok"
    until(lambda: not kube.pods(kernel), what="the pod to go")


def test_untidy_and_open_files_are_the_same_after_two_sleeps(gateway):
    kernel, notebook = opened(gateway, UNTIDY)
    for _ in range(2):
        slept(kernel, notebook)
        cell = notebook.run(
            "assert described() == before\n"
            "print(open('/tmp/log').read(), gzip.open('/tmp/rows.gz', 'rt').read(), open(b'\\xff\\xfe').read(),"
            " open('/tmp/scratch').read(), os.path.getsize('sparse'), os.stat('sparse').st_blocks < 100)"
        )
        assert (cell.errors, cell.text) == ([], r"unflushed a,b b'\xff\xfe' '/tmp/scratch' 4294967299 True")
