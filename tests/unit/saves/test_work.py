"""What counts as work, and what a sleep is said to end, in real processes that have a /proc of their own."""

import ast
import json
import os
import subprocess

import pytest
from eglab.paths import OLDEST_IPYTHON, REPO, SCIENCE
from jupyter_client import BlockingKernelClient, write_connection_file

# Inside the lab, parts of /proc are covered, and then only the real root may mount another.
AS_ROOT = ["--map-root-user"] if os.geteuid() else []
AS_IN_A_POD = ["unshare", *AS_ROOT, "--pid", "--fork", "--kill-child", "--mount-proc"]

# It makes `in_kernel` importable without the rest of the package, which needs a gateway's libraries.
PACKAGE = f"""import sys
sys.modules['eg_proxies'] = package = type(sys)('eg_proxies')
package.__path__ = [{str(REPO / "eg_proxies")!r}]
"""
JOB = f"""{PACKAGE}import json
from eg_proxies.in_kernel import work
for line in sys.stdin:
    print(json.dumps(work.main(json.loads(line))), flush=True)
"""
KERNEL = f"""import json, os, subprocess, sys, threading, time
job = subprocess.Popen([sys.executable, '-c', {JOB!r}, 'eg-proxies-keeper', '1'], stdin=-1, stdout=-1, text=True)
def look(before):
    print(json.dumps(before), file=job.stdin, flush=True)
    return json.loads(job.stdout.readline())
def compute(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass
def in_thread(work):
    done = threading.Event()
    threading.Thread(target=lambda: (work(), done.set(), time.sleep(99)), daemon=True).start()
    done.wait()
before = look('')['counters']
exec(sys.argv[1])
print(look(before)['work'])
"""
# Into a network device that leads nowhere. No process's counters show what `send` has moved.
UPLOAD = """import socket
os.system('ip link add v0 type veth peer name v1; ip address add 10.0.0.1/24 dev v0; ip link set v0 up')
os.system('ip link set v1 up')
(out := socket.socket(type=socket.SOCK_DGRAM)).setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
for _ in range(30): out.sendto(bytes(60000), ('10.0.0.255', 9))
"""
ENDED_THREAD = """(thread := threading.Thread(target=compute, args=[0.3])).start()
while os.path.exists(f'/proc/{thread.native_id}'): time.sleep(0.05)
"""
CHILD = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True)\ntime.sleep(99)"


@pytest.mark.parametrize(
    ("code", "work"),
    [
        ("for _ in range(100): look('')", ""),
        ("in_thread(lambda: [(compute(0.001), time.sleep(0.015)) for _ in range(80)])", ""),
        ("in_thread(lambda: [(compute(0.04), time.sleep(0.6)) for _ in range(2)])", "a thread of the kernel was comp"),
        (ENDED_THREAD, "a background job was computing"),
        ("subprocess.run([sys.executable, 'train.py'], input=b'')", "a background job was computing"),
        ("subprocess.Popen([sys.executable, 'wait.py', '--key=1'], stdout=-1).stdout.readline()", "wait.py was comp"),
        ("subprocess.Popen(f'{sys.executable} wait.py &', shell=True, stdout=-1).stdout.readline()", "wait.py was"),
        ("open('/dev/zero', 'rb', 0).read(10**7)", "a thread of the kernel was moving data"),
        (UPLOAD, "a background job was moving data"),
    ],
    ids=[
        "our looks",
        "a poller",
        "bursts",
        "an ended thread",
        "an ended child",
        "a child",
        "an orphan",
        "a read",
        "an upload",
    ],
)
def test_what_counts_as_work(tmp_path, code, work):
    (tmp_path / "wait.py").write_text(CHILD)
    (tmp_path / "train.py").write_text(CHILD.rpartition("\n")[0].replace("print(flush=True)", ""))
    command = [*AS_IN_A_POD, "--net", OLDEST_IPYTHON / "bin/python", "-c", KERNEL, code]
    seen = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.strip()
    assert (work in seen, bool(seen)) == (True, bool(work)), seen


@pytest.fixture
def evaluate(tmp_path):
    """Runs code in a real ipykernel, and returns what a sleep would then end."""
    file, _ = write_connection_file(str(tmp_path / "kernel.json"), ip="127.0.0.1", key=b"key")
    kernel = [SCIENCE / "bin/python", "-m", "ipykernel_launcher", "-f", file]
    env = os.environ | {"KERNEL_ID": "k1", "IPYTHONDIR": str(tmp_path), "JOBLIB_TEMP_FOLDER": str(tmp_path)}
    with subprocess.Popen([*AS_IN_A_POD, "sh", "-c", '"$@"; :', "init", *kernel], cwd=tmp_path, env=env) as process:
        client = BlockingKernelClient(connection_file=file)
        client.load_connection_file()
        client.start_channels(iopub=False, stdin=False, hb=False, control=False)

        def run(code):
            asked = {"ended": "__import__('json').dumps(ending_with_pod())"}
            reply = client.execute(code, user_expressions=asked, reply=True, timeout=120)["content"]
            assert reply["status"] == "ok", reply
            return json.loads(ast.literal_eval(reply["user_expressions"]["ended"]["data"]["text/plain"]))

        try:
            assert run(f"{PACKAGE}from eg_proxies.in_kernel.work_ended import ending_with_pod") == []
            yield run
        finally:
            client.stop_channels()
            process.kill()


IDLE_POOLS = """import concurrent.futures, joblib, numpy, tqdm.notebook
numpy.ones((300, 300)) @ numpy.ones((300, 300))
joblib.Parallel(2)(joblib.delayed(abs)(each) for each in tqdm.notebook.tqdm(range(4)))
pool = concurrent.futures.ThreadPoolExecutor(2)
pool.submit(int).result()
"""
WAITING = """import asyncio, ipywidgets, multiprocessing, os, subprocess, threading, time
has_begun = threading.Event()
def poll(): time.sleep(999)
def fetch(): has_begun.set(); time.sleep(999)
async def listen(): await asyncio.sleep(999)
threading.Thread(target=poll, daemon=True).start()
threading.Thread(target=poll, name='feeder', daemon=True).start()
threading.Timer(999, poll).start()
pool.submit(fetch); has_begun.wait()
task = asyncio.ensure_future(listen())
asyncio.get_running_loop().call_later(999, fetch)
for _ in 'ab': multiprocessing.Process(target=poll).start()
for line in 'sleep 998 & exit', 'tail -f /dev/null --pid=1 >log', 'while :; do sleep 1; done', 'KEY=x sleep 997; :':
    subprocess.Popen(line, shell=True)
while not all(os.popen('ps -eo comm').read().count(each) for each in ('sleep', 'tail')): pass
ipywidgets.interact(lambda x=2: x * x, x=(0, 10));
"""


def test_all_that_the_notebook_left_waiting_is_named_and_no_idle_pool_is(evaluate):
    assert evaluate(IDLE_POOLS) == []
    assert sorted(evaluate(WAITING)) == [
        "forked process (2 of them)",
        "process sh -c ...",
        "process sh -c while ...",
        "process sleep 998",
        "process tail",
        "task listen",
        "thread feeder",
        "thread fetch",
        "thread poll",
        "timer fetch",
        "timer poll",
        "widget IntSlider x",
    ]
