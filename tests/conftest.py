"""Only the unit tests and the simulation need no lab. A skip is reported loudly, and in CI it is a failure."""

import os
from pathlib import Path

import pytest
from eglab.paths import INSIDE

pytest_plugins = ["eglab.fixtures"]
collect_ignore = ["cgroup2"]  # pytest still collects it when it is named, as by `make test-cgroup2`

NEED_NO_LAB = {Path(__file__).parent / name for name in ("unit", "simulation")}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # One worker takes a whole file. The shipping tests share the images that they build.
        groups = {"shipping": "shipping", "simulation": item.name}
        item.add_marker(pytest.mark.xdist_group(groups.get(item.path.parent.name, item.path.stem)))
        if not INSIDE and NEED_NO_LAB.isdisjoint(item.path.parents):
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
