"""What a gateway removes after another has gone, and all that it must leave."""

import time

import pytest
from eglab import kube, node
from eglab.api_proxy import Fault
from eglab.gateway import MANAGER
from eglab.gateway_pods import gateway_pod
from eglab.scenes import await_nothing_left, await_state, history, name_of, place_of, row
from eglab.session_stores import FileStore, WebhookStore
from eglab.together import side_by_side
from eglab.waiting import until

GRACE = 1
ALWAYS = float("inf")


@pytest.fixture
def pod_name():
    with gateway_pod() as name:
        yield name


@pytest.fixture
def site(make_namespace):
    """An installation of its own, named by its EG_NAMESPACE."""
    return {"EG_NAMESPACE": make_namespace(), "EG_PROXIES_ORPHAN_GRACE": str(GRACE)}


def standing(kernel):
    """The kinds of its objects that nobody has begun to delete."""
    found = ((kind, item) for kind in ("pods", "namespaces") for item in kube.items(kind, labels=f"kernel_id={kernel}"))
    return [kind for kind, item in found if "deletionTimestamp" not in item["metadata"]]


def await_sweeps(proxy, *installations):
    """Until an orphan would have gone: one sweep sees it, one removes it after the grace, and a third begins."""
    start = len(proxy.calls)

    def sweeps(installation):
        lists = (call for call in proxy.calls[start:] if call.path == "/api/v1/namespaces")
        return sum(f"installation={installation}," in call.query.get("labelSelector", "") for call in lists)

    until(lambda: all(sweeps(installation) >= 3 for installation in installations), what="three sweeps")


