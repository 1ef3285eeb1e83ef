"""What the notebook's user reads: the cause, then the remedy. Each text must be true when it is shown.

`home` is where the kernel's pods mount the user's home, and is empty for a kernel that has none.
"""

from dataclasses import dataclass
from datetime import datetime, timezone
from enum import Enum

from eg_proxies.config.parsing.durations import duration_label
from eg_proxies.config.parsing.quantities import MAX_MEMORY, MIB, memory_text
from eg_proxies.config.policy import ResourceLimits, memory_ceiling_name
from eg_proxies.messaging.variable_notices import fate, not_kept
from eg_proxies.model.causes import PLANNED, Cause, Loss, Remedy, Termination
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.variables import Variables

_ONCE_GONE = "Keep this notebook open, and the kernel starts by itself once that pod has gone."
_AFTER_FAILED_START: dict[Failure | Cause, str] = {
    Failure.STUCK: _ONCE_GONE,
    Failure.QUOTA: "Once there is room, run a cell.",
}
_ERROR_NAMES = {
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


@dataclass(frozen=True)
class Notice:
    text: str
    error: str = ""  # the name of a red error; without one it is a line on stderr
    loss: Loss = Loss.ALL  # the worst that a page need not be told of again, once this has ended its cell


class Outlook(Enum):
    """What has become of a kernel that lost its pod, at the moment when a notebook is told."""

    RESTARTED = "The kernel was restarted."
    RESTARTING = "The kernel is being restarted."
    WAITING = "The kernel starts again at your next cell."
    GIVEN_UP = "It keeps dying soon after it starts, so automatic restarts have stopped. Running a cell tries again."
    STOPPED = (
        "Since on_state_loss is fail, no further cell is run. Restart the kernel, and run the notebook from its top."
    )


ASLEEP = "This kernel is asleep. Run any cell to wake it."
INTERRUPTED = Notice("The cell was interrupted before it began.", "KeyboardInterrupt")
TOO_MUCH_WAITING = Notice(
    "Too much is already waiting for this kernel, so this was not sent. Run it again later, or restart the kernel.",
    "KernelBusy",
)
NOT_SENT = Notice(
    "The gateway met an error, so this was not sent to the kernel. Run it again, and tell an operator if that fails.",
    "GatewayError",
)
OUTPUT_CUT_SHORT = Notice(
    "The kernel exited before the end of this cell had arrived, so some output may be missing. "
    "To see all of it, run the cell again with the exit in a cell of its own."
)


def with_help(text: str, help_message: str) -> str:
    """The operator's `help_message` ends whatever sends its reader to "an operator"."""
    return f"{text}\n{help_message}" if help_message and "an operator" in text.lower() else text


def refusal_with_help(refusal: Refusal, help_message: str) -> str:
    """For a first start. Its user can mend what they have typed, and needs a person for anything else."""
    is_theirs = refusal.reason is Failure.BAD_INPUT and "an operator" not in str(refusal).lower()
    return str(refusal) if is_theirs else f"{refusal} {help_message}"


# When a pod has ended


def pod_ended(termination: Termination, outlook: Outlook, memory: ResourceLimits, home: str) -> Notice:
    cause, message, saved = termination.cause, termination.message, termination.saved
    if cause in PLANNED:
        return Notice(pod_lost(termination, home))
    what = fate(termination.variables, home, cause)
    if cause is Cause.LAUNCH_FAILED:
        return Notice(f"{message}\nIt has started since. {what}", "KernelStartFailed")
    if saved and outlook is Outlook.RESTARTED:
        return Notice(f"{message} {what}")
    text = f"{message}\n{outlook.value}\n{what}"
    if termination == ASKED_TO_EXIT:
        return Notice(text)
    remedies = {} if saved or outlook is Outlook.STOPPED else _REMEDIES | {Remedy.RAISE_LIMIT: _more_memory(memory)}
    remedy = remedies.get(termination.remedy)
    return Notice(f"{text}\n{remedy}" if remedy else text, _ERROR_NAMES.get(cause, "KernelDied"))


def stopped(termination: Termination, home: str) -> Notice:
    """For a cell that was running when the gateway itself ended the pod."""
    error = _ERROR_NAMES.get(termination.cause, "KernelStopped")
    return Notice(f"{termination.message} {fate(termination.variables, home)}", error)


def interrupting(why: str) -> Notice:
    return Notice(
        f"{why} This cell is being interrupted, so that your variables can be saved. Run it again afterwards."
    )


def start_failed(refusal: Refusal, earlier: Termination | None, variables: Variables | None, home: str) -> Notice:
    what = fate(variables, home, earlier.cause if earlier else None)
    remedy = _AFTER_FAILED_START.get(refusal.reason, "Run a cell to try again. If that fails too, ask an operator.")
    failure = launch_failure(str(refusal), earlier, variables)
    return Notice(f"{failure.message}\n{what} {remedy}", "KernelStartFailed", failure.loss)


def launch_failure(why: str, earlier: Termination | None, variables: Variables | None) -> Termination:
    """`earlier` is why the last pod ended, if no page has been told yet."""
    before = f"{earlier.message}\n" if earlier else ""
    return Termination(Cause.LAUNCH_FAILED, f"{before}The kernel could not be started. {why}", variables=variables)


def culled(limit: float, *, by_age: bool, suspend: bool) -> Termination:
    rule = "it reached its maximum age of" if by_age else "it was idle for"
    return Termination(Cause.CULLED, f"This kernel was {_action(suspend)} because {rule} {duration_label(limit)}.")


def by_operator(what: str, message: str) -> Termination:
    """`what` is the rest of a sentence, such as "suspended this kernel"."""
    if message and message[-1] not in ".!?":
        message += "" if "://" in message.split()[-1] else "."
    return Termination(Cause.OPERATOR, f"An operator {what}{f': {message}' if message else '.'}")


def about_to_sleep(limit: float, *, by_age: bool) -> str:
    return f"This kernel has {'reached its maximum age of' if by_age else 'been idle for'} {duration_label(limit)}."


def loss(termination: Termination) -> str:
    """What a job has lost."""
    if not (saved := termination.saved):
        return f"{termination.message} {fate(termination.variables, '')}"
    interrupted = " A running cell was interrupted." if saved.cell_was_interrupted else ""
    return f"{termination.message}{interrupted}{not_kept(saved)}"


def state_lost(what: str) -> Notice:
    return Notice(f"{what}\n{Outlook.STOPPED.value}", "KernelStateLost")


ASKED_TO_EXIT = Termination(Cause.EXITED, "This kernel was asked to exit.")


# The banner: one line under a page's last cell, which is rewritten as things change


def cull_warning(at: float, left: float, forecast: str, *, max_age: float | None, suspend: bool) -> str:
    when = f"will be {_action(suspend)} in {duration_label(left)} (at {clock_time(at)})"
    if max_age:
        return f"This kernel {when}, at its maximum age of {duration_label(max_age)}. {forecast}"
    return f"This kernel is idle and {when}. {forecast} Run any cell to keep it."


def asleep(since: float, variables: Variables | None, home: str) -> str:
    what = fate(variables, home, verb="are gone")
    return f"This kernel has been asleep since {day_and_time(since)}. {what} Run any cell to wake it."


def failed(why: str, *, awaits_deletion: bool) -> str:
    return f"This kernel has no pod. {why} {_ONCE_GONE if awaits_deletion else 'The next cell tries again.'}"


def pod_lost(termination: Termination, home: str) -> str:
    return f"{termination.message} {fate(termination.variables, home, verb='are gone')}"


# While a cell waits for a pod


def waiting(what: str) -> str:
    return f"{what.rstrip('.')}. Interrupt the kernel to stop waiting."


def queued(ahead: int) -> str:
    return f"Queued for a start, behind {ahead} other kernel{'' if ahead == 1 else 's'}"


# While it runs


def memory_warning(used: int, memory: ResourceLimits) -> Notice:
    limit = memory.limit or used
    return Notice(
        f"Memory warning: this kernel is using {used // MIB}Mi, {used / limit:.0%} of its {memory_text(limit)} "
        f"limit.\nAt the limit it is restarted and its variables are lost. {_more_memory(memory)}\n"
        "(The figure includes memory-mapped files, which are no danger.)"
    )


def grown(before: int, memory: ResourceLimits) -> Notice:
    now = memory_text(memory.limit or before)
    most = " That is the most allowed here." if memory.limit == memory.ceiling else ""
    return Notice(f"This kernel neared its memory limit of {memory_text(before)}, so that was raised to {now}.{most}")


def unreachable(node: str, since: float) -> str:
    where = f"its pod on node {node}" if node else "its pod"
    return (
        f"This kernel cannot be reached: {where} has not answered since {clock_time(since)}. If it comes back, it "
        "carries on with its variables. If Kubernetes gives it up, a new kernel starts without them. "
        "You can wait, or change to another kernel."
    )


def home_full(error: str) -> Notice:
    return Notice(
        f"The disk that holds your home folder is full ({error}). So this kernel runs without your IPython profile "
        "and history. Delete some files, and then restart the kernel."
    )


def home_replaced(home: str) -> Notice:
    return Notice(
        f"Your home folder, {home}, is a new one, because its volume claim was deleted from outside the gateway. "
        "If files are missing, ask an operator whether they can be restored."
    )


def output_too_large(size: int, limit: int) -> Notice:
    return Notice(
        f"An output of {_size(size)} was dropped, because the most for one is {memory_text(limit)} (max_output_size). "
        "Show less of it, or write it to a file."
    )


def too_many_parts(limit: int) -> Notice:
    return Notice(f"A message from the kernel was dropped, because it had over {limit:,} parts. Send fewer buffers.")


def output_dropped(count: int, size: int, *, offline: bool) -> Notice:
    what = f"{count:,} outputs ({_size(size)}) were" if count > 1 else f"An output of {_size(size)} was"
    if offline:
        why = "while this notebook was disconnected, for lack of room in the gateway"
        return Notice(f"{what} dropped {why} (max_offline_output). Run the cell again to see everything.")
    why = "because this notebook was too far behind the kernel"
    return Notice(f"{what} dropped {why} (max_output_backlog). Print less, or write it to a file.")


def clock_time(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, timezone.utc):%H:%M} UTC"


def day_and_time(moment: float) -> str:
    return f"{clock_time(moment)} on {datetime.fromtimestamp(moment, timezone.utc):%Y-%m-%d}"


def _size(size: int) -> str:
    return f"{size / MIB:.1f}Mi" if size >= MIB else f"{size:,} bytes"


def _action(suspend: bool) -> str:
    return "suspended" if suspend else "shut down"


def _more_memory(memory: ResourceLimits) -> str:
    if memory.is_fixed:
        return "For more, change to a kernel with more memory. If the list has none, ask an operator."
    if memory.ceiling and (memory.limit or 0) >= memory.ceiling:
        return f"That is the most allowed here. Use less, or ask an operator to raise {memory_ceiling_name(memory)}."
    more = min(2 * (memory.limit or 2**31), memory.ceiling or MAX_MEMORY)
    ceiling = f" (up to {memory_text(memory.ceiling)})" if memory.ceiling else ""
    return f"To get more, run `%kernel memory {memory_text(more)}`{ceiling}."
