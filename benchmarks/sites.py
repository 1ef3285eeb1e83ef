"""The two sides of every comparison, each with a gateway process of its own."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from eglab import kube
from eglab.gateway import MANAGER, Gateway, Reply
from eglab.kernelspecs import BARE_IMAGE, PYTHON_IMAGE, Env
from eglab.kube import Json
from eglab.notebook import Notebook
from eglab.waiting import until

T = TypeVar("T")

STOCK, OURS = "stock", "ours"
SIDES = (STOCK, OURS)
IMAGES = {"with an init": PYTHON_IMAGE, "with no init": BARE_IMAGE}


class Site:
    def __init__(self, side: str, gateway: Gateway) -> None:
        self.side = side
        self.gateway = gateway
        # Both sides begin a pod's name with its user's, which tells this site's pods from others.
        self._prefix = f"u{uuid.uuid4().hex[:4]}-"

    def user(self, number: int) -> str:
        return f"{self._prefix}{number}"

    def spec(self, image: str = PYTHON_IMAGE, **settings: Any) -> str:
        """Write a kernelspec. Stock has no use for `settings`."""
        name = f"spec-{uuid.uuid4().hex[:8]}"
        if self.side == OURS:
            # A hundred of the packaged request would not fit the node, and stock requests nothing.
            return self.gateway.spec(name, image_name=image, memory_request="16Mi", **settings)
        return self.gateway.stock_spec(name, image_name=image)

    def launch(self, spec: str, user: int, **env: str) -> Reply:
        return self.gateway.launch(spec, KERNEL_USERNAME=self.user(user), **env)

    def first_result(self, spec: str, user: int = 0, **env: str) -> tuple[str, Notebook]:
        """Start a kernel, connect, and run a cell."""
        kernel = self.gateway.start_kernel(spec, KERNEL_USERNAME=self.user(user), **env)
        return kernel, self.connect(kernel)

    def warm_up(self) -> None:
        """A gateway's first launch imports its proxy and makes its RSA key."""
        self.first_result(self.spec())
        self.clear()

    def restart_to_result(self, kernel: str, notebook: Notebook) -> Notebook:
        """Restart, then connect again and run a cell, as JupyterLab does."""
        reply = self.gateway.restart(kernel)
        assert reply.status == 200, f"The restart failed on {self.side}: {reply.text}"
        notebook.close()
        return self.connect(kernel, notebook.session_id)

    def connect(self, kernel: str, session_id: str | None = None) -> Notebook:
        notebook = self.gateway.notebook(kernel, session_id)
        compute(notebook)
        return notebook

    def pods(self) -> list[Json]:
        return [pod for pod in kube.items("pods", labels="kernel_id") if self.owns(pod)]

    def owns(self, item: Json) -> bool:
        return bool(item["metadata"]["name"].startswith(self._prefix))

    def clear(self) -> None:
        self.gateway.delete_kernels()
        self.settle()

    def settle(self) -> None:
        """Wait until nothing of this site's is left to clear away, which would slow the next measurement."""
        until(lambda: not any(map(self.owns, kube.items("namespaces"))), 600, "namespaces to go", every=0.5)


def compute(notebook: Notebook, code: str = "pass") -> None:
    """Run a cell up to its reply, since stock can lose the output of a new connection's first cell."""
    request = notebook.execute(code, user_expressions={"answer": "6 * 7"})
    reply = notebook.wait_for("execute_reply", request, timeout=180)["content"]
    assert reply["status"] == "ok", reply
    assert reply["user_expressions"]["answer"]["data"]["text/plain"] == "42", reply


def failure(reply: Reply) -> str:
    """What a user reads of a failed start. Stock leaves `message` empty."""
    return str(reply.json["message"] or reply.json["reason"]) if reply.json else reply.text


@contextmanager
def site(side: str, env: Env | None = None, *, manager: bool = False) -> Iterator[Site]:
    """With `manager`, our side runs our kernel manager too. Otherwise only its kernelspecs name our class."""
    with Gateway(env, [MANAGER] if manager and side == OURS else []) as gateway:
        opened = Site(side, gateway)
        yield opened
    opened.settle()


def in_turns(rounds: int, measure: Callable[[str], T], sides: Sequence[str] = SIDES) -> dict[str, list[T]]:
    """Measure each side `rounds` times, in the order ABBA so that a drift in the machine's speed hits both."""
    samples: dict[str, list[T]] = {side: [] for side in sides}
    for turn in range(rounds):
        for side in sides[:: -1 if turn % 2 else 1]:
            samples[side].append(measure(side))
    return samples
