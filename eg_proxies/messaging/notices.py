"""What a notebook's user reads: the cause, what was kept or lost, and a remedy that they can carry out.

Each text must be true when it is shown, so it is worded only then. No decision rests on these words: a notice's `code`
says what it is about. `home` is where the kernel's pods mount the user's home, and is empty for a kernel with none.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone
from enum import Enum

from eg_proxies.config.parsing.durations import duration_label
from eg_proxies.config.parsing.quantities import MAX_MEMORY, MIB, memory_text
from eg_proxies.config.policy import ResourceLimits, memory_ceiling_name
from eg_proxies.messaging.variable_notices import (
    HOW_TO_RESTORE,
    ended,
    fate,
    needs_operator,
    not_kept,
    sentences,
    why_not_saved,
)
from eg_proxies.model.causes import PLANNED, Cause, Remedy, Termination
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.news import Loss, News, loss_of
from eg_proxies.model.notice import Code, Notice
from eg_proxies.model.variables import Variables

_ONCE_GONE = "Keep this notebook open, and the kernel starts by itself once that pod has gone."
_AFTER_FAILED_START: dict[Failure | Cause, str] = {
    Failure.STUCK: _ONCE_GONE,
    Failure.QUOTA: "Once there is room, run a cell.",
}
_STOPPED_BY_GATEWAY = (*PLANNED, Cause.SHUTDOWN, Cause.OVER_CEILING, Cause.LAUNCH_FAILED)
_ERROR_NAMES = {
    **dict.fromkeys(_STOPPED_BY_GATEWAY, "KernelStopped"),
    Cause.OOM_KILLED: "KernelOutOfMemory",
    Cause.EVICTED: "KernelEvicted",
    Cause.PREEMPTED: "KernelPreempted",
    Cause.CULLED: "KernelCulled",
}
_REMEDIES = {
    Remedy.RUN_AGAIN: "Your code was not the cause: run your cells again.",
    Remedy.USE_LESS_MEMORY: (
        "A higher limit would not help. Run your cells again, and if it recurs, use less memory "
        "or ask an operator to reserve more for each kernel (memory_request)."
    ),
    Remedy.WRITE_LESS: (
        "Running the same cells may do it again. Write and install less, "
        "keep large files on a volume, or ask an operator for more disk."
    ),
}


class Outlook(Enum):
    """What has become of a kernel that lost its pod, at the moment when a notebook is told."""

    RESTARTED = "The kernel was restarted."
    RESTARTING = "The kernel is being restarted."
    WAITING = "The kernel starts again at your next cell."
    GIVEN_UP = "It keeps dying soon after it starts, so automatic restarts have stopped. Running a cell tries again."
    STOPPED = (
        "Since on_state_loss is fail, no further cell is run. Restart the kernel, and run the notebook from its top."
    )
    ENDED = "To go on, start a new kernel: in JupyterLab, choose Kernel, and then Change Kernel."
    UNSAID = ""  # what follows in the same notice says it


ASLEEP = "This kernel is asleep. Run any cell to wake it."
DEAD_WIDGET = Notice(
    Code.DEAD_WIDGET,
    "Widgets from before the kernel slept or restarted no longer work. Run the cells that made them again.",
)
INTERRUPTED = Notice(Code.INTERRUPTED, "The cell was interrupted before it began.", "KeyboardInterrupt")
RESTARTED = Notice(Code.RESTARTED, "The kernel was restarted before this cell had ended.")
TOO_MUCH_WAITING = Notice(
    Code.NOT_SENT,
    "Too much is already waiting for this kernel, so this was not sent. Run it again later, or restart the kernel.",
    "KernelBusy",
)
NOT_SENT = Notice(
    Code.NOT_SENT,
    "The gateway met an error, so this was not sent to the kernel. Run it again, and tell an operator if that fails.",
    "GatewayError",
    needs_operator=True,
)
GATEWAY_RESTARTING = Notice(
    Code.GATEWAY_RESTARTING,
    "The gateway is restarting, so this cell was not run. Run it again in a moment.",
    "GatewayRestarting",
)
OUTCOME_UNKNOWN = Notice(
    Code.OUTCOME_UNKNOWN,
    "This cell ended while the gateway was restarting, so its last output is missing, and it is not known whether "
    "it succeeded. Check its results before you go on.",
    "OutcomeUnknown",
)
OUTPUT_CUT_SHORT = Notice(
    Code.OUTPUT_LOST,
    "The kernel exited before the end of this cell had arrived, so some output may be missing. "
    "To see all of it, run the cell again with the exit in a cell of its own.",
)


def refusal_with_help(refusal: Refusal, help_message: str) -> str:
    """The reply to a first start that has failed."""
    return f"{refusal} {help_message}" if refusal.needs_operator else str(refusal)


# Why a pod ended

ASKED_TO_EXIT = Termination(Cause.EXITED, "This kernel was asked to exit.", by_exit=True)
SHUT_DOWN = Termination(Cause.SHUTDOWN, "This kernel was shut down.")
GATEWAY_STOPPED = Termination(Cause.SHUTDOWN, "This kernel was shut down because its gateway stopped.")


def culled(limit: float, *, by_age: bool, suspend: bool) -> Termination:
    rule = "it reached its maximum age of" if by_age else "it was idle for"
    return Termination(Cause.CULLED, f"This kernel was {_action(suspend)} because {rule} {duration_label(limit)}.")


def by_operator(what: str, message: str) -> Termination:
    """`what` is the rest of a sentence, such as "suspended this kernel"."""
    if message and message[-1] not in ".!?":
        message += "" if "://" in message.split()[-1] else "."
    return Termination(Cause.OPERATOR, f"An operator {what}{f': {message}' if message else '.'}")


def launch_failure(why: str) -> Termination:
    return Termination(Cause.LAUNCH_FAILED, f"The kernel could not be started. {why}")


# What a page is told of that


def of_news(news: Sequence[News], outlook: Outlook, memory: ResourceLimits, home: str) -> Notice:
    """Tell all that a page has not heard, as the error of a cell. The gravest item is told in full."""
    gravest = max(each.weight[:2] for each in news)
    alike = [each for each in news if each.weight[:2] == gravest]
    main = alike[0] if alike[0].stops_cell else alike[-1]  # a page lost its work at the first, whatever came after
    termination, variables = main.termination, main.variables
    for later in news[news.index(main) + 1 :]:
        if variables and later.lost_files:  # the files that were saved then are not what the kernel has now
            variables = replace(variables, files=later.variables.files if later.variables else None)
    is_kept = loss_of(variables) is not Loss.ALL
    lines = [termination.message, *_asides(news, replace(main, variables=variables))]
    if outlook is Outlook.RESTARTED and termination.cause is Cause.LAUNCH_FAILED:
        lines.append("It has started since.")
    elif termination.cause not in _STOPPED_BY_GATEWAY and not (is_kept and outlook is Outlook.RESTARTED):
        lines.append(outlook.value if outlook is not Outlook.ENDED else "")
    lines.append(fate(variables, home, termination.cause))
    asks_operator = needs_operator(variables)
    if outlook is Outlook.ENDED:
        lines.append(outlook.value)
    elif not is_kept and outlook is not Outlook.STOPPED:
        remedy, is_operators = _remedy(main, memory)
        lines.append(remedy)
        asks_operator |= is_operators
    code = Code.STATE_KEPT if variables and variables.is_whole else Code.STATE_LOST
    if is_kept and not main.stops_cell and any(each.variables and each.variables.has_leftover for each in news):
        code = Code.STATE_LEFT_OVER
    error = "" if termination.by_exit else _ERROR_NAMES.get(termination.cause, "KernelDied")
    return Notice(code, "\n".join(filter(None, lines)), error, asks_operator)


def cell_not_run(loss: Notice) -> Notice:
    if loss.code is Code.RESTART_REFUSED:
        return replace(loss, text=f"{loss.text}\nThis cell was not run, since it may have been meant for a new kernel.")
    text = f"{loss.text}\nThis cell was not run, since it may rely on what was lost. The kernel is ready now."
    return replace(loss, text=text)


def start_failed(refusal: Refusal, *, is_saved: bool, only_files: bool = False) -> Notice:
    remedy = _AFTER_FAILED_START.get(refusal.reason, "Run a cell to try again. If that fails too, ask an operator.")
    kept = f"Your {'files' if only_files else 'variables'} are still saved. " * is_saved
    text = f"{launch_failure(str(refusal)).message}\n{kept}{remedy}"
    return Notice(Code.START_FAILED, text, "KernelStartFailed", refusal.reason not in _AFTER_FAILED_START)


def joined(news: Notice, failure: Notice) -> Notice:
    """The error of a waiting cell, after what its page had yet to hear."""
    code = Code.STATE_LOST if news.code is Code.STATE_LOST else failure.code
    return Notice(code, f"{news.text}\n{failure.text}", failure.error, news.needs_operator or failure.needs_operator)


def shut_down(termination: Termination, home: str) -> Notice:
    text = f"{termination.message}\n{fate(None, home, verb='are gone')}\n{Outlook.ENDED.value}"
    return Notice(Code.SHUT_DOWN, text, _ERROR_NAMES.get(termination.cause, "KernelStopped"))


def loss(termination: Termination, variables: Variables | None) -> str:
    """What a job has lost."""
    if variables is None or variables.failure or variables.only_files:
        return f"{termination.message} {fate(variables, '')}"
    interrupted = "A running cell was interrupted." if variables.cell_was_interrupted else ""
    return sentences(termination.message, interrupted, not_kept(variables, in_full=True), ended(variables.ended))


def state_lost(what: str) -> Notice:
    return Notice(Code.STATE_LOST, f"{what}\n{Outlook.STOPPED.value}", "KernelStateLost")


def interrupting(why: Termination) -> Notice:
    """For the cell that runs as a save begins. The pod is not given up yet, so a planned end is not told as past."""
    reason = "An operator is suspending this kernel." if why.cause is Cause.OPERATOR else why.message
    if why.cause is Cause.CULLED:
        reason = "This kernel has reached its time limit, and is going to sleep."
    text = f"{reason} This cell is being interrupted, so that your variables can be saved. Run it again afterwards."
    return Notice(Code.INTERRUPTING, text)


# Lines that are rewritten as things change. A notebook's file may keep one for ever, so each is shown with its time.


def as_of(moment: float, text: str) -> str:
    return f"As of {day_and_time(moment)}: {text}"


def cull_warning(at: float, left: float, forecast: str, *, max_age: float, suspend: bool, awaits_input: bool) -> Notice:
    when = f"will be {_action(suspend)} in {duration_label(left)} (at {clock_time(at)})"
    if max_age:
        text = f"This kernel {when}, at its maximum age of {duration_label(max_age)}. {forecast}"
    else:
        remedy = "Answer its prompt" if awaits_input else "Run any cell"
        text = f"This kernel is idle and {when}. {forecast} {remedy} to keep it."
    return Notice(Code.IDLE_WARNING, text)


def kept_awake(variables: Variables, forced_at: float | None, too_old_at: float | None) -> Notice:
    then = "It tries again from time to time."
    if ends := [(at, name) for at, name in ((forced_at, "max_unsaved_idle"), (too_old_at, "max_age")) if at]:
        at, setting = min(ends)
        then += f" At {day_and_time(at)} it sleeps with what can be saved ({setting})."
    text = f"This kernel is idle, but stays awake so that nothing is lost. {why_not_saved(variables)} {then}"
    return Notice(Code.KEPT_AWAKE, text, needs_operator=needs_operator(variables))


def at_work(clause: str, at: float) -> str:
    return f"At {clock_time(at)}, {clause}."


def asleep(since: float, termination: Termination | None, variables: Variables | None, home: str) -> Notice:
    why = f"{termination.message}\n" if termination and termination.cause is Cause.OPERATOR else ""
    what = f"This kernel has been asleep since {day_and_time(since)}. {fate(variables, home, verb='are gone')}"
    return Notice(Code.ASLEEP, f"{why}{what} Run any cell to wake it.", needs_operator=needs_operator(variables))


def failed(why: str, *, awaits_deletion: bool) -> Notice:
    then = _ONCE_GONE if awaits_deletion else "The next cell tries again."
    return Notice(Code.START_FAILED, f"This kernel has no pod. {why} {then}", needs_operator=not awaits_deletion)


def waiting(what: str) -> Notice:
    return Notice(Code.WAITING, f"{what.rstrip('.')}. Interrupt the kernel to stop waiting.")


def queued(ahead: int) -> str:
    return f"Queued for a start, behind {ahead} other kernel{'' if ahead == 1 else 's'}"


def unreachable(node: str, since: float) -> Notice:
    where = f"its pod on node {node}" if node else "its pod"
    return Notice(
        Code.UNREACHABLE,
        f"This kernel cannot be reached: {where} has not answered since {clock_time(since)}. If it comes back, it "
        "carries on with its variables. If Kubernetes gives it up, a new kernel starts without them. "
        "You can wait, or change to another kernel.",
    )


def awaits_turn(termination: Termination, why: str) -> Notice:
    """For a pod that has ended while the gateway cannot act on its kernel."""
    text = f"{termination.message} It gets no new pod yet. {why} The gateway keeps trying. Tell an operator."
    return Notice(Code.WAITING, text, needs_operator=True)


# While a cell runs


def memory_warning(used: int, memory: ResourceLimits) -> Notice:
    limit = memory.limit or used
    return Notice(
        Code.MEMORY_WARNING,
        f"Memory warning: this kernel is using {used // MIB}Mi, {used / limit:.0%} of its {memory_text(limit)} "
        f"limit.\nAt the limit it is restarted and its variables are lost.\n{_more_memory(memory)}\n"
        "(The figure includes memory-mapped files, which are no danger.)",
        needs_operator=not _may_rise(memory),
    )


def grown(before: int, memory: ResourceLimits) -> Notice:
    now = memory_text(memory.limit or before)
    most = " That is the most allowed here." if memory.limit == memory.ceiling else ""
    text = f"This kernel neared its memory limit of {memory_text(before)}, so that was raised to {now}.{most}"
    return Notice(Code.LIMIT_SET, text)


def home_full(error: str) -> Notice:
    return Notice(
        Code.HOME_FULL,
        f"The disk that holds your home folder is full ({error}). So this kernel runs without your IPython profile "
        "and history. Delete some files, and then restart the kernel.",
    )


def home_unwritable(home: str, why: str) -> Notice:
    return Notice(
        Code.HOME_UNWRITABLE,
        f"You cannot save files in your home folder, {home}, because {why}. Ask an operator to make it writable.",
        needs_operator=True,
    )


def home_replaced(home: str) -> Notice:
    return Notice(
        Code.HOME_REPLACED,
        f"Your home folder, {home}, is a new one, because its volume claim was deleted from outside the gateway. "
        "If files are missing, ask an operator whether they can be restored.",
        needs_operator=True,
    )


def clock_time(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, timezone.utc):%H:%M} UTC"


def day_and_time(moment: float) -> str:
    return f"{clock_time(moment)} on {datetime.fromtimestamp(moment, timezone.utc):%Y-%m-%d}"


def _asides(news: Sequence[News], main: News) -> list[str]:
    """What the other items add: a death, an operator's words, or more that was left out or ended.

    Their lists are given in full, since `%kernel` knows only the last pod's.
    """
    told = main.variables or Variables()
    named: set[object] = {*told.left_out, *told.ended, *told.remarks}
    lines = []
    for each in news:
        if each.termination.cause not in (Cause.CULLED, Cause.RESIZED):
            lines.append(each.termination.message)
        if each.variables and main.variables and (loss_of(told) is not Loss.ALL or told.files):
            others = tuple(pair for pair in each.variables.left_out if pair not in named)
            lines.append(not_kept(Variables(left_out=others), in_full=True))
            lines.append(ended([what for what in each.variables.ended if what not in named], in_full=True))
            lines += (remark for remark in each.variables.remarks if remark not in named)
            named.update(others, each.variables.ended)
        if each.variables and each.variables.has_leftover and not (main.variables and main.variables.has_leftover):
            lines.append(HOW_TO_RESTORE)
    return [line for line in dict.fromkeys(lines) if line != main.termination.message]


def _remedy(news: News, memory: ResourceLimits) -> tuple[str, bool]:
    """The remedy as things are now, and whether it is an operator's."""
    remedy = news.termination.remedy
    if remedy is not Remedy.RAISE_LIMIT:
        return _REMEDIES.get(remedy, ""), remedy in (Remedy.USE_LESS_MEMORY, Remedy.WRITE_LESS)
    if news.memory_limit and memory.limit and memory.limit > news.memory_limit:
        return f"The limit has since been raised to {memory_text(memory.limit)}, so run your cells again.", False
    return _more_memory(memory), not _may_rise(memory)


def _action(suspend: bool) -> str:
    return "suspended" if suspend else "shut down"


def _may_rise(memory: ResourceLimits) -> bool:
    return not memory.is_fixed and not (memory.ceiling and (memory.limit or 0) >= memory.ceiling)


def _more_memory(memory: ResourceLimits) -> str:
    if memory.is_fixed:
        return "For more, change to a kernel with more memory. If the list has none, ask an operator."
    if not _may_rise(memory):
        return f"That is the most allowed here. Use less, or ask an operator to raise {memory_ceiling_name(memory)}."
    more = min(2 * (memory.limit or 2**31), memory.ceiling or MAX_MEMORY)
    ceiling = f" (up to {memory_text(memory.ceiling)})" if memory.ceiling else ""
    return f"To get more, run `%kernel memory {memory_text(more)}`{ceiling}."
