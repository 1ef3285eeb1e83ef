import pytest

from eg_proxies.config.precedence import GATEWAY_KEYS, Origin, resolve, unknown_variables, variable
from eg_proxies.config.settings import Settings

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
}
TRAITS = Settings.class_traits(config=True)


def resolved(name, kernelspec=None, config=None, environ=None):
    settings = Settings()
    resolution = resolve(settings, {name: kernelspec}, {name: config}, {variable(name): environ} if environ else {})
    return getattr(settings, name), resolution.origin(name), resolution.shadowed


@pytest.mark.parametrize("name", TRAITS)
def test_every_setting_can_come_from_every_source_and_be_written_back(name):
    typed, value = EXAMPLES[TRAITS[name].kind]
    assert resolved(name, kernelspec=typed) == (value, Origin.KERNELSPEC, [])
    assert resolved(name, config=typed) == (value, Origin.CONFIG, [])
    assert resolved(name, environ=typed) == (value, Origin.ENVIRONMENT, [])
    assert resolved(name, kernelspec=TRAITS[name].describe(value))[0] == value
    assert resolved(name, "", " ", "\n") == (TRAITS[name].default_value, Origin.DEFAULT, [])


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
    message = str(refusal(resolve, Settings(), {typo: "1"}, {}, {}))
    assert message.startswith(f"Unknown setting {typo!r}. Did you mean {meant}?")


def test_a_key_like_no_other_gets_no_suggestion():
    assert "Did you mean" not in str(refusal(resolve, Settings(), {}, {"zzz": 1}, {}))


def test_the_gateways_own_keys_are_known():
    keys = ("image_name", "executor_image_name", "authorized_users", "unauthorized_users", "port_range")
    assert resolve(Settings(), dict.fromkeys(keys, "text"), {}, {}).origins == {}


@pytest.mark.parametrize("key", GATEWAY_KEYS)
def test_the_gateways_own_keys_must_be_strings(key):
    assert str(refusal(resolve, Settings(), {key: ["jo"]}, {}, {})).startswith(f"{key}=['jo']")


def test_a_stray_variable_only_warns():
    environ = {"EG_PROXIES_MEMORY_LIMT": "1Gi", "EG_PROXIES_CPU_LIMIT": "1", "EG_PORT": "8888"}
    assert list(resolve(Settings(), {}, {}, environ).origins) == ["cpu_limit"]
    assert unknown_variables(environ) == [
        "EG_PROXIES_MEMORY_LIMT is not a setting. Did you mean EG_PROXIES_MEMORY_LIMIT?"
    ]
