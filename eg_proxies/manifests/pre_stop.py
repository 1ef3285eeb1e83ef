"""The hook that keeps a kernel alive after its pod is told to stop, so that its variables can be saved.

The gateway ends the hook by killing the kernel, as it does in every stop of its own.
"""

from importlib.resources import files

from eg_proxies.model.types import Json

LONGEST_HOLD = 120  # seconds, if the pod's grace period is longer and no gateway acts

_SOURCE = (files("eg_proxies.in_kernel") / "pre_stop.py").read_text("utf-8")
# The gateway's own stops are over within the first second, so they do not pay for starting Python.
_COMMAND = ["sh", "-c", f'sleep 1; cd /; python -c "$0"; exec sleep {LONGEST_HOLD}', _SOURCE]


def add_pre_stop(container: Json) -> None:
    """Add the hook, unless the site has one of its own."""
    container["lifecycle"] = {"preStop": {"exec": {"command": _COMMAND}}} | (container.get("lifecycle") or {})
