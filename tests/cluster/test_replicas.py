"""Two gateways in replication mode, which share a kernel."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
from eglab import kube
from eglab.api_proxy import Fault
from eglab.gateway import MANAGER
from eglab.gateway_pods import gateway_pod
from eglab.ledger import Ledger
from eglab.scenes import await_nothing_left, await_state, history, name_of, place_of, row
from eglab.session_stores import FileStore, WebhookStore
from eglab.together import side_by_side
from eglab.waiting import until

WHERE = "import os; print(os.environ['KERNEL_POD_NAME'])"
UNTIL_INTERRUPTED = "import time; print(flush=True); time.sleep(600)"


@pytest.fixture
def store(request, tmp_path):
    """Files hold the lock themselves. With a webhook, it is a ConfigMap."""
    with WebhookStore() if getattr(request, "param", "") == "webhook" else nullcontext(FileStore(tmp_path)) as store:
        yield store


@pytest.fixture
def ledger():
    with Ledger() as ledger:
        yield ledger


@pytest.fixture
def first_pod():
    with gateway_pod() as name:
        yield name


@pytest.fixture
def pair(make_gateway, store, proxy, namespace, first_pod):
    """The first reaches the API server through the proxy."""
    env = store.env | {"EG_NAMESPACE": namespace}
    first = make_gateway(env | {"HOSTNAME": first_pod}, store.options, api_port=proxy.port, start=False)
    pair = first, make_gateway(env, store.options, start=False)
    for gateway in pair:
        gateway.spec("sleepy", cull_idle_timeout=4)
        gateway.spec("unsaved", save_variables=False)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda gateway: gateway.start(), pair))


def shared(pair, spec="python_managed", **env):
    kernel = pair[0].start_kernel(spec, **env)
    return kernel, [gateway.notebook(kernel) for gateway in pair]


def records(pair, kernel):
    return sorted(record for gateway in pair for record in history(gateway, kernel))


def await_forgotten(pair, store, kernel):
    for gateway in pair:
        until(lambda gateway=gateway: kernel not in gateway.get("/api/kernels").text, what="a replica to let go")
    await_nothing_left(kernel)
    until(lambda: not store.session(kernel), what="the session to go")


def check_both_reach(pair, ledger, kernel, notebooks, pods):
    for gateway in pair:
        until(lambda gateway=gateway: len(ledger.pods(kernel)) >= pods and runs_newest(ledger, gateway, kernel))
    assert [notebook.run(WHERE).text for notebook in notebooks] == [name_of(kube.pod(kernel))] * 2
    assert (len(ledger.pods(kernel)), ledger.overlaps(kernel)) == (pods, [])
    assert "deletionTimestamp" not in kube.get("namespaces", place_of(kube.pod(kernel))[1])["metadata"]


def runs_newest(ledger, gateway, kernel):
    shown = row(gateway, kernel)
    return (shown["state"], shown["pod"]) == ("running", name_of(ledger.pods(kernel)[-1]))


@pytest.mark.parametrize("store", ["file", "webhook"], indirect=True)
def test_each_follows_the_others_restarts_deaths_and_deletes(pair, store, proxy, ledger, namespace):
    if isinstance(store, FileStore):  # which needs no right to ConfigMaps
        proxy.inject(Fault.FORBID, lambda call: "/configmaps" in call.path, times=float("inf"))
    kernel, notebooks = shared(pair)
    assert pair[1].restart(kernel).status == 200
    check_both_reach(pair, ledger, kernel, notebooks, 2)
    assert side_by_side(*(lambda each=each: each.restart(kernel).status for each in pair)) == [200, 200]
    check_both_reach(pair, ledger, kernel, notebooks, 4)
    kube.evict(kube.pod(kernel))
    check_both_reach(pair, ledger, kernel, notebooks, 5)
    assert records(pair, kernel) == [("end", "evicted"), *[("end", "restarted")] * 3]
    assert pair[0].delete(kernel).status == 204
    await_forgotten(pair, store, kernel)
    assert len(ledger.pods(kernel)) == 5
    until(lambda: not kube.items("configmaps", namespace, "eg-proxies/lease"), what="every lock to be given back")


def test_both_follow_a_suspend_and_share_one_wake(pair, ledger):
    kernel, notebooks = shared(pair, "sleepy")
    # The first replica's deadline passes while the other runs a silent cell.
    assert notebooks[1].run("import time; time.sleep(6); 'done'").text == "'done'"
    for gateway in pair:
        await_state(gateway, kernel, "suspended")
    pods = len(ledger.pods(kernel))
    assert records(pair, kernel).count(("suspend", "culled")) == pods
    cells = [notebook.execute(WHERE) for notebook in notebooks]
    [woken] = {notebook.result(cell).text for notebook, cell in zip(notebooks, cells, strict=True)}
    assert ([name_of(pod) for pod in ledger.pods(kernel)[pods:]], ledger.overlaps(kernel)) == ([woken], [])


def test_a_notebook_that_is_open_on_one_replica_spares_the_kernel_on_both(pair):
    for gateway in pair:
        gateway.spec("polite", cull_idle_timeout=3, cull_connected=False)
    kernel = pair[0].start_kernel("polite")
    notebook = pair[1].notebook(kernel)
    assert notebook.run("x = 42; x").text == "42"
    until(lambda: row(pair[0], kernel)["idle"] > 5)
    assert (row(pair[0], kernel)["kept_by"], pair[0].model(kernel)["connections"]) == ("an open notebook", 1)
    assert notebook.run("x").text == "42"
    notebook.close()
    await_state(pair[0], kernel, "suspended")


@pytest.mark.parametrize("store", ["webhook"], indirect=True)
def test_a_replica_that_could_have_no_lock_starts_no_kernel(make_gateway, make_namespace, store):
    gateway = make_gateway(store.env | {"EG_NAMESPACE": make_namespace()}, store.options, only_in=make_namespace())
    assert (gateway.launch().status, store.sessions) == (503, {})
    findings = json.loads(gateway.cli("doctor", "--json").stdout)
    assert [each["status"] for each in findings if each["subject"] == "locks"] == ["problem"]


def test_a_restart_or_an_interrupt_loads_the_kernel_off_the_event_loop(make_gateway, namespace, first_pod):
    with WebhookStore() as store, ThreadPoolExecutor() as pool:
        env, options = store.env | {"EG_NAMESPACE": namespace}, [MANAGER, *store.options]
        first, second = side_by_side(
            lambda: make_gateway(env | {"HOSTNAME": first_pod}, options), lambda: make_gateway(env, options)
        )
        restarted, interrupted = side_by_side(*[first.start_kernel] * 2)
        old_pod = name_of(kube.pod(restarted))
        first.kill()
        kube.delete("pods", first_pod, kube.GATEWAY_NAMESPACE)  # which ends any lock that it held for a write

        store.failing = {"GET"}
        reply = second.interrupt(interrupted)
        assert (reply.status, interrupted in store.sessions) == (503, True)
        assert "cannot be loaded: the session store failed" in reply.json["message"]
        store.failing = set()
        assert second.interrupt(interrupted).status == 204
        assert second.interrupt("00000000-0000-0000-0000-000000000000").status == 404

        store.answering.clear()
        try:
            asked = len(store.asked)
            restart = pool.submit(second.restart, restarted)
            until(lambda: restarted in store.asked[asked:], what="the read of the session")
            assert second.get("/api", timeout=30).status == 200
        finally:
            store.answering.set()
        assert restart.result().status == 200
        assert second.notebook(restarted).run(WHERE).text == name_of(kube.pod(restarted)) != old_pod


def test_a_replica_that_was_cut_off_follows_and_tells_a_death_once(pair, proxy, ledger):
    kernel = pair[0].start_kernel("unsaved")
    notebook = pair[0].notebook(kernel)
    running = notebook.execute(UNTIL_INTERRUPTED)
    notebook.wait_for("stream", running)
    assert pair[1].model(kernel)
    until(lambda: row(pair[1], kernel)["pod"])
    with proxy.paused():
        kube.evict(kube.pod(kernel))
        until(lambda: len(ledger.pods(kernel)) == 2 and runs_newest(ledger, pair[1], kernel))
    assert notebook.result(running).errors[0]["ename"] == "KernelEvicted"
    cell = notebook.run(WHERE)
    assert (cell.text, cell.errors) == (name_of(kube.pod(kernel)), [])
    assert (len(ledger.pods(kernel)), ledger.overlaps(kernel)) == (2, [])


def test_a_restart_stuck_on_one_replica_undoes_no_delete_and_does_not_outlive_it(pair, proxy, store, ledger, first_pod):
    first, second = pair
    first.spec("hasty", deletion_timeout=60)
    second.spec("hasty", deletion_timeout=6)
    (deleted, _), (kernel, notebooks) = shared(pair, "hasty"), shared(pair, KERNEL_LAUNCH_TIMEOUT="600")

    def stuck_restart(kernel):
        hits = proxy.inject(Fault.FAIL, lambda call: call.asks("POST", "pods"), times=float("inf"))
        restart = pool.submit(first.restart, kernel)
        until(lambda: hits, what="the restart to reach its launch")
        return restart

    with ThreadPoolExecutor() as pool:
        restart = stuck_restart(deleted)
        assert second.delete(deleted).status == 204
        proxy.heal()
        restart.result()
        await_forgotten(pair, store, deleted)

        stuck_restart(kernel)
        first.kill()
    kube.delete("pods", first_pod, kube.GATEWAY_NAMESPACE)
    await_state(second, kernel, "failed")
    cell = notebooks[1].run(WHERE)
    assert ("state_lost" in cell.notices, cell.errors) == (True, [])
    assert (cell.text, ledger.overlaps(kernel, deleted)) == (name_of(kube.pod(kernel)), [])


@pytest.mark.parametrize("store", ["webhook"], indirect=True)
def test_a_delete_that_gets_no_turn_removes_the_pod_that_the_other_replica_started(pair, proxy, store, namespace):
    first, second = pair
    kernel = first.start_kernel("sleepy", KERNEL_NAMESPACE=namespace)
    await_state(first, kernel, "suspended")
    until(lambda: not kube.items("configmaps", namespace, "eg-proxies/lease"), what="the first to end its turn")
    proxy.inject(Fault.FAIL, lambda call: call.asks("POST", "configmaps"), times=float("inf"))
    notebook = second.notebook(kernel)
    notebook.wait_for("stream", notebook.execute(UNTIL_INTERRUPTED), lambda content: content["name"] == "stdout")
    assert kube.pods(kernel)

    assert first.delete(kernel).status == 204
    assert not kube.pods(kernel)
    await_forgotten(pair, store, kernel)
