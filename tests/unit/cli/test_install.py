import json
import sys

import pytest

from ..commands import PACKAGED, cli, config_of, kernel_json

KERNELS = "share/jupyter/kernels"


@pytest.fixture
def install(tmp_path):
    def run(*options, name="python_managed"):
        result = cli("install", "--prefix", tmp_path, *options)
        assert result.exit_code == 0, result.output
        checked = cli("check", tmp_path / KERNELS / name)
        assert (checked.exit_code, checked.stderr) == (0, "")
        return tmp_path / KERNELS / name

    return run


def test_the_default_is_python_managed_alone(install):
    folder = install("--image", "example.org:5000/kernel:1")
    assert list(folder.parent.iterdir()) == [folder]
    assert config_of(folder) == config_of(PACKAGED / "python_managed") | {"image_name": "example.org:5000/kernel:1"}


def test_all_writes_the_packaged_files_whose_names_state_their_policy(install):
    kernels = install("--all").parent
    assert {folder.name for folder in kernels.iterdir()} == {folder.name for folder in PACKAGED.iterdir()}
    for folder in PACKAGED.iterdir():
        assert (kernels / folder.name / "kernel.json").read_text() == (folder / "kernel.json").read_text()


def test_the_other_locations(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))
    monkeypatch.setattr("eg_proxies.cli.install.SYSTEM_JUPYTER_PATH", [str(tmp_path / "system")])
    for options, where in ((["--sys-prefix"], f"venv/{KERNELS}"), (["--user"], "me/kernels"), ([], "system/kernels")):
        assert cli("install", *options, JUPYTER_DATA_DIR=tmp_path / "me").exit_code == 0
        assert (tmp_path / where / "python_managed/kernel.json").exists()


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        (["--memory-limit", "4 GiB", "--cull-idle-timeout", "90 min"], "Python (4 GiB, sleeps after 1 h 30 min)"),
        (["--memory-limit", "1.5Gi", "--idle-action", "shutdown"], "Python (1.5 GiB, stops after 1 h)"),
        (["--cull-idle-timeout", "never"], "Python (2 GiB, no idle timeout)"),
        (["--cull-idle-timeout", ""], "Python (2 GiB)"),
        (["--max-cull-idle-timeout", "10m"], "Python (2 GiB, sleeps after 10 min)"),
        (["--memory-limit", "", "--max-memory-limit", ""], "Python (sleeps after 1 h)"),
        (["scala_managed", "--name", "python_managed"], "Scala (2 GiB, sleeps after 1 h and loses its variables)"),
        (["--display-name", "Données [lab]"], "Données [lab]"),
    ],
)
def test_the_display_name_matches(install, options, shown):
    assert kernel_json(install(*options))["display_name"] == shown


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--memory-limit", "16Gi"], ("256Mi", "16Gi", "16Gi")),
        (["--memory-limit", "128Mi"], ("128Mi", "128Mi", "8Gi")),
        (["--memory-request", "4Gi"], ("4Gi", "4Gi", "8Gi")),
        (["--max-memory-limit", "1Gi"], ("256Mi", "1Gi", "1Gi")),
    ],
)
def test_packaged_memory_gives_way_to_options(install, options, expected):
    config = config_of(install(*options))
    assert (config["memory_request"], config["memory_limit"], config["max_memory_limit"]) == expected


@pytest.mark.parametrize(("timeout", "is_kept"), [("1d", True), ("3d", False), ("never", False)])
def test_the_packaged_ceiling_on_idleness_gives_way_to_a_longer_timeout(install, timeout, is_kept):
    assert ("max_cull_idle_timeout" in config_of(install("--cull-idle-timeout", timeout))) == is_kept


def test_structured_options_are_written_as_json(install):
    config = config_of(install("--node-selector", "pool: spot", "--cull-connected", "No"))
    assert (config["node_selector"], config["cull_connected"]) == ({"pool": "spot"}, False)


def test_siblings_and_names(install):
    assert kernel_json(install("r_managed", "--name", "R-4.3", name="r-4.3"))["language"] == "R"
    assert kernel_json(install("--name", "scala_managed", name="scala_managed"))["language"] == "scala"


def test_a_second_install_keeps_the_folders_other_files(install):
    folder = install()
    (folder / "logo-64x64.png").write_text("logo")
    install("--memory-limit", "1Gi")
    assert {file.name for file in folder.iterdir()} == {"kernel.json", "logo-64x64.png"}
    assert config_of(folder)["memory_limit"] == "1Gi"


def test_a_renamed_folder_still_works(install, tmp_path):
    moved = install().rename(tmp_path / "elsewhere")
    assert "python_managed" not in (moved / "kernel.json").read_text()
    assert json.loads(cli("check", "--json", moved).stdout)[0]["launch"] == "in-process"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--memory-limit", "1,5Gi"], "--memory-limit '1,5Gi' has a comma"),
        (["--memory-limit", "512"], "--memory-limit '512' is under 16 MiB"),
        (["--all", "--cull-idle-timeout", "soon"], "--cull-idle-timeout 'soon' is not a length of time"),
        (["--memory-limit", "4Gi", "--max-memory-limit", "3Gi"], "memory_limit=4Gi is above max_memory_limit=3Gi"),
        (["--name", "../outside"], "--name '../outside' is not a kernelspec name"),
        (["--name", ".."], "--name '..' is not a kernelspec name"),
        (["--image", "my image"], "--image 'my image' is not an image name"),
        (["--all", "--image", "one:1"], "--all takes no"),
        (["julia"], "Choose from python_gpu_managed, python_managed, r_managed, scala_managed"),
        (["--user"], "Give one of them"),
        (["--save-location", "/data"], "EG_PROXIES_SAVE_LOCATION"),
    ],
)
def test_a_refusal_names_the_cause_and_writes_nothing(tmp_path, options, cause):
    result = cli("install", "--prefix", tmp_path, *options)
    assert result.exit_code == 1
    assert cause in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_place_that_cannot_be_written(tmp_path):
    (tmp_path / "share").touch()
    result = cli("install", "--prefix", tmp_path)
    assert result.exit_code == 1
    assert f"Cannot write {tmp_path}/{KERNELS}/python_managed/kernel.json: Not a directory" in result.stderr