def test_only_what_a_provably_gone_gateway_made_is_swept(make_gateway, site, pod_name, proxy, namespace):
    installation = site["EG_NAMESPACE"]
    passive = site | {"EG_PROXIES_ORPHAN_GRACE": "never"}
    doomed, stranger, neighbour, sweeper = side_by_side(
        lambda: make_gateway(passive | {"HOSTNAME": pod_name}),
        lambda: make_gateway(passive | {"HOSTNAME": pod_name, "EG_PROXIES_INSTALLATION": f"other-{installation}"}),
        lambda: make_gateway(passive),  # it has no pod, so only a successor on its port could prove it gone
        lambda: make_gateway(site, [MANAGER], api_port=proxy.port),
    )
    plain, guest, hoarder, asleep, foreign, stock, unproven = side_by_side(
        lambda: doomed.start_kernel(KERNEL_USERNAME="Zoë"),
        lambda: doomed.start_kernel(KERNEL_NAMESPACE=namespace),
        doomed.start_kernel,
        lambda: doomed.start_kernel(doomed.spec("sleepy", cull_idle_timeout=1)),
        stranger.start_kernel,
        lambda: doomed.start_kernel("stock_python"),
        neighbour.start_kernel,
    )
    await_state(doomed, asleep, "suspended")
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}
    metadata = {"name": "data", "namespace": place_of(kube.pod(hoarder))[1]}
    kube.create({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": claim})
    lookalike = {"name": "lookalike", "namespace": namespace, "labels": {"kernel_id": guest, "component": "kernel"}}
    spec = {"schedulerName": "none", "containers": [{"name": "other", "image": "lab.test/pause:1"}]}
    kernels = (plain, guest, hoarder, asleep, foreign, stock, unproven)
    before, pod = list(map(standing, kernels)), kube.pod(plain)

    await_sweeps(proxy, installation)
    assert list(map(standing, kernels)) == before, "their gateways are alive"

    doomed.kill()
    stranger.kill()
    neighbour.kill()
    unreadable = proxy.inject(Fault.FAIL, lambda call: call.path.endswith(pod_name), ALWAYS)
    kube.delete("pods", pod_name, kube.GATEWAY_NAMESPACE)
    await_sweeps(proxy, installation)
    assert (list(map(standing, kernels)), bool(unreadable)) == (before, True), "the gateway's pod cannot be read"

    kube.create({"apiVersion": "v1", "kind": "Pod", "metadata": lookalike, "spec": spec})
    proxy.heal()
    provable = time.time()
    proxy.inject(Fault.FAIL, lambda call: call.asks("GET", "persistentvolumeclaims"), ALWAYS)
    until(lambda: not kube.pods(plain))
    await_sweeps(proxy, installation)
    assert [standing(kernel) for kernel in (plain, asleep)] == [["namespaces"]] * 2, "claims cannot be read"
    assert not node.live_pids(pod)

    proxy.heal()
    await_nothing_left(plain)
    await_nothing_left(asleep)
    await_sweeps(proxy, installation)
    assert list(map(standing, (hoarder, foreign, stock, unproven))) == [["namespaces"], *before[4:]]
    assert f"{metadata['namespace']} is kept: it holds volume claim data" in sweeper.log
    assert name_of(kube.pod(guest)) == "lookalike"
    assert "deletionTimestamp" not in kube.get("namespaces", namespace)["metadata"]
    record = sweeper.get("/api/eg-proxies/history", params={"user": "Zoë"}).json[0]
    assert (record["kernel"], record["pod"], record["cause"]) == (plain, name_of(pod), "orphaned")
    assert record["time"] >= provable + GRACE - 0.1
    assert history(sweeper, asleep) == [("forget", "orphaned")]
    assert sweeper.metrics()['eg_proxies_kernel_ends_total{cause="orphaned"}'] == 3


def test_a_successor_on_the_same_port_sweeps_from_its_first_launch_with_rights_in_one_namespace(
    make_gateway, namespace
):
    gateway = make_gateway({"EG_PROXIES_ORPHAN_GRACE": str(GRACE)}, only_in=namespace)
    orphan = gateway.start_kernel()
    gateway.kill()
    audit = gateway.audit()
    gateway.start()
    assert (gateway.get("/metrics").status, audit.calls(), standing(orphan)) == (404, [], ["pods"])
    own = gateway.start_kernel()
    await_nothing_left(orphan)
    assert history(gateway, orphan) == [("end", "orphaned")]
    assert gateway.notebook(own).run("6 * 7").text == "42"


def test_a_session_that_is_listed_or_cannot_be_read_keeps_its_kernel(make_gateway, site, pod_name, tmp_path, proxy):
    files = FileStore(tmp_path)
    with WebhookStore() as webhook:
        hooked = site | webhook.env | {"EG_PROXIES_INSTALLATION": f"hooked-{site['EG_NAMESPACE']}"}
        by_file, by_hook, storeless = side_by_side(
            lambda: make_gateway(site | files.env | {"HOSTNAME": pod_name}, [MANAGER], api_port=proxy.port),
            lambda: make_gateway(hooked, [MANAGER, *webhook.options], api_port=proxy.port),
            lambda: make_gateway(site, [MANAGER], api_port=proxy.port, start=False),
        )
        kernels = listed, garbled, unanswered = side_by_side(*[by_file.start_kernel] * 2, by_hook.start_kernel)
        assert by_file.notebook(listed).run("x = 42; x").text == "42"
        by_file.kill()
        by_hook.kill()
        kube.delete("pods", pod_name, kube.GATEWAY_NAMESPACE)
        files.file(garbled).write_text("{")
        webhook.failing = {"GET"}
        side_by_side(storeless.start, by_hook.start)
        await_sweeps(proxy, site["EG_NAMESPACE"], hooked["EG_PROXIES_INSTALLATION"])
        assert (list(map(standing, kernels)), unanswered in webhook.refused) == ([["pods", "namespaces"]] * 3, True)

        storeless.kill()
        by_file.start()
        await_sweeps(proxy, site["EG_NAMESPACE"])
        assert list(map(standing, kernels)) == [["pods", "namespaces"]] * 3
        assert f"kernel {garbled} is kept, though its gateway is gone: the session store failed" in by_file.log
        assert row(by_file, listed)["time_left"], "nobody has asked for it, and yet it will be culled"

        files.file(garbled).unlink()
        del webhook.sessions[unanswered]
        webhook.failing = set()
        await_nothing_left(garbled)
        await_nothing_left(unanswered)
        assert by_file.notebook(listed).run("x").text == "42"
