"""What one launch may have left behind.

The launch reports each step before it takes it, so whenever it fails or is cancelled, the cleaner knows what to remove.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from eg_proxies.kube.api import ApiError
from eg_proxies.launch.script import Script

Claim = tuple[str, str, str]  # a volume or its claim: the resource, the name and the UID


@dataclass(eq=False, slots=True)
class Footprint:
    """The objects, the script and the calls of one launch. Only its own methods set its fields."""

    pod_name: str
    may_have_pods: bool = False
    application: str = ""  # the name of its SparkApplication
    has_companions: bool = False  # a Secret, ConfigMap or Service from a site's template
    claims: list[Claim] = field(default_factory=list)  # made by a first start, and removed only if that fails
    script: Script | None = None
    create_unconfirmed: bool = False  # a create got no reply, so its object may still appear
    leave_admission: Callable[[], None] = lambda: None  # gives up its place among the pending pods
    _calls: set["asyncio.Future[Any]"] = field(default_factory=set)  # in flight, and past calling back

    def intend(self, pod_name: str, application: str = "", *, has_companions: bool = False) -> None:
        """Name what the launch is about to create, or to claim."""
        self.pod_name, self.application, self.has_companions = pod_name, application, has_companions

    def expect_pods(self) -> None:
        self.may_have_pods = True

    def add_call(self, call: "asyncio.Future[Any]") -> None:
        """Have `settle` wait for a call to the API server, which may take effect even if the launch is cancelled."""
        self._calls.add(call)
        call.add_done_callback(self._call_ended)

    async def run_script(self, script: Script) -> None:
        """Run a launch script, in place of any earlier try."""
        if self.script:
            await self.script.kill()
        self.script = script
        await script.run()

    def inherit(self, earlier: "Footprint") -> None:
        """Take over what outlasts the pods of the kernel's previous launch."""
        earlier.leave_admission()
        self.claims += earlier.claims
        self.create_unconfirmed |= earlier.create_unconfirmed

    async def settle(self) -> None:
        """Kill the script and wait for the calls, so that nothing more is created."""
        if self.script:
            self.create_unconfirmed |= self.script.running
            await self.script.kill()
        if self._calls:
            await asyncio.wait(self._calls)

    def _call_ended(self, call: "asyncio.Future[Any]") -> None:
        self._calls.discard(call)
        error = None if call.cancelled() else call.exception()
        self.create_unconfirmed |= isinstance(error, ApiError) and error.status in (0, 500, 502, 504)
