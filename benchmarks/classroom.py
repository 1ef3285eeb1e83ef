"""A class arrives at once, sits idle, and is there when the gateway stops."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from statistics import median

from eglab.waiting import until

from .meters import cpu_seconds, idle_cost, seconds, trivial_waits
from .sites import OURS, Site, in_turns, site
from .tables import Figures, Table, at_most, exactly, share_of_stock

SERVED = "Users who got a result"
LAST = "Last user's first result (s)"
WAIT = "Longest trivial request (s)"
FIRST = "Longest trivial request in the first launch ever, with `class_name` alone (s)"
FIRST_MANAGED = "Longest trivial request in the first launch ever, with our kernel manager (s)"
CALLS = "Idle: API calls a minute"
CPU = "Idle: gateway CPU (% of a core)"
EXIT = "SIGTERM to exit (s)"
LEFT = "Pods left after exit"

IN_FLIGHT = 3
GRACE = 30  # seconds, after which Kubernetes kills the stock chart's gateway


def run(rounds: int = 3, users: int = 30, idle: float = 30) -> Table:
    targets = {
        FIRST_MANAGED: at_most(0.25),
        SERVED: exactly(users),
        LAST: share_of_stock(1),
        WAIT: at_most(0.5),
        CALLS: at_most(10),
        CPU: share_of_stock(1 / 3),
        EXIT: at_most(25),
        LEFT: exactly(0),
    }
    table = Table(f"{users} users at once (rounds: {rounds})")
    table.add_rounds(in_turns(rounds, lambda side: _round(side, users, idle)), targets)
    return table


def _round(side: str, users: int, idle: float) -> Figures:
    figures = {}
    if side == OURS:
        with site(side, manager=True) as where:
            figures[FIRST_MANAGED] = _first_launch(where, where.spec())
    with site(side) as where:
        spec = where.spec()
        figures = {FIRST: _first_launch(where, spec)} | figures | _arrive(where, spec, users)
        time.sleep(2)
        cost = idle_cost(where.gateway, idle)
        return figures | {CALLS: cost.calls_a_minute, CPU: cost.cores * 100} | _stop(where, spec, users)


def _first_launch(where: Site, spec: str) -> float:
    """The gateway imports a proxy at its first launch, on the event loop, unless a kernel manager has done so."""
    with trivial_waits(where.gateway) as waits:
        where.first_result(spec)
    where.clear()
    return max(waits)


def first_results(where: Site, spec: str, users: int, **env: str) -> Figures:
    """All start a kernel at once, connect and run a cell."""
    began = time.monotonic()

    def attend(user: int) -> float | None:
        reply = where.launch(spec, user, KERNEL_LAUNCH_TIMEOUT="180", **env)
        if reply.status != 201:
            return None
        where.connect(reply.json["id"])
        return time.monotonic() - began

    with ThreadPoolExecutor(users) as pool:
        served = list(filter(None, pool.map(attend, range(users))))
    return {SERVED: len(served), "Median user's first result (s)": median(served), LAST: max(served)}


def _arrive(where: Site, spec: str, users: int) -> Figures:
    cpu = cpu_seconds(where.gateway.pid)
    with trivial_waits(where.gateway) as waits:
        figures = first_results(where, spec, users)
    return figures | {
        WAIT: max(waits),
        "Gateway CPU for all the starts (s)": cpu_seconds(where.gateway.pid) - cpu,
    }


def _stop(where: Site, spec: str, users: int) -> Figures:
    def stop() -> None:
        with suppress(subprocess.TimeoutExpired):
            where.gateway.stop(GRACE)
        where.gateway.kill()

    before = len(where.pods())
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        for late in range(users, users + IN_FLIGHT):
            pool.submit(where.launch, spec, late)  # these end in an error, or with no reply
        until(lambda: len(where.pods()) > before, what="a launch to be in flight")
        took = seconds(stop)
    return {EXIT: took, LEFT: len(where.pods())}
