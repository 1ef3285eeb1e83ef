"""One kernel's limit, sleep, restart and out-of-memory deaths on cgroup v2. Only `make test-cgroup2` runs this.

It is one scenario because every start of a kernel is slow on the emulated machine.
"""

from pathlib import Path

from eglab import kube, node
from eglab.ledger import Ledger
from eglab.scenes import EAT_MEMORY, history, name_of, sleep
from eglab.waiting import until

LIMIT_MIB = 300
# This child leaves the kernel's session and ignores SIGTERM, so only the end of the container ends it.
STUBBORN = """
import subprocess
child = subprocess.Popen(["bash", "-c", "trap '' TERM; exec sleep 3600"], start_new_session=True)
"""
# On cgroup v1 only the child would die, and this cell would end with no error.
CHILD_EATS_MEMORY = f"""
import subprocess, sys, time
subprocess.run([sys.executable, "-c", {EAT_MEMORY!r}])
time.sleep(30)
"""
# Its copy fits beside the kernel's process, but not beside the file too.
CROWDED = """
with open('/dev/shm/block', 'wb') as file: file.writelines(b'x' * 2**20 for _ in range(60))
class Greedy:
    def __reduce__(self): return int, (len(b'x' * 165 * 2**20),)
greedy = Greedy()
"""


def value(notebook, code):
    cell = notebook.run(code)
    assert (cell.reply["status"], cell.errors) == ("ok", [])
    return cell.text


def assert_limited(notebook):
    assert value(notebook, "print(open('/sys/fs/cgroup/memory.max').read())") == str(LIMIT_MIB * 2**20)


def assert_replaced(old, kernel, notebook):
    """The kernel answers from a fresh pod with the same limit, and the old pod has no process left."""
    seen = value(notebook, "import os; print('x' in dir(), os.environ['KERNEL_POD_NAME'])")
    new = kube.pod(kernel)
    assert seen == f"False {name_of(new)}"
    assert new["metadata"]["uid"] != old["metadata"]["uid"]
    assert node.live_pids(new)
    assert not node.live_pids(old)
    assert_limited(notebook)


def assert_out_of_memory(code, kernel, notebook, ledger):
    value(notebook, "x = 1")
    old = kube.pod(kernel)
    cell = notebook.run(code)
    print("Under the cell:", *(error["evalue"] for error in cell.errors))
    ended = until(lambda: last_state(ledger, kernel, old).get("terminated"), what="the pod's status to show its end")
    print(f"The pod's status: reason {ended['reason']}, exit code {ended['exitCode']}")
    assert cell.reply["status"] == "error"
    [error] = cell.errors
    assert "Out of memory" in error["evalue"]
    assert f"{LIMIT_MIB}Mi" in error["evalue"].replace(" ", "")
    assert_replaced(old, kernel, notebook)


def last_state(ledger, kernel, pod):
    [seen] = [each for each in ledger.pods(kernel) if each["metadata"]["uid"] == pod["metadata"]["uid"]]
    return seen["status"]["containerStatuses"][0]["state"]


def test_limit_restart_and_out_of_memory(make_gateway):
    assert node.CGROUP_V2, "This is not cgroup v2. Run: make test-cgroup2"

    print("\nStarting the gateway")
    gateway = make_gateway()

    with Ledger() as ledger:
        print("Starting a kernel, whose limit must be in memory.max")
        kernel = gateway.start_kernel(KERNEL_MEMORY_LIMIT=f"{LIMIT_MIB}Mi")
        notebook = gateway.notebook(kernel)
        assert_limited(notebook)

        print("Saving it, which must count shared memory")
        value(notebook, CROWDED)
        assert "greedy (saving it needs more memory)" in notebook.run("%kernel").text
        value(notebook, "import os; os.remove('/dev/shm/block'); open('note', 'w').write('kept')")
        sleep(gateway, kernel, notebook)
        assert value(notebook, "print(greedy, open('note').read())") == f"{165 * 2**20} kept"

        print("Restarting it")
        value(notebook, "x = 1" + STUBBORN)
        old = kube.pod(kernel)
        pids = node.live_pids(old)
        assert len(pids) > 2
        reply = gateway.restart(kernel)
        assert reply.status == 200, reply.text
        assert not node.live_pids(old)
        assert not [pid for pid in pids if Path(f"/proc/{pid}").exists()]
        assert_replaced(old, kernel, notebook)

        print("Passing the limit in a cell")
        assert_out_of_memory(EAT_MEMORY, kernel, notebook, ledger)

        print("Passing the limit in a child process")
        assert value(notebook, "print(open('/sys/fs/cgroup/memory.oom.group').read())") == "1"
        assert_out_of_memory(CHILD_EATS_MEMORY, kernel, notebook, ledger)

        assert not ledger.overlaps(kernel)
    assert [cause for _, cause in history(gateway, kernel)] == [
        "culled",
        "woken",
        "restarted",
        "oom_killed",
        "oom_killed",
    ]
