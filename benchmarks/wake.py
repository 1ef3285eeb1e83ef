"""A wake beside a start. Both launch one pod, so it takes many pairs to tell them apart."""

import time
from statistics import median

from eglab import kube
from eglab.scenes import sleep
from eglab.waiting import until

from .meters import rest, seconds
from .sites import OURS, Site, compute, in_turns, site
from .tables import Figures, Table, Target

START = "Start to first result (s)"
WAKE = "Wake to first result (s)"


def run(rounds: int = 41) -> Table:
    with site(OURS) as where:
        where.warm_up()
        measured = in_turns(rounds, lambda _: _round(where), [OURS])
    start = median(figures[START] for figures in measured[OURS])
    table = Table(f"A start, then a wake of the same kernel (rounds: {rounds})", [OURS])
    table.add_rounds(measured, {WAKE: Target("≤ the start", lambda samples: median(samples[OURS]) <= start)})
    return table


def _round(where: Site) -> Figures:
    spec = where.spec(save_variables=False)
    rest()
    began = time.monotonic()
    kernel, notebook = where.first_result(spec)
    figures = {START: time.monotonic() - began}
    sleep(where.gateway, kernel, notebook, force=True)  # after a loss at an idle sleep, the next cell would not run
    until(lambda: not kube.pods(kernel), what="the pod to go", every=0.2)
    rest()
    figures[WAKE] = seconds(lambda: compute(notebook))
    where.clear()
    return figures
