"""`make demo` and `make lab`, run as a newcomer runs them, on the cluster that is up."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from eglab import kube, node
from eglab.jupyterlab import chromium, open_link
from eglab.paths import REPO, STATE
from eglab.ports import free_port, listening
from eglab.waiting import until

TOUR = "jupyterlab-*/notebooks/tour.ipynb"


class Make:
    """A `make` in a process group of its own, as a terminal's shell would start it."""

    def __init__(self, log, *arguments):
        self._log = log
        # An outer `make test` would pass its own options down, and a background job ignores SIGINT.
        env = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
        command = ["env", "--default-signal=INT", "make", *arguments]
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command,
                cwd=REPO,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def press_ctrl_c(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGINT)
        self.process.wait(60)


@pytest.fixture
def make(tmp_path, request):
    def start(*arguments):
        started = Make(tmp_path / "output", *arguments)
        request.addfinalizer(lambda: print(started.output))
        request.addfinalizer(started.press_ctrl_c)
        return started

    return start


def columns(table):
    """A Markdown table's cells, by column and then by row."""
    head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return {name: {row[0]: row[number] for row in rows} for number, name in enumerate(head) if name}


def numbers(cell):
    return [float(number) for number in re.findall(r"-?[\d.]+", cell)]


def descendants(pid):
    children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout.split()
    return [each for child in children for each in (child, *descendants(child))]


def test_make_demo_shows_a_restart_on_both_proxies_and_then_a_sleep(make):
    demo = make("demo")
    assert demo.process.wait() == 0
    tables = dict(re.findall(r"holds 1 GB, in an image (.+)\n\n((?:\|.*\n)+)", demo.output))
    assert list(tables) == ["with an init", "with no init"]
    for sides in map(columns, tables.values()):
        assert list(sides) == ["stock", "ours"]
        for side in sides.values():
            before, after = numbers(side["Memory before and after"])
            assert 0 < after < before - 900
            assert 0 < numbers(side["New pod on the node after"])[0] < numbers(side["Restart to first result"])[0]
        stock, ours = sides.values()
        assert stock["New pod"] == stock["Old pod"]
        assert ours["New pod"] != ours["Old pod"]
        assert ours["Overlap"] == "none"
        left = {pod["metadata"]["name"] for pod in kube.items("pods")}
        assert not left & {stock["New pod"], ours["New pod"]}
    before, asleep, after = re.findall(r"^Its pods: (\S+)", demo.output, re.MULTILINE)
    assert asleep == "none" and len({before, asleep, after}) == 3
    assert "Restored 2 variables (1 GB)" in demo.output
    assert "\n(1000000000, ['written before the sleep'])" in demo.output


def test_make_lab_prints_a_link_to_the_tour_and_ctrl_c_leaves_nothing(make):
    port = free_port()
    others = set(STATE.glob(TOUR))
    lab = make("lab", f"PORT={port}")
    until(lambda: "Ctrl-C" in lab.output or lab.process.poll() is not None, 120, "the link")
    [link] = re.findall(rf"^Open (http://127\.0\.0\.1:{port}/\S+)$", lab.output, re.MULTILINE)
    [gateway_log] = re.findall(r"logs to (\S+)", lab.output)
    [tour] = set(STATE.glob(TOUR)) - others
    files = [Path(gateway_log), tour]

    with chromium() as browser:
        tab = open_link(browser, link)
        tab.wait_for_status("Idle")
        tab.press(0, "Shift+Enter")
        pod = kube.pod(tab.kernel_id)
        assert tab.result(0) == repr(pod["metadata"]["name"])

        processes = [Path("/proc", pid) for pid in descendants(lab.process.pid)]
        assert len(processes) >= 3  # the playground, the gateway and JupyterLab
        assert all(path.exists() for path in files) and node.live_pids(pod)
        lab.press_ctrl_c()

    assert "Traceback" not in lab.output
    assert not [path for path in files + processes if path.exists()]
    assert not listening(port)
    until(lambda: not kube.get("namespaces", pod["metadata"]["namespace"]), what="the kernel's namespace to go")
    assert not node.live_pids(pod)
