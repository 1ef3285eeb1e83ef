"""Puts a running kernel to sleep with its variables, at its deadline or at an operator's request."""

from dataclasses import dataclass

from eg_proxies.kernel.cancellable import Cancelled
from eg_proxies.kernel.culler import Culler
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.events import EventQueue, Suspend
from eg_proxies.kernel.idleness import Deadline
from eg_proxies.kernel.saver import Saved, Saver
from eg_proxies.kernel.transitions import Transitions
from eg_proxies.messaging import notices
from eg_proxies.messaging.router import MessageRouter
from eg_proxies.model.causes import Termination
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.variables import Variables
from eg_proxies.sessions.record import PODLESS, State


@dataclass(frozen=True)
class Sleep:
    steps: Transitions
    events: EventQueue
    router: MessageRouter
    current: CurrentPod
    culler: Culler
    saver: Saver

    async def at_deadline(self, deadline: Deadline) -> None:
        """Raises Cancelled."""
        requests = self.router.activity.requests

        def is_called_off() -> bool:
            """A user who comes back during an idle kernel's save keeps its pod, with all that could not be saved."""
            is_back = self.router.activity.requests != requests or self.culler.exemption()
            return self.events.takes_pod or bool(is_back and not deadline.by_age)

        why = notices.about_to_sleep(deadline.limit, by_age=deadline.by_age)

        def keeps_pod(variables: Variables | None) -> bool:
            return bool(self.saver.is_on and variables and not variables.is_whole and not deadline.by_age)

        async with self.saver.saving(why, is_called_off, keeps_pod=keeps_pod) as saved:
            if keeps_pod(saved.variables):
                self.culler.put_off()
                return
            self._stop_pod(notices.culled(deadline.limit, by_age=deadline.by_age, suspend=True), saved)
        self.steps.suspend()

    async def for_operator(self, request: Suspend) -> None:
        """Raises a Refusal, whose status is 409 if the kernel was left as it is because of its state."""
        if why_not := self._obstacle(request):
            raise Refusal(why_not, 409, Failure.REFUSED)

        def is_called_off() -> bool:
            return self.events.takes_pod or (self.router.holds_cell and not request.force)

        why = notices.by_operator("is suspending this kernel", "").message
        try:
            async with self.saver.saving(why, is_called_off) as saved:
                if self.saver.is_on and saved.variables and saved.variables.failure and not request.force:
                    remedy = "The kernel still runs. With --force it is suspended without them."
                    raise Refusal(f"{saved.variables.failure.removesuffix(' Tell an operator.')} {remedy}", 500)
                self._stop_pod(notices.by_operator("suspended this kernel", request.message), saved)
        except Cancelled:
            raise Refusal("The kernel was used or restarted while it was being saved.", 409, Failure.REFUSED) from None
        self.steps.suspend()

    def _obstacle(self, request: Suspend) -> str:
        state, router = self.steps.record.state, self.router
        if state in PODLESS:
            return "It has no pod already."
        if state is not State.RUNNING or self.current.termination():
            return "It is changing its pod just now. Try again in a moment."
        if (router.busy or router.is_running_code or router.commands) and not request.force:
            return "It is busy. With --force its cell is interrupted."
        return ""

    def _stop_pod(self, why: Termination, saved: Saved) -> None:
        termination = saved.of(why)
        self.steps.stop_pod(termination, notices.stopped(termination, self.steps.record.home), "suspend", saved.save)
