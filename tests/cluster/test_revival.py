"""The gateway is killed or stopped, with Enterprise Gateway's session persistence on."""

import subprocess
import time
from functools import partial
from pathlib import Path

import pytest
from eglab import kube, node
from eglab.api_proxy import ApiProxy
from eglab.gateway import MANAGER
from eglab.kernelspecs import MANAGED
from eglab.ledger import Ledger
from eglab.scenes import await_nothing_left, await_state, history, name_of, place_of, row, sleep
from eglab.session_stores import FileStore, WebhookStore
from eglab.together import side_by_side
from eglab.waiting import until

UNTIL_INTERRUPTED = "import time; print(flush=True); time.sleep(600)"
# Once the cell has ended, the kernel says so in its container's log.
FAILS_WHEN_TOLD = """import asyncio, os, pathlib, time
x, log = 7, pathlib.Path(f'/proc/{os.getppid()}/fd/1')
while not os.path.exists('/tmp/go'): print(flush=True); time.sleep(0.2)
asyncio.get_running_loop().call_later(0.5, log.write_text, 'has ended\\n')
1 / 0"""


@pytest.fixture
def store(request, tmp_path):
    kind, mode = request.param.split()
    if kind == "file":
        yield FileStore(tmp_path, mode)
    else:
        with WebhookStore(mode) as store:
            yield store


def stored(store, kernel):
    return store.session(kernel)["process_info"]["eg_proxies"]


def with_variable(gateway, spec="python_managed", **env):
    kernel = gateway.start_kernel(spec, **env)
    assert gateway.notebook(kernel).run("x = 42; x").text == "42"
    return kernel


def check_restart_and_delete(gateway, store, kernel):
    old, notebook = kube.pod(kernel), gateway.notebook(kernel)
    assert gateway.restart(kernel).status == 200
    new = kube.pod(kernel)
    assert (name_of(new) != name_of(old), place_of(new)[1], node.live_pids(old)) == (True, place_of(old)[1], set())
    assert notebook.run("'x' in dir()").text == "False"
    assert gateway.delete(kernel).status == 204
    await_nothing_left(kernel)
    until(lambda: not store.session(kernel), what="the session to go")
    return new


@pytest.mark.parametrize("store", ["file standalone", "webhook replication"], indirect=True)
def test_kernels_come_back_as_they_were_after_a_kill(make_gateway, store):
    gateway = make_gateway(store.env, store.options)
    idle, busy, asleep = side_by_side(
        lambda: with_variable(gateway, KERNEL_MEMORY_LIMIT="300Mi", KERNEL_CULL_IDLE_TIMEOUT="30m"),
        lambda: with_variable(gateway),
        lambda: gateway.start_kernel(gateway.spec("sleepy", cull_idle_timeout=1)),
    )
    notebook = gateway.notebook(busy)
    notebook.wait_for("stream", notebook.execute(UNTIL_INTERRUPTED))
    last_active = time.time() - row(gateway, idle)["idle"]
    until(lambda: stored(store, idle)["last_active"] > last_active - 0.5 and not stored(store, idle)["busy"])
    until(lambda: stored(store, asleep)["state"] == "suspended" and not kube.pods(asleep))
    gateway.kill()
    gateway.spec("sleepy")
    gateway.start()
    if store.env["EG_AVAILABILITY_MODE"] == "standalone":
        assert {kernel["id"] for kernel in gateway.get("/api/kernels").json} == {idle, busy, asleep}

    def check_idle():
        until(lambda: gateway.model(idle)["execution_state"] == "idle")
        before, shown, after = time.time(), row(gateway, idle), time.time()
        assert before - last_active - 1 < shown["idle"] < after - last_active + 1
        assert shown["idle"] + shown["time_left"] == pytest.approx(1800, abs=0.2)
        assert gateway.notebook(idle).run("x").text == "42"
        new = check_restart_and_delete(gateway, store, idle)
        assert new["spec"]["containers"][0]["resources"]["limits"]["memory"] == "300Mi"

    def check_busy():
        assert gateway.model(busy)["execution_state"] == "busy"
        notebook = gateway.notebook(busy)
        assert notebook.result(notebook.send("kernel_info_request", channel="control")).reply["status"] == "ok"
        assert (row(gateway, busy)["busy"], row(gateway, busy)["time_left"]) == (True, None)
        assert gateway.interrupt(busy).status == 204
        until(lambda: row(gateway, busy)["time_left"], what="its idle clock to start")
        assert notebook.run("x").text == "42"

    def check_asleep():
        assert gateway.model(asleep)["execution_state"] == "idle"
        notebook = gateway.notebook(asleep)
        assert notebook.result(notebook.send("kernel_info_request")).reply["language_info"]["name"] == "python"
        assert (row(gateway, asleep)["state"], kube.pods(asleep)) == ("suspended", [])
        cell = notebook.run("6 * 7")
        assert cell.text == "42"
        assert "state_kept" in cell.notices and "1 s" in cell.stderr

    side_by_side(check_idle, check_busy, check_asleep)


