"""EG_PROXIES_KERNELSPECS, on the real gateway. tests/unit/specs has the spellings and the mistakes."""

import json

from eglab import kube
from eglab.gateway import MANAGER
from eglab.scenes import row
from eglab.session_stores import FileStore

FLAVOURS = """
small: {from: python_managed, memory_limit: 1Gi, env: {COURSE: 1.10}}
python_managed: {cull_idle_timeout: 8h}
huge:
  from: python_managed
  display_name: Huge (64 GiB)
  memory_limit: 64Gi
typo: {from: python_managed, memory_limt: 1Gi}
"""


def shown(gateway):
    listed = gateway.get("/api/kernelspecs").json["kernelspecs"]
    return {
        name: each["spec"]["display_name"] for name, each in listed.items() if name not in ("python3", "ir")
    }  # the host's


def test_flavours_are_listed_under_true_names_and_start(make_gateway):
    """With Enterprise Gateway's cache on. tests/shipping/test_classroom.py lists flavours with it off."""
    env = {"EG_PROXIES_KERNELSPECS": FLAVOURS, "EG_PROXIES_MAX_MEMORY_LIMIT": "1536Mi"}
    gateway = make_gateway(env | {"EG_KERNELSPEC_CACHE_ENABLED": "true"}, [MANAGER], start=False)
    gateway.spec("untouched")
    assert shown(gateway.start()) == {
        "small": "Python (1 GiB, sleeps after 1 h)",
        "python_managed": "Python (1.5 GiB, sleeps after 8 h)",
        "huge": "Huge (1.5 GiB, sleeps after 1 h)",
        "untouched": "Python (1.5 GiB, sleeps after 1 h)",
        "stock_python": "Python on Kubernetes",
    }
    assert gateway.get("/api/kernelspecs/small").json["spec"]["display_name"] == "Python (1 GiB, sleeps after 1 h)"
    assert gateway.log.count("The entry 'typo' of EG_PROXIES_KERNELSPECS is left out. Unknown setting") == 1

    small, changed = gateway.start_kernel("small"), gateway.start_kernel()
    assert gateway.restart(small).status == 200
    assert kube.pod(small)["spec"]["containers"][0]["resources"]["limits"]["memory"] == "1Gi"
    assert gateway.notebook(small).run("import os; print(os.environ['COURSE'])").text == "1.10"
    assert row(gateway, changed)["time_left"] > 7 * 3600

    done = gateway.cli("doctor", "--json")
    problems = [each["subject"] for each in json.loads(done.stdout) if each["status"] == "problem"]
    assert (done.returncode, problems) == (1, ["rollouts", "typo"])


def test_a_kernel_of_a_flavour_is_revived(make_gateway, tmp_path):
    env = FileStore(tmp_path, "standalone").env | {"EG_PROXIES_KEEP_KERNELS_ON_EXIT": "true"}
    gateway = make_gateway(env | {"EG_PROXIES_KERNELSPECS": FLAVOURS}, [MANAGER])
    kernel = gateway.start_kernel("small")
    gateway.notebook(kernel).run("x = 42")
    assert gateway.stop() == 0
    assert gateway.start().notebook(kernel).run("x").text == "42"


def test_the_gateway_starts_whatever_the_variable_holds(make_gateway):
    gateway = make_gateway({"EG_PROXIES_KERNELSPECS": "small: {from: python_managed\nlarge: ["}, [MANAGER])
    assert "EG_PROXIES_KERNELSPECS is neither JSON nor YAML at line 2" in gateway.log
    assert set(shown(gateway)) == {"python_managed", "stock_python"}
    gateway.start_kernel()
