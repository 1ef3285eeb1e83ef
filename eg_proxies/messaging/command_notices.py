"""The answers to `%kernel`."""

import math
from dataclasses import replace

from eg_proxies.config.parsing.durations import duration_label
from eg_proxies.config.parsing.quantities import MIB, memory_text
from eg_proxies.config.policy import ResourceLimits
from eg_proxies.messaging.notices import clock_time, day_and_time
from eg_proxies.messaging.variable_notices import (
    amount,
    cause_of_shortfall,
    ended,
    fate,
    files_amount,
    has_files,
    needs_operator,
    not_kept,
    remedy,
    sentences,
    why_not_saved,
)
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.errors import Refusal
from eg_proxies.model.notice import Code, Notice
from eg_proxies.model.variables import Leftover, Variables

REFUSED = "KernelCommandError"
CALLED_OFF = Notice(Code.INTERRUPTED, "The command was interrupted, and nothing has changed.", "KeyboardInterrupt")
ASKED_TO_SLEEP = Termination(Cause.CULLED, "This kernel was suspended by %kernel sleep.")
ALREADY_ASLEEP = Notice(Code.ASLEEP, "This kernel has no pod already. Run any cell to wake it.")
_NO_FILES = "It has changed none outside volumes."


def refused(refusal: Refusal) -> Notice:
    return Notice(Code.COMMAND_REFUSED, str(refusal), REFUSED, refusal.needs_operator)


def idle_timeout_set(timeout: float, *, suspends: bool) -> Notice:
    what = f"{'sleeps' if suspends else 'is shut down'} after {duration_label(timeout)} idle"
    return Notice(Code.IDLE_TIMEOUT_SET, f"This kernel now {what if timeout else 'has no idle timeout'}.")


# %kernel sleep, and %kernel restore


def fell_asleep(variables: Variables | None, home: str) -> Notice:
    """It is the cell's own output, which cannot be rewritten later, so it tells only what has happened."""
    text = f"This kernel went to sleep. {fate(variables, home, verb='are gone')}"
    code = Code.ASLEEP if variables and variables.is_whole else Code.STATE_LOST
    return Notice(code, text, needs_operator=needs_operator(variables))


def stays_awake(variables: Variables) -> Notice:
    lose = "all its variables" if variables.failure or variables.only_files else "those"
    text = f"{why_not_saved(variables)}\nSo this kernel stays awake, and nothing was lost."
    text += f" To sleep and lose {lose}, run `%kernel sleep force`."
    return Notice(Code.KEPT_AWAKE, text, REFUSED, needs_operator(variables))


def restored(results: list[Variables]) -> Notice:
    """It is an error while anything is still missing, so that no cell behind it runs without that."""
    lines = list(filter(None, (each.failure or _brought(each) for each in results))) or ["Nothing was restored."]
    if is_left := any(each.has_leftover for each in results):
        lines.append("What is missing is still saved. Mend the cause, and run `%kernel restore` again.")
    is_error = is_left or any(each.failure for each in results)
    return Notice(Code.RESTORED, "\n".join(lines), REFUSED if is_error else "", any(map(needs_operator, results)))


def _brought(result: Variables) -> str:
    parts = [amount(result)] if result.count else []
    if result.files and result.files.count:
        parts.append(files_amount(result.files))
    what = f"Restored {' and '.join(parts)}." if parts else ""
    return sentences(what, not_kept(result, "Not restored", in_full=True), *result.remarks)


def nothing_to_restore(last: Variables | None, *, is_running: bool) -> Notice:
    """`last` is what became of the last pod's variables. What it lacks is in no save, so it is gone for good."""
    lost = last.failure or not_kept(last, in_full=True) if last else ""
    if lost:
        text = f"{lost}\nThat is in no save, so it cannot be restored. Run the cells that made it again."
    else:
        text = "No wake has left anything in a save, so there is nothing to restore."
    return Notice(Code.RESTORED, text if is_running else f"{text} Run any cell to wake this kernel.")


# %kernel memory


def _granted(limit: int, request: int | None) -> str:
    """A node sets aside only the request. The rest of the limit can be had while other pods leave it free."""
    is_partial = request and request < limit
    return memory_text(limit) + (f", of which its node has reserved {memory_text(request or 0)}" if is_partial else "")


