"""etc/monitoring and docs/monitoring.md, against promtool, the SDK of Grafana and a real Prometheus."""

import json
import math
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from string import Template

import pytest
import yaml
from eglab import kube
from eglab.grafana import read_dashboard
from eglab.pools import await_pool
from eglab.prometheus import MONITORING, prometheus
from eglab.shipping import PROMTOOL
from eglab.waiting import until
from eglab.webhook import holding_deletes

from eg_proxies.model.causes import Cause

DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
GRAPHS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
[ALERTS] = [group["rules"] for group in yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]]
MIB = 2**20
DEATHS = {"oom_killed", "evicted", "preempted", "node_lost", "deleted", "crashed", "exited"}


def test_every_alert_stays_quiet_and_then_fires():
    file = MONITORING / "alerts.test.yaml"
    subprocess.run([PROMTOOL / "usr/bin/promtool", "test", "rules", file], check=True)
    checks = [check for test in yaml.safe_load(file.read_text())["tests"] for check in test["alert_rule_test"]]
    covered = {(check["alertname"], "exp_alerts" in check) for check in checks}
    assert covered == {(alert["alert"], fires) for alert in ALERTS for fires in (False, True)}


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {(path, value)}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf for key, child in children for leaf in leaves(child, (*path, key))}


def test_the_sdk_of_grafana_knows_every_field_and_unit():
    understood, units = read_dashboard(DASHBOARD)
    assert leaves(DASHBOARD) - leaves(understood) == set()
    assert {panel["fieldConfig"]["defaults"]["unit"] for panel in GRAPHS} <= units


def dashboard_queries(namespace, window="5m"):
    variables = {each["name"]: each["query"] for each in DASHBOARD["templating"]["list"]}
    variables |= {"gateway": namespace, "__rate_interval": window}
    return {
        (panel["title"], target["legendFormat"]): Template(target["expr"])
        .substitute(variables)
        # A site has one cAdvisor job. The lab's second one is there for comparison.
        .replace("{container=~", '{job="cadvisor", container=~')
        for panel in GRAPHS
        for target in panel["targets"]
    }


def check_with_promtool(folder, samples, expected):
    """`samples` has each series' values, a minute apart. `expected` has each query's lines at the fifth minute."""
    test = {
        "interval": "1m",
        "input_series": [{"series": series, "values": values} for series, values in samples.items()],
        "promql_expr_test": [
            {
                "expr": query,
                "eval_time": "5m",
                "exp_samples": [{"labels": labels, "value": value} for labels, value in lines.items()],
            }
            for query, lines in expected.items()
        ],
    }
    file = folder / "queries.test.yaml"
    file.write_text(yaml.safe_dump({"tests": [test]}))
    subprocess.run([PROMTOOL / "usr/bin/promtool", "test", "rules", file], check=True)


def test_only_deaths_are_shown_as_deaths(tmp_path):
    causes, queries = {cause.value for cause in Cause}, dashboard_queries("n")
    assert {"operator", "resized"} <= causes - DEATHS
    samples = {f'eg_proxies_kernel_ends_total{{namespace="n", cause="{cause}"}}': "0+60x5" for cause in causes}
    expected = {
        queries[title, "{{cause}}"]: {f'{{cause="{cause}"}}': 300 for cause in shown}
        for title, shown in {"Deaths by cause": DEATHS, "Pods that eg-proxies stopped": causes - DEATHS}.items()
    }
    check_with_promtool(tmp_path, samples, expected)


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
    check_with_promtool(
        tmp_path,
        {series: f"{value}x5" for series, value in samples.items()},
        {
            queries[key]: {f'{{namespace="n", pod="{pod}"}}': value for pod in ("both", "dropped")}
            for key, value in expected.items()
        },
    )


