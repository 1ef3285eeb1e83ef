"""What the planner decides for each kind of launch."""

import re

import pytest

from eg_proxies.manifests.pod import OwnerMetadata

from ..builders import refusal
from ..plans import plan

DNS_1035_LABEL = re.compile(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?")


@pytest.mark.parametrize("command", [[], ["launch_custom_resource.py"]], ids=["in-process", "script"])
@pytest.mark.parametrize(
    ("sent", "stem"),
    [
        ({"KERNEL_USERNAME": "20231234"}, "spark-20231234"),
        ({"KERNEL_USERNAME": "jo"}, "jo"),
        ({"KERNEL_POD_NAME": "7" * 100}, "spark-" + "7" * 34),
    ],
)
def test_an_application_and_its_services_get_names_that_begin_with_a_letter(command, sent, stem):
    name = plan(sent, command=command, operator=True).env["KERNEL_RESOURCE_NAME"]
    assert name.rpartition("-")[0] == stem
    assert DNS_1035_LABEL.fullmatch(f"{name}-ui-svc")


def test_a_plain_pods_name_may_begin_with_a_digit():
    assert plan({"KERNEL_USERNAME": "42"}).name.startswith("42-")


def pod_spec(sent=None, **options):
    [pod] = plan(sent, **options).manifests(OwnerMetadata({}, {}))
    return pod["spec"]


FIXED_IDS = {"runAsUser": 1000, "runAsGroup": 100, "runAsNonRoot": True, "fsGroup": 100}
NO_IDS = {"runAsNonRoot": True, "supplementalGroups": [100]}
SECCOMP = {"seccompProfile": {"type": "RuntimeDefault"}}


@pytest.mark.parametrize(
    ("settings", "context"),
    [
        ({}, FIXED_IDS | SECCOMP),
        ({"seccomp_profile": "off"}, FIXED_IDS),
        ({"cluster_assigns_ids": "on"}, NO_IDS | SECCOMP),
        ({"seccomp_profile": False, "cluster_assigns_ids": True}, NO_IDS),
    ],
)
def test_each_setting_leaves_out_its_own_part_of_the_security_context(settings, context):
    assert pod_spec(**settings)["securityContext"] == context


@pytest.mark.parametrize(
    ("sent", "env", "ids"),
    [
        ({"KERNEL_UID": "1000"}, {}, {"runAsUser": 1000}),
        ({}, {"KERNEL_GID": "7"}, {"runAsGroup": 7}),
        ({"KERNEL_UID": " "}, {}, {}),
    ],
)
def test_an_id_that_someone_asks_for_is_still_put_to_the_cluster(sent, env, ids):
    assert pod_spec(sent, env=env, cluster_assigns_ids=True)["securityContext"] == NO_IDS | SECCOMP | ids


def test_a_launch_script_gets_no_ids_that_are_left_to_the_cluster():
    ids = {"KERNEL_UID", "KERNEL_GID"}
    assert ids <= plan(command=["launch_kubernetes.py"]).env.keys()
    assert not ids & plan(command=["launch_kubernetes.py"], cluster_assigns_ids=True).env.keys()


def test_an_assigned_uid_gets_a_user_name_unless_the_kernelspec_gives_one():
    def names(**options):
        env = pod_spec({"KERNEL_USERNAME": "Jo/Smith"}, **options)["containers"][0]["env"]
        return [entry["value"] for entry in env if entry["name"] == "USER"]

    assert names() == []
    assert names(cluster_assigns_ids=True) == ["jo-smith"]
    assert names(cluster_assigns_ids=True, env={"USER": "jovyan"}) == ["jovyan"]


def test_a_template_that_needs_a_uid_is_refused_and_does_not_run_as_root(tmp_path):
    template = tmp_path / "kernel-pod.yaml.j2"
    template.write_text("kind: Pod\nspec: {securityContext: {runAsUser: {{ kernel_uid | int }} }, containers: [{}]}")
    assert pod_spec(template=template)["securityContext"] == {"runAsUser": 1000}
    assert "'kernel_uid' is undefined" in str(refusal(pod_spec, template=template, cluster_assigns_ids=True))
