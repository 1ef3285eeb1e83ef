import json
from importlib import import_module

import pytest
from jupyter_client.kernelspec import KernelSpec
from tornado.web import HTTPError
from traitlets import TraitError

from ..commands import PACKAGED, cli, kernelspec

STOCK = "enterprise_gateway.services.processproxies.k8s.KubernetesProcessProxy"
CLEAN = (PACKAGED / "python_managed/kernel.json").read_text()


def verdict(*arguments, **env):
    result = cli("check", "--json", *arguments, **env)
    [only] = json.loads(result.stdout)
    assert result.exit_code == (1 if only["error"] else 0)
    return only


def test_each_value_says_where_it_came_from(tmp_path):
    config = {"ManagedKubernetesProcessProxy": {"deletion_timeout": 10, "cull_warning": "1m"}}
    (tmp_path / "jupyter_enterprise_gateway_config.json").write_text(json.dumps(config))
    folder = kernelspec(tmp_path / "spec", env={"KERNEL_CPUS_LIMIT": "1500m"})
    found = verdict(
        folder, JUPYTER_CONFIG_DIR=tmp_path, EG_PROXIES_DELETION_TIMEOUT="20", EG_PROXIES_MAX_MEMORY_LIMIT="1Gi"
    )
    assert {name: (item["value"], item["source"]) for name, item in found["settings"].items()}.items() >= {
        "cull_warning": (300, "kernelspec"),
        "deletion_timeout": (10, "traitlets config"),
        "max_memory_limit": (2**30, "EG_PROXIES_MAX_MEMORY_LIMIT"),
        "memory_limit": (2**30, "max_memory_limit (kernelspec: 2Gi)"),
        "cpu_limit": (1.5, "KERNEL_CPUS_LIMIT in the kernelspec's env"),
        "breaker_threshold": (3, "default"),
    }.items()
    assert found["warnings"] == [
        "The kernelspec's cull_warning, 5 min, overrides the operator's 1 min. Change it in EG_PROXIES_KERNELSPECS.",
        "The display name is 'Python (2 GiB, sleeps after 1 h)', but the policy is 'Python (1 GiB, sleeps after 1 h)'.",
    ]


def test_a_named_config_file(tmp_path):
    file = tmp_path / "site.py"
    file.write_text("c.ManagedKubernetesProcessProxy.max_age = '12h'")
    assert verdict(PACKAGED / "r_managed", "--config", file)["settings"]["max_age"]["value"] == 43200
    file.write_text("c.ManagedKubernetesProcessProxy.max_age = 12 hours")
    result = cli("check", PACKAGED / "r_managed", "--config", file)
    assert result.exit_code == 1
    assert "site.py cannot be loaded: SyntaxError" in result.stderr


def test_a_config_file_that_sets_nothing_is_not_passed_over(tmp_path):
    for name, said in (("site.py", "Did you mean ManagedKubernetesProcessProxy?"), ("site.cfg", "end in .py or .json")):
        (tmp_path / name).write_text("c.ManagedKubernetesProxy.max_age = '12h'")
        assert said in cli("check", PACKAGED / "r_managed", "--config", tmp_path / name).stderr


def test_only_inherited_variables_fill_the_kernelspecs(tmp_path):
    folder = kernelspec(tmp_path, env={"KERNEL_NAMESPACE": "${TEAM}"})
    assert verdict(folder, TEAM="blue", EG_INHERITED_ENVS="PATH,TEAM")["error"] is None
    assert "KERNEL_NAMESPACE='${TEAM}'" in verdict(folder, TEAM="blue")["error"]


def test_a_variable_that_stops_the_gateway_is_named():
    assert "EG_MIN_PORT_RANGE_SIZE=''" in verdict(PACKAGED / "r_managed", EG_MIN_PORT_RANGE_SIZE="")["error"]


def test_names_that_kubernetes_allows_pass_as_people_paste_them(tmp_path):
    image = "Example.org:5000/a_b/kernel:V1.2@sha256:" + "0f" * 32
    config = {
        "image_name": f" {image} ",
        "priority_class": "\u201chigh.1\u201d ",
        "labels": {"example.org/Team_1": "Data.Science", "bare": ""},
        "annotations": {"Example.org/note": "any text: at all"},
    }
    found = verdict(kernelspec(tmp_path, config=config))
    assert (found["error"], found["image"], found["settings"]["priority_class"]["value"]) == (None, image, "high.1")


