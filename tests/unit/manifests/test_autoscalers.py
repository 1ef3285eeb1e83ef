"""The annotations that keep autoscalers from moving a kernel, on each kind of launch that we can annotate."""

import shlex
from dataclasses import replace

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


def selecting(label, *values, required=True):
    terms = [{"matchExpressions": [{"key": label, "operator": "In", "values": [value]}]} for value in values]
    affinity = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    if not required:
        affinity = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": terms[0]}]}
    return {"pod_overrides": {"spec": {"affinity": {"nodeAffinity": affinity}}}}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, None),
        ({"save_variables": False}, "true"),
        ({"env": {"KERNEL_LANGUAGE": "scala"}}, "true"),
        ({"annotations": {KEY: "true"}}, "true"),
        ({"node_selector": {"karpenter.sh/capacity-type": "on-demand"}}, "true"),
        (selecting("karpenter.sh/capacity-type", "on-demand", "reserved"), "true"),
        (selecting("karpenter.sh/capacity-type", "on-demand", "spot"), None),
        (selecting("karpenter.sh/capacity-type", "on-demand", required=False), None),
    ],
)
def test_a_gateway_that_hears_no_notice_lets_karpenter_drain_what_a_spot_node_would_lose(options, expected):
    [pod] = replace(plan(**options), hears_spot_notices=False).manifests(OWNER)
    assert pod["metadata"]["annotations"].get(KEY) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "false"),
        ({"node_selector": {"cloud.google.com/gke-spot": "false"}}, "false"),
        ({"node_selector": {"cloud.google.com/gke-spot": "true"}}, None),
        ({"node_selector": {"cloud.google.com/gke-spot": "true"}, "operator": True}, None),
        (selecting("cloud.google.com/gke-spot", "true"), None),
        (selecting("cloud.google.com/gke-spot", "true", required=False), None),
    ],
)
def test_a_pod_that_asks_gke_for_a_spot_node_asks_for_no_extended_run_time(options, expected):
    [made] = plan(**options).manifests(OWNER)
    annotations = made["spec"].get("driver", made["metadata"])["annotations"]
    assert annotations.get("cluster-autoscaler.kubernetes.io/safe-to-evict") == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 120),
        ({"save_variables": False}, None),
        ({"pod_overrides": {"spec": {"terminationGracePeriodSeconds": 8}}}, 8),
    ],
)
def test_a_pod_that_saves_has_a_grace_period_as_long_as_a_spot_notice(options, expected):
    [pod] = plan(**options).manifests(OWNER)
    assert pod["spec"].get("terminationGracePeriodSeconds") == expected
