"""A control plane that answers, but slowly."""

from eglab import kube, node
from eglab.scenes import await_state, history, never_two_pods
from eglab.together import side_by_side
from eglab.webhook import holding_deletes


def test_each_reply_takes_ten_seconds(proxy, make_gateway):
    proxy.latency = 10
    gateway = make_gateway(api_port=proxy.port)
    restarted, dying, deleted, sleeping = side_by_side(
        *[gateway.start_kernel] * 3, lambda: gateway.start_kernel(KERNEL_CULL_IDLE_TIMEOUT="3s")
    )
    pod = kube.pod(deleted)

    def restart():
        with never_two_pods(restarted):
            assert gateway.restart(restarted).status == 200
        assert gateway.notebook(restarted).run("6 * 7").text == "42"

    def die():
        notebook = gateway.notebook(dying)
        assert notebook.run("import os; os._exit(1)").errors[0]["ename"] == "KernelDied"
        assert notebook.run("6 * 7", 120).text == "42"

    def delete():
        assert gateway.delete(deleted).status == 204

    def sleep_and_wake():
        await_state(gateway, sleeping, "suspended")
        assert kube.pods(sleeping) == []
        assert gateway.notebook(sleeping).run("6 * 7", 120).text == "42"
        assert history(gateway, sleeping)[:2] == [("suspend", "culled"), ("wake", "woken")]

    side_by_side(restart, die, delete, sleep_and_wake)
    assert (kube.pods(deleted), node.live_pids(pod)) == ([], set())
    assert (history(gateway, restarted), history(gateway, dying)) == ([("end", "restarted")], [("end", "exited")])
    assert "stuck" not in gateway.log


def test_a_webhook_holds_each_delete_for_eight_seconds(make_gateway, namespace):
    gateway = make_gateway()
    kernel = gateway.start_kernel(KERNEL_NAMESPACE=namespace)
    with holding_deletes(namespace, 8), never_two_pods(kernel):
        assert gateway.restart(kernel).status == 200
        assert gateway.notebook(kernel).run("6 * 7").text == "42"
    assert gateway.metrics()["eg_proxies_deletion_seconds_sum"] > 8  # or the webhook held nothing