def limit_in_place(limit: int, request: int | None) -> Notice:
    return Notice(Code.LIMIT_SET, f"This kernel's memory limit is now {_granted(limit, request)}. Nothing was lost.")


def limit_for_running_cell(limit: int, request: int | None) -> Notice:
    return Notice(Code.LIMIT_SET, f"The running cell now has a memory limit of {_granted(limit, request)}.")


def lower_limit_waits(limit: int, why_not_in_place: str, *, saves: bool) -> Notice:
    sooner = "run `%kernel sleep`" if saves else "restart the kernel, which empties it"
    return Notice(
        Code.LIMIT_WAITS,
        f"The lower limit of {memory_text(limit)} waits for this kernel's next pod, because {why_not_in_place}. "
        f"Nothing was lost. To give the memory back now, {sooner}.",
    )


def limit_after_running_cell(limit: int, why_not_in_place: str) -> Notice:
    return Notice(
        Code.LIMIT_WAITS,
        f"The cell that is running cannot have {memory_text(limit)}, because {why_not_in_place}. The kernel's next pod "
        "will have it. To move there without waiting for that cell, interrupt the kernel, and run this command again.",
    )


def limit_at_wake(limit: int) -> Notice:
    return Notice(Code.LIMIT_SET, f"The memory limit will be {memory_text(limit)} when this kernel wakes.")


def moving(limit: int) -> Termination:
    """It stays true if no pod with that limit is found."""
    return Termination(Cause.RESIZED, f"This kernel gave up its pod for `%kernel memory {memory_text(limit)}`.")


def limit_by_move(limit: int, request: int | None, variables: Variables | None, home: str) -> Notice:
    what = f"This kernel was moved to a new pod, with a memory limit of {_granted(limit, request)}."
    if variables is None or variables.failure:
        return Notice(Code.STATE_LOST, f"{what} {fate(variables, home)}", REFUSED, needs_operator(variables))
    return Notice(Code.LIMIT_SET, f"{what} {fate(variables, home)}")


def limit_waits(limit: int, why_not_in_place: str, variables: Variables) -> Notice:
    """It is an error if the save fell short. A kernel that never saves has done all that it can."""
    return Notice(
        Code.LIMIT_WAITS,
        f"The memory limit of {memory_text(limit)} waits for this kernel's next pod, because {why_not_in_place}, and a "
        f"move would lose variables. {why_not_saved(variables)}\n"
        "Nothing was lost. To get the new limit now, restart the kernel, which empties it.",
        REFUSED if variables.shortfall else "",
        needs_operator(variables),
    )


def move_failed(limit: int, why: str, *, is_saved: bool) -> Notice:
    """With no `why`, the wait was interrupted."""
    variables = "Its variables are saved, and come back at your next cell." if is_saved else "Its variables are lost."
    text = f"No pod with {memory_text(limit)} was started. {why or 'The wait was interrupted.'}"
    code = Code.START_FAILED if is_saved else Code.STATE_LOST
    return Notice(code, f"{text}\nThis kernel keeps its earlier limit. {variables}", REFUSED, bool(why))


def cannot_measure(limit: int, *, saves: bool) -> str:
    what = f"This kernel's use of memory cannot be measured, so a limit of {memory_text(limit)} could end it."
    first = "Run `%kernel sleep` first," if saves else "Run `%kernel sleep force` first, which loses all its variables,"
    return f"{what} {first} and then this command again."


# %kernel: one line for each subject


def status(lines: dict[str, str], usage: str) -> Notice:
    """A subject of which there is nothing to say gets no line."""
    shown = (f"{f'{subject}:':<11}{line}" for subject, line in lines.items() if line)
    return Notice(Code.STATUS, "\n".join((*shown, usage)))


def running(pod: str, since: float) -> str:
    return f"Running in pod {pod} since {day_and_time(since)}."


def podless(since: float, failure: str) -> str:
    state = f"It has no pod. {failure}" if failure else f"Asleep since {day_and_time(since)}, with no pod."
    return f"{state} Run any cell to {'try again' if failure else 'wake it'}."


