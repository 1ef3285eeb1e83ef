"""What `doctor` finds without a cluster. tests/cluster/test_cli.py has the permissions."""

import json

import pytest
from eglab.paths import REPO

from ..commands import cli, kernelspec


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    monkeypatch.setattr("jupyter_client.kernelspec.jupyter_path", lambda _: [str(tmp_path / "kernels")])

    def run(security=False, **env):
        """Findings that are not ok, by subject: those about security, or else all the others."""
        env = {"EG_KERNEL_SESSION_PERSISTENCE": "True"} | env
        result = cli("doctor", "--json", JUPYTER_DATA_DIR=tmp_path, IPYTHONDIR=tmp_path / "ipython", **env)
        assert result.exit_code == 1
        found = [item for item in json.loads(result.stdout) if item["status"] != "ok"]
        found = [item for item in found if item["subject"].startswith("security") == security]
        return {item["subject"].removeprefix("security: "): f"{item['status']}: {item['detail']}" for item in found}

    return run


def test_outside_a_cluster_only_the_cluster_is_missing(doctor, tmp_path):
    assert "Run eg-proxies install" in doctor()["kernelspecs"]
    kernelspec(tmp_path / "kernels/good")
    [(subject, finding)] = doctor().items()
    assert subject == "API server"
    assert "Run this in the gateway's pod" in finding


def test_kernelspecs_and_settings(doctor, tmp_path):
    kernelspec(tmp_path / "kernels/hidden")
    kernelspec(tmp_path / "kernels/offered")
    kernelspec(tmp_path / "kernels/typo", config={"max_aeg": "1h"})
    found = doctor(
        EG_ALLOWED_KERNELS='["offered","typo"]',
        EG_PROXIES_MEMORY_LIMT="1Gi",
        EG_PROXIES_HISTORY_PATH=tmp_path / "kernels/typo/kernel.json/history.sqlite",
    )
    assert found.keys() == {"hidden", "typo", "settings", "history", "API server"}
    assert "kernel.allowedKernels" in found["hidden"]
    assert "Did you mean max_age?" in found["typo"]
    assert "Did you mean EG_PROXIES_MEMORY_LIMIT?" in found["settings"]
    assert "cannot be written" in found["history"]
    assert doctor(EG_PROXIES_MAX_AGE="long")["settings"].startswith("problem: max_age='long'")


def test_a_save_location_that_cannot_be_written_matters_only_if_a_kernelspec_saves(doctor, tmp_path):
    location = tmp_path / "kernels/one/kernel.json/saves"
    kernelspec(tmp_path / "kernels/one", config={"save_variables": False})
    assert "saved variables" not in doctor(EG_PROXIES_SAVE_LOCATION=location)
    kernelspec(tmp_path / "kernels/two")
    assert "saved variables" not in doctor(EG_PROXIES_SAVE_LOCATION=tmp_path / "not/yet/made")
    assert f"{location} cannot be written" in doctor(EG_PROXIES_SAVE_LOCATION=location)["saved variables"]


def test_the_sessions_must_not_lie_inside_the_store_of_saves(doctor, tmp_path):
    kernelspec(tmp_path / "kernels/one")
    root = {"EG_PERSISTENCE_ROOT": tmp_path / "data"}
    assert "saved variables" not in doctor(**root)
    found = doctor(**root, EG_PROXIES_SAVE_LOCATION=tmp_path)["saved variables"]
    assert found.startswith("problem") and "keys" in found


