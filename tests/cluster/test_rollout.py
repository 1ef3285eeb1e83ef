"""An upgrade from each release to this code. The gateway keeps its port, its files and its kernelspecs."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from eglab import kernelspecs, kube, node
from eglab.gateway import MANAGER
from eglab.last_release import COMMITS, FIRST_RELEASE, SOURCE
from eglab.ledger import Ledger
from eglab.paths import LAST_RELEASE, REPO
from eglab.scenes import await_nothing_left, await_state, has_keeper, history, name_of, place_of, row, sleep
from eglab.session_stores import FileStore
from eglab.together import side_by_side
from eglab.waiting import until

KEEP = "EG_PROXIES_KEEP_KERNELS_ON_EXIT"


@pytest.fixture
def store(tmp_path):
    return FileStore(tmp_path, "standalone")


@pytest.fixture
def released(make_gateway, store, namespace):
    """Starts a release, with these changes to the Python kernelspec that it packaged, by the new kernelspecs' names."""

    def start(venv, **specs):
        # A release ignores a SIGTERM that interrupts a write to a buffered log.
        env = {"EG_NAMESPACE": namespace, KEEP: "true", "PYTHONUNBUFFERED": "1"}
        gateway = make_gateway(store.env | env, [MANAGER], venv=venv, start=False)
        for name, config in {"python_managed": {}, **specs}.items():
            kernelspecs.packaged(gateway.kernels_dir / name, "python_managed", config, {}, venv / SOURCE.name)
        package = package_of(gateway.start())
        listing = subprocess.check_output(
            ["git", "-C", REPO, "ls-tree", "-r", f"{COMMITS[venv]}:eg_proxies"], text=True
        )
        files = {name: blob for _, _, blob, name in map(str.split, listing.splitlines())}
        assert subprocess.check_output(["git", "hash-object", *files], cwd=package, text=True).split() == [
            *files.values()
        ]
        return gateway

    return start


def package_of(gateway):
    """Where the running gateway's Python finds the library, in the gateway's own environment and folder."""
    python = Path(f"/proc/{gateway.pid}/cmdline").read_text().split("\0")[0]
    ask = [python, "-c", "import importlib.util; print(importlib.util.find_spec('eg_proxies').origin)"]
    return Path(subprocess.check_output(ask, env=gateway.env, cwd=gateway.home, text=True).strip()).parent


def upgrade(gateway):
    assert gateway.stop() == 0
    gateway.command = [f"{sys.prefix}/bin/jupyter-enterprisegateway"]
    assert package_of(gateway.start()) == REPO / "eg_proxies"


def records(gateway):
    return gateway.get("/api/eg-proxies/history").json


def usage(gateway, user):
    return next(each for each in gateway.get("/api/eg-proxies/usage").json["rows"] if each["user"] == user)


def holding_x(gateway, spec="python_managed", *, is_asleep=False, code="", **env):
    kernel = gateway.start_kernel(spec, **env)
    with gateway.notebook(kernel) as notebook:
        assert notebook.run(f"x = 42\n{code}\nx").text == "42"
        if is_asleep:
            sleep(gateway, kernel, notebook)
    return kernel


def check_x(gateway, kernel):
    with gateway.notebook(kernel) as notebook:
        cell = notebook.run("print(x)")
    assert (cell.text.endswith("42"), cell.errors) == (True, [])


def check_running(gateway, kernel, old):
    check_x(gateway, kernel)
    assert name_of(kube.pod(kernel)) == name_of(old)
    until(lambda: has_keeper(old), what="its ports to be closed")
    check_x(gateway, kernel)
    assert gateway.restart(kernel).status == 200
    new = kube.pod(kernel)
    assert (name_of(new) != name_of(old), place_of(new)[1], node.live_pids(old)) == (True, place_of(old)[1], set())
    assert new["spec"]["containers"][0]["resources"]["limits"]["memory"] == "300Mi"
    assert history(gateway, kernel) == [("end", "restarted")]


def check_end(gateway, store, kernel):
    assert gateway.delete(kernel).status == 204
    await_nothing_left(kernel)
    until(lambda: not store.session(kernel), what="the session to go")


