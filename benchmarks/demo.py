"""`make demo`: fill a kernel with 1 GB and restart it, on stock and on ours, and then put one to sleep and wake it."""

import time
from contextlib import ExitStack

from eglab import kube, node
from eglab.kube import Json
from eglab.scenes import await_state
from eglab.waiting import until

from .meters import resident_bytes, sampling, seconds
from .sites import IMAGES, OURS, SIDES, Site, compute, site
from .tables import markdown

BALLAST = 10**9

LEGEND = """\
Overlap is how long the old pod's processes lived on after the kubelet had taken on the new pod, read from the
node's cgroups every 10 ms. Stock does not wait for them, so it overlaps only if they outlast its relaunch.
With an init they end at once. With none they take over 2 s, which stock's relaunch beats only on a fast machine.
Each figure is from one restart: `make bench` gives medians."""


def restart(where: Site, image: str) -> dict[str, str]:
    kernel, notebook = where.first_result(where.spec(image))
    compute(notebook, f"ballast = b'x' * {BALLAST}")
    old = kube.pod(kernel)
    held = _memory(old)
    with sampling(lambda: _look(old), 0.01) as looks:
        pressed = time.monotonic()
        took = seconds(lambda: where.restart_to_result(kernel, notebook))
        until(lambda: not node.live_pids(old), what="the old pod's processes to end")
    new = kube.pod(kernel)
    ended = next(moment for moment, old_lives, _ in looks if not old_lives)
    arrived = next(moment for moment, _, uids in looks if new["metadata"]["uid"] in uids)
    figures = {
        "Old pod": old["metadata"]["name"],
        "New pod": new["metadata"]["name"],
        "Memory before and after": f"{held / 1e6:.0f} MB, {_memory(new) / 1e6:.0f} MB",
        "Old processes gone after": f"{ended - pressed:.2f} s",
        "New pod on the node after": f"{arrived - pressed:.2f} s",
        "Overlap": f"{ended - arrived:.2f} s" if ended > arrived else "none",
        "Restart to first result": f"{took:.2f} s",
    }
    where.clear()
    return figures


def sleep_and_wake(where: Site) -> None:
    kernel, notebook = where.first_result(where.spec())

    def show(code: str) -> None:
        cell = notebook.run(code, 180)
        print(f">>> {code}\n{cell.stderr}{cell.text}".rstrip())

    def look() -> None:
        pods = [f"{pod['metadata']['name']} ({_memory(pod) / 1e6:.0f} MB)" for pod in kube.pods(kernel)]
        print(f"\nIts pods: {', '.join(pods) or 'none'}\n", flush=True)

    show(f"ballast, notes = b'x' * {BALLAST}, ['written before the sleep']")
    look()
    show("%kernel sleep")
    await_state(where.gateway, kernel, "suspended")
    look()
    show("len(ballast), notes")
    look()
    where.clear()


def _memory(pod: Json) -> int:
    return sum(map(resident_bytes, node.live_pids(pod)))


def _look(old: Json) -> tuple[float, bool, set[str]]:
    return time.monotonic(), bool(node.live_pids(old)), node.pod_uids()


def main() -> None:
    with ExitStack() as stack:
        sites = [stack.enter_context(site(side)) for side in SIDES]
        for kind, image in IMAGES.items():
            print(f"\nRestarting a kernel that holds {BALLAST / 1e9:g} GB, in an image {kind}\n", flush=True)
            sides = [restart(where, image) for where in sites]
            print(markdown([["", *SIDES], *([name, *(side[name] for side in sides)] for name in sides[0])]))
        print(f"\n{LEGEND}\n\nA kernel of ours sleeps with no pod, and wakes with its data\n", flush=True)
        sleep_and_wake(sites[SIDES.index(OURS)])


if __name__ == "__main__":
    main()
