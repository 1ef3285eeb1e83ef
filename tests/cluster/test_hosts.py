"""Programs other than the usual gateway that load our classes: a library's user, and a gateway that is too old."""

import json
import sys
from pathlib import Path

from eglab import kube
from eglab.gateway import MANAGER
from eglab.ledger import Ledger
from eglab.paths import OLDER_GATEWAY
from eglab.scenes import await_nothing_left


def run_program(make_gateway, name):
    """With a gateway's account, variables and kernelspecs. Returns each line that it printed."""
    done = make_gateway(start=False).run_beside(sys.executable, Path(__file__).with_name("library_user.py"), name)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


def test_nbclient_runs_a_notebook_with_no_gateway_and_leaves_nothing_even_if_its_kernel_dies(make_gateway):
    dead, runs = run_program(make_gateway, "notebooks")
    assert (dead, len(runs)) == ("dead", 2)
    for kernel, pod, limit in (outputs[0].split() for outputs in runs):
        assert (pod[:4], int(limit), kube.pods(kernel)) == ("ada-", 300 * 2**20, [])
        await_nothing_left(kernel)


def test_a_program_may_use_a_new_event_loop_for_each_call(make_gateway):
    with Ledger() as ledger:
        [[kernel, first, second]] = run_program(make_gateway, "a_loop_for_each_call")
        assert (first != second, kube.pods(kernel), ledger.overlaps(kernel)) == (True, [], [])
    await_nothing_left(kernel)


def test_a_gateway_that_is_too_old_starts_and_names_the_versions(make_gateway):
    gateway = make_gateway({"PYTHONPATH": str(OLDER_GATEWAY)}, [MANAGER])
    line = "cannot run on Enterprise Gateway 3.2.3 with jupyter_server"
    assert (gateway.log.count(line), "Traceback" in gateway.log) == (1, False)
    assert line in gateway.launch().json["message"]
    with_tokens = make_gateway({"PYTHONPATH": str(OLDER_GATEWAY), "EG_PROXIES_USER_SIGNING_KEY": "a key"}, [MANAGER])
    assert "cannot check users' tokens" in with_tokens.launch("stock_python").json["message"]
