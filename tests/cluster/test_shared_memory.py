"""Saves under a real memory limit."""

from eglab import kube
from eglab.kernelspecs import SCIENCE_IMAGE
from eglab.scenes import name_of

MIB = 2**20
USED = """def used():
    '''By the container, without the file cache.'''
    v1 = os.path.exists('/sys/fs/cgroup/memory/memory.stat')
    stat = dict(map(str.split, open('/sys/fs/cgroup' + '/memory' * v1 + '/memory.stat').read().splitlines()))
    return int(stat['rss' if v1 else 'anon']) + int(stat['shmem'])
"""
FULL = f"""import os, numpy as np, pandas as pd, polars as pl, pyarrow as pa, torch
{USED}
X = torch.randn(200_000, 64); batches = list(X.split(4096))
d = pd.DataFrame(np.random.rand(2_000_000, 10), copy=False); train, test = d.iloc[:1_500_000], d.iloc[1_500_000:]
series = pl.int_range(25_000_000, eager=True); frame = series.to_frame('n'); table = frame.to_arrow()
mapped = np.memmap('numbers', 'u1', 'w+', shape=9); mapped[:] = 1
feats = torch.ones((int(0.8 * 1024 * {MIB}) - used()) // 4); rows = len(feats); before = used()"""
CROWDED = f"""import subprocess, sys
code = "b = b'x' * 150 * {MIB}; print(flush=True); input()"
child = subprocess.Popen([sys.executable, '-c', code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
child.stdout.readline()
with open('/dev/shm/block', 'wb') as file: file.writelines(b'x' * {MIB} for _ in range(60))
class Greedy:
    def __reduce__(self): return int, (len(b'x' * 170 * {MIB}),)
greedy = Greedy()"""


def test_a_kernel_at_four_fifths_of_its_limit_moves_with_all_its_frames_and_tensors(gateway):
    kernel = gateway.start_kernel(gateway.spec("full", image_name=SCIENCE_IMAGE, memory_limit="1Gi"))
    notebook, pod = gateway.notebook(kernel), name_of(kube.pod(kernel))
    assert not notebook.run(FULL, 180).errors
    moved = notebook.run("%kernel memory 1100Mi", 180)
    assert (moved.errors, "limit_set" in moved.notices, name_of(kube.pod(kernel)) != pod) == ([], True, True)
    cell = notebook.run(f"""after = used(); batches[0][0, 0] = 7; mapped[0] = 5
assert X[0, 0] == 7 and len(feats) == rows and feats.min() == 1 and (test - test.mean()).shape == (500_000, 10)
assert series[-1] == frame['n'][-1] == table['n'][-1].as_py() == 24_999_999 and sum(open('numbers', 'rb').read()) == 13
print(before / {MIB}, after / {MIB})""")
    assert not cell.errors
    before, after = map(float, cell.text.split())
    assert before > 0.79 * 1024 and after < 1.1 * before


def test_a_look_at_the_kernel_counts_its_children_and_shared_memory(gateway):
    """The copy would fit beside the kernel's own process."""
    notebook = gateway.notebook(gateway.start_kernel(gateway.spec("crowded", memory_limit="420Mi")))
    assert not notebook.run(CROWDED).errors
    assert "greedy (saving it needs more memory)" in notebook.run("%kernel").text
    assert notebook.run("print(child.poll())").text == "None"
    notebook.run("child.kill(); child.wait()")
    assert "needs more memory" not in notebook.run("%kernel").text