def test_one_bad_folder_fails_the_run_and_hides_no_other(tmp_path):
    bad = kernelspec(tmp_path / "bad", config={"memory_limt": "1Gi"})
    result = cli("check", bad, PACKAGED / "r_managed/kernel.json", EG_PROXIES_MAX_AEG="1h")
    assert result.exit_code == 1
    assert f"{bad}: refused. Unknown setting 'memory_limt'. Did you mean memory_limit?" in result.stderr
    assert "Did you mean EG_PROXIES_MAX_AGE?" in result.stderr
    assert ["memory_limit", "2Gi", "kernelspec"] in [line.split() for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"config": {"memory_limit": "1,5Gi"}}, "has a comma"),
        ({"config": {"memory_limit": "9Gi"}}, "memory_limit=9Gi is above max_memory_limit=8Gi"),
        ({"config": {"image_name": None}}, "Set image_name"),
        ({"config": {"image_name": "https://example.org/kernel:1"}}, "'https://example.org/kernel:1' is not an image"),
        ({"config": {"image_name": "team/Kernel"}}, "'team/Kernel' is not an image"),
        ({"config": {"labels": {"team": "Data Science"}}}, "the value 'Data Science'"),
        ({"config": {"node_selector": "{pool:gpu}"}}, "the key 'pool:gpu'"),
        ({"config": {"annotations": "{pool=gpu}"}}, "the key 'pool=gpu'"),
        ({"config": {"priority_class": "High Priority"}}, "'High Priority' is not a Kubernetes name"),
        ({"config": {"port_range": "80..90"}}, "port_range='80..90'"),
        ({"env": {"KERNEL_GPUS": 1}}, "'KERNEL_GPUS' in env must be a string"),
        ({"env": {"KERNEL_GPUS": "many"}}, "KERNEL_GPUS='many'"),
        ({"env": {"KERNEL_VOLUMES": "data"}}, "KERNEL_VOLUMES='data'"),
        ({"env": {"KERNEL_CULL_IDLE_TIMEOUT": "2d"}}, "above max_cull_idle_timeout"),
        ({"env": {"KERNEL_UID": "0"}}, "EG_PROHIBITED_UIDS"),
        ({"env": {"KERNEL_NAMESPACE": "Team A"}}, "KERNEL_NAMESPACE='Team A'"),
        ({"env": {"SPARK_OPTS": "--num-executors 9"}, "argv": ["run.sh"]}, "driver and 9 executors"),
        ({"language": " python."}, "The language ' python.' makes the kernel's image exit. Write python."),
        ({"argv": ["python", 3]}, "argv must hold strings"),
        ({"class_name": "eg_proxies.ManagedKubernetesProxy"}, "Did you mean eg_proxies.ManagedKubernetesProcessProxy?"),
        ({"class_name": "eg-proxies.ManagedSparkOperatorProcessProxy"}, "mean eg_proxies.ManagedSparkOperatorP"),
        ({"class_name": STOCK}, "argv is empty"),
        ({"metadata": {"process_proxy": "eg_proxies"}}, "process_proxy must be an object"),
    ],
)
def test_a_refusal_names_the_cause(tmp_path, changes, cause):
    assert cause in verdict(kernelspec(tmp_path, **changes))["error"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("utf-8-sig"), "byte-order mark"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("true\n", "true,\n").encode(), "no comma before a closing bracket"),
        (f"// ours\n{CLEAN}".encode(), "line 1, column 1: JSON allows no comments"),
        (f"```json\n{CLEAN}```".encode(), "code fence"),
        (CLEAN.replace('"python"', "\u201cpython\u201d").encode(), r"line 3, column 15: Expecting value, at '\u201c'"),
        (CLEAN[:-3].encode(), "the end of the file"),
        (CLEAN.replace('"argv": []', '"argv": null').encode(), "'argv'"),
        (b"", "is empty"),
        (b"[]", "one JSON object"),
        (b"[" * 200_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_the_gateway_cannot_load(tmp_path, content, cause):
    (tmp_path / "kernel.json").write_bytes(content)
    with pytest.raises((ValueError, TypeError, TraitError, RecursionError)):
        KernelSpec.from_resource_dir(str(tmp_path))
    assert cause in verdict(tmp_path)["error"]


@pytest.mark.parametrize(
    "text", [CLEAN.replace("\n", "\r\n"), CLEAN.replace("  ", "\t"), CLEAN.replace('"2Gi"', '" 2048 MiB"')], ids=len
)
def test_a_file_as_people_save_it_gives_the_same_policy(tmp_path, text):
    (tmp_path / "kernel.json").write_bytes(text.encode())
    assert verdict(tmp_path) == verdict(PACKAGED / "python_managed") | {"path": str(tmp_path)}


def test_a_missing_file(tmp_path):
    assert f"There is no {tmp_path}/kernel.json" in verdict(tmp_path)["error"]


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ('"config"', '"confg"', "'confg' is ignored. Did you mean config?"),
        ('"env": {}', '"cpu_limit": 2', "cpu_limit is ignored where it stands"),
        ('"metadata": {', '"metadata": {"max_age": 1,', "max_age is ignored where it stands"),
        ('"metadata": {', '"metadata": {"process-proxy": {},', "Did you mean process_proxy?"),
        ('"env": {}', '"process_proxy": {}', "Move it into metadata."),
        ('"argv": []', '"argv": ["launch.py"]', "script's pod does not get priority_class."),
        ('"cull_connected"', '"cull_connected": false, "cull_connected"', "'cull_connected' is given more than once"),
        ('"python"', '"python3"', "The language is 'python3'"),
        ('"display_name"', '"title"', "no display_name"),
    ],
)
def test_what_the_gateway_accepts_in_silence_is_a_warning(tmp_path, old, new, warning):
    (tmp_path / "kernel.json").write_text(CLEAN.replace(old, new))
    found = verdict(tmp_path, EG_KERNEL_IMAGE="fallback:1", EG_PROXIES_PRIORITY_CLASS="high")
    assert found["error"] is None
    assert warning in " ".join(found["warnings"])