def memory_line(used: int | None, memory: ResourceLimits, next_limit: int | None, *, is_running: bool) -> str:
    if not is_running:
        use, memory = "None used.", replace(memory, limit=next_limit or memory.limit)
    else:
        use = "Its use cannot be measured." if used is None else f"{used // MIB}Mi used."
    limit = f"The limit is {memory_text(memory.limit)}" if memory.limit else "There is no limit"
    if next_limit and next_limit != memory.limit:
        limit += f" ({memory_text(next_limit)} in its next pod)"
    ceiling = f"the ceiling is {memory_text(memory.ceiling)}" if memory.ceiling else "there is no ceiling"
    return f"{use} {limit}, and {'it is fixed' if memory.is_fixed else ceiling}."


def sleep_line(timeout: float, most: float, now: float, *, suspends: bool, only_when_closed: bool, work: str) -> str:
    """`work` is the sentence about a thread or a process that keeps the kernel awake, if one does."""
    if not timeout:
        return "It has no idle timeout."
    what = f"It {'sleeps' if suspends else 'is shut down'} after {duration_label(timeout)} idle"
    at = clock_time(now + timeout) if timeout < 12 * 3600 else day_and_time(now + timeout)
    when = "once its notebook is closed" if only_when_closed else f"at {at} if nothing more is run"
    if work:
        when = f"once {'its notebook is closed and ' * only_when_closed}its background work has been over for that long"
    more = f"You can ask for up to {duration_label(most)}." if timeout < most < math.inf else ""
    return sentences(f"{what}: {when}.", work, "" if suspends else "Nothing is saved then.", more)


def age_line(at: float, *, suspends: bool) -> str:
    return f" At {day_and_time(at)} it reaches its maximum age, and {'sleeps' if suspends else 'is shut down'} anyway."


def kept_until(at: float | None) -> str:
    return f"If it is not woken, it is shut down at {day_and_time(at)}." if at else "It is kept until it is shut down."


def would_keep(trial: Variables, why_off: str, home: str) -> dict[str, str]:
    """The lines about a running kernel's state. Only a wake shows what loads, so they speak of what can be saved.

    `why_off` is the reason if the kernel saves no variables.
    """
    files = "Those outside volumes are not saved." + (f" Your home folder, {home}, is kept." if home else "")
    if trial.files:
        files = f"{files_amount(trial.files)} outside volumes can be saved." if trial.files.count else _NO_FILES
    if why_off:
        variables = f"None can be saved. {why_off}"
    elif trial.failure:
        variables = "They cannot be saved now."
    else:
        variables = sentences(f"{amount(trial)} can be saved.", *trial.remarks)
    obstacle = ""
    if trial.shortfall:
        cause = cause_of_shortfall(replace(trial, left_out=()))
        obstacle = sentences("Not all can be saved now, so the kernel would stay awake.", cause, remedy(trial))
    return {
        "Variables": variables,
        "Files": "" if trial.shortfall and not trial.files else files,
        "Losses": sentences(
            not_kept(trial, "These cannot be saved", in_full=True),
            ended(trial.ended, "A sleep would end", in_full=True),
        ),
        "Obstacle": obstacle,
    }


def has_kept(saved: Variables | None) -> dict[str, str]:
    """The same lines for a kernel with no pod."""
    if saved is None or saved.failure or saved.only_files:
        variables = sentences("None are saved.", saved.failure if saved else "")
    else:
        variables = f"Saved {amount(saved)}." if saved.is_counted else "They were saved."
    files = "" if saved and has_files(saved) else "None outside volumes are saved."
    if saved and saved.files:
        files = f"Saved {files_amount(saved.files)}." if saved.files.count else _NO_FILES
    return {"Variables": variables, "Files": files, "Losses": losses(saved)}


def losses(variables: Variables | None) -> str:
    """All that went with the last pod, of which its notice has shown only the first."""
    return sentences(not_kept(variables, in_full=True), ended(variables.ended, in_full=True)) if variables else ""


def left_over(leftovers: tuple[Leftover, ...]) -> str:
    names = ", ".join(
        dict.fromkeys(name for each in leftovers for name in each.names or ["some of an earlier pod's variables"])
    )
    return f"Still saved, for `%kernel restore`: {names}." if names else ""