def test_a_stock_session_revives_under_ours(make_gateway, tmp_path):
    store = FileStore(tmp_path, "standalone")
    gateway = make_gateway(store.env)
    kernel = with_variable(gateway, "stock_python")
    gateway.kill()
    assert "eg_proxies" not in store.session(kernel)["process_info"]
    gateway.stock_spec("stock_python", MANAGED, cull_idle_timeout="10m", cull_connected=True)
    gateway.start()
    assert gateway.notebook(kernel).run("x").text == "42"
    until(lambda: row(gateway, kernel)["pod"] == name_of(kube.pod(kernel)))
    assert (row(gateway, kernel)["user"], 500 < until(lambda: row(gateway, kernel)["time_left"]) <= 600) == (
        "ada",
        True,
    )
    check_restart_and_delete(gateway, store, kernel)


def test_a_rollout_keeps_kernels_unless_told_not_to_even_with_no_api_server(make_gateway, tmp_path):
    store = FileStore(tmp_path, "standalone")
    with ApiProxy() as proxy, Ledger() as ledger:
        gateway = make_gateway(store.env | {"EG_PROXIES_KEEP_KERNELS_ON_EXIT": "false"}, api_port=proxy.port)
        usual = gateway.start_kernel()
        assert gateway.stop() == 0
        assert (kube.pods(usual), store.session(usual)) == ([], None)

        del gateway.env["EG_PROXIES_KEEP_KERNELS_ON_EXIT"]
        kept, dying = side_by_side(partial(with_variable, gateway.start()), gateway.start_kernel)
        assert gateway.stop() == 0
        kube.delete("pods", *place_of(kube.pod(dying)), grace=1)
        with proxy.paused():
            gateway.start()
            assert gateway.notebook(kept).run("x").text == "42"
        await_state(gateway, dying, "suspended")
        assert history(gateway, dying) == [("end", "deleted")]
        cell = gateway.notebook(dying).run("6 * 7")
        assert (cell.text, "state_lost" in cell.notices) == ("42", True), "it was never used, so no cell is stopped"
        assert (len(ledger.pods(kept)), history(gateway, kept)) == (1, [])


def test_each_cell_that_meets_a_rollout_gets_one_true_reply(make_gateway, tmp_path):
    gateway = make_gateway(FileStore(tmp_path, "standalone").env | {"EG_PROXIES_KEEP_KERNELS_ON_EXIT": "true"})
    label = f"lab.test/rollout-{gateway.port}"
    with node.labelled(label, "yes"):
        picky = partial(with_variable, gateway, gateway.spec("picky", node_selector={label: "yes"}))
        kernels = failing, ending, waiting = side_by_side(gateway.start_kernel, gateway.start_kernel, picky)
    notebooks = dict(zip(kernels, map(gateway.notebook, kernels), strict=True))
    sleep(gateway, waiting, notebooks[waiting])
    cells = {kernel: notebooks[kernel].execute(FAILS_WHEN_TOLD) for kernel in kernels}
    notebooks[waiting].wait_for_notice("waiting", cells[waiting])
    for kernel in (failing, ending):
        notebooks[kernel].wait_for("stream", cells[kernel])

    assert gateway.stop() == 0
    node.touch(pod := kube.pod(ending), "/tmp/go")
    until(lambda: "has ended" in kube.logs(pod), what="the cell to end while no gateway runs")
    gateway.start()
    for notebook in notebooks.values():
        notebook.reconnect()
    notebooks[failing].wait_for("stream", cells[failing], since=len(notebooks[failing].messages))
    node.touch(kube.pod(failing), "/tmp/go")

    names = [notebooks[kernel].result(cells[kernel]).reply.get("ename") for kernel in kernels]
    assert names == ["ZeroDivisionError", "OutcomeUnknown", "GatewayRestarting"]
    with node.labelled(label, "yes"):
        assert [notebooks[kernel].run("x").text for kernel in kernels] == ["7", "7", "42"]
    for kernel in kernels:
        assert sum(each["channel"] == "shell" for each in notebooks[kernel].cell(cells[kernel]).messages) == 1


def test_a_subclass_overrides_the_settings_of_a_revived_kernel_too(make_gateway, tmp_path):
    gateway = make_gateway(FileStore(tmp_path, "standalone").env | {"PYTHONPATH": str(Path(__file__).parent)})
    kernel = gateway.start_kernel(gateway.stock_spec("site", "site_proxy.PatientProxy"), KERNEL_KEEP_FOR="400d")
    gateway.kill()
    sleep(gateway.start(), kernel, gateway.notebook(kernel))
    assert row(gateway, kernel)["time_left"] > 399 * 86400


