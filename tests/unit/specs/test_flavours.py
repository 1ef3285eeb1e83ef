"""EG_PROXIES_KERNELSPECS, as `check` reads it with the gateway's own code."""

import json

import pytest
from eglab import manual
from hypothesis import given
from hypothesis import strategies as st
from traitlets.config import Config

from eg_proxies.specs.flavours import read_flavours
from eg_proxies.specs.gateway_config import GatewayConfig
from eg_proxies.specs.offered import Spec, with_flavour, with_true_name

from ..builders import GIB
from ..commands import PACKAGED, cli, kernelspec

STOCK = "enterprise_gateway.services.processproxies.k8s.KubernetesProcessProxy"


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setattr("jupyter_client.kernelspec.jupyter_path", lambda _: [str(tmp_path / "kernels")])
    kernelspec(tmp_path / "kernels/python_managed")
    kernelspec(tmp_path / "kernels/r_managed", language="R")
    kernelspec(tmp_path / "kernels/with_env", env={"KERNEL_MEMORY_LIMIT": "3Gi", "KERNEL_IMAGE": "old:1", "A": "1"})
    kernelspec(tmp_path / "kernels/stock", STOCK, argv=["launch"])

    def run(name, flavours, **env):
        env["EG_PROXIES_TRUST_CLIENTS"] = "true"
        [verdict] = json.loads(cli("check", "--json", name, EG_PROXIES_KERNELSPECS=flavours, **env).stdout)
        return verdict | {"values": {name: each["value"] for name, each in verdict["settings"].items()}}

    return run


def test_the_manuals_example(check):
    [text] = manual.blocks("docs/classroom.md", "Flavours", "yaml")
    small, changed, stats = (check(name, text) for name in ("small", "python_managed", "stats"))
    assert (small["display_name"], small["warnings"]) == ("Python (1 GiB, sleeps after 1 h)", [])
    assert small["settings"]["memory_limit"]["source"] == "EG_PROXIES_KERNELSPECS"
    assert changed["display_name"] == "Python (2 GiB, sleeps after 8 h)"
    assert (stats["display_name"], stats["image"]) == ("R for statistics", "my-team/r-stats:2")


@pytest.mark.parametrize(
    ("line", "cause"), [("\tmemory_limit: 1Gi", "a tab"), ("  memory_limit:\xa01Gi", "a no-break space")]
)
def test_white_space_that_only_looks_right_is_named_with_its_line(check, line, cause):
    assert f"line 2 has {cause}" in check("small", f"small:\n{line}\n  from: python_managed\n")["error"]


def test_an_entry_with_a_setting_of_the_whole_gateway_stays_for_its_kernels_and_starts_none(check):
    text = "small: {from: python_managed, keep_kernels_on_exit: true}"
    assert "EG_PROXIES_KEEP_KERNELS_ON_EXIT" in check("small", text)["error"]
    gateway, folder = GatewayConfig(Config(), {"EG_PROXIES_KERNELSPECS": text}), PACKAGED / "python_managed"
    base = Spec(folder, json.loads((folder / "kernel.json").read_text()))
    assert with_flavour(base, gateway.flavours.entries["small"], gateway) != base


def test_the_manuals_pod(check):
    [text] = manual.blocks("docs/homes.md", "The rest of the pod", "yaml")
    found = check("python_managed", text)
    assert (found["error"], found["warnings"], found["values"]["shm_size"]) == (None, [], GIB // 2)


@pytest.mark.parametrize(
    "text",
    [
        '{"small":{"from":"python_managed","memory_limit":"1Gi","cull_busy":true,"namespace":"u-{user}"}}',
        "{small: {from: python_managed, memory_limit: 1 GiB, cull_busy: yes, namespace: u-{user}}}",
        "\ufeff---\r\nSmall:  # for most\r\n  from: Python_Managed\r\n  memory_limit: '1Gi'\r\n  cull_busy: on\r\n"
        "  namespace: u-{user}\r\n\r\n",
        "    small:\n    \tfrom: python_managed\n    \tmemory_limit: 1073741824\n"
        "    \tcull_busy: 1\n    \tnamespace: u-{user}",
    ],
)
def test_spellings(check, text):
    values = check("small", text)["values"]
    assert (values["memory_limit"], values["cull_busy"], values["namespace"]) == (GIB, True, "u-{user}")


def test_values_stay_as_they_were_typed():
    text = """a:
      display_name: 1.10
      env: {V: 010, ON: on, EMPTY: "", GONE: null, TIME: 1:30, WIDE: "\\ud83d\\ude00", KERNEL_VOLUMES: [{name: v}]}
      labels: {v: 1.10}
      authorized_users: [ada b, 007]
      volume_mounts: [{name: v, mountPath: /v, subPath: {user}, readOnly: true}]
    """
    flavour = read_flavours(text).entries["a"]
    assert flavour.display_name == "1.10"
    typed = {"V": "010", "ON": "on", "EMPTY": "", "GONE": None, "TIME": "1:30", "WIDE": "\U0001f600"}
    assert flavour.env == typed | {"KERNEL_VOLUMES": "[{name: v}]"}
    assert flavour.config == {
        "labels": {"v": "1.10"},
        "authorized_users": "ada b,007",
        "volume_mounts": [{"name": "v", "mountPath": "/v", "subPath": "{user}", "readOnly": True}],
    }


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("{from: python_managed, memory_limt: 1Gi}", "Did you mean memory_limit?"),
        ("{form: python_managed}", "Did you mean from?"),
        ("{from: python_managed, memory_limit: lots}", "memory_limit='lots'"),
        ("{from: python_managed, memory_limit: 1Gi, memory_limit: 2Gi}", "'memory_limit' is given more than once"),
        ("{from: python_managed, memory_limit: 2Gi, max_memory_limit: 1Gi}", "is above max_memory_limit=1Gi"),
        ("{from: python_managed, managed_only: false}", "holds for the whole gateway"),
        ("{from: python_managed, image_name: My Image}", "is not an image name"),
        ("{from: python_managed, display_name: [Small]}", "display_name must be text"),
        ("{from: python_managed, env: [A=1]}", "env is not a mapping"),
        ("{from: python_managed, env: {a b: 1}}", "'a b' is not a variable name"),
        ("{from: python_managed, env: {KERNEL_UID: 0}}", "EG_PROHIBITED_UIDS"),
        ("{from: python_managed, pod_overrides: {spec: {containers: [{name: main}]}}}", "name it kernel"),
        ("{from: pyhton_managed}", "No kernelspec pyhton_managed is installed."),
        ("{from: good}", "a flavour cannot build on another"),
        ("{from: stock, memory_limit: 1Gi}", "stock is not managed"),
        ("{memory_limit: 1Gi}", "name an installed one with from"),
        ("python_managed", "It is not a mapping"),
        ("{from: python_managed}\nBad: {from: r_managed}", "It is given more than once"),
    ],
)
def test_a_bad_entry_says_why_and_costs_no_other(check, entry, words):
    text = f"good: {{from: python_managed}}\nbad: {entry}"
    error = check("bad", text)["error"]
    assert error.startswith("The entry 'bad' of EG_PROXIES_KERNELSPECS is left out.")
    assert words in error
    assert check("good", text)["error"] is None


