"""Saving and restoring files beside `tar` to the same store, and a restart with no file to save."""

import re
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from eglab import node
from eglab.layers import SITE_PACKAGES, add_layer, own_tag
from eglab.notebook import Notebook
from eglab.paths import STATE
from eglab.scenes import sleep

from .meters import rest, seconds
from .sites import OURS, Site, compute, in_turns, site
from .tables import Figures, Table, median_at_most

GNU_TAR = "LD_LIBRARY_PATH=/gnu /gnu/tar"
RATIO = "{} ÷ tar"
ON, OFF = "Restart to first result (s)", "The same with `save_files: false` (s)"
RESTARTS = "The fastest with files ÷ the fastest without"

MAKE = """import os
for number in range({count}):
    os.makedirs(folder := f'work/{{number // 100}}', exist_ok=True)
    with open(f'{{folder}}/{{number}}', 'wb') as file:
        for start in range(0, {size}, 2**20): file.write(os.urandom(min(2**20, {size} - start)))
del file, folder, number, start"""
CHECK = (
    "sizes = [os.path.getsize(f'{{folder}}/{{name}}') for folder, _, names in os.walk('work') for name in names]\n"
    "assert sizes == [{size}] * {count}"
)
TAR = """import socket, subprocess
with socket.create_connection({address}) as link: subprocess.run({command!r}, shell=True, check=True, {end}=link)
del link"""


def run(rounds: int = 5, small: int = 10_000, megabytes: int = 1000) -> Table:
    table = Table(f"Files, saved in a folder (rounds: {rounds})", [OURS])
    targets = {RATIO.format(step): median_at_most(2) for step in ("Save", "Restore")}
    with (
        tempfile.TemporaryDirectory(dir=STATE) as store,
        site(OURS, {"EG_PROXIES_SAVE_LOCATION": store}, manager=True) as where,
        own_tag() as tag,
    ):
        add_layer(tag, _gnu_tar())
        where.warm_up()
        for words, count, size in (
            (f"{small:,} of 4 kB", small, 4000),
            (f"One of {megabytes:,} MB", 1, megabytes * 10**6),
        ):
            measured = [_round(where, tag, Path(store), count, size) for _ in range(rounds)]
            table.add_rounds({OURS: measured}, targets, f"{words}: ")
    return table


def restarts(rounds: int = 9, files: int = 100_000) -> Table:
    table = Table(f"A restart with no file written, on an image with {files:,} more files (rounds: {rounds})", [OURS])
    with own_tag() as tag, site(OURS, manager=True) as where:
        add_layer(tag, {f"{SITE_PACKAGES}/bulk{number // 20}/{number}.txt": "" for number in range(files)})
        specs = {ON: where.spec(tag), OFF: where.spec(tag, save_files=False)}
        where.first_result(specs[ON])
        where.clear()
        took = in_turns(rounds, lambda row: _restart(where, specs[row]), [ON, OFF])
    for row, samples in took.items():
        table.add(row, {OURS: samples})
    # The kubelet's once-a-second report adds far more to a round than the look at the files does.
    table.add(RESTARTS, {OURS: [min(took[ON]) / min(took[OFF])]}, median_at_most(1.1))
    return table


def _gnu_tar() -> dict[str, bytes]:
    """The host's, since the lab's images have only BusyBox's, which is slower."""
    libraries = re.findall(r"=> (/\S+)", subprocess.check_output(["ldd", "/bin/tar"], text=True))
    return {f"gnu/{path.name}": path.read_bytes() for path in map(Path, ["/bin/tar", *libraries])}


def _restart(where: Site, spec: str) -> float:
    kernel, notebook = where.first_result(spec)
    rest()
    took = seconds(lambda: where.restart_to_result(kernel, notebook))
    where.clear()
    return took


def _round(where: Site, image: str, store: Path, count: int, size: int) -> Figures:
    """Each of ours is the gateway's own figure, which leaves out the start and the end of the pod."""
    gateway = where.gateway
    kernel, notebook = where.first_result(where.spec(image))
    compute(notebook, MAKE.format(count=count, size=size))
    figures = {"tar c (s)": _tar(notebook, f"{GNU_TAR} c work", "stdout", partial(_receive, store / "tar"))}
    figures["tar x (s)"] = _tar(notebook, f"{GNU_TAR} x -C /tmp", "stdin", partial(_send, store / "tar"))
    (store / "tar").unlink()
    compute(notebook, "__import__('shutil').rmtree('/tmp/work')")
    for step, action in (("Save", partial(sleep, gateway, kernel, notebook)), ("Restore", partial(compute, notebook))):
        rest()
        earlier = gateway.metrics().get(metric := f"eg_proxies_{step.lower()}_seconds_sum", 0)
        action()
        figures[f"{step} (s)"] = gateway.metrics()[metric] - earlier
        figures[RATIO.format(step)] = figures[f"{step} (s)"] / figures["tar c (s)" if step == "Save" else "tar x (s)"]
    compute(notebook, CHECK.format(count=count, size=size))
    where.clear()
    return figures


def _tar(notebook: Notebook, command: str, end: str, serve: Callable[[socket.socket], None]) -> float:
    """Run `tar` in the pod, over one TCP connection with no framing and no encryption."""
    rest()
    with socket.create_server((node.IP, 0)) as server, ThreadPoolExecutor(1) as pool:
        server.settimeout(60)

        def both_ends() -> None:
            serving = pool.submit(lambda: serve(server.accept()[0]))
            compute(notebook, TAR.format(address=server.getsockname(), command=command, end=end))
            serving.result()

        return seconds(both_ends)


def _receive(path: Path, link: socket.socket) -> None:
    with link, link.makefile("rb") as source, path.open("wb") as file:
        shutil.copyfileobj(source, file, 2**20)


def _send(path: Path, link: socket.socket) -> None:
    with link, path.open("rb") as file:
        link.sendfile(file)
