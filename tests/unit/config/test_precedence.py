import pytest

from eg_proxies.config.precedence import (
    GATEWAY_KEYS,
    KUBERNETES,
    Origin,
    resolve,
    resolve_access,
    traitlets_values,
    unknown_variables,
    variable,
)
from eg_proxies.config.settings import KERNELSPEC_SETTINGS, SETTINGS, KernelSettings

from ..builders import GIB, refusal

EXAMPLES = {
    "memory": ("1.5 GiB", 3 * GIB // 2),
    "CPU": ("290m", 0.29),
    "duration": ("1m30s", 90),
    "switch": ("Yes", True),
    "count": ("1.2e+06", 1_200_000),
    "share": ("75%", 0.75),
    "text": (" batch ", "batch"),
    "mapping": ("{pool: spot}", {"pool": "spot"}),
    "list": ('[{"operator": "Exists"}]', [{"operator": "Exists"}]),
    "fail or force": ("Force", "force"),
    "shutdown or suspend": ("Suspend", "suspend"),
    "continue or fail": ("Fail", "fail"),
    "save_location": (" S3://bucket/saves/ ", "s3://bucket/saves"),
    "size": ("1.5 GiB", 3 * GIB // 2),
    "words": ("cpu  gpu", ["cpu", "gpu"]),
    # Settings that take less than their kind does
    "home_access_mode": ("rwx", "ReadWriteMany"),
    "warm_pool": (" 30 ", 30),
    "warm_imports": ("numpy,  sklearn.tree \uff4eumpy", ["numpy", "sklearn.tree"]),
    "home_path": ("/home/work/", "/home/work"),
    "volumes": ("[{name: v-{user}}]", [{"name": "v-{user}"}]),
    "volume_mounts": ("- mountPath: /v\n  subPath: {user}", [{"mountPath": "/v", "subPath": "{user}"}]),
    "env_from": ("[{secretRef: {name: db}}]", [{"secretRef": {"name": "db"}}]),
    "pod_overrides": ("spec: {priority: 3}", {"spec": {"priority": 3}}),
}


def resolved(name, kernelspec=None, config=None, environ=None):
    settings = checked({name: kernelspec}, {name: config}, {variable(name): environ} if environ else {})
    return settings.value(name), settings.origin(name), list(settings.shadowed)


def checked(*sources):
    return resolve(*sources).checked()


@pytest.mark.parametrize("name", KERNELSPEC_SETTINGS)
def test_every_setting_can_come_from_every_source_and_be_written_back(name):
    typed, value = EXAMPLES.get(name) or EXAMPLES[SETTINGS[name].kind.name]
    assert resolved(name, kernelspec=typed) == (value, Origin.KERNELSPEC, [])
    assert resolved(name, config=typed) == (value, Origin.CONFIG, [])
    assert resolved(name, environ=typed) == (value, Origin.ENVIRONMENT, [])
    assert resolved(name, kernelspec=SETTINGS[name].describe(value))[0] == value
    assert resolved(name, "", " ", "\n") == (SETTINGS[name].default, Origin.DEFAULT, [])


@pytest.mark.parametrize(
    ("name", "sources", "expected"),
    [
        ("memory_limit", ("3Gi", "2Gi", "1Gi"), (3 * GIB, Origin.KERNELSPEC, ["memory_limit"])),
        ("memory_limit", (None, "2Gi", "1Gi"), (2 * GIB, Origin.CONFIG, [])),
        ("memory_limit", ("", None, "1Gi"), (GIB, Origin.ENVIRONMENT, [])),
        ("memory_limit", ("1024Mi", None, "1Gi"), (GIB, Origin.KERNELSPEC, [])),
        ("memory_limit", (4000000000,), (4 * 10**9, Origin.KERNELSPEC, [])),
        ("cull_connected", (False, True), (False, Origin.KERNELSPEC, ["cull_connected"])),
        ("cull_idle_timeout", (0, None, "1h"), (0, Origin.KERNELSPEC, ["cull_idle_timeout"])),
        ("max_memory_limit", ("3Gi", "2Gi", "1Gi"), (GIB, Origin.ENVIRONMENT, [])),
        ("max_memory_limit", ("1Gi", "2Gi"), (GIB, Origin.KERNELSPEC, ["max_memory_limit"])),
        ("max_age", ("never", "1h"), (3600, Origin.CONFIG, [])),
        ("max_cull_idle_timeout", ("off", "never"), (0, Origin.KERNELSPEC, [])),
    ],
)
def test_the_strongest_source_wins_but_for_a_ceiling_the_lowest(name, sources, expected):
    assert resolved(name, *sources) == expected


@pytest.mark.parametrize(
    ("sources", "where"),
    [
        (("lots",), "the kernelspec"),
        (("1Gi", "lots"), "traitlets config"),
        (("1Gi", None, "lots"), "EG_PROXIES_MEMORY"),
    ],
)
def test_a_bad_value_is_refused_with_its_source_even_if_it_loses(sources, where):
    message = str(refusal(resolved, "memory_limit", *sources))
    assert message.startswith("memory_limit='lots' is not an amount of memory")
    assert where in message


@pytest.mark.parametrize(
    ("name", "value", "hint"),
    [("idle_action", "sleep", "shutdown, suspend"), ("priority_class", ["a"], "not text"), ("labels", [], "mapping")],
)
def test_a_value_of_the_wrong_kind(name, value, hint):
    assert hint in str(refusal(resolved, name, value))


@pytest.mark.parametrize(
    ("typo", "meant"),
    [
        ("memory_limt", "memory_limit"),
        ("memoryLimit", "memory_limit"),
        ("MEMORY_LIMIT", "memory_limit"),
        ("memory-limit", "memory_limit"),
        ("cull_idle_timout", "cull_idle_timeout"),
        ("imagename", "image_name"),
    ],
)
def test_an_unknown_key_gets_a_suggestion(typo, meant):
    message = str(refusal(checked, {typo: "1"}, {}, {}))
    assert message.startswith(f"Unknown setting {typo!r}. Did you mean {meant}?")


def test_a_key_like_no_other_gets_no_suggestion():
    assert "Did you mean" not in str(refusal(checked, {}, {"zzz": 1}, {}))


def test_the_gateways_own_keys_are_known():
    keys = ("image_name", "executor_image_name", "authorized_users", "unauthorized_users", "port_range")
    assert checked(dict.fromkeys(keys, "text"), {}, {}).origins == {}


@pytest.mark.parametrize("key", GATEWAY_KEYS)
def test_the_gateways_own_keys_must_be_strings(key):
    assert str(refusal(checked, {key: ["jo"]}, {}, {})).startswith(f"{key}=['jo']")


def test_a_stray_variable_only_warns():
    environ = {"EG_PROXIES_MEMORY_LIMT": "1Gi", "EG_PROXIES_CPU_LIMIT": "1", "EG_PORT": "8888"}
    assert list(checked({}, {}, environ).origins) == ["cpu_limit"]
    assert unknown_variables(environ) == [
        "EG_PROXIES_MEMORY_LIMT is not a setting. Did you mean EG_PROXIES_MEMORY_LIMIT?"
    ]


def test_one_bad_key_costs_none_of_the_other_settings():
    environ = {"EG_PROXIES_ORPHAN_GRACE": "never", "EG_PROXIES_HISTORY_PATH": "/kept", "EG_PROXIES_MEMORY_LIMIT": "1Gi"}
    settings = resolve({"memroy_limit": "2Gi", "memory_limit": "lots", "max_age": "1h"}, {}, environ)
    assert settings.problem.startswith("Unknown setting 'memroy_limit'")
    assert (settings.gateway.orphan_grace, settings.gateway.history_path) == (0, "/kept")
    assert (settings.kernel.memory_limit, settings.kernel.max_age) == (GIB, 3600)


def test_after_a_bad_key_kernels_outlive_the_gateway_and_sleep_unless_told_otherwise():
    assert resolve({"keep_kernels_on_exit": True}, {"keep_kernels_on_exit": False}, {}).gateway.keep_kernels_on_exit
    settings = resolve({"idle_acton": "suspend"}, {}, {})
    assert (settings.kernel.idle_action, settings.gateway.keep_kernels_on_exit) == ("suspend", True)
    assert resolve({"typo": 1}, {"idle_action": "shutdown"}, {}).kernel.idle_action == "shutdown"


def test_a_kernel_that_a_mistake_keeps_from_waking_is_not_forgotten():
    assert resolve({"suspend_timeout": "1d", "installation": "own"}, {}, {}).kernel.suspend_timeout == 0


def test_only_the_operator_sets_the_limits_on_messages():
    assert checked({}, {}, {"EG_PROXIES_MAX_OUTPUT_SIZE": "1 MiB"}).limits.max_output_size == 2**20
    assert checked({}, {"max_offline_output": "off"}, {}).limits.max_offline_output == 0
    assert "Set EG_PROXIES_MAX_OUTPUT_SIZE there" in str(refusal(checked, {"max_output_size": "1Gi"}, {}, {}))
    assert "64Ki or more" in str(refusal(checked, {}, {"max_output_size": "64"}, {}))


@pytest.mark.parametrize("name", sorted(SETTINGS.keys() - KERNELSPEC_SETTINGS))
def test_only_the_operator_sets_what_holds_for_the_whole_gateway(name):
    unset, section = resolve({}, {}, {}), traitlets_values({"SiteProxy": {name: "1"}}, ["SiteProxy"])
    for settings, remedy in (resolve({name: "1"}, {}, {}), variable(name)), (resolve({}, section, {}), KUBERNETES):
        assert remedy in settings.problem
        assert settings.value(name) == unset.cautious().value(name)
    assert variable(name) in str(refusal(unset.overridden, {name: "1"}, "code"))


def test_a_setting_in_the_section_named_settings_is_refused_and_another_librarys_key_is_not():
    assert checked({}, traitlets_values({"Settings": {"colour": "red"}}), {}).origins == {}
    config = traitlets_values({"Settings": {"memory_limit": "1Gi"}})
    assert f"c.{KUBERNETES}.memory_limit" in resolve({}, config, {}).problem
    assert not resolve_access(config, {}).problem
    assert resolve_access(traitlets_values({"Settings": {"user_signing_key": "key"}}), {}).problem


def test_an_override_reads_what_was_typed_and_beats_every_source():
    settings = checked({"memory_limit": "4Gi", "max_age": "1h", "deletion_timeout": 5}, {}, {})
    changed = settings.overridden({"memory_limit": "1Gi", "max_age": "2h", "deletion_timeout": None}, "code")
    assert changed.kernel == KernelSettings(memory_limit=GIB, max_age=7200)
    assert (changed.origin("memory_limit"), settings.kernel.memory_limit) == (Origin.SUBCLASS, 4 * GIB)


@pytest.mark.parametrize("overrides", [{"memory_limit": "lots"}, {"memory_limt": "1Gi"}, {1: 2}])
def test_a_bad_override_is_refused_with_its_source(overrides):
    assert "Site.override_settings" in str(refusal(checked({}, {}, {}).overridden, overrides, "Site.override_settings"))
