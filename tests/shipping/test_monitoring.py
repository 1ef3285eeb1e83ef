"""etc/monitoring and docs/monitoring.md, against the code and a real Prometheus."""

import json
import math
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from string import Template
from types import SimpleNamespace

import yaml
from eglab import kube
from eglab.paths import REPO
from eglab.prometheus import MONITORING, PAGE, prometheus
from eglab.shipping import PROMTOOL
from eglab.waiting import until

from eg_proxies.launch.admission import Admission, Ticket
from eg_proxies.launch.breaker import Breaker
from eg_proxies.runtime.status import Gauges
from eg_proxies.telemetry.metrics import Metrics

DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
[ALERTS] = [group["rules"] for group in yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]]
MIB = 2**20


def declared():
    """Each metric's exposed name, type and labels."""
    admission = Admission()
    admission.pending.add(Ticket("ada", "image", "python", 0, False, turn=None))
    pools = SimpleNamespace(by_kernelspec={"python": SimpleNamespace(plan=None, ready=[], starting=0)})
    registry = SimpleNamespace(kernels={}, pools=pools, reflector=SimpleNamespace(healthy=True))
    gauges = Gauges(registry, admission, Breaker(time.time, None)).collect()
    return {(each.name, each.type, tuple(each.samples[0].labels)) for each in gauges} | {
        (each._name + "_total" * (each._type == "counter"), each._type, each._labelnames)
        for each in vars(Metrics()).values()
        if hasattr(each, "_labelnames")
    }


def test_the_docs_list_every_metric():
    rows = re.findall(r"^\| `(eg_proxies_\w+)` \| (\w+) \|([^|]*)\|", (REPO / PAGE).read_text(), re.M)
    assert {(name, kind, tuple(re.findall(r"\w+", labels))) for name, kind, labels in rows} == declared()


def test_alerts_use_metrics_that_exist():
    used = {name for alert in ALERTS for name in re.findall(r"eg_proxies_\w+", alert["expr"])}
    assert used
    assert used <= {name for name, _, _ in declared()}


def test_every_alert_stays_quiet_and_then_fires():
    file = MONITORING / "alerts.test.yaml"
    subprocess.run([PROMTOOL / "usr/bin/promtool", "test", "rules", file], check=True)
    checks = [check for test in yaml.safe_load(file.read_text())["tests"] for check in test["alert_rule_test"]]
    covered = {(check["alertname"], "exp_alerts" in check) for check in checks}
    assert covered == {(alert["alert"], fires) for alert in ALERTS for fires in (False, True)}


def dashboard_queries(namespace):
    variables = {each["name"]: each["query"] for each in DASHBOARD["templating"]["list"]}
    variables |= {"gateway": namespace, "__rate_interval": "5m"}
    return {
        (panel["title"], target["legendFormat"]): Template(target["expr"])
        .substitute(variables)
        # A site has one cAdvisor job. The lab's second one is there for comparison.
        .replace("{container=~", '{job="cadvisor", container=~')
        for panel in DASHBOARD["panels"]
        for target in panel["targets"]
    }


def test_the_memory_panels_fall_back_on_kube_state_metrics(tmp_path):
    """Pod `both` has its limit from both sources, and `dropped` only from kube-state-metrics, which runs twice."""
    samples = {}
    for pod in ("both", "dropped", "unlimited"):
        labels = f'namespace="n", pod="{pod}", container="kernel"'
        samples[f'container_memory_working_set_bytes{{job="cadvisor", {labels}}}'] = 100
        if pod != "dropped":
            samples[f'container_spec_memory_limit_bytes{{job="cadvisor", {labels}}}'] = 400 * (pod == "both")
        for copy in ("a", "b"):
            limits = {"cpu": 1000} | ({} if pod == "unlimited" else {"memory": 400})
            for name, limit in limits.items():
                samples[f'kube_pod_container_resource_limits{{instance="{copy}", resource="{name}", {labels}}}'] = limit
    queries = dashboard_queries("n")
    expected = {("Memory against limit, per pod", "{{pod}}"): 0.25, ("Memory and limit, per pod", "{{pod}} limit"): 400}
    test = {
        "interval": "1m",
        "input_series": [{"series": series, "values": str(value)} for series, value in samples.items()],
        "promql_expr_test": [
            {
                "expr": queries[key],
                "exp_samples": [
                    {"labels": f'{{namespace="n", pod="{pod}"}}', "value": value} for pod in ("both", "dropped")
                ],
            }
            for key, value in expected.items()
        ],
    }
    file = tmp_path / "memory.test.yaml"
    file.write_text(yaml.safe_dump({"tests": [test]}))
    subprocess.run([PROMTOOL / "usr/bin/promtool", "test", "rules", file], check=True)