class Panels:
    """What the dashboard would show of one release."""

    def __init__(self, server, release):
        self.server = server
        self.queries = dashboard_queries(release.namespace, "10m")  # The window spans the whole test.

    def lines(self, title):
        """Each line's present value, under its legend."""
        return {
            re.sub(r"{{(\w+)}}", r"{\1}", legend).format_map(labels): value
            for (panel, legend), query in self.queries.items()
            if panel == title
            for labels, value in self.server.query(query)
        }

    def await_line(self, title, line, above=0):
        until(lambda: self.lines(title).get(line, 0) > above, what=f"{line} in {title}", every=0.5)
        return self.lines(title)

    def await_lines(self, title, expected):
        until(lambda: self.lines(title) == expected, what=f"{expected} in {title}", every=0.5)

    def await_data(self, query):
        ever = f"max_over_time(({query})[10m:1s])"  # Its steps are whole seconds, so it may lag by one.
        until(lambda: any(math.isfinite(value) for _, value in self.server.query(ever)), 10, query)


@pytest.fixture
def kernels_namespace():
    with kube.namespace() as namespace:
        yield namespace


@pytest.fixture
def monitored(kernels_namespace, release):
    """A release with a warm pool, a kernelspec whose saves fail, and one that soon calls a pod stuck."""
    flavours = {
        "pooled": {"from": "python_managed", "namespace": kernels_namespace, "warm_pool": 1},
        "unsaved": {"from": "python_managed", "save_timeout": 0.001},
        "impatient": {"from": "python_managed", "namespace": kernels_namespace, "deletion_timeout": 1},
    }
    values = {
        "deployment": {"extraEnv": {"EG_PROXIES_KERNELSPECS": yaml.safe_dump(flavours)}},
        "kernel": {"allowedKernels": ["python_managed", "python_gpu_managed", *flavours]},
    }
    values["deployment"]["extraEnv"]["EG_PROXIES_CLIENT_MAY_CHOOSE"] = "all"
    release.change(values | {"authToken": release.shared_token})
    return release


def show_sleep(release, panels):
    """An operator suspends one of the three kernels, which must not count as a death."""
    panels.await_lines("Memory freed by sleeping", {"requests": 0, "limits": 0})
    notebooks = {}
    for outcome, spec, code in (
        ("whole", "python_managed", "import os; held = os.urandom(8 * 2**20)"),
        ("partial", "python_managed", "rows = (row for row in [7, 7]); assert next(rows)"),
        ("failed", "unsaved", "held = b'x' * 2**20"),
    ):
        kernel = release.start_kernel(spec, KERNEL_MEMORY="100Mi", KERNEL_MEMORY_LIMIT="300Mi")
        notebooks[outcome] = release.notebook(kernel)
        notebooks[outcome].run(code)
        if outcome == "partial":
            release.shell(f"eg-proxies suspend {kernel} --yes")
        else:
            notebooks[outcome].run("%kernel sleep force" if outcome == "failed" else "%kernel sleep")
        panels.await_line("Saves by outcome", outcome)
    panels.await_line("Kernels by state", "suspended", above=2)
    panels.await_lines("Memory freed by sleeping", {"requests": 300 * MIB, "limits": 900 * MIB})
    assert 8 * MIB < panels.lines("Size of the saves held")["saves"] < 9 * MIB

    for outcome in ("whole", "partial"):
        assert notebooks[outcome].run("6 * 7").text.endswith("42")
        panels.await_line("Restores by outcome", outcome)
    panels.await_lines("Memory freed by sleeping", {"requests": 100 * MIB, "limits": 300 * MIB})
    panels.await_lines("Size of the saves held", {"saves": 0})
    for line in ("suspends", "wakes"):
        panels.await_line("Suspends and wakes", line)
    panels.await_line("Pods that eg-proxies stopped", "operator")
    assert set(panels.lines("Deaths by cause").values()) == {0}
    release.delete_kernels()