def test_a_stock_kernelspec_has_no_policy(tmp_path):
    result = cli("check", kernelspec(tmp_path, STOCK, argv=["python", "launch_kubernetes.py"]))
    assert result.exit_code == 0
    assert "not managed" in result.stdout
    assert "Only a managed class applies memory_request, memory_limit" in result.stderr


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("kind: Pod\nspec:\n  containers:\n  - image: {{ kernel_image | yaml_safe }}", None),
        ("kind: Pod\n{% if %}", "kernel-pod.yaml.j2, line 2"),
        ("kind: Pod\nspec:\n  containers: [one]", "kernel-pod.yaml.j2"),
        ("kind: Job", "kind 'Job'"),
    ],
)
def test_a_sites_template_is_rendered(tmp_path, template, cause):
    (kernelspec(tmp_path) / "kernel-pod.yaml.j2").write_text(template)
    found = verdict(tmp_path)
    assert cause in found["error"] if cause else found["launch"] == "in-process, from kernel-pod.yaml.j2"


def verdict_of(folder):
    [verdict] = json.loads(cli("check", "--json", folder).stdout)
    return verdict


def test_a_template_gets_the_variables_that_the_gateway_gives_it(tmp_path):
    folder = kernelspec(tmp_path / "my_python")
    labels = "metadata:\n  labels: {spec: {{ kernel_name.replace('_', '-') }}}\n"
    (folder / "kernel-pod.yaml.j2").write_text(f"kind: Pod\n{labels}spec:\n  containers: [{{name: kernel}}]")
    assert verdict_of(folder)["error"] is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("KERNEL_VOLUMES", "[{name: data, nfs: {server: ${KERNEL_SERVER}, path: /$KERNEL_COURSE}}]"),
        ("KERNEL_VOLUME_MOUNTS", "${KERNEL_MOUNTS}"),
        ("KERNEL_MEMORY_LIMIT", "${KERNEL_GIGABYTES}Gi"),
        ("KERNEL_NAMESPACE", "course-${KERNEL_COURSE}"),
        ("KERNEL_IMAGE", "team/kernel:${KERNEL_TAG}"),
        ("KERNEL_IMAGE", "team/kernel@sha256:${KERNEL_DIGEST}"),
        ("KERNEL_IMAGE", "registry:${KERNEL_PORT}/kernel@${KERNEL_DIGEST}"),
        ("KERNEL_VOLUMES", "[{name: data, emptyDir: {}}, ${KERNEL_EXTRA_VOLUME}]"),
    ],
)
def test_a_variable_that_the_client_completes_is_accepted_with_a_warning(tmp_path, name, value):
    verdict = verdict_of(kernelspec(tmp_path, env={name: value}))
    assert verdict["error"] is None
    assert f"{name} depends on a variable that the client sends" in verdict["warnings"][0]