def test_a_version_that_the_gateway_does_not_support(doctor, tmp_path, monkeypatch):
    (tmp_path / "jupyter_client-8.6.0.dist-info").mkdir()
    (tmp_path / "jupyter_client-8.6.0.dist-info/METADATA").write_text("Name: jupyter_client\nVersion: 8.6.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert doctor()["jupyter-client"] == "problem: 8.6.0 is not supported. Run: pip install 'jupyter-client<7,>=6.1.12'"


SHUT = {
    "JUPYTER_CONFIG_DIR": REPO / "etc/images",
    "EG_PROXIES_USER_SIGNING_KEY": "0123456789abcdef0123456789abcdef",
    "EG_PROXIES_ADMIN_TOKEN": "long-enough-for-an-operator",
}


@pytest.mark.parametrize(
    ("change", "doors"),
    [
        ({}, set()),
        ({"JUPYTER_CONFIG_DIR": "/nowhere"}, {"kernel manager"}),
        ({"EG_PROXIES_USER_SIGNING_KEY": ""}, {"user_signing_key", "auth_token"}),
        (
            {"EG_PROXIES_USER_SIGNING_KEY": "", "EG_PROXIES_TRUST_CLIENTS": "on", "EG_AUTH_TOKEN": "a"},
            {"trust_clients"},
        ),
        ({"EG_PROXIES_TRUST_CLIENTS": "on"}, {"trust_clients"}),
        ({"EG_PROXIES_USER_SIGNING_KEY": "short"}, {"user_signing_key"}),
        ({"EG_PROXIES_ADMIN_TOKEN": ""}, {"admin_token"}),
        ({"EG_PROXIES_ADMIN_TOKEN": "short"}, {"admin_token"}),
        ({"EG_AUTH_TOKEN": SHUT["EG_PROXIES_ADMIN_TOKEN"]}, {"admin_token"}),
        ({"EG_PROXIES_SERVICE_ACCOUNT_TOKEN": "true"}, {"service_account_token"}),
        ({"EG_CLIENT_ENVS": "*"}, {"client_envs"}),
        ({"EG_PROXIES_CLIENT_MAY_CHOOSE": "memory, volumes"}, {"client_may_choose"}),
        ({"EG_ALLOWED_KERNELS": ""}, {"managed_only"}),
        ({"EG_ALLOWED_KERNELS": "", "EG_PROXIES_MANAGED_ONLY": "true"}, set()),
    ],
)
def test_each_open_door_is_named(doctor, tmp_path, change, doors):
    kernelspec(tmp_path / "kernels/ours")
    kernelspec(tmp_path / "kernels/stock", "enterprise_gateway.Stock", argv=["launch"])
    kernelspec(tmp_path / "kernels/local", argv=["python"], metadata={})
    assert doctor(security=True, **SHUT | {"EG_ALLOWED_KERNELS": "ours,local"} | change).keys() == doors


def test_flavours(doctor, tmp_path):
    kernelspec(tmp_path / "kernels/base")
    flavours = "{twin: {from: base}, hidden: {from: base, memory_limit: 1Gi}, bad: {from: gone}}"
    found = doctor(EG_PROXIES_KERNELSPECS=flavours, EG_ALLOWED_KERNELS='["base","twin"]')
    assert found.keys() == {"twin", "hidden", "bad", "API server"}
    assert "the same name for it as for base" in found["twin"]
    assert "kernel.allowedKernels" in found["hidden"]
    assert found["bad"].startswith("problem")
    assert doctor(EG_PROXIES_KERNELSPECS="[small]")["kernelspecs"].startswith("problem: EG_PROXIES_KERNELSPECS is not")


def test_what_a_site_has_left_off_its_list_is_no_cause_for_a_warning(doctor, tmp_path):
    kernelspec(tmp_path / "kernels/offered")
    kernelspec(tmp_path / "kernels/elsewhere", config={"node_selector": {"pool": "gpu"}})
    site = {"EG_PROXIES_MANAGED_ONLY": "true", "EG_PROXIES_HOME_SIZE": "1Gi", "EG_PROXIES_NAMESPACE": "class"}
    site["EG_PROXIES_TRUST_CLIENTS"] = "true"
    assert "shares a ReadWriteOnce home" in doctor(**site)["offered"]
    assert doctor(**site, EG_ALLOWED_KERNELS='["offered"]').keys() == {"API server"}
