"""Reads a dashboard with the models that Grafana Labs publishes. The lab has no Grafana server to load it in."""

import json
import subprocess

from . import fetch
from .kube import Json
from .paths import TOOLS

SDK = TOOLS / "grafana-sdk"

_READ = """
import json, sys
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models import dashboard, units

register_default_plugins()
known = [getattr(units, name) for name in units.__annotations__]
print(JSONEncoder().encode([dashboard.Dashboard.from_json(json.load(sys.stdin)), known]))
"""


def grafana_sdk() -> None:
    """The SDK has an environment of its own, since it needs Python 3.11 and the tests also run on 3.10."""
    fetch.environment(SDK, ["python=3.11", "pip"], ["grafana-foundation-sdk==0.0.21"])


def read_dashboard(dashboard: Json) -> tuple[Json, set[str]]:
    """Returns the dashboard with the SDK's defaults and without the fields that it does not know, and its units."""
    printed = subprocess.check_output([SDK / "bin/python", "-c", _READ], input=json.dumps(dashboard), text=True)
    understood, units = json.loads(printed)
    return understood, set(units)
