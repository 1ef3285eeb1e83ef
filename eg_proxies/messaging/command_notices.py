"""The answers to `%kernel`."""

import math
from dataclasses import replace

from eg_proxies.config.parsing.durations import duration_label
from eg_proxies.config.parsing.quantities import MIB, memory_text
from eg_proxies.config.policy import ResourceLimits
from eg_proxies.messaging.notices import Notice, clock_time, day_and_time
from eg_proxies.messaging.variable_notices import ONLY_PYTHON, amount, fate, not_kept
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.variables import Variables

REFUSED = "KernelCommandError"
CALLED_OFF = Notice("The command was interrupted, and nothing has changed.", "KeyboardInterrupt")
ASKED_TO_SLEEP = Termination(Cause.CULLED, "This kernel was suspended by %kernel sleep.")
ALREADY_ASLEEP = Notice("This kernel has no pod already. Run any cell to wake it.")


def fell_asleep(termination: Termination, home: str) -> Notice:
    return Notice(
        f"This kernel is asleep. {fate(termination.variables, home, verb='are gone')} Run any cell to wake it."
    )


def idle_timeout_set(timeout: float, *, suspends: bool) -> Notice:
    if not timeout:
        return Notice("This kernel now has no idle timeout.")
    return Notice(f"This kernel now {'sleeps' if suspends else 'is shut down'} after {duration_label(timeout)} idle.")


# %kernel memory


def limit_in_place(limit: int) -> Notice:
    return Notice(f"The memory limit is now {memory_text(limit)}. Nothing was lost.")


def limit_at_wake(limit: int) -> Notice:
    return Notice(f"The memory limit will be {memory_text(limit)} when this kernel wakes.")


def moving(limit: int) -> Termination:
    """It stays true if no pod with that limit is found."""
    return Termination(Cause.RESIZED, f"This kernel gave up its pod for `%kernel memory {memory_text(limit)}`.")


def limit_by_move(limit: int, variables: Variables | None, home: str) -> Notice:
    what = f"This kernel was moved to a new pod, with a memory limit of {memory_text(limit)}."
    return Notice(f"{what} {fate(variables, home)}")


def limit_waits(limit: int, why_not_in_place: str, variables: Variables | None) -> Notice:
    if variables is None:
        why = "This kernel does not save its variables (save_variables is off)."
    else:
        why = variables.failure or f"A move to a new pod would lose variables.{not_kept(variables)}"
    return Notice(
        f"The memory limit of {memory_text(limit)} waits for the next restart, because {why_not_in_place}. {why} "
        "Nothing was lost. To get the new limit now, restart the kernel, which empties it."
    )


def move_failed(limit: int, why: str, *, is_saved: bool) -> Notice:
    """With no `why`, the wait was interrupted."""
    variables = "Its variables are saved, and come back at your next cell." if is_saved else "Its variables are lost."
    text = f"No pod with {memory_text(limit)} was started. {why or 'The wait was interrupted.'}"
    return Notice(f"{text}\nThis kernel keeps its earlier limit. {variables}", REFUSED)


# %kernel: one line for each subject


def status(state: str, memory: str, sleep: str, variables: str, usage: str) -> Notice:
    return Notice(f"State:     {state}\nMemory:    {memory}\nSleep:     {sleep}\nVariables: {variables}\n{usage}")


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


def sleep_line(timeout: float, most: float, now: float, *, suspends: bool, only_when_closed: bool) -> str:
    if not timeout:
        return "It has no idle timeout."
    what = f"It {'sleeps' if suspends else 'is shut down'} after {duration_label(timeout)} idle"
    at = clock_time(now + timeout) if timeout < 12 * 3600 else day_and_time(now + timeout)
    when = "once its notebook is closed" if only_when_closed else f"at {at} if nothing more is run"
    return f"{what}: {when}." + (f" You can ask for up to {duration_label(most)}." if timeout < most < math.inf else "")


def age_line(at: float, *, suspends: bool) -> str:
    return f" At {day_and_time(at)} it reaches its maximum age, and {'sleeps' if suspends else 'is shut down'} anyway."


def kept_until(at: float | None) -> str:
    return f"If it is not woken, it is shut down at {day_and_time(at)}." if at else "It is kept until it is shut down."


def would_survive(variables: Variables | None, *, is_python: bool) -> str:
    if variables is None:
        return f"None would survive a sleep. {'This kernelspec has save_variables off.' if is_python else ONLY_PYTHON}"
    if variables.failure:
        return f"None would survive a sleep now. {variables.failure}"
    return f"{amount(variables)} would survive a sleep.{not_kept(variables)}"


def are_saved(variables: Variables | None) -> str:
    if variables is None or variables.failure:
        return f"None are saved. {variables.failure if variables else ''}".rstrip()
    return f"Saved {amount(variables)}.{not_kept(variables)}"
