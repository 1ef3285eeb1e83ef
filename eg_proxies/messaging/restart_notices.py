"""What a notebook's user reads about a restart that was refused, or that has not kept every file."""

from collections.abc import Sequence
from dataclasses import replace

from eg_proxies.messaging.notices import clock_time
from eg_proxies.messaging.variable_notices import HOW_TO_RESTORE, needs_operator, not_kept, remedy, sentences
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.news import News
from eg_proxies.model.notice import Code, Notice
from eg_proxies.model.variables import Variables

RESTARTED = Termination(Cause.RESTARTED, "This kernel was restarted.")
START_WITHOUT_VARIABLES = "A restart starts it empty."
START_WITHOUT_FILES = "To start without them, restart the kernel, and once more if that is refused."


def refusal(files: Variables) -> Termination:
    """`files` says why they were not stored."""
    cause = files.failure or not_kept(files, "These files cannot be saved", in_full=True)
    return not_restarted(sentences(cause, remedy(files)))


def not_restarted(why: str) -> Termination:
    return Termination(Cause.RESTARTED, f"The restart was refused. {why}")


def way_out(until: float | None) -> str:
    """`until` is when a second press stops going ahead, and None once it has."""
    if until is None:
        return "Restart the kernel to try again."
    return f"Restart again before {clock_time(until)} to go ahead, without the files that cannot be saved."


def of_news(news: Sequence[News], later: Notice | None, until: float | None) -> Notice:
    """Tell the news of restarts that a page has not heard, before whatever else it has to hear."""
    refused = next((each for each in reversed(news) if each.was_refused), None)
    lines = _about_files([each for each in news if not each.was_refused])
    if refused:
        still = "" if later else f"\nThe kernel still has its variables and files. {way_out(until)}"
        lines.append(f"{refused.termination.message}{still}")
    asks_operator = any(needs_operator(each.variables) for each in news)
    if later:
        text = "\n".join([*lines, later.text])
        return replace(later, text=text, needs_operator=later.needs_operator or asks_operator)
    if refused:
        return Notice(Code.RESTART_REFUSED, "\n".join(lines), "RestartRefused", asks_operator)
    code = Code.FILES_LOST if any(each.lost_files for each in news) else Code.RESTARTED
    return Notice(code, "\n".join(lines), "FilesLost", asks_operator)


def _about_files(news: Sequence[News]) -> list[str]:
    """A restore reports again what its save left out, and that is named once."""
    named: set[tuple[str, str]] = set()
    lines = []
    for each in news:
        files, told = each.variables or Variables(), ""
        if each.lost_files and files.files is None:
            cause = files.failure if files.only_files else ""
            told = sentences("Its files outside volumes were not kept.", cause)
        elif each.lost_files:
            told = not_kept(replace(files, left_out=tuple(p for p in files.left_out if p not in named)), in_full=True)
            named.update(files.left_out)
        if told := sentences(told, HOW_TO_RESTORE * (files.has_leftover and files.only_files), *files.remarks):
            lines.append(f"{each.termination.message} {told}")
    return list(dict.fromkeys(lines))
