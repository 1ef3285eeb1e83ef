"""The helper's main loop. It runs the entry point that R passes on, and ends unless that has opened a port."""

from __future__ import annotations

import sys
from typing import Any, Callable

from eg_proxies.in_kernel.r.link import Link


def _start(link: Link, keeper: str, name: str) -> int:
    """Have R note how it has started, and run the keeper's program. Returns the keeper's port."""
    import subprocess

    link.ask("start")
    return int(subprocess.check_output([sys.executable, "-IS", "-", str(link.kernel), name], input=keeper.encode()))


def _listen(link: Link, token: str, is_wanted: bool) -> int:
    from eg_proxies.in_kernel import listen

    return listen.main(token, is_wanted)


def _home(link: Link, path: str) -> str:
    from eg_proxies.in_kernel import home

    return home.main(path)


def _save(link: Link, **arguments: Any) -> None:
    from eg_proxies.in_kernel.r.saving import save

    save(link, **arguments)


def _restore(link: Link, **arguments: Any) -> None:
    from eg_proxies.in_kernel.r.restoring import restore

    restore(link, **arguments)


ENTRIES: dict[str, Callable[..., object]] = {
    "start": _start,
    "flush": lambda link: link.ask("flush"),
    "listen": _listen,
    "home": _home,
    "save": _save,
    "restore": _restore,
}


def main() -> None:
    """The last two arguments are R's process id, and the number of the pipe to it."""
    link, stays = Link(int(sys.argv[-2]), sys.stdin.fileno(), int(sys.argv[-1])), True
    while stays:
        entry, arguments = link.receive()
        try:
            answer = {"result": ENTRIES[entry](link, **arguments)}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        stays = entry == "listen" and bool(answer.get("result"))
        link.send("return", answer, stays)
    link.receive()  # the pipes must last until R has read that
