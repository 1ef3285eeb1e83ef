from eg_proxies.model.causes import Cause
from eg_proxies.telemetry.metrics import Metrics


def test_every_cause_is_counted_from_zero_so_that_increase_sees_the_first():
    registry = Metrics().registry
    counts = [registry.get_sample_value("eg_proxies_kernel_ends_total", {"cause": cause.value}) for cause in Cause]
    assert counts == [0] * len(Cause)


def test_every_name_has_our_prefix():
    assert {family.name.startswith("eg_proxies_") for family in Metrics().registry.collect()} == {True}


def test_a_wake_that_waits_long_for_a_node_is_not_counted_as_endless():
    metrics = Metrics()
    metrics.wake_seconds.observe(19 * 60)
    counts = [
        metrics.registry.get_sample_value("eg_proxies_wake_seconds_bucket", {"le": le}) for le in ("900.0", "1200.0")
    ]
    assert counts == [0, 1]
