"""A rollout from the last release to this code, and back: one after the other, and side by side as replicas."""

import subprocess
import sys
from pathlib import Path

import pytest
from eglab import kube, node
from eglab.gateway import MANAGER
from eglab.last_release import COMMIT
from eglab.ledger import Ledger
from eglab.paths import LAST_RELEASE, REPO
from eglab.scenes import await_nothing_left, await_state, history, name_of, place_of, row
from eglab.session_stores import FileStore
from eglab.together import side_by_side
from eglab.waiting import until

CURRENT = Path(sys.prefix)
WHERE = "import os; print(os.environ['KERNEL_POD_NAME'])"
WOKEN = "suspended because it was idle for"


@pytest.fixture
def ledger():
    with Ledger() as ledger:
        yield ledger


@pytest.fixture
def make_version(make_gateway, namespace):
    """Makes gateways of one installation, which keep their kernels when they stop. It does not start them."""

    def make(venv, store, **env):
        shared = {"EG_NAMESPACE": namespace, "EG_PROXIES_KEEP_KERNELS_ON_EXIT": "true"}
        gateway = make_gateway(store.env | shared | env, [MANAGER], venv=venv, start=False)
        gateway.spec("sleepy", cull_idle_timeout=4, cull_warning=0)
        gateway.spec("unsaved", save_variables=None)  # the release refuses a setting that it does not know
        return gateway

    return make


def package_of(gateway):
    """Where the running gateway's Python finds the library, in the gateway's own environment and folder."""
    python = Path(f"/proc/{gateway.pid}/cmdline").read_text().split("\0")[0]
    ask = [python, "-c", "import importlib.util; print(importlib.util.find_spec('eg_proxies').origin)"]
    return Path(subprocess.check_output(ask, env=gateway.env, cwd=gateway.home, text=True).strip()).parent


def start(gateway):
    """Start it, and check that it runs the release, file for file, if and only if it is meant to."""
    package = package_of(gateway.start())
    is_release = LAST_RELEASE in Path(gateway.command[0]).parents
    assert (LAST_RELEASE in package.parents) == is_release
    if is_release:
        listing = subprocess.check_output(["git", "-C", REPO, "ls-tree", "-r", f"{COMMIT}:eg_proxies"], text=True)
        released = {name: blob for _, _, blob, name in map(str.split, listing.splitlines())}
        installed = subprocess.check_output(["git", "hash-object", *released], cwd=package, text=True).split()
        assert installed == list(released.values())
    return gateway


def records(gateway):
    return gateway.get("/api/eg-proxies/history").json


def leave_three_kernels(gateway):
    """One that holds a variable, one that sleeps, and one whose user has not yet been told that it died."""

    def running():
        kernel = gateway.start_kernel(KERNEL_MEMORY_LIMIT="300Mi")
        with gateway.notebook(kernel) as notebook:
            assert notebook.run("x = 42; x").text == "42"
        return kernel

    def asleep():
        kernel = gateway.start_kernel("sleepy")
        await_state(gateway, kernel, "suspended")
        until(lambda: not kube.pods(kernel))  # the last release says "suspended" before that
        return kernel

    def dead():
        kernel = gateway.start_kernel("unsaved")
        kube.evict(kube.pod(kernel))
        await_state(gateway, kernel, "suspended")
        return kernel

    return side_by_side(running, asleep, dead)