@pytest.mark.parametrize("value", ["[{name: ${KERNEL_NAME_OF_IT}", "[{name: ${NO_CLIENT_MAY_SEND_THIS}}]"])
def test_volumes_that_no_client_could_complete_are_still_refused(tmp_path, value):
    assert "KERNEL_VOLUMES" in verdict_of(kernelspec(tmp_path, env={"KERNEL_VOLUMES": value}))["error"]


@pytest.mark.parametrize("env", [{"KERNEL_IMAGE": "my kernel@${KERNEL_DIGEST}"}, {"KERNEL_VOLUMES": "[a, $KERNEL_B]"}])
def test_the_rest_of_a_value_that_the_client_completes_is_still_checked(tmp_path, env):
    assert verdict_of(kernelspec(tmp_path, env=env))["error"]


def test_a_setting_of_the_whole_gateway_is_refused_in_a_kernelspec(tmp_path):
    assert "EG_PROXIES_ORPHAN_GRACE" in verdict_of(kernelspec(tmp_path, config={"orphan_grace": "1h"}))["error"]


@pytest.mark.parametrize(
    ("module", "name"),
    [("kubernetes", "ManagedKubernetesProcessProxy"), ("spark_operator", "ManagedSparkOperatorProcessProxy")],
)
def test_another_path_to_a_class_is_refused_with_the_right_one(tmp_path, module, name):
    assert f"eg_proxies.{name}" in verdict_of(kernelspec(tmp_path, f"eg_proxies.proxies.{module}.{name}"))["error"]
    with pytest.raises(HTTPError, match=f"eg_proxies.{name}"):  # as the gateway loads it
        import_module(f"eg_proxies.proxies.{module}")


def test_karpenters_annotation_is_the_one_that_reaches_the_driver_of_spark_submit(tmp_path):
    def warnings(key):
        spark = {"argv": ["run.sh"], "env": {"SPARK_OPTS": "--name x"}, "display_name": "Spark"}
        return cli("check", kernelspec(tmp_path, config={"annotations": {key: "false"}}, **spark)).stderr

    assert warnings("karpenter.sh/do-not-disrupt") == ""
    assert "does not get annotations" in warnings("team")


def test_what_a_template_leaves_out_is_named(tmp_path):
    folder = kernelspec(tmp_path)
    container = "{name: kernel, image: '{{ kernel_image }}', securityContext: {runAsNonRoot: true}}"
    (folder / "kernel-pod.yaml.j2").write_text(
        f"kind: Pod\nspec: {{enableServiceLinks: false, containers: [{container}]}}"
    )
    [warning] = verdict(folder)["warnings"]
    assert all(field in warning for field in ("seccompProfile", "allowPrivilegeEscalation", "capabilities", "fsGroup"))
    assert not any(field in warning for field in ("runAsNonRoot", "enableServiceLinks"))
    (folder / "kernel-pod.yaml.j2").write_text("kind: Pod\nspec: {containers: [{name: kernel, image: a}]}")
    assert "runAsNonRoot" in verdict(folder)["warnings"][0]