def test_every_dashboard_query_shows_what_happened(kernelspec_image, release):
    release.follow("Upgrade the release", IMAGE=kernelspec_image)
    routes = re.findall(r"^\| `(/\S+)` \|", (REPO / PAGE).read_text(), re.M)
    assert [release.get(route).status for route in routes] == [200] * 3
    queries = dashboard_queries(release.namespace)

    with prometheus(release.token, "2s") as server, ThreadPoolExecutor() as pool:

        def shown(title, legend):
            """A panel's lines, under their legends."""
            lines = server.query(queries[title, legend])
            return {re.sub(r"{{(\w+)}}", r"{\1}", legend).format_map(labels): value for labels, value in lines}

        def wait_for(title, legend, line=None):
            return until(
                lambda: (value := shown(title, legend).get(line or legend, 0)) > 0 and value, what=title, every=0.5
            )

        until(lambda: shown("Suspends and wakes", "wakes"), what="the first scrape", every=0.5)
        kernel = release.start_kernel(KERNEL_MEMORY_LIMIT="512Mi")
        notebook = release.notebook(kernel)
        notebook.run("held = b'x' * (200 * 2**20)")
        first = kube.pod(kernel)["metadata"]["name"]

        assert release.launch(KERNEL_IMAGE="Not an image").status == 400
        needs_a_gpu = pool.submit(release.launch, "python_gpu_managed", KERNEL_LAUNCH_TIMEOUT="8")
        wait_for("Pending pods", "{{kernelspec}}: {{reason}}", "python_gpu_managed: unschedulable")
        sleeper = release.start_kernel(KERNEL_CULL_IDLE_TIMEOUT="2")
        wait_for("Kernels by state", "{{state}}", "suspended")
        assert release.notebook(sleeper).run("6 * 7").text.endswith("42")
        assert "Insufficient nvidia.com/gpu" in needs_a_gpu.result().json["message"]
        assert release.launch(KERNEL_IMAGE="Not an image").status == 400

        until(lambda: shown("Memory against limit, per pod", "{{pod}}").get(first, 0) > 200 / 512, every=0.5)
        assert 200 * MIB < shown("Memory and limit, per pod", "{{pod}}")[first] < 512 * MIB
        assert shown("Memory and limit, per pod", "{{pod}} limit")[f"{first} limit"] == 512 * MIB
        lingering = f'container_memory_working_set_bytes{{job="cadvisor-default", pod="{first}", container="kernel"}}'
        until(lambda: server.query(lingering), every=0.5)

        assert release.restart(kernel).status == 200
        kube.evict(kube.pod(kernel))

        wait_for("Deaths by cause", "{{cause}}", "evicted")
        wait_for("Evictions, preemptions and lost nodes", "{{cause}}", "evicted")
        wait_for("Failed launches", "{{reason}}", "image")
        for legend in ("suspends", "wakes"):
            wait_for("Suspends and wakes", legend)
        for title in ("Launch time", "Restart time", "Deletion time", "Wake time"):
            assert wait_for(title, "median") <= wait_for(title, "95th percentile")

        # The dead container leaves our job's data, and stays in that of a job without the setting.
        until(lambda: first not in shown("Memory and limit, per pod", "{{pod}}"), what="the dead pod to go", every=0.5)
        assert server.query(lingering)

        for key, query in queries.items():
            ever = f"max_over_time(({query})[5m:1s])"  # its steps are whole seconds, so it may lag by one
            until(lambda ever=ever: any(math.isfinite(value) for _, value in server.query(ever)), 10, str(key))
        [rules] = server.api("rules")["groups"]
        assert [rule["health"] for rule in rules["rules"]] == ["ok"] * len(ALERTS)
        targets = server.query(f'up{{job="enterprise-gateway", namespace="{release.namespace}"}}')
        assert [up for _, up in targets] == [1]
