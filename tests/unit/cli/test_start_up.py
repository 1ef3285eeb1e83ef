"""`install` and `adopt` have the gateway load the guards at start-up."""

import json

import pytest

from ..commands import cli, kernelspec

FILE = "jupyter_enterprise_gateway_config.json"
OURS = {"EnterpriseGatewayApp": {"kernel_manager_class": "eg_proxies.ManagedMappingKernelManager"}}
STOCK = "enterprise_gateway.services.processproxies.k8s.KubernetesProcessProxy"


def test_install_writes_the_config_that_belongs_to_its_location(tmp_path):
    cli("install", "--prefix", tmp_path / "prefix")
    cli("install", "--user", JUPYTER_DATA_DIR=tmp_path / "local/share/jupyter", JUPYTER_CONFIG_DIR=tmp_path / "mine")
    # Jupyter finds these kernelspecs, and would not find a config beside them.
    seen = {"JUPYTER_PATH": tmp_path / "added/share/jupyter", "JUPYTER_CONFIG_DIR": tmp_path / "read"}
    cli("install", "--prefix", tmp_path / "added", **seen)
    written = {str(file.parent.relative_to(tmp_path)): json.loads(file.read_text()) for file in tmp_path.rglob(FILE)}
    assert written == dict.fromkeys(["prefix/etc/jupyter", "mine", "read"], OURS)


def test_adopt_keeps_the_rest_of_the_config_and_a_dry_run_writes_nothing(tmp_path):
    folder, file = kernelspec(tmp_path / "stock", STOCK, argv=["launch"]), tmp_path / FILE
    file.write_text('{"EnterpriseGatewayApp": {"port": 9}, "Other": {"é": 1}}')
    assert f"it would write {file}" in cli("adopt", "--dry-run", folder, JUPYTER_CONFIG_DIR=tmp_path).stdout
    assert "eg_proxies" not in file.read_text()
    assert f"Wrote {file}" in cli("adopt", folder, JUPYTER_CONFIG_DIR=tmp_path).stdout
    expected = {"EnterpriseGatewayApp": {"port": 9, **OURS["EnterpriseGatewayApp"]}, "Other": {"é": 1}}
    assert json.loads(file.read_text()) == expected
    assert "Wrote" not in cli("adopt", folder, JUPYTER_CONFIG_DIR=tmp_path).stdout


def test_a_gateway_with_a_config_file_of_its_own_reads_the_json_beside_it(tmp_path):
    folder, config = kernelspec(tmp_path / "stock", STOCK, argv=["launch"]), tmp_path / "site.py"
    config.write_text("c.EnterpriseGatewayApp.port = 9")
    assert "Wrote" in cli("adopt", folder, "--config", config).stdout
    assert json.loads((tmp_path / "site.json").read_text()) == OURS
    assert "Wrote" not in cli("adopt", folder, "--config", config).stdout


@pytest.mark.parametrize(
    ("name", "text", "why"),
    [
        ("jupyter_enterprise_gateway_config.py", "c.EnterpriseGatewayApp.kernel_manager_class = 'a.B'", "'a.B'"),
        (FILE, '{"EnterpriseGatewayApp": {"kernel_manager_class": "a.B"}}', "'a.B'"),
        (FILE, '{"EnterpriseGatewayApp": {},}', "cannot be loaded"),
    ],
)
def test_a_sites_own_manager_or_a_broken_config_is_left_with_a_warning(tmp_path, name, text, why):
    (config := tmp_path / "config").mkdir()
    (config / name).write_text(text)
    result = cli("install", "--user", JUPYTER_DATA_DIR=tmp_path / "data", JUPYTER_CONFIG_DIR=config)
    assert (result.exit_code, why in result.stderr, "will guard nothing" in result.stderr) == (0, True, True)
    assert {file.name: file.read_text() for file in config.iterdir() if file.name != "migrated"} == {name: text}
