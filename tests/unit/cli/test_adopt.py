import json

import pytest

from ..commands import cli, kernel_json

STOCK = "enterprise_gateway.services.processproxies.k8s.KubernetesProcessProxy"
OURS = "eg_proxies.ManagedKubernetesProcessProxy"
ARGV = ["python", "{resource_dir}/scripts/launch_kubernetes.py", "--RemoteProcessProxy.kernel-id", "{kernel_id}"]


@pytest.fixture
def stock(tmp_path):
    def write(class_name=STOCK, argv=ARGV, **config):
        proxy = {"class_name": class_name, "config": {"image_name": "kernel:1", **config}}
        document = {"language": "python", "display_name": "Café", "argv": argv, "metadata": {"process_proxy": proxy}}
        (tmp_path / "kernel.json").write_bytes(json.dumps(document, indent="\t").replace("\n", "\r\n").encode())
        return tmp_path / "kernel.json"

    return write


def test_only_the_class_name_changes(stock):
    file = stock()
    file.chmod(0o640)
    before = file.read_bytes()
    dry = cli("adopt", "--dry-run", file.parent)
    assert file.read_bytes() == before
    changed = [line[0] + line.split()[-1] for line in dry.stdout.splitlines() if line.startswith(("- ", "+ "))]
    assert changed == [f'-"{STOCK}",', f'+"{OURS}",']

    assert cli("adopt", file.parent).exit_code == 0
    assert file.read_bytes() == before.replace(STOCK.encode(), OURS.encode())
    assert file.stat().st_mode & 0o777 == 0o640
    assert list(file.parent.iterdir()) == [file]
    assert "already managed" in cli("adopt", file.parent).stdout


def test_the_spark_operator_gets_its_own_class(stock):
    file = stock("enterprise_gateway.services.processproxies.spark_operator.SparkOperatorProcessProxy")
    assert cli("adopt", file).exit_code == 0
    assert '"eg_proxies.ManagedSparkOperatorProcessProxy"' in file.read_text()


def test_a_linked_file_stays_linked(stock, tmp_path):
    file, link = stock(), tmp_path / "linked/kernel.json"
    link.parent.mkdir()
    link.symlink_to(file)
    assert cli("adopt", link.parent).exit_code == 0
    assert link.is_symlink()
    assert OURS in file.read_text()


def test_in_process_keeps_the_template_and_the_scripts_options(stock, tmp_path):
    stock(argv=[*ARGV, "--kernel-class-name", "a.Kernel", "--spark-context-initialization-mode=lazy"])
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/kernel-pod.yaml.j2").write_text("{kind: Pod, spec: {containers: [{name: a}]}}")
    assert "in-process, from scripts/kernel-pod.yaml.j2" in cli("adopt", "--in-process", tmp_path).stdout
    document = kernel_json(tmp_path)
    assert document["argv"] == []
    assert document["env"] == {"KERNEL_CLASS_NAME": "a.Kernel", "KERNEL_SPARK_CONTEXT_INIT_MODE": "lazy"}
    assert document["display_name"] == "Café"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"class_name": "enterprise_gateway.services.processproxies.yarn.YarnClusterProcessProxy"}, "yarn.Yarn"),
        ({"team": "ml"}, "Unknown setting 'team'"),
        ({"argv": ["/kernels/spark/bin/run.sh"]}, "argv runs '/kernels/spark/bin/run.sh'"),
        ({"argv": [*ARGV, "--gpu", "2"]}, "'--gpu 2', which would be lost"),
        ({"argv": [*ARGV, "--response-address", "gateway:8877"]}, "would be lost"),
        ({"argv": ["python", "{resource_dir}/shared/launch_kubernetes.py"]}, "shared/kernel-pod.yaml.j2, which would"),
    ],
)
def test_a_refusal_leaves_the_file_alone(stock, tmp_path, changes, cause):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/kernel-pod.yaml.j2").touch()
    before = stock(**changes).read_bytes()
    result = cli("adopt", "--in-process", tmp_path)
    assert result.exit_code == 1
    assert cause in result.stderr
    assert (tmp_path / "kernel.json").read_bytes() == before
