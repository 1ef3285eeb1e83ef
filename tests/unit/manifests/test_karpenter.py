"""The annotation that keeps Karpenter from moving a kernel, on each kind of launch that we can annotate."""

import shlex

import pytest

from eg_proxies.manifests.pod import OwnerMetadata
from eg_proxies.manifests.spark import with_driver_protected

from ..builders import settings
from ..plans import plan

KEY = "karpenter.sh/do-not-disrupt"
OPTION = f"spark.kubernetes.driver.annotation.{KEY}"
OWNER = OwnerMetadata({}, {})
BY_SETTING = pytest.mark.parametrize(("annotations", "expected"), [(None, "true"), ({KEY: "false"}, "false")])


@pytest.fixture
def template(tmp_path):
    def write(annotations):
        file = tmp_path / "kernel-pod.yaml.j2"
        file.write_text(f"kind: Pod\nmetadata:\n  annotations: {annotations}\nspec:\n  containers: [{{name: k}}]\n")
        return file

    return write


def on_pod(**options):
    [pod] = plan(**options).manifests(OWNER)
    return pod["metadata"]["annotations"][KEY]


def submitted(options="--name jo", template=None, **typed):
    """As spark-submit reads its options: the last value wins."""
    words = shlex.split(with_driver_protected(options, settings(**typed), template))
    return dict(word.split("=") for word in words if "=" in word).get(OPTION)


@BY_SETTING
def test_our_pod_and_a_sites(template, annotations, expected):
    assert on_pod(annotations=annotations) == expected
    assert on_pod(annotations=annotations, template=template("")) == expected


def test_a_sites_template_has_its_way(template):
    assert on_pod(template=template(f"{{{KEY}: 4h}}")) == "4h"


@BY_SETTING
def test_the_driver_of_an_application(annotations, expected):
    [application] = plan(operator=True, annotations=annotations).manifests(OWNER)
    assert application["spec"]["driver"]["annotations"][KEY] == expected


@BY_SETTING
def test_the_driver_of_spark_submit(template, annotations, expected):
    assert submitted(annotations=annotations) == expected
    assert submitted(annotations=annotations, template=template(f"# {KEY}: 4h")) == expected


def test_spark_submit_leaves_the_last_word_to_the_sites_options_and_template(template):
    assert submitted(f"--conf {OPTION}=4h") == "4h"
    assert submitted(template=template(f"{{{KEY}: 4h}}")) is None