def show_warm_pool(release, panels):
    await_pool(release, 1)
    panels.await_lines("Warm pool: waiting against size", {"pooled waiting": 1, "pooled starting": 0, "pooled size": 1})
    release.start_kernel("pooled")
    assert list(panels.await_line("Warm pool hits", "pooled")) == ["pooled"]
    release.start_kernel("pooled", KERNEL_MEMORY_LIMIT="512Mi")
    misses = panels.await_line("Warm pool misses by reason", "limits")
    assert [reason for reason, count in misses.items() if count] == ["limits"]
    release.delete_kernels()


def show_failed_launches(release, panels):
    with ThreadPoolExecutor() as pool:
        needs_a_gpu = pool.submit(release.launch, "python_gpu_managed", KERNEL_LAUNCH_TIMEOUT="8")
        panels.await_line("Pending pods", "python_gpu_managed: unschedulable")
        assert "Insufficient nvidia.com/gpu" in needs_a_gpu.result().json["message"]
    assert release.launch(KERNEL_IMAGE="Not an image").status == 400
    panels.await_line("Failed launches", "image")


def show_memory_and_a_death(release, panels):
    kernel = release.start_kernel(KERNEL_MEMORY_LIMIT="512Mi")
    release.notebook(kernel).run("held = b'x' * (200 * 2**20)")
    first = kube.pod(kernel)["metadata"]["name"]
    panels.await_line("Memory against limit, per pod", first, above=200 / 512)
    memory = panels.lines("Memory and limit, per pod")
    assert 200 * MIB < memory[first] < memory[f"{first} limit"] == 512 * MIB
    lingering = f'container_memory_working_set_bytes{{job="cadvisor-default", pod="{first}", container="kernel"}}'
    until(lambda: panels.server.query(lingering), every=0.5)

    assert release.restart(kernel).status == 200
    kube.evict(kube.pod(kernel))
    panels.await_line("Deaths by cause", "evicted")
    panels.await_line("Evictions, preemptions and lost nodes", "evicted")

    # The dead container leaves our job's data, and stays in that of a job without the setting.
    until(lambda: first not in panels.lines("Memory and limit, per pod"), what="the dead pod to go", every=0.5)
    assert panels.server.query(lingering)


def show_a_stuck_pod(release, panels, namespace):
    """The API server holds this pod's deletion back, since a paused kubelet would disturb the other tests."""
    kernel = release.start_kernel("impatient")
    with ThreadPoolExecutor() as pool, holding_deletes(namespace, 25):
        pool.submit(release.delete, kernel)
        panels.await_lines("Stuck pods", {"stuck pods": 1})
        pending = f'ALERTS{{alertname="KernelDeletionStuck", namespace="{release.namespace}"}}'
        until(lambda: panels.server.query(pending), what="the alert to be pending", every=0.5)
    panels.await_lines("Stuck pods", {"stuck pods": 0})


def test_every_query_shows_what_happened(monitored, kernels_namespace):
    with prometheus(monitored.shared_token, "2s") as server:
        panels = Panels(server, monitored)
        until(lambda: panels.lines("Suspends and wakes"), what="the first scrape", every=0.5)
        show_sleep(monitored, panels)
        show_warm_pool(monitored, panels)
        show_failed_launches(monitored, panels)
        show_memory_and_a_death(monitored, panels)
        show_a_stuck_pod(monitored, panels, kernels_namespace)

        for step in ("Launch", "Restart", "Deletion", "Wake", "Save", "Restore"):
            times = panels.await_line(f"{step} time", "median")
            assert times["median"] <= times["95th percentile"]
        for query in panels.queries.values():
            panels.await_data(query)
        # An alert's own query is empty while all is well, so this asks for the series that it reads.
        for selector in {each for alert in ALERTS for each in re.findall(r"eg_proxies_\w+(?:{.*?})?", alert["expr"])}:
            panels.await_data(selector)
        [rules] = server.api("rules")["groups"]
        assert [rule["health"] for rule in rules["rules"]] == ["ok"] * len(ALERTS)
        targets = server.query(f'up{{job="enterprise-gateway", namespace="{monitored.namespace}"}}')
        assert [up for _, up in targets] == [1]
