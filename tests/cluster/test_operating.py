"""`kernels`, `suspend`, `stop`, `usage` and the history of failures, with the real gateway and real kernels."""

import json
import time

import pytest
from eglab import kube
from eglab.gateway import MANAGER
from eglab.scenes import EAT_MEMORY, await_nothing_left, history, quota, row, sleep
from eglab.session_stores import FileStore
from eglab.together import side_by_side
from eglab.waiting import until

ADMIN = {"EG_PROXIES_ADMIN_TOKEN": "an-operators-own-token"}
MIB, HOUR = 2**20, 3600
UNTIL_INTERRUPTED = "import time; print(flush=True); time.sleep(600)"


@pytest.fixture
def operated(make_gateway):
    return make_gateway(ADMIN, [MANAGER])


def printed(gateway, *arguments):
    done = gateway.cli(*arguments, "--url", gateway.url)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def listed(gateway, *arguments):
    return json.loads(printed(gateway, *arguments, "--json"))


def opened(gateway, user="ada", **env):
    kernel = gateway.start_kernel(KERNEL_USERNAME=user, **env)
    (notebook := gateway.notebook(kernel)).run("kept = 42")
    return kernel, notebook


def await_shown(notebook, text):
    until(lambda: text in str(notebook.messages), what=f"the notebook to show {text!r}")


def test_memory_and_its_peak_are_sampled_with_no_activity_and_no_api_call(proxy, make_gateway):
    gateway = make_gateway(api_port=proxy.port)
    (kernel, notebook), (sleeper, other) = side_by_side(lambda: opened(gateway), lambda: opened(gateway, "bo"))
    sleep(gateway, sleeper, other)
    empty = row(gateway, kernel)["memory_used"]
    notebook.run("big = b'x' * 400 * 2**20")
    assert row(gateway, kernel)["memory_used"] == pytest.approx(empty + 400 * MIB, abs=40 * MIB)
    notebook.run("import time; more = b'x' * 200 * 2**20; time.sleep(4); del big, more")  # with nobody listing

    active, messages, calls = gateway.model(kernel)["last_activity"], len(notebook.messages), len(proxy.calls)
    [found], [asleep] = listed(gateway, "kernels", "--user", "ada"), listed(gateway, "kernels", "--state", "suspended")
    assert found["memory_used"] < empty + 100 * MIB < 600 * MIB < found["memory_peak"] < empty + 700 * MIB
    assert (found["request"], found["node"]) == (256 * MIB, kube.pod(kernel)["spec"]["nodeName"])
    assert (asleep["id"], asleep["memory_used"], kube.pods(sleeper)) == (sleeper, None, [])
    assert (gateway.model(kernel)["last_activity"], len(notebook.messages)) == (active, messages)
    assert not [call.path for call in proxy.calls[calls:] if kernel in call.path or "metrics" in call.path]


def test_suspend_saves_and_skips_a_busy_kernel_unless_forced(operated):
    (idle, notebook), (busy, other) = side_by_side(lambda: opened(operated), lambda: opened(operated, "bo"))
    other.wait_for("stream", running := other.execute(UNTIL_INTERRUPTED))
    node = kube.pod(idle)["spec"]["nodeName"]
    assert "would suspend 1 kernel." in printed(operated, "suspend", "--node", node, "--dry-run")
    assert "give --yes" in operated.cli("suspend", idle, "--url", operated.url).stderr
    refusal = operated.request("POST", f"/api/eg-proxies/kernels/{busy}/suspend", headers=admin_header())
    assert (refusal.status, history(operated, idle)) == (409, [])

    report = printed(operated, "suspend", "--node", node, "--yes", "--message", "<b>100%</b> $(back) at 3")
    assert f"[1/1] suspended {idle} (ada). Saved 1 variable" in report and "1 skipped" in report
    assert (kube.pods(idle), len(kube.pods(busy)), operated.model(idle).get("reason", "")) == ([], 1, "")
    await_shown(notebook, told := "An operator suspended this kernel: <b>100%</b> $(back) at 3.")
    gauges = operated.metrics()
    freed = [gauges[f'eg_proxies_freed_memory_bytes{{kind="{kind}"}}'] for kind in ("request", "limit")]
    assert (freed, gauges["eg_proxies_saved_bytes"] > 0) == ([256 * MIB, 2048 * MIB], True)
    cell = notebook.run("kept")
    assert (cell.text.endswith("42"), "state_kept" in cell.notices, told in cell.stderr) == (True, True, True)
    [record] = listed(operated, "history", "--cause", "operator")
    assert (record["event"], record["kernel"], record["message"]) == ("suspend", idle, told)

    printed(operated, "suspend", busy, "--yes", "--force")
    assert "interrupting" in other.result(running).notices
    assert other.run("kept").text.endswith("42")