def test_what_a_scripts_pod_does_not_get_is_named(tmp_path):
    config = {"env_from": [{"secretRef": {"name": "db"}}], "shm_size": "1Gi", "home_size": "1Gi"}
    folder = kernelspec(tmp_path, config=config, argv=["launch"])
    assert "finds things by KERNEL_USERNAME, in home_size" in verdict(folder)["error"]
    not_applied, home = verdict(folder, EG_PROXIES_TRUST_CLIENTS="true")["warnings"]
    assert "does not get env_from." in not_applied
    assert "ReadWriteMany" in home


@pytest.mark.parametrize("key", ["a-long-secret-key", 1234567890123456])
def test_the_signing_key_is_never_shown(tmp_path, key):
    config = {"ManagedKubernetesProcessProxy": {"user_signing_key": key}}
    (tmp_path / "jupyter_enterprise_gateway_config.json").write_text(json.dumps(config))
    for options in ([], ["--json"]):
        output = cli("check", *options, PACKAGED / "r_managed", JUPYTER_CONFIG_DIR=tmp_path).output
        assert ("user_signing_key" in output, str(key) in output) == (True, False)


def test_a_pool_is_shown_with_what_it_reserves_or_with_what_it_lacks(tmp_path):
    folder = kernelspec(tmp_path / "spec", config={"warm_pool": 3, "cpu_request": "500m"})
    found = verdict(folder)
    assert (found["warm_pool"], found["error"]) == (None, None)
    assert [each for each in found["warnings"] if "every start will be cold. It needs a fixed namespace" in each]
    reserves = "keeps 3 pods waiting in namespace kernels. That reserves 768Mi of memory and 1500m CPU, with memory"
    assert reserves in cli("check", folder, EG_PROXIES_NAMESPACE="kernels").stdout
    assert reserves in verdict(folder, EG_SHARED_NAMESPACE="true", EG_NAMESPACE="kernels")["warm_pool"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"warm_pool": 1001}, "is above the largest pool, 1000"),
        ({"warm_pool": True}, "is not a whole number"),
        ({"warm_imports": "import numpy as np"}, "has 'import', which is not a module's name"),
        ({"warm_imports": ["scikit-learn"]}, "has 'scikit-learn', which is not a module's name"),
        ({"warm_imports": ["os;print(1)"]}, "which is not a module's name"),
        ({"warm_imports": [f"m{number}" for number in range(101)]}, "has 101 modules, and the most is 100"),
    ],
)
def test_a_bad_pool_setting_is_refused_with_its_cause(tmp_path, config, words):
    assert words in verdict(kernelspec(tmp_path / "spec", config=config))["error"]


def test_a_pool_with_a_priority_class_is_warned_of(tmp_path):
    folder = kernelspec(tmp_path / "spec", config={"warm_pool": 1, "namespace": "kernels", "priority_class": "high"})
    assert "priority class high too, so a refill may preempt" in verdict(folder)["warnings"][0]


@pytest.mark.parametrize(
    ("config", "env", "warns"),
    [
        ({}, {"KERNEL_GPUS": "1"}, True),
        ({"node_selector": {"pool": "large"}}, {}, True),
        ({"tolerations": [{"key": "spot", "operator": "Exists"}]}, {}, True),
        ({"cpu_limit": 2}, {}, False),
        ({"home_access_mode": "ReadWriteMany"}, {"KERNEL_GPUS": "1"}, False),
        ({"namespace": "gpu-{user}"}, {"KERNEL_GPUS": "1"}, False),
        ({"home_size": "off"}, {"KERNEL_GPUS": "1"}, False),
    ],
)
def test_kernelspecs_that_share_a_home_on_one_node_and_ask_for_different_nodes(tmp_path, config, env, warns):
    installed, site = tmp_path / "kernels", {"EG_PROXIES_HOME_SIZE": "1Gi", "EG_PROXIES_TRUST_CLIENTS": "true"}
    folders = kernelspec(installed / "plain"), kernelspec(tmp_path / "other", config=config, env=env)
    together = [" ".join(each["warnings"]) for each in json.loads(cli("check", "--json", *folders, **site).stdout)]
    assert ("home with other" in together[0], "home with plain" in together[1]) == (warns, warns)
    alone = verdict(folders[1], JUPYTER_PATH=tmp_path, **site)
    assert ("home with plain" in " ".join(alone["warnings"])) is warns
