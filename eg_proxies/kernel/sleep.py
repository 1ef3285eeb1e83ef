"""The one way in which a kernel gives up a pod that is well.

An idle sleep, `%kernel sleep`, a move for memory and an operator's suspend all come here, under one rule. The pod goes
only when the save is whole, is in the store, and is named by the stored session. Otherwise the kernel keeps its pod and
loses nothing, unless its caller has asked for force. A value that no save could hold, such as a socket, is named and
does not stand in the way.

The kernel runs nothing from the end of its save until it is killed or let go. So a running kernel whose record names a
save is the same as that save, and a gateway that takes over at any moment may use either.

The files alone can be saved whatever the kernel is doing. That serves a restart, a kernel that saves no variables, and
one that hangs when it is forced to sleep.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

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

    async def give_up_pod(
        self, why: Termination, *, force: bool, is_unwanted: Callable[[], object], is_forewarned: bool = False
    ) -> None:
        """Save the kernel and stop the pod, which leaves the kernel STOPPING. Raises KeptPod or CalledOff.

        It is called off if `is_unwanted` comes true before the save is stored, and so it is if the pod ends or is taken
        away, since a rescue knows how little time there is. A kernel that saves no variables needs force,
        unless its user `is_forewarned`.
        """
        context, event = self.context, "end" if why.cause is Cause.RESIZED else "suspend"
        saver = self.saver
        if not (saver.is_on or force or is_forewarned):
            raise KeptPod(saver.why_off)
        if not (saver.is_on or saver.saves_files):
            self.steps.stop_pod(why, Outlook.WAITING, Saved(saver.why_off), event)
            return

        def is_called_off() -> bool:
            return not context.record.save and bool(
                context.events.takes_pod or self.current.termination() or is_unwanted()
            )

        async def save() -> Saved:
            variables = await unless(self._save(why, force), self.turns.keep()) if saver.is_on else saver.why_off
            if context.record.save:
                return Saved(context.record.variables, context.record.save)
            if saver.is_on and not force:
                raise KeptPod(variables)
            if saver.saves_files and variables.shortfall in (None, Shortfall.KERNEL):
                saved = await self.save_files(saver.timeout if force else None)
                if saved.variables and not saved.variables.failure:
                    return Saved(replace(saved.variables, failure=variables.failure), saved.save)
            return Saved(variables)

        try:
            saved = await context.changes.unless(is_called_off, save())
        except BaseException:
            self.steps.forget_save()
            raise
        self.steps.stop_pod(why, Outlook.WAITING, saved, event)

    async def save_files(self, last_try: float | None, *, is_restart: bool = False) -> Saved:
        """Save the files alone, until the record names them. The caller must then stop the pod, which is paused.

        It raises KeptPod if they are not whole, unless `last_try` gives the seconds in which to keep what can be kept.
        """
        context, before = self.context, self.context.record

        async def commit(save: Save, variables: Variables) -> bool:
            if is_restart:
                context.machine.amend(replace(context.record, restart_is_due=True))
            return await self._commit(save, variables, force=bool(last_try))

        def undo() -> None:
            if context.record.save != before.save or context.record.variables != before.variables:
                context.machine.amend(replace(context.record, save=None, variables=before.variables))

        if not self.saver.saves_files:
            return Saved()
        try:
            files = await unless(self.saver.save_files(last_try, commit), self.turns.keep())
        except BaseException:
            undo()
            raise
        is_short = bool(files and (files.failure or files.shortfall))
        if context.record.save and (is_short or context.record.save != before.save):
            return Saved(context.record.variables, context.record.save)  # which may be a gateway's that has gone
        if files and is_short and not last_try:
            undo()
            raise KeptPod(files)
        return Saved(files)

    async def _commit(self, save: Save, variables: Variables, *, force: bool) -> bool:
        if await self.steps.name_save(save, variables) or force or self.current.termination():
            return True
        self.steps.forget_save()
        raise SaveError("the gateway's session store does not answer", shortfall=Shortfall.SESSION)

    async def _save(self, why: Termination, force: bool) -> Variables:
        """Save until the record names the save, or until a higher memory limit cannot help."""
        may_borrow = self.resizer.can_lend
        # A job that may lose nothing would be stopped by a socket, which nobody wants of a higher limit.
        needs_all = why.cause is Cause.RESIZED and self.steps.fails_on_loss

        async def commit(save: Save, variables: Variables) -> bool:
            if (may_borrow and variables.shortfall is Shortfall.MEMORY) or (needs_all and variables.left_out):
                return False
            return await self._commit(save, variables, force=force)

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