@pytest.mark.parametrize("venv", COMMITS, ids=COMMITS.values())
def test_running_sleeping_and_dead_kernels_and_the_history_come_through(released, store, venv):
    gateway = released(venv, sleepy={"cull_idle_timeout": 2, "cull_warning": 0}, unsaved={"save_variables": None})

    def fall_asleep():
        kernel = gateway.start_kernel("sleepy", KERNEL_USERNAME="sleeper")
        await_state(gateway, kernel, "suspended")
        until(lambda: not kube.pods(kernel) and history(gateway, kernel))
        return kernel

    def die():
        kernel = gateway.start_kernel("unsaved")
        kube.evict(kube.pod(kernel))
        await_state(gateway, kernel, "suspended")
        until(lambda: not kube.pods(kernel) and history(gateway, kernel))
        return kernel

    def check_asleep():
        assert (row(gateway, asleep)["state"], kube.pods(asleep)) == ("suspended", [])
        with gateway.notebook(asleep) as notebook:
            until(lambda: notebook.run("6 * 7").text.endswith("42"))
        assert history(gateway, asleep)[:2] == [("suspend", "culled"), ("wake", "woken")]

    def check_dead():
        with gateway.notebook(dead) as notebook:
            assert notebook.run("1").errors != []  # its user has yet to be told
            assert notebook.run("1").errors == []
        assert history(gateway, dead).count(("end", "evicted")) == 1

    with Ledger() as ledger:
        kernels = side_by_side(partial(holding_x, gateway, KERNEL_MEMORY_LIMIT="300Mi"), fall_asleep, die)
        running, asleep, dead = kernels
        written, pod = records(gateway), kube.pod(running)
        own = place_of(pod)[1]
        assert kube.items("rolebindings", own)
        gateway.account.grant_optional_role()
        upgrade(gateway)
        until(lambda: not kube.items("rolebindings", own), what="the kept pod's token to lose its rights")
        assert kube.items("networkpolicies", own)
        assert {each["id"] for each in gateway.get("/api/kernels").json} == set(kernels)
        assert records(gateway) == written
        assert usage(gateway, "sleeper")["pod_hours"] > 0
        side_by_side(partial(check_running, gateway, running, pod), check_asleep, check_dead)
        side_by_side(*(partial(check_end, gateway, store, kernel) for kernel in kernels))
        assert ledger.overlaps(*kernels) == []
    assert records(gateway)[: len(written)] == written
    assert (usage(gateway, "sleeper")["pod_hours_limit_only"] > 0) == (venv == FIRST_RELEASE)


def test_saves_and_homes_come_through_even_under_kernelspecs_that_must_be_mended(released, storage, tmp_path):
    own = {"installation": "own", "save_location": f"{tmp_path}/own", "history_path": f"{tmp_path}/own.sqlite"}
    gateway = released(LAST_RELEASE, homes=storage.settings, own=own | {"keep_kernels_on_exit": True}, path={})
    file, old_class = gateway.kernels_dir / "path/kernel.json", "eg_proxies.proxies.kubernetes."
    file.write_text(file.read_text().replace("eg_proxies.", old_class))
    at_home, *kernels = side_by_side(
        partial(holding_x, gateway, "homes", is_asleep=True, code="open('thesis.txt', 'w').close()"),
        *(partial(holding_x, gateway, spec, is_asleep=each) for spec in ("own", "path") for each in (False, True)),
    )
    saves, [claim] = set(tmp_path.rglob("*.save")), storage.claims()
    assert len(saves) == 3
    swept = next((tmp_path / "eg-proxies").rglob("*.save"))
    stray = shutil.copy(swept, swept.with_stem("0" * 32))

    del gateway.env[KEEP]
    gateway.env["EG_PROXIES_ORPHAN_GRACE"] = "1"
    upgrade(gateway)
    until(lambda: not stray.exists(), what="the sweep")
    assert set(tmp_path.rglob("*.save")) == saves
    for spec, remedy in (("own", "EG_PROXIES_INSTALLATION"), ("path", kernelspecs.MANAGED)):
        reply = gateway.launch(spec)
        assert (reply.status, remedy in reply.json["message"]) == (400, True)
    assert [gateway.get(f"/api/kernels/{kernel}").status for kernel in kernels] == [200, 200, 503, 503]
    side_by_side(partial(check_x, gateway, kernels[0]), partial(check_x, gateway, at_home))
    assert not gateway.notebook(at_home).run("open('thesis.txt').close()").errors
    assert [each["metadata"]["uid"] for each in storage.claims()] == [claim["metadata"]["uid"]]

    assert gateway.stop() == 0
    gateway.spec("own")
    gateway.spec("path")
    gateway.env["EG_PROXIES_HISTORY_PATH"] = own["history_path"]
    gateway.start()
    assert [event for event, _ in history(gateway, kernels[1])] == ["suspend"]
    side_by_side(*(partial(check_x, gateway, kernel) for kernel in kernels))
    kube.evict(kube.pod(kernels[0]))  # which the release has started, and whose session had no secret for a rescue
    until(lambda: ("end", "evicted") in history(gateway, kernels[0]))
    check_x(gateway, kernels[0])
