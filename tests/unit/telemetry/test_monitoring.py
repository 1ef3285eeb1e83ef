"""etc/monitoring and docs/monitoring.md, against the code."""

import json
import re
import shlex
import time
from itertools import product
from types import SimpleNamespace

import typer
import yaml
from eglab.paths import REPO
from eglab.prometheus import MONITORING, PAGE

from eg_proxies.cli.main import app
from eg_proxies.config.settings import GatewaySettings, KernelSettings
from eg_proxies.launch.admission import Admission, Priority, Ticket
from eg_proxies.launch.breaker import Breaker
from eg_proxies.runtime.gauges import Gauges
from eg_proxies.telemetry.metrics import Metrics

DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
[ALERTS] = [group["rules"] for group in yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]]


def declared():
    """Each metric's exposed name, type and labels."""
    admission = Admission()
    admission.pending.append(Ticket("ada", "image", "python", 0, Priority.START, turn=None))
    pools = SimpleNamespace(by_kernelspec={"python": SimpleNamespace(plan=None, ready=[], starting=0)})
    registry = SimpleNamespace(kernels={}, pools=pools, reflector=SimpleNamespace(healthy=True))
    registry.saves = SimpleNamespace(ledgers={"": SimpleNamespace(is_known=True, used=0, capacity=1)})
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


def test_the_docs_list_every_alert():
    rows = re.findall(r"^\| `([A-Z]\w+)` \| (\w+) \|", (REPO / PAGE).read_text(), re.M)
    assert rows == [(alert["alert"], alert["labels"]["severity"]) for alert in ALERTS]


def test_each_remedy_names_only_commands_and_settings_that_exist():
    remedies = " ".join(alert["annotations"]["description"] for alert in ALERTS)
    remedies = remedies.replace("{{ $labels.cause }}", "evicted").replace("{{ $labels.kernelspec }}", "python")
    named = [shlex.split(words) for words in re.findall(r"`([^`]+)`", remedies)]
    assert {len(words) > 1 for words in named} == {True, False}
    for first, *rest in named:
        if first == "eg-proxies":
            command, *arguments = rest
            typer.main.get_command(app).commands[command].make_context(command, arguments)  # It parses, and no more.
        else:
            assert hasattr(KernelSettings, first) or hasattr(GatewaySettings, first)


def test_the_panels_have_their_own_ids_and_fill_the_grid_without_overlapping():
    panels = DASHBOARD["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    places = [panel["gridPos"] for panel in panels]
    cells = [(at["x"] + x, at["y"] + y) for at in places for x in range(at["w"]) for y in range(at["h"])]
    assert sorted(cells) == list(product(range(24), range(len(cells) // 24)))
