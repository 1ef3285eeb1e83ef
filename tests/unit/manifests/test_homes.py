"""Version 1 of the names and marks of homes. A release that changes any of these loses its users' files."""

import hashlib
import re
import sys

import pytest
from anyascii import anyascii
from hypothesis import given
from hypothesis import strategies as st

from eg_proxies.config.parsing.user_patterns import LONGEST_USER
from eg_proxies.manifests.names import user_slug
from eg_proxies.manifests.pod import OwnerMetadata

from ..builders import refusal
from ..plans import plan

SLUGS = {
    "ada": "ada-7xxegdkaxvl5",
    "Ada.B": "ada-b-6lgibkxvjwsc",
    "ada-b": "ada-b-t6yzehngla4t",
    "ada_b": "ada-b-mrcqjtubplgu",
    "李明": "liming-virhcauefoao",
    "王芳": "wangfang-rlevic7tux45",
    "Zoë": "zoe-y2qsngcyf7ar",
    "20231234": "20231234-6yyljb5brvk4",
    "...": "user-vno7mjn4o3n5",
    "a.very.long.name.indeed@example.org": "a-very-long-name-ind-zgpo7afc6bif",
}


def pod_of(planned):
    return planned.manifests(OwnerMetadata({}, {}))[-1]


def test_names_never_change():
    assert {name: user_slug(name) for name in SLUGS} == SLUGS


def test_the_installed_anyascii_spells_every_character_as_the_first_homes_did():
    spelled = "\0".join(anyascii(chr(code)) for code in range(sys.maxunicode + 1))
    assert (
        hashlib.sha256(spelled.encode()).hexdigest()
        == "3c9e8b0bb52b464d91fbf7bcb5da0bede4b6cfc91f9db377c8e585c8f1b79812"
    )


@given(st.text(), st.text())
def test_any_two_names_get_two_valid_slugs(one, other):
    assert re.fullmatch(r"[a-z0-9][a-z0-9-]*[a-z0-9]", user_slug(one))
    assert len(user_slug(one * 40)) <= LONGEST_USER
    assert (user_slug(one) == user_slug(other)) == (one == other)
    assert user_slug(user_slug(one)) != user_slug(one)


def test_the_claim_and_the_namespace_carry_nothing_that_a_release_deletes_by():
    planned = plan({"KERNEL_USERNAME": "Ada.B"}, home_size="2Gi", labels={"team": "a"})
    claim, namespace, slug = planned.home.claim(), planned.namespace_to_keep, SLUGS["Ada.B"]
    assert (claim["metadata"]["name"], claim["metadata"]["labels"]) == (f"home-{slug}", {"eg-proxies/home": "v1"})
    assert namespace["metadata"] == {
        "name": f"jupyter-{slug}",
        "labels": {"eg-proxies/namespace": "v1"},
        "annotations": {"eg-proxies/user": "Ada.B"},
    }
    assert not planned.placement.owns_namespace


def test_the_home_is_not_owned_anew_at_each_start():
    assert pod_of(plan(home_size="2Gi"))["spec"]["securityContext"]["fsGroupChangePolicy"] == "OnRootMismatch"


@pytest.mark.parametrize(
    ("sent", "settings", "words"),
    [
        ({}, {"namespace": "jupyter-{username}"}, "has {username}, which nothing fills in. Write {user}"),
        ({}, {"namespace": "x" * 31 + "{user}"}, "longer than 63 characters, counting 33 for {user}"),
        ({}, {"namespace": "Jupyter_{user}"}, "is not a namespace's name"),
        ({}, {"volume_mounts": "[{mountPath: /a, subPath: '{{ kernel_username }}'}]"}, "Write {user}"),
        ({}, {"home_size": "1Gi", "home_access_mode": "ReadOnlyMany"}, "not one of ReadWriteOnce, ReadWriteMany"),
        ({}, {"home_path": "/"}, "not the full path of a folder"),
        ({}, {"home_size": "1Gi", "volume_mounts": "[{name: a, mountPath: /home/jovyan/}]"}, "twice"),
        ({"KERNEL_VOLUMES": "[{name: data}]"}, {"volumes": "[{name: data}]"}, "which a setting gives already"),
        ({"KERNEL_USERNAME": ""}, {"namespace": "jupyter-{user}"}, "KERNEL_USERNAME is missing"),
        ({}, {"pod_overrides": "spec: {containers: [{image: a}]}"}, "an entry of containers with no name"),
        ({}, {"pod_overrides": "spec: {containers: [{name: kernel, $patch: delete}]}"}, "no Pod with a container"),
        ({}, {"client_may_choose": "memory, gpus"}, "has 'gpus', which is not a choice. Write gpu"),
    ],
)
def test_mistakes_are_named(sent, settings, words):
    assert words in str(refusal(lambda: pod_of(plan(sent, **settings))))


def test_overrides_cannot_bring_the_token_back():
    overrides = "spec: {automountServiceAccountToken: true}"
    assert not pod_of(plan(service_account_token=False, pod_overrides=overrides))["spec"][
        "automountServiceAccountToken"
    ]


def test_the_spark_operators_pods_get_the_home_and_the_pull_secret():
    planned = plan(operator=True, home_size="1Gi", image_pull_secrets="registry", env_from="[secretRef: {name: db}]")
    spec = pod_of(planned)["spec"]
    assert spec["volumes"][0]["persistentVolumeClaim"] == {"claimName": planned.home.claim_name}
    assert spec["driver"]["volumeMounts"][0]["mountPath"] == "/home/jovyan"
    assert (spec["imagePullSecrets"], spec["driver"]["envFrom"]) == (["registry"], [{"secretRef": {"name": "db"}}])


def test_values_that_are_not_what_they_seem():
    assert plan(home_size="1Gi", home_path="/home/{user}").env["HOME"] == f"/home/{user_slug('jo')}"
    unset = plan(namespace="off", image_pull_secrets="none")
    assert unset.placement.owns_namespace
    assert "imagePullSecrets" not in pod_of(unset)["spec"]
    hook = {"postStart": {"exec": {"command": ["sh", "-c", "echo ${NB_USER} ${user} {user}"]}}}
    pod = pod_of(plan(pod_overrides={"spec": {"containers": [{"name": "kernel", "lifecycle": hook}]}}))
    script = pod["spec"]["containers"][0]["lifecycle"]["postStart"]["exec"]["command"][-1]
    assert script == "echo ${NB_USER} ${user} " + user_slug("jo")


def test_a_blank_cannot_erase_what_the_client_may_not_choose():
    options = {"KERNEL_EXTRA_SPARK_OPTS": "--conf spark.executor.instances=1"}
    assert plan({"KERNEL_EXTRA_SPARK_OPTS": ""}, env=options, client_may_choose=[]).env.items() >= options.items()


def test_the_settings_apply_on_top_of_a_template_whatever_it_calls_its_container(tmp_path):
    template = tmp_path / "kernel-pod.yaml.j2"
    template.write_text("kind: Pod\nspec: {containers: [{name: '{{ kernel_pod_name }}', image: a}]}")
    overrides = "spec: {containers: [{name: kernel, imagePullPolicy: Always}]}"
    planned = plan(template=template, home_size="1Gi", pod_overrides=overrides)
    [container] = pod_of(planned)["spec"]["containers"]
    assert (container["name"], container["imagePullPolicy"]) == (planned.name, "Always")
    assert [mount["mountPath"] for mount in container["volumeMounts"]] == ["/home/jovyan"]