def test_stop_ends_running_and_sleeping_kernels_and_only_those_that_still_match(operated):
    kernels = side_by_side(lambda: opened(operated), lambda: opened(operated), lambda: opened(operated, "bo"))
    (busy, notebook), (asleep, other), (spared, _) = kernels
    notebook.wait_for("stream", running := notebook.execute(UNTIL_INTERRUPTED))
    sleep(operated, asleep, other)
    late = operated.request("POST", f"/api/eg-proxies/kernels/{spared}/stop?idle_for=1h", headers=admin_header())
    assert (late.status, late.json["message"]) == (409, "It no longer matches the filters.")

    assert "2 stopped" in printed(operated, "stop", "--user", "ada", "--yes", "--message", "Over.")
    [error] = notebook.result(running).errors
    assert (error["ename"], "Over." in error["evalue"]) == ("KernelStopped", True)
    await_shown(other, "Over.")
    for page in (notebook, other):
        [error] = page.run("kept").errors
        assert (error["ename"], "Over." in error["evalue"]) == ("KernelStopped", True)
    assert operated.model(busy) and operated.model(asleep), "their notebooks are still open"
    notebook.close()
    other.close()
    until(lambda: [each["id"] for each in operated.get("/api/kernels").json] == [spared])
    assert (history(operated, busy), history(operated, asleep)[-1]) == ([("end", "operator")], ("forget", "operator"))
    await_nothing_left(busy)
    assert not list(operated.home.glob("**/*.save"))


def admin_header(token=ADMIN["EG_PROXIES_ADMIN_TOKEN"]):
    return {"X-EG-Proxies-Admin-Token": token}


def test_the_admin_token_opens_what_the_gateways_own_does_not_and_reaches_no_kernel(make_gateway):
    gateway = make_gateway(ADMIN | {"EG_AUTH_TOKEN": "everyones", "EG_LIST_KERNELS": "False"}, [MANAGER])
    kernel = gateway.start_kernel()
    for method, route in [("POST", f"kernels/{kernel}/{action}") for action in ("suspend", "stop")] + [
        ("GET", listing) for listing in ("kernels", "history", "history/extent", "usage")
    ]:
        own = {"Authorization": "token everyones"}
        tried = [{}, admin_header("wrong"), own, own | admin_header("everyones"), own | admin_header("é")]
        statuses = [gateway.request(method, f"/api/eg-proxies/{route}", headers=each).status for each in tried]
        assert statuses == [401, 401, 403, 403, 403], route
    assert kernel in printed(gateway, "kernels", "--token", "")
    assert "ada" in printed(gateway, "usage") and "The history is empty" in printed(gateway, "history")
    assert "admin token is wrong" in gateway.cli("stop", kernel, "--url", gateway.url, "--admin-token", "x").stderr
    assert gateway.model(kernel)
    printed(gateway, "stop", kernel, "--yes")


@pytest.mark.parametrize("admin_token", ["", "everyones"])
def test_with_no_admin_token_of_its_own_the_gateway_refuses(make_gateway, admin_token):
    gateway = make_gateway({"EG_AUTH_TOKEN": "everyones", "EG_PROXIES_ADMIN_TOKEN": admin_token})
    kernel = gateway.start_kernel()
    headers = {"Authorization": "token everyones"} | admin_header(admin_token)
    assert gateway.request("POST", f"/api/eg-proxies/kernels/{kernel}/stop", headers=headers).status == 403
    assert "EG_PROXIES_ADMIN_TOKEN" in gateway.cli("suspend", kernel, "--yes", "--url", gateway.url).stderr
    assert row(gateway, kernel)["state"] == "running"


