"""Which starts a waiting pod can serve, and which kernelspecs can have a pool."""

import pytest

from eg_proxies.model.errors import Refusal
from eg_proxies.pool.pool_plan import SAMPLE_NAME, MismatchError, plan_pool, pod_named, variables_to_set

from ..plans import plan

POOLED = {"namespace": "kernels", "warm_pool": 2, "memory_limit": "1Gi"}
TEMPLATE = """apiVersion: v1
kind: Pod
metadata: {name: "{{ kernel_pod_name }}", labels: {owner: "{{ kernel_username }}"}}
spec:
  containers: [{name: "{{ kernel_pod_name }}", image: "{{ kernel_image }}"}]
"""


def outcome(sent, **settings):
    """The variables to set, or the reason for the miss."""
    pool = plan_pool(plan(**POOLED | settings))
    wanted = pod_named(plan(sent, **POOLED | settings), SAMPLE_NAME)
    try:
        return variables_to_set(pool.sample, wanted, has_imports=bool(pool.imports))
    except MismatchError as error:
        return error.reason.value


def container(**fields):
    return {"pod_overrides": {"spec": {"containers": [{"name": "kernel", **fields}]}}}


@pytest.mark.parametrize(
    "sent",
    [
        {},
        {"KERNEL_LAUNCH_TIMEOUT": "40", "KERNEL_CULL_IDLE_TIMEOUT": "5m"},
        {"KERNEL_NOTE": "$(HOME) $$ $$$(x) {{ a }}\n", "JUPYTERHUB_USER": "", "AWS_PROFILE": "mine"},
    ],
)
def test_variables_are_passed_on_as_they_were_sent(sent):
    assert outcome(sent) == {"KERNEL_ID": "k1", "KERNEL_USERNAME": "jo"} | sent


@pytest.mark.parametrize(
    "sent", [{"KERNEL_MEMORY_LIMIT": "1024Mi"}, {"KERNEL_NAMESPACE": " kernels "}, {"KERNEL_POD_NAME": "mine"}]
)
def test_asking_for_what_the_pod_has_anyway_is_a_hit(sent):
    assert outcome(sent) == outcome({})


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        ({"KERNEL_IMAGE": "other:1"}, "image"),
        ({"KERNEL_MEMORY": "100Mi"}, "limits"),
        ({"KERNEL_CPUS_LIMIT": "1"}, "limits"),
        ({"KERNEL_GPUS": "1"}, "limits"),
        ({"KERNEL_GID": "101"}, "uid"),
        ({"KERNEL_NAMESPACE": "mine"}, "namespace"),
        ({"KERNEL_VOLUMES": "[{name: v, emptyDir: {}}]"}, "volumes"),
        ({"KERNEL_SERVICE_ACCOUNT_NAME": "mine"}, "pod"),
        ({"KERNEL_WORKING_DIR": "/work"}, "pod"),
        *(
            ({name: "x"}, "variable")
            for name in ("PYTHONPATH", "LD_LIBRARY_PATH", "PATH", "TZ", "LC_ALL", "IPYTHONDIR", "KERNEL_CLASS_NAME")
        ),
    ],
)
def test_what_cannot_be_changed_in_a_running_pod_is_a_miss(sent, reason):
    assert outcome(sent) == reason


def test_an_import_may_have_read_any_variable_but_the_gateways():
    assert outcome({"OMP_NUM_THREADS": "1"}, warm_imports="numpy") == "variable"
    assert "KERNEL_NOTE" in outcome({"KERNEL_NOTE": "1"}, warm_imports="numpy")
    assert outcome({}, warm_imports="numpy", cluster_assigns_ids=True)["USER"] == "jo"


def test_a_variable_that_the_kubelet_has_expanded_elsewhere_is_a_miss():
    settings = container(env=[{"name": "DATA", "value": "/data/$(KERNEL_COURSE)/$$(KERNEL_NOTE)"}])
    assert outcome({"KERNEL_COURSE": "a"}, **settings) == "variable"
    assert "KERNEL_NOTE" in outcome({"KERNEL_NOTE": "a"}, **settings)


def test_a_variable_that_only_the_waiting_pod_has_is_a_miss():
    waiting, wanted = (pod_named(plan(sent, **POOLED), "pod") for sent in ({"KERNEL_NOTE": "a"}, {}))
    with pytest.raises(MismatchError, match="the variable KERNEL_NOTE"):
        variables_to_set(waiting, wanted, has_imports=False)


def test_a_template_may_name_its_container_after_the_pod_and_label_it_with_the_user(tmp_path):
    (template := tmp_path / "kernel-pod.yaml.j2").write_text(TEMPLATE)
    assert outcome({}, template=template) == outcome({})
    template.write_text(f"{TEMPLATE}---\napiVersion: v1\nkind: Secret\nmetadata: {{name: s}}\n")
    with pytest.raises(Refusal, match="template declares a Secret"):
        outcome({}, template=template)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"namespace": None}, "needs a fixed namespace"),
        ({"namespace": "jupyter-{user}"}, "by kernel in the namespace"),
        ({"home_size": "1Gi"}, "has a home"),
        ({"env": {"KERNEL_LANGUAGE": "R"}}, "Only plain Python"),
        ({"operator": True, "service_account_token": True}, "Only plain Python"),
        ({"command": ["launch.sh"]}, "adopt --in-process"),
        ({"volumes": "[{name: v, secret: {secretName: s-{user}}}]"}, "in a volume"),
        ({"env_from": "[{secretRef: {name: db-{user}}}]"}, "in env_from"),
        ({"env": {"PYTHONPATH": "/code/${KERNEL_USERNAME}"}}, "the variable PYTHONPATH"),
        ({"pod_overrides": {"metadata": {"annotations": {"role": "{user}"}}}}, "pod_overrides"),
        ({"pod_overrides": {"spec": {"activeDeadlineSeconds": 60}}}, "Use max_age"),
        (container(volumeMounts=[{"mountPath": "/v", "subPathExpr": "$(KERNEL_USERNAME)"}]), "KERNEL_USERNAME"),
        (
            container(env=[{"name": "ID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['kernel_id']"}}}]),
            "kernel_id, which the pod reads",
        ),
    ],
)
def test_a_kernelspec_whose_pods_could_serve_nobody_has_no_pool_and_says_why(settings, words):
    with pytest.raises(Refusal, match=words):
        plan_pool(plan(**POOLED | settings))


def test_only_a_change_to_its_pods_outdates_a_pool():
    pool = plan_pool(plan(**POOLED))
    assert pool == plan_pool(plan({"KERNEL_USERNAME": "other"}, **POOLED | {"warm_pool": 9, "max_age": 60}))
    for change in ({"memory_limit": "2Gi"}, {"warm_imports": "json"}, {"env": {"A": "1"}}, {"labels": {"a": "b"}}):
        assert pool != plan_pool(plan(**POOLED | change))