def check_three_kernels(gateway, store, ledger, running, asleep, dead):
    def check_running():
        with gateway.notebook(running) as notebook:
            cell = notebook.run("x")
            assert (cell.text, cell.errors, len(ledger.pods(running))) == ("42", [], 1)
            old = kube.pod(running)
            assert gateway.restart(running).status == 200
            new = kube.pod(running)
            assert (name_of(new) != name_of(old), place_of(new)[1]) == (True, place_of(old)[1])
            assert node.live_pids(old) == set()
            assert new["spec"]["containers"][0]["resources"]["limits"]["memory"] == "300Mi"
            assert notebook.run("'x' in dir()").text == "False"
        assert history(gateway, running) == [("end", "restarted")]

    def check_asleep():
        assert (row(gateway, asleep)["state"], kube.pods(asleep)) == ("suspended", [])
        assert history(gateway, asleep) == [("suspend", "culled")]
        with gateway.notebook(asleep) as notebook:
            cell = notebook.run("6 * 7")
        assert (cell.text.endswith("42"), f"{WOKEN} 4 s" in str(cell.messages)) == (True, True)

    def check_dead():
        with gateway.notebook(dead) as notebook:
            cell = notebook.run("6 * 7")
            assert (cell.text, [error["ename"] for error in cell.errors]) == ("42", ["KernelEvicted"])
            assert notebook.run("1").errors == []
        assert history(gateway, dead).count(("end", "evicted")) == 1

    side_by_side(check_running, check_asleep, check_dead)
    for kernel in (running, asleep, dead):
        assert gateway.delete(kernel).status == 204
        await_nothing_left(kernel)
        until(lambda kernel=kernel: not store.session(kernel), what="the session to go")
    assert ledger.overlaps(running, asleep, dead) == []


def test_kernels_and_history_pass_from_the_release_to_this_code_and_back(make_version, ledger, tmp_path):
    store, env = FileStore(tmp_path, "standalone"), {"EG_PROXIES_HISTORY_PATH": str(tmp_path / "history.sqlite")}
    release, current = make_version(LAST_RELEASE, store, **env), make_version(CURRENT, store, **env)
    # This one lives through both handovers, so the release reads a session that both versions have written.
    veteran = start(release).start_kernel()

    for old, new in [(release, current), (current, release)]:
        assert old.restart(veteran).status == 200
        with old.notebook(veteran) as notebook:
            assert notebook.run("y = 7; y").text == "7"
        kernels = leave_three_kernels(old)
        written = records(old)
        assert old.stop() == 0

        start(new)
        assert {each["id"] for each in new.get("/api/kernels").json} == {veteran, *kernels}
        with new.notebook(veteran) as notebook:
            assert notebook.run("y").text == "7"
        check_three_kernels(new, store, ledger, *kernels)
        # Either version may show fields that the other does not know.
        fields = ("time", "kernel", "user", "event", "cause", "message")
        read = [[each[field] for field in fields] for each in records(new)]
        assert [each for each in written if [each[field] for field in fields] not in read] == []


def test_usage_refusals_and_an_operators_suspend_pass_through_a_rollback(make_version, tmp_path):
    store, admin = FileStore(tmp_path, "standalone"), {"EG_PROXIES_ADMIN_TOKEN": "an-operators-own-token"}
    shared = {"EG_PROXIES_HISTORY_PATH": str(tmp_path / "history.sqlite")}
    release, current = make_version(LAST_RELEASE, store, **shared), make_version(CURRENT, store, **shared, **admin)
    release.delete(start(release).start_kernel(KERNEL_USERNAME="before"))
    [before] = records(release)
    assert release.stop() == 0

    kernel = start(current).start_kernel()
    assert current.launch(KERNEL_MEMORY_LIMIT="lots").status == 400
    assert current.cli("suspend", kernel, "--yes", "--message", "Why.", "--url", current.url).returncode == 0
    assert current.stop() == 0

    cell = start(release).notebook(kernel).run("6 * 7")
    assert (cell.text.endswith("42"), "An operator suspended this kernel: Why." in cell.stderr) == (True, True)
    release.delete(kernel)
    assert history(release, kernel) == [("suspend", "operator"), ("wake", "woken"), ("end", "shutdown")]
    assert release.stop() == 0

    found = records(start(current))
    assert (found[0], [each["event"] for each in found[1:]]) == (before, ["refused", "suspend", "wake", "end"])
    rows = {each["user"]: each for each in current.get("/api/eg-proxies/usage").json["rows"]}
    assert rows["before"]["pod_hours"] * 3600 == pytest.approx(before["age"], abs=0.01)
    assert rows["ada"]["pod_hours"] > rows["ada"]["pod_hours_limit_only"] > 0
    assert rows["ada"]["hours_asleep"] * 3600 == pytest.approx(found[3]["time"] - found[2]["time"], abs=0.5)