def test_one_replica_lists_counts_and_acts_on_the_kernels_of_another(make_gateway, namespace, tmp_path):
    shared = {"EG_NAMESPACE": namespace, "EG_PROXIES_HISTORY_PATH": str(tmp_path / "history.sqlite")}
    env = FileStore(tmp_path).env | ADMIN | shared
    first, second = side_by_side(*[lambda: make_gateway(env, [MANAGER])] * 2)
    (kernel, notebook), (stopped, other) = side_by_side(*[lambda: opened(first)] * 2)
    own = row(first, kernel)
    until(lambda: row(second, kernel).get("memory_used"), what="the sample to be stored")
    same = "user", "kernelspec", "state", "pod", "node", "request", "limit", "saves_variables"
    assert [row(second, kernel)[key] for key in same] == [own[key] for key in same]
    assert (second.get("/api/kernels").json, listed(second, "usage")["total"]["pod_hours"] > 0) == ([], True)

    until(lambda: not any(each["busy"] for each in listed(second, "kernels")), what="the cells' end to be stored")
    assert "Saved 1 variable" in printed(second, "suspend", kernel, "--yes", "--message", "Moving.")
    await_shown(notebook, "An operator suspended this kernel: Moving.")
    assert notebook.run("kept").text.endswith("42")
    printed(second, "stop", stopped, "--yes", "--message", "Over.")
    await_shown(other, "An operator shut this kernel down: Over.")
    until(lambda: [each["id"] for each in listed(first, "kernels")] == [kernel])


def test_usage_counts_running_pods_resizes_sleeps_and_deaths_past_history_limit(make_gateway):
    resizing = make_gateway({"EG_PROXIES_HISTORY_LIMIT": "1"})
    resizing.account.grant_optional_role()

    def window(user):
        """The hours, and the figures, of a window in which nothing changes."""
        since = time.time()
        until(lambda: time.time() > since + 0.5)
        found = listed(resizing, "usage", "--since", f"{since:f}", "--until", f"{since + 0.5:f}")["rows"]
        return next(
            {key: value * HOUR / 0.5 for key, value in each.items() if "hours" in key}
            for each in found
            if each["user"] == user
        )

    def held(pods, request, limit, cores, asleep):
        keys = "pod_hours", "gib_hours_requested", "gib_hours_limit", "cpu_hours", "hours_asleep"
        figures = dict(zip(keys, (pods, request, limit, cores, asleep), strict=True))
        return pytest.approx(figures | {"gpu_hours": 0, "pod_hours_limit_only": 0}, abs=0.02)

    spec, user = resizing.spec("counted"), "=accountant"
    kernel = resizing.start_kernel(spec, KERNEL_USERNAME=user, KERNEL_MEMORY_LIMIT="512Mi", KERNEL_CPUS="0.1")
    notebook, began = resizing.notebook(kernel), time.time()
    assert window(user) == held(1, 0.25, 0.5, 0.1, 0)
    first = listed(resizing, "usage", "--until", f"{began + 0.5:f}")["total"]
    notebook.run("%kernel memory 1Gi")
    assert window(user) == held(1, 0.75, 1, 0.1, 0)
    sleep(resizing, kernel, notebook)
    assert window(user) == held(0, 0, 0, 0, 1)
    notebook.run("%kernel memory 256Mi")
    assert notebook.run(EAT_MEMORY).errors[0]["ename"] == "KernelOutOfMemory"
    resizing.delete(kernel)

    assert len(history(resizing, kernel)) == 1
    later = listed(resizing, "usage", "--until", f"{began + 0.5:f}")["total"]
    assert later["gib_hours_limit"] == first["gib_hours_limit"] > 0
    [found] = [each for each in listed(resizing, "usage", "--by", "kernelspec")["rows"] if each["kernelspec"] == spec]
    assert (found["oom_deaths"], found["memory_peak"], found["suggested_limit"]) == (1, 256 * MIB, 384 * MIB)
    assert '"\'=accountant",' in printed(resizing, "usage", "--csv")


def test_a_refused_start_and_a_failed_wake_are_in_the_history_whatever_is_retried(operated, namespace):
    kernel, notebook = opened(operated, "u-one", KERNEL_NAMESPACE=namespace)
    sleep(operated, kernel, notebook)
    quota(namespace, pods="0")
    assert operated.launch(KERNEL_USERNAME="u-two", KERNEL_NAMESPACE=namespace).status != 201
    assert notebook.run("kept").errors[0]["ename"] == "KernelStartFailed"
    for _ in range(30):
        assert operated.launch(KERNEL_USERNAME="u-two", KERNEL_MEMORY_LIMIT="lots").status == 400

    found = listed(operated, "history", "--cause", "quota")
    assert [(each["event"], each["user"]) for each in found] == [("refused", "u-two"), ("wake_failed", "u-one")]
    assert all("Exceeded quota: room" in each["message"] for each in found)
    until(lambda: len(listed(operated, "history")) == 1 + 2 + 10, what="the retries to be trimmed")
    assert "Did you mean --user 'u-one'" in printed(operated, "history", "--user", "U-One")