def test_without_persistence_no_kernel_is_kept(make_gateway):
    gateway = make_gateway({"EG_PROXIES_KEEP_KERNELS_ON_EXIT": "true"})
    kernel = gateway.start_kernel()
    assert gateway.stop() == 0
    assert kube.pods(kernel) == []


@pytest.mark.parametrize("store", ["webhook standalone"], indirect=True)
def test_a_failing_store_costs_no_kernel_and_is_brought_up_to_date(make_gateway, store):
    gateway = make_gateway(store.env, store.options)
    kernel = with_variable(gateway, gateway.spec("hasty", deletion_timeout=2))
    store.failing = {"GET"}
    assert "the session store failed" in gateway.restart(kernel).json["message"]
    assert "reason" not in gateway.model(kernel)
    assert gateway.notebook(kernel).run("x").text == "42"

    store.failing = set()
    kernel = gateway.start_kernel()
    store.failing = {"POST"}
    assert gateway.restart(kernel).status == 200
    assert gateway.notebook(kernel).run("y = 7; y").text == "7"
    assert stored(store, kernel)["pod_name"] != name_of(kube.pod(kernel))
    store.failing = set()
    until(lambda: stored(store, kernel)["pod_name"] == name_of(kube.pod(kernel)))
    gateway.kill()
    assert gateway.start().notebook(kernel).run("y").text == "7"


def test_a_bad_kernelspec_costs_no_running_kernel(make_gateway, tmp_path):
    store = FileStore(tmp_path, "standalone")
    gateway = make_gateway(store.env | {"EG_PROXIES_KEEP_KERNELS_ON_EXIT": "true"}, [MANAGER])
    specs = {"typo": {"memroy_limit": "1Gi"}, "ports": {"port_range": "1-2"}, "template": {}, "unreadable": {}}
    kernels = dict(
        zip(specs, side_by_side(*(partial(with_variable, gateway, gateway.spec(name)) for name in specs)), strict=True)
    )
    gateway.stop()
    for name, mistake in specs.items():
        gateway.spec(name, **mistake)
    (gateway.kernels_dir / "template/kernel-pod.yaml.j2").write_text("{% if %}")
    (gateway.kernels_dir / "unreadable/kernel.json").write_text("{")
    gateway.start()
    assert "Did you mean memory_limit?" in gateway.log
    for name, words in {"typo": "memroy_limit", "ports": "'1-2'", "template": "line 1", "unreadable": ""}.items():
        reply = gateway.restart(kernels[name])
        assert (reply.status in (404, 500, 503), words in reply.json["message"]) == (True, True)
    assert (
        "kernelspec unreadable cannot be loaded" in gateway.get(f"/api/kernels/{kernels['unreadable']}").json["message"]
    )

    gateway.stop()
    for name in specs:
        gateway.spec(name)
    gateway.start()
    assert [gateway.notebook(kernel).run("x").text for kernel in kernels.values()] == ["42"] * len(specs)


@pytest.mark.parametrize("options", [[], [MANAGER]], ids=["class_name alone", "our kernel manager"])
def test_a_session_that_cannot_be_understood_is_named_and_kept(make_gateway, tmp_path, options):
    store = FileStore(tmp_path, "standalone")
    gateway = make_gateway(store.env, options)
    kernels = side_by_side(*[gateway.start_kernel] * 3)
    gateway.kill()
    *odd, sound = (file.stem for file in store.file("any").parent.glob("*.json"))  # in the order of their revival
    for kernel in odd:
        store.file(kernel).write_text(store.file(kernel).read_text().replace('"running"', '"hibernating"'))
    gateway.start()
    assert [kernel["id"] for kernel in gateway.get("/api/kernels").json] == [sound]
    for kernel in odd:
        assert f"leaves out kernel {kernel} ({store.file(kernel)})" in gateway.log
        assert (gateway.get(f"/api/kernels/{kernel}").status, stored(store, kernel)["state"]) == (503, "hibernating")
    assert all(map(kube.pods, kernels))


def test_a_full_disk_under_the_store_leaves_a_working_kernel_and_no_empty_session(make_gateway, tmp_path, request):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", tmp_path], check=True)
    request.addfinalizer(lambda: subprocess.run(["umount", "--lazy", tmp_path], check=True))
    store, filler = FileStore(tmp_path), tmp_path / "filler"
    filler.write_bytes(bytes(2**16))
    gateway = make_gateway(store.env)
    kernel = with_variable(gateway)
    assert (store.session(kernel), "No space left on device" in gateway.log) == (None, True)
    filler.unlink()
    until(lambda: store.session(kernel), what="the session to be stored")
    gateway.kill()
    assert gateway.start().notebook(kernel).run("x").text == "42"
