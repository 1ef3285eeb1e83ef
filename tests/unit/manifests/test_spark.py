import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eg_proxies.config.policy import Policy, ResourceLimits, policy_variables
from eg_proxies.manifests.names import kernel_labels
from eg_proxies.manifests.ownership import GatewayIdentity
from eg_proxies.manifests.pod import OwnerMetadata
from eg_proxies.manifests.spark import application, check_ceiling, script_variables, submit_options

from ..builders import LAUNCH, MIB, policy, refusal
from ..builders import settings as settings_of


def variables(**env):
    decided = policy(env=env, spark=True)
    return script_variables(LAUNCH | env | policy_variables(decided), decided)


@given(st.integers(834 * MIB, 2**38), st.sampled_from([("python", 0.4), ("R", 0.4), ("Scala", 0.1)]))
def test_heap_and_overhead_fill_the_limit_and_never_pass_it(limit, language):
    name, factor = language
    env = script_variables({"KERNEL_LANGUAGE": name}, Policy(ResourceLimits(limit=limit), ResourceLimits(), None))
    heap = int(env["KERNEL_MEMORY_LIMIT"].removesuffix("M"))
    assert limit - 4 * MIB < (heap + max(384, int(heap * factor))) * MIB <= limit


def test_the_launch_script_gets_only_amounts_that_spark_reads():
    env = variables(KERNEL_MEMORY="256Mi", KERNEL_MEMORY_LIMIT="2Gi", KERNEL_CPUS="2.5")
    assert (env["KERNEL_MEMORY_LIMIT"], env["KERNEL_CPUS"], env["MEM_LIMIT"]) == ("1462M", "2", "2147483648")
    assert "KERNEL_MEMORY" not in env
    assert "KERNEL_CPUS" not in variables(KERNEL_CPUS="500m")


def test_the_options_that_we_add_are_single_words_with_no_username():
    stamp = GatewayIdentity("instance", "gateway:8888", "", False).owner_metadata(
        "site", "k1", "Jo O'Neil", "spark (big)"
    )
    words = shlex.split(submit_options("jo-1", stamp))
    assert set(words[::2]) == {"--conf"}
    conf = dict(word.removeprefix("spark.kubernetes.driver.").split("=") for word in words[1::2])
    assert (conf["pod.name"], conf["label.kernel_id"]) == ("jo-1", "k1")
    assert conf["annotation.eg-proxies/kernelspec"] == "spark (big)"
    assert "Jo O'Neil" not in conf.values()


def test_too_little_memory_for_spark():
    assert str(refusal(variables, KERNEL_MEMORY_LIMIT="833Mi")).startswith("KERNEL_MEMORY_LIMIT=833Mi is too little")


@pytest.mark.parametrize(
    ("env", "mebibytes"),
    [
        ({}, 3 * 1433),
        ({"KERNEL_LANGUAGE": "scala"}, 3 * 1408),
        ({"KERNEL_MEMORY_LIMIT": "1Gi"}, 3 * 1024),
        ({"SPARK_OPTS": "--conf spark.executor.instances=5"}, 6 * 1433),
        ({"SPARK_OPTS": "--num-executors=1 --executor-memory 4G"}, 1433 + 5734),
        ({"SPARK_OPTS": "--conf 'spark.driver.memory=2g'"}, 2867 + 2 * 1433),
        ({"SPARK_OPTS": "--conf spark.executor.memoryOverhead=1g"}, 1433 + 2 * 2048),
        ({"SPARK_OPTS": "--conf spark.kubernetes.memoryOverheadFactor=0.1"}, 3 * 1408),
        ({"SPARK_OPTS": "--conf spark.kubernetes.memoryOverheadFactor=1"}, 3 * 2048),
        ({"SPARK_OPTS": "--driver-memory 2g --conf spark.driver.memory=1g"}, 2867 + 2 * 1433),
        ({"SPARK_OPTS": "--conf spark.driver.memory=9g", "KERNEL_MEMORY_LIMIT": "1Gi"}, 3 * 1024),
        ({"SPARK_OPTS": "--driver-memory 2g", "KERNEL_MEMORY_LIMIT": "1Gi"}, 2867 + 2 * 1024),
        ({"SPARK_OPTS": "${KERNEL_EXTRA_SPARK_OPTS}", "KERNEL_EXTRA_SPARK_OPTS": "--num-executors 4"}, 5 * 1433),
        ({"__TOREE_SPARK_OPTS__": "--driver-memory 2G", "KERNEL_LANGUAGE": "scala"}, 2432 + 2 * 1408),
    ],
)
def test_the_ceiling_covers_every_pod_with_its_overhead(env, mebibytes):
    def check(ceiling):
        check_ceiling(LAUNCH | env, policy({"max_memory_limit": f"{ceiling}Mi"}, env, spark=True))

    check(mebibytes)
    assert str(refusal(check, mebibytes - 1)).startswith(f"Above max_memory_limit={mebibytes - 1}Mi")


def test_an_application_carries_the_policy_and_labels_on_all_its_pods():
    env = LAUNCH | {"RESPONSE_ADDRESS": "gateway:8877", "PORT_RANGE": "0..0", "PUBLIC_KEY": "key"}
    env |= {"KERNEL_EXECUTOR_IMAGE": "executor:1", "KERNEL_TAG": "$(HOME)"}
    decided = policy({"memory_limit": "2Gi", "cpu_limit": "500m"}, spark=True)
    made = application(env, settings_of(node_selector={"pool": "a"}), decided, OwnerMetadata(kernel_labels("k1"), {}))

    assert made["metadata"]["name"] == LAUNCH["KERNEL_POD_NAME"]
    assert made["spec"]["executor"]["image"] == "executor:1"
    assert made["spec"]["driver"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    for role, component in (("driver", "kernel"), ("executor", "worker")):
        pod = made["spec"][role]
        assert (pod["memory"], pod["cores"], pod["coreRequest"], pod["coreLimit"]) == ("1462m", 1, "500m", "500m")
        assert pod["labels"] == kernel_labels("k1") | {"component": component}
        assert pod["nodeSelector"] == {"pool": "a"}
        assert {"name": "KERNEL_TAG", "value": "$$(HOME)"} in pod["env"]