def test_a_save_that_the_release_has_passed_over_is_never_restored_afterwards(make_version, tmp_path):
    store = FileStore(tmp_path, "standalone")
    release, current = make_version(LAST_RELEASE, store), make_version(CURRENT, store)
    kernel = start(current).start_kernel("sleepy")
    current.notebook(kernel).run("x = 1")
    await_state(current, kernel, "suspended")
    assert (current.stop(), len(list(tmp_path.rglob("*.save")))) == (0, 1)

    cell = start(release).notebook(kernel).run("print('x' in dir()); x = 2")
    assert (cell.text, "are gone" in cell.stderr) == ("False", True)
    await_state(release, kernel, "suspended")
    assert (release.stop(), len(list(tmp_path.rglob("*.save")))) == (0, 1)

    cell = start(current).notebook(kernel).run("print('x' in dir())")
    assert (cell.text, "are gone" in cell.stderr) == ("False", True)


@pytest.mark.parametrize("leader", ["release", "current"])
def test_the_release_and_this_code_follow_each_other_as_replicas(make_version, ledger, namespace, tmp_path, leader):
    store = FileStore(tmp_path)
    pair = [make_version(venv, store) for venv in (LAST_RELEASE, CURRENT)]
    first, second = pair if leader == "release" else reversed(pair)
    side_by_side(lambda: start(first), lambda: start(second))

    def shared(spec):
        kernel = first.start_kernel(spec)
        return kernel, [gateway.notebook(kernel) for gateway in (first, second)]

    def check_both_reach(kernel, notebooks, pods):
        def runs_newest(gateway):
            shown = row(gateway, kernel)
            return (shown["state"], shown["pod"]) == ("running", name_of(ledger.pods(kernel)[-1]))

        until(lambda: len(ledger.pods(kernel)) >= pods and all(map(runs_newest, pair)), what="both to follow")
        assert [notebook.run(WHERE).text for notebook in notebooks] == [name_of(kube.pod(kernel))] * 2
        assert (len(ledger.pods(kernel)), ledger.overlaps(kernel)) == (pods, [])

    def check_delete(gateway, kernel):
        assert gateway.delete(kernel).status == 204
        until(lambda: all(kernel not in each.get("/api/kernels").text for each in pair), what="both to let go")
        await_nothing_left(kernel)
        until(lambda: not store.session(kernel), what="the session to go")
        assert ledger.overlaps(kernel) == []

    def await_both_asleep(kernel):
        for gateway in pair:
            await_state(gateway, kernel, "suspended")
        assert kube.pods(kernel) == []

    def restarts():
        kernel, notebooks = shared("python_managed")
        assert first.restart(kernel).status == 200
        check_both_reach(kernel, notebooks, 2)
        replies = side_by_side(lambda: first.restart(kernel), lambda: second.restart(kernel))
        assert [reply.status for reply in replies] == [200, 200]
        check_both_reach(kernel, notebooks, 4)
        check_delete(first, kernel)
        assert len(ledger.pods(kernel)) == 4

    def sleeps():
        kernel, notebooks = shared("sleepy")
        await_both_asleep(kernel)
        pods = len(ledger.pods(kernel))
        # The cell outlasts the other replica's look at the new pod, so the kernel cannot sleep again before that.
        waking = notebooks[0].execute("import time; print(flush=True); time.sleep(600)")
        notebooks[0].wait_for("stream", waking, lambda content: content["name"] == "stdout")
        assert WOKEN in str(notebooks[0].cell(waking).messages)
        following = notebooks[1].execute(WHERE)
        until(lambda: row(second, kernel)["pod"] == name_of(kube.pod(kernel)), what="the other to follow the wake")
        assert first.interrupt(kernel).status == 204
        assert notebooks[1].result(following).text.endswith(name_of(ledger.pods(kernel)[pods]))

        await_both_asleep(kernel)
        suspensions = sum(history(gateway, kernel).count(("suspend", "culled")) for gateway in pair)
        assert (suspensions, len(ledger.pods(kernel))) == (pods + 1, pods + 1)
        check_delete(first, kernel)

    side_by_side(restarts, sleeps)
    until(lambda: not kube.items("configmaps", namespace, "eg-proxies/lease"), what="every lease to be given back")
