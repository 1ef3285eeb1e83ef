"""Saving and restoring one large array, beside a plain copy of it from the pod into the store's folder."""

import shutil
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from eglab import node
from eglab.kernelspecs import SCIENCE_IMAGE
from eglab.notebook import Notebook
from eglab.paths import STATE
from eglab.scenes import await_state, history

from .clients import OtherUser, other_user, start
from .meters import peak_bytes, reset_peak, resident_bytes, rest, seconds
from .sites import OURS, Site, compute, in_turns, site
from .tables import Figures, Table, at_most, exactly, median_at_most

COPY, SAVE, RESTORE = "Plain copy (s)", "Save (s)", "Restore (s)"
WAKE = "The whole wake, to first result (s)"
WAIT = "Another user's longest trivial cell (s)"
MEMORY = "The gateway's peak growth (MB)"
DEATHS = "Deaths, with the array at 80% of the limit"
AGAINST_COPY, AGAINST_TENTH = "{} ÷ plain copy", "{} ÷ that of a tenth"

LEAST_SPARE = 200 * 10**6  # for Python itself, which matters only in a trial
SEND = "import socket\nwith socket.create_connection({address}) as link: link.sendall(array)\ndel link"


def run(rounds: int = 5, megabytes: int = 1000) -> Table:
    targets = {WAIT: at_most(0.1), MEMORY: at_most(100), DEATHS: exactly(0)}
    for step in ("Save", "Restore"):
        targets |= {AGAINST_COPY.format(step): median_at_most(3), AGAINST_TENTH.format(step): median_at_most(10)}
    table = Table(f"An array of {megabytes:,} MB, saved in a folder (rounds: {rounds})", [OURS])
    table.add_rounds(in_turns(rounds, lambda _: _round(megabytes * 10**6), [OURS]), targets)
    return table


def _round(size: int) -> Figures:
    """Each round has a new gateway, since memory that an earlier round left it would hide its growth."""
    with (
        tempfile.TemporaryDirectory(dir=STATE) as store,
        site(OURS, {"EG_PROXIES_SAVE_LOCATION": store}, manager=True) as where,
    ):
        spec = where.spec(SCIENCE_IMAGE, memory_limit=max(size * 5 // 4, size + LEAST_SPARE))
        with other_user(start(where, where.spec(), 1)) as other:
            before = resident_bytes(where.gateway.pid)
            reset_peak(where.gateway.pid)
            tenth, full = (_measure(where, spec, each, Path(store), other) for each in (size // 10, size))
            growth = peak_bytes(where.gateway.pid) - before
        where.clear()
    figures = full | {WAIT: max(tenth[WAIT], full[WAIT]), MEMORY: growth / 1e6}
    for step, row in (("Save", SAVE), ("Restore", RESTORE)):
        figures[f"{step}, a tenth of the size (s)"] = tenth[row]
        figures[AGAINST_COPY.format(step)] = full[row] / full[COPY]
        figures[AGAINST_TENTH.format(step)] = full[row] / tenth[row]
    return figures


def _measure(where: Site, spec: str, size: int, store: Path, other: OtherUser) -> Figures:
    gateway = where.gateway
    kernel, notebook = where.first_result(spec)
    compute(notebook, f"import numpy; array = numpy.arange({size // 8})")
    rest()
    copy = _plain_copy(notebook, store, size)
    rest()
    save, while_saving = other.during(lambda: seconds(lambda: notebook.run("%kernel sleep", 180)))
    await_state(gateway, kernel, "suspended")
    rest()
    earlier = gateway.metrics()["eg_proxies_restore_seconds_sum"]
    wake, while_restoring = other.during(lambda: seconds(lambda: compute(notebook)))
    restore = gateway.metrics()["eg_proxies_restore_seconds_sum"] - earlier
    compute(notebook, f"assert array.sum() == {size // 8 * (size // 8 - 1) // 2}")
    deaths = sum(event == "end" for event, _ in history(gateway, kernel))
    gateway.delete(kernel)
    waited = max(while_saving, while_restoring)
    return {COPY: copy, SAVE: save, RESTORE: restore, WAKE: wake, WAIT: waited, DEATHS: deaths}


def _plain_copy(notebook: Notebook, store: Path, size: int) -> float:
    """One TCP connection into one file, with no framing and no checksum."""
    with socket.create_server((node.IP, 0)) as server, ThreadPoolExecutor(1) as pool:
        server.settimeout(60)

        def receive() -> None:
            with server.accept()[0] as link, link.makefile("rb") as source, (store / "copy").open("wb") as file:
                shutil.copyfileobj(source, file, 2**20)

        def copy() -> None:
            receiving = pool.submit(receive)
            compute(notebook, SEND.format(address=server.getsockname()))
            receiving.result()

        took = seconds(copy)
    assert (store / "copy").stat().st_size == size
    (store / "copy").unlink()
    return took