def test_what_is_inherited_gives_way_to_the_entry_but_the_operators_ceiling_does_not(check):
    text = "{big: {from: python_managed, memory_limit: 16Gi}, tiny: {from: python_managed, memory_limit: 128Mi}}"
    assert check("big", text)["values"]["memory_limit"] == 16 * GIB
    assert check("big", text, EG_PROXIES_MAX_MEMORY_LIMIT="4Gi")["display_name"].startswith("Python (4 GiB")
    assert check("tiny", text)["values"]["memory_request"] == GIB // 8
    changed = check("with_env", "with_env: {memory_limit: 1Gi, image_name: new:1}")
    assert (changed["values"]["memory_limit"], changed["image"]) == (GIB, "new:1")


@pytest.mark.parametrize(
    ("given", "shown"),
    [("A100 (80 GB)", "A100 (80 GB)"), ("Big (4 GiB)", "Big (1 GiB, sleeps after 1 h)"), ("Big", "Big")],
)
def test_a_size_in_a_name_is_corrected_only_if_it_is_the_limit(check, given, shown):
    text = f"big: {{from: python_managed, memory_limit: 4Gi, display_name: {given}}}"
    assert check("big", text, EG_PROXIES_MAX_MEMORY_LIMIT="1Gi")["display_name"] == shown


@pytest.mark.parametrize(
    ("language", "name", "config", "shown"),
    [
        ("scala", "Scala on Kubernetes", {}, "Scala on Kubernetes (a sleep loses its variables)"),
        ("scala", "Scala on Kubernetes", {"cull_idle_timeout": "never"}, "Scala on Kubernetes"),
        ("scala", "S (sleeps after 1 h)", {"cull_idle_timeout": "2h"}, "S (sleeps after 2 h and loses its variables)"),
        ("R", "R on Kubernetes", {}, "R on Kubernetes"),
    ],
)
def test_the_name_of_a_kernel_that_cannot_save_says_so(tmp_path, language, name, config, shown):
    proxy = {"class_name": "eg_proxies.ManagedKubernetesProcessProxy", "config": {"image_name": "a:1"} | config}
    document = {"display_name": name, "language": language, "argv": [], "metadata": {"process_proxy": proxy}}
    offered = with_true_name(Spec(tmp_path, document), GatewayConfig(Config(), {}))
    assert offered.document["display_name"] == shown


def test_null_lets_the_operators_value_through(check):
    found = check("python_managed", "python_managed: {cull_idle_timeout: null}", EG_PROXIES_CULL_IDLE_TIMEOUT="8h")
    assert (found["display_name"], found["warnings"]) == ("Python (2 GiB, sleeps after 8 h)", [])


def test_a_mistake_of_the_operators_is_not_blamed_on_the_entry(check):
    error = check("small", "small: {from: python_managed}", EG_PROXIES_MAX_AGE="long")["error"]
    assert error.startswith("max_age='long'")


PIECES = ["a", "from", "env", "volumes", "image_name", "authorized_users", "{user}", "null", "1", "!!set", "? ", "*a"]
PIECES += [": ", ", ", "{", "}", "[", "]", "\n", "  ", "- ", "'", '"', "&a ", "<<", "---", "\\", "\x00", "a: {", "é"]


@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_no_text_raises_and_no_entry_is_both_good_and_bad(text):
    flavours = read_flavours(text)
    assert flavours.entries.keys().isdisjoint(flavours.problems)
