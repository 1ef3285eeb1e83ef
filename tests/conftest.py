"""Shares the tests out among workers, and skips those that need the lab when it is absent.

`make test` has two rounds. The first runs the tests that can share the cluster. The second runs those marked `alone`,
which mostly wait, beside those marked `off_cluster`, which mostly compute. A skip is reported loudly, and in CI it is a
failure.
"""

import os
from pathlib import Path

import pytest
from eglab.paths import INSIDE

pytest_plugins = ["eglab.fixtures"]
collect_ignore = ["cgroup2"]  # pytest still collects it when it is named, as by `make test-cgroup2`

NEED_NO_LAB = {Path(__file__).parent / name for name in ("unit", "simulation")}
# The lab has only one of each, so the tests that ask for the same fixture share a worker and never wait for it.
ONE_AT_A_TIME = ("site", "second_node")
# A long group that began late would end the round with the other workers idle. Other groups follow in the files' order.
LONGEST_FIRST = (
    "alone",
    "site",
    "second_node",
    "browser/test_sleep_and_exit",
    "cluster/test_saved_variables",
    "cluster/test_warm_pool",
    "cluster/test_rollout",
    "cluster/test_slow_api",
    "cluster/test_spark",
    "cluster/test_soak",
    "shipping/test_packaging",
    "cluster/test_replicas",
    "cluster/test_save_stores",
    "cluster/test_revival",
    "cluster/test_restart",
)


def group_of(item):
    """One worker runs a whole group, in order. Most groups are a file."""
    if item.get_closest_marker("alone"):
        return "alone"
    if item.path.parent.name == "simulation":
        return item.name
    file = f"{item.path.parent.name}/{item.path.stem}"
    return next((fixture for fixture in ONE_AT_A_TIME if fixture in item.fixturenames), file)


def turn_of(item):
    group = group_of(item)
    return LONGEST_FIRST.index(group) if group in LONGEST_FIRST else len(LONGEST_FIRST)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=turn_of)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
        if not NEED_NO_LAB.isdisjoint(item.path.parents):
            item.add_marker(pytest.mark.off_cluster)
        elif not INSIDE:
            item.add_marker(pytest.mark.skip(reason="needs the lab: run `make test` as root"))


def fail_skip_in_ci(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"A skip is a failure in CI. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_skip_in_ci((yield))


def pytest_terminal_summary(terminalreporter):
    if skipped := terminalreporter.stats.get("skipped"):
        terminalreporter.section(f"{len(skipped)} TESTS DID NOT RUN", sep="!", red=True, bold=True)
        for file, reason in sorted({(report.fspath, report.longrepr[2]) for report in skipped}):
            terminalreporter.line(f"{file}: {reason}", red=True)
