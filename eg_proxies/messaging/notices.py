"""What the notebook's user reads: the cause, then the remedy."""

from dataclasses import dataclass

from eg_proxies.config.parsing.durations import duration_label
from eg_proxies.config.parsing.quantities import MIB, memory_text
from eg_proxies.config.policy import ResourceLimits
from eg_proxies.kernel.idleness import Deadline
from eg_proxies.model.causes import Cause, Termination

_LOST = "Variables, background jobs and files outside volumes"
_ERROR_NAMES = {
    Cause.OOM_KILLED: "KernelOutOfMemory",
    Cause.EVICTED: "KernelEvicted",
    Cause.PREEMPTED: "KernelPreempted",
    Cause.CULLED: "KernelCulled",
}


@dataclass(frozen=True)
class Notice:
    text: str
    error: str = ""  # the name of a red error; without one it is a line on stderr


def died(ending: Termination, memory: ResourceLimits, stopped_after: int = 0) -> Notice:
    outcome = "The kernel was restarted."
    if stopped_after:
        outcome = (
            f"It died {stopped_after} times in a row soon after starting, so automatic restarts have stopped. "
            "Running a cell tries again."
        )
    text = f"{ending.message}\n{outcome}\n{_LOST} are lost."
    if ending.cause is Cause.OOM_KILLED:
        text += "\n" + _more_memory(memory)
    elif ending.cause in (Cause.EVICTED, Cause.PREEMPTED, Cause.NODE_LOST, Cause.DELETED):
        text += "\nYour code was not the cause: run your cells again."
    return Notice(text, _ERROR_NAMES.get(ending.cause, "KernelDied"))


def stopped(ending: Termination) -> Notice:
    return Notice(f"{ending.message} {_LOST} are lost.", _ERROR_NAMES.get(ending.cause, "KernelStopped"))


def start_failed(why: str) -> Notice:
    return Notice(f"The kernel could not be started. {why}\nRun a cell or restart to try again.", "KernelStartFailed")


def retrying(ending: Termination) -> Notice:
    return Notice(f"{ending.message}\nStarting the kernel again. {_LOST} are lost.", "KernelStartFailed")


def culled(deadline: Deadline, suspend: bool) -> Termination:
    rule = "it reached its maximum age of" if deadline.by_age else "it was idle for"
    return Termination(
        Cause.CULLED, f"This kernel was {_action(suspend)} because {rule} {duration_label(deadline.limit)}."
    )


def cull_warning(deadline: Deadline, left: float, suspend: bool) -> Notice:
    when = f"will be {_action(suspend)} in {duration_label(left)}"
    if deadline.by_age:
        return Notice(
            f"This kernel {when}, at its maximum age of {duration_label(deadline.limit)}. {_LOST} will be gone."
        )
    return Notice(f"This kernel is idle and {when}. {_LOST} will be gone. Run any cell to keep it.")


def woken(ending: Termination, idle: float) -> Notice:
    return Notice(f"{ending.message} Waking it after {duration_label(idle)} idle. {_LOST} are gone.")


def memory_warning(used: int, limit: int, memory: ResourceLimits) -> Notice:
    return Notice(
        f"Memory warning: this kernel is using {used // MIB}Mi, {used / limit:.0%} of its {memory_text(limit)} "
        f"limit. At the limit it is restarted and its variables are lost. {_more_memory(memory)}"
    )


def _action(suspend: bool) -> str:
    return "suspended" if suspend else "shut down"


def _more_memory(memory: ResourceLimits) -> str:
    if memory.ceiling and memory.limit == memory.ceiling:
        return "That is the most that KERNEL_MEMORY_LIMIT may ask for here: an operator can raise max_memory_limit."
    ceiling = f" (up to {memory_text(memory.ceiling)})" if memory.ceiling else ""
    return f"For more, start a new kernel with a higher KERNEL_MEMORY_LIMIT{ceiling}."
