import pytest

from eg_proxies.kube.pod import read_pod

from ..builders import MIB, RUNNING, pod, raw_pod, terminated, waiting


def test_the_kernels_container_is_found_behind_a_sidecar():
    found = pod(sidecar=RUNNING, limits={"memory": "300Mi", "cpu": "1500m"})
    assert (found.main.name, found.memory_limit, found.cpu_limit) == ("kernel", 300 * MIB, 1500)
    assert found.created == 1735787045


@pytest.mark.parametrize(
    ("written", "thousandths"),
    [
        *((f"3{suffix}i", 3000 * 1024**power) for power, suffix in enumerate("KMGTPE", 1)),
        *((f"3{suffix}", 3000 * 1000**power) for power, suffix in enumerate("kMGTPE", 1)),
        ("1288490188800m", 1288490188800),  # This is how the API server writes 1.2Gi.
        ("2000000u", 2000),
        ("2000000000n", 2000),
        ("12e6", 12 * 10**9),
        ("12E6", 12 * 10**9),
        ("1500e-3", 1500),
        ("9223372036854775807", 9223372036854775807000),
    ],
)
def test_every_spelling_of_the_api_servers_quantities_is_read(written, thousandths):
    found = pod(limits={"memory": written, "cpu": written})
    assert (found.memory_limit, found.cpu_limit) == (thousandths // 1000, thousandths)


def test_neither_the_environment_nor_the_log_is_kept():
    raw = raw_pod(terminated(1, message="TOKEN=hunter2\r\nthe last line\n\n"))
    raw["spec"]["containers"][0]["env"].append({"name": "TOKEN", "value": "hunter2"})
    assert read_pod(raw).main.last_line == "the last line"
    assert "hunter2" not in repr(read_pod(raw))


def test_the_deadline_is_the_end_of_the_grace_period():
    raw = raw_pod()
    assert read_pod(raw).deadline == 0
    raw["metadata"] |= {"deletionTimestamp": "2025-01-02T03:04:35Z", "deletionGracePeriodSeconds": 30}
    assert read_pod(raw).deadline == 1735787075


def test_only_required_volume_sources_are_needs():
    raw = raw_pod()
    raw["spec"]["volumes"] = [
        {"secret": {"secretName": "s"}},
        {"secret": {"secretName": "maybe", "optional": True}},
        {"configMap": {"name": "c"}},
        {"persistentVolumeClaim": {"claimName": "p"}},
        {"emptyDir": {}},
    ]
    assert read_pod(raw).needs == (("secrets", "s"), ("configmaps", "c"), ("persistentvolumeclaims", "p"))


@pytest.mark.parametrize(
    ("seen", "stopped"),
    [
        (pod(terminated(0), phase="Succeeded"), True),
        (pod(terminated(0), deleting=True), True),
        (pod(None, node="", phase="Pending", deleting=True), True),
        (pod(deleting=True), False),
        (pod(phase="Failed"), False),
        (pod(terminated(0), sidecar=RUNNING, deleting=True), False),
        (pod(terminated(0), native_sidecar=RUNNING, deleting=True), False),
        (pod(waiting("ContainerCreating"), phase="Pending", deleting=True), False),
        (pod(None, node="", phase="Pending"), False),
    ],
)
def test_stopped_means_that_no_process_runs_or_will(seen, stopped):
    assert seen.stopped is stopped


@pytest.mark.parametrize(
    ("addresses", "ip"), [(["2001:db8::7", "192.0.2.7"], "192.0.2.7"), (["2001:db8::7"], "2001:db8::7")]
)
def test_the_ipv4_address_is_preferred(addresses, ip):
    assert pod(podIP=addresses[0], podIPs=[{"ip": address} for address in addresses]).ip == ip
