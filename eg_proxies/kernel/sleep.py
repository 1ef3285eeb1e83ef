"""The one way in which a kernel gives up a pod that is well.

An idle sleep, `%kernel sleep`, a move for memory and an operator's suspend all come here, under one rule. The pod goes
only when the save is whole, is in the store, and is named by the stored session. Otherwise the kernel keeps its pod and
loses nothing, unless its caller has asked for force. A value that no save could hold, such as a socket, is named and
does not stand in the way.

The kernel runs nothing from the end of its save until it is killed or let go. So a running kernel whose record names a
save is the same as that save, and a gateway that takes over at any moment may use either.
"""

from collections.abc import Callable
from dataclasses import dataclass

from eg_proxies.kernel.context import Context
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.resizer import Resizer
from eg_proxies.kernel.saver import Saved, Saver
from eg_proxies.kernel.transitions import Transitions
from eg_proxies.messaging.notices import Outlook
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.errors import ExpectedError
from eg_proxies.model.tasks import unless
from eg_proxies.model.variables import Save, Shortfall, Variables
from eg_proxies.saves.store import SaveError
from eg_proxies.sessions.turns import Turns


class KeptPod(ExpectedError):
    """Giving the pod up would have lost something. `variables` says what, and why."""

    def __init__(self, variables: Variables) -> None:
        super().__init__(variables.failure)
        self.variables = variables


@dataclass(frozen=True)
class Sleep:
    context: Context
    current: CurrentPod
    saver: Saver
    resizer: Resizer
    steps: Transitions
    turns: Turns

    async def give_up_pod(self, why: Termination, *, force: bool, is_unwanted: Callable[[], object]) -> None:
        """Save the variables and stop the pod, which leaves the kernel STOPPING. Raises KeptPod or CalledOff.

        It is called off if `is_unwanted` comes true before the save is stored, and so it is if the pod ends or is taken
        away, since a rescue knows how little time there is.
        """
        context, event = self.context, "end" if why.cause is Cause.RESIZED else "suspend"
        if not self.saver.is_on:
            if not force:
                raise KeptPod(self.saver.why_off)
            self.steps.stop_pod(why, Outlook.WAITING, Saved(self.saver.why_off), event)
            return

        def is_called_off() -> bool:
            return not context.record.save and bool(
                context.events.takes_pod or self.current.termination() or is_unwanted()
            )

        async def save() -> Variables:
            return await unless(self._save(why, force), self.turns.keep())

        try:
            variables = await context.changes.unless(is_called_off, save())
            if not (context.record.save or force):
                raise KeptPod(variables)
        except BaseException:
            self.steps.forget_save()
            raise
        saved = Saved(context.record.variables, context.record.save) if context.record.save else Saved(variables)
        self.steps.stop_pod(why, Outlook.WAITING, saved, event)

    async def _save(self, why: Termination, force: bool) -> Variables:
        """Save until the record names the save, or until a higher memory limit cannot help."""
        may_borrow = self.resizer.can_lend
        # A job that may lose nothing would be stopped by a socket, which nobody wants of a higher limit.
        needs_all = why.cause is Cause.RESIZED and self.steps.fails_on_loss

        async def commit(save: Save, variables: Variables) -> bool:
            if (may_borrow and variables.shortfall is Shortfall.MEMORY) or (needs_all and variables.left_out):
                return False
            if await self.steps.name_save(save, variables) or force or self.current.termination():
                return True
            self.steps.forget_save()
            raise SaveError("the gateway's session store does not answer", shortfall=Shortfall.SESSION)

        async with self.saver.admitted():
            while True:
                variables = await self.saver.save(why, must_be_whole=not force, commit=commit)
                if variables.failure:
                    self.steps.forget_save()
                if self.context.record.save or not may_borrow or variables.shortfall is not Shortfall.MEMORY:
                    return variables
                if not ((has_more := await self.resizer.lend()) or force):
                    return variables
                may_borrow = has_more and self.resizer.can_lend
