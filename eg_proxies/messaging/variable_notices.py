"""The sentences about a kernel's variables and files, of which the notices are made.

`home` is where the kernel's pods mount the user's home, and is empty for a kernel that has none.
"""

from collections.abc import Sequence

from eg_proxies.model.causes import Cause
from eg_proxies.model.variables import Files, Shortfall, Variables

CANNOT_SAVE = "Only Python and R kernels can save their variables."
SAVING_IS_OFF = "This kernel does not save its variables (save_variables is off)."
HOW_TO_RESTORE = "What could not be loaded is still saved. Mend the cause, and then run `%kernel restore`."
MAX_SHOWN = 10  # of a list in a notice. `%kernel` shows all.

_ALL = "Variables, background jobs and files outside volumes"
_ALL_BUT_FILES = "Variables and background jobs"
_IN_PART = "kept without "  # as a kernel begins that reason
_REMEDIES = {
    Shortfall.STORE: "Tell an operator.",
    Shortfall.SESSION: "Tell an operator.",
    Shortfall.ROOM: "Delete large {what}, shut down sleeping kernels of yours, or ask an operator for more room.",
    Shortfall.TIME: "Delete large {what}, or ask an operator to raise save_timeout.",
    Shortfall.MEMORY: "Delete variables that you no longer need, to leave memory for the save.",
    Shortfall.VALUE: "Store what you need of them in a file, and then delete them.",
    Shortfall.KERNEL: "",
}


def fate(variables: Variables | None, home: str, cause: Cause | None = None, verb: str = "are lost") -> str:
    """What went with a pod, and what did not. If nothing was lost, it speaks of no loss."""
    if variables is None:
        return f"{_ALL} {verb}.{_kept(home, cause)}"
    files = variables.files
    if variables.failure or variables.only_files:
        what = f"{_ALL_BUT_FILES} {verb}." if has_files(variables) else f"{_ALL} {verb}.{_kept(home, cause)}"
        if not variables.failure:
            what += f" {summary(variables)}"
        elif files and files.count:
            what += f" {_verb(variables)} {files_amount(files)}."
        operator = "Tell an operator." if variables.failure and needs_operator(variables) else ""
        return sentences(what, variables.failure, operator, _how_to_restore(variables), *variables.remarks)
    lost_files = "" if has_files(variables) else f"Files outside volumes {verb}.{_kept(home, cause)}"
    lines = sentences(summary(variables), _how_to_restore(variables)), sentences(ended(variables.ended), lost_files)
    return "\n".join(filter(None, (*lines, *variables.remarks)))


def forecast(home: str, *, saves_variables: bool, saves_files: bool, why_not: str = "") -> str:
    """The same before a sleep or a shutdown. `why_not` is the reason for saving no variables."""
    if saves_variables and saves_files:
        return "Its variables and files will be saved. Any background job or widget will end."
    if saves_variables:
        return f"Its variables will be saved. Background jobs and files outside volumes will be gone.{_kept(home)}"
    if saves_files:
        return sentences(f"Its files will be saved. {_ALL_BUT_FILES} will be gone.", why_not)
    return sentences(f"{_ALL} will be gone.{_kept(home)}", why_not)


def has_files(variables: Variables) -> bool:
    """Whether nothing says that the files are lost. What another gateway's rescue holds is known only at the wake."""
    return variables.files is not None or not (variables.is_counted or variables.failure)


def summary(variables: Variables) -> str:
    """What was saved or restored, and what was left out."""
    if not variables.is_counted:
        return f"Its {'files' if variables.only_files else 'variables'} were saved."
    parts = [] if variables.only_files else [amount(variables)]
    if variables.files and variables.files.count:
        parts.append(files_amount(variables.files))
    return sentences(f"{_verb(variables)} {' and '.join(parts)}." if parts else "", not_kept(variables))


def amount(variables: Variables) -> str:
    return f"{variables.count:,} variable{'' if variables.count == 1 else 's'} ({size_label(variables.size)})"


def files_amount(files: Files) -> str:
    packages = ", with installed packages" if files.has_packages else ""
    return f"{files.count:,} file{'' if files.count == 1 else 's'} ({size_label(files.size)}{packages})"


def not_kept(variables: Variables, label: str = "Not kept", *, in_full: bool = False) -> str:
    """A value that comes back without a part of it is listed by itself, so that the label stays true."""
    lost: list[str] = []
    partial: list[str] = []
    for name, why in variables.left_out:
        (partial if why.startswith(_IN_PART) else lost).append(f"{name} ({why.removeprefix('kept ')})")
    unnamed = (variables.unnamed, 0) if lost else (0, variables.unnamed)
    return sentences(_listed(label, lost, unnamed[0], in_full), _listed("Kept in part", partial, unnamed[1], in_full))


def ended(what: Sequence[str], label: str = "Ended with the old pod", *, in_full: bool = False) -> str:
    return _listed(label, what, 0, in_full)


def sentences(*each: str) -> str:
    """Join those that are not empty."""
    return " ".join(filter(None, map(str.strip, each)))


def cause_of_shortfall(variables: Variables) -> str:
    if variables.shortfall is Shortfall.STORE and not variables.failure:
        return "The store for saved variables does not answer."
    return variables.failure or not_kept(variables, "These cannot be saved")


def why_not_saved(variables: Variables) -> str:
    """Why a save is not whole, and what its user can do."""
    return sentences(cause_of_shortfall(variables), remedy(variables))


def remedy(variables: Variables) -> str:
    """What its user can do about a save that fell short. Variables and files share its room and its time."""
    if not variables.shortfall:
        return ""
    return _REMEDIES[variables.shortfall].format(what="files" if variables.only_files else "variables or files")


def needs_operator(variables: Variables | None) -> bool:
    return variables is not None and variables.shortfall in (Shortfall.STORE, Shortfall.SESSION, Shortfall.ROOM)


def progress(verb: str, done: int, total: int, only_files: bool = False) -> str:
    what = f"{verb} {'files' if only_files else 'variables'}"
    return f"{what}: {size_label(done)} of {size_label(max(done, total))}" if total else what


def size_label(size: int) -> str:
    for unit, factor in (("GB", 10**9), ("MB", 10**6)):
        if size >= 0.9995 * factor:
            return f"{size / factor:.3g} {unit}"
    return f"{max(1, round(size / 1000))} kB"


def _listed(label: str, items: Sequence[str], unnamed: int, in_full: bool) -> str:
    shown = items if in_full else items[:MAX_SHOWN]
    more = f", and {count:,} more" if (count := len(items) - len(shown) + unnamed) else ""
    where = ", which `%kernel` lists" if len(shown) < len(items) else ""
    return f"{label}: {', '.join(shown)}{more}{where}." if shown else ""


def _verb(variables: Variables) -> str:
    return "Restored" if variables.is_restored else "Saved"


def _how_to_restore(variables: Variables) -> str:
    return HOW_TO_RESTORE if variables.has_leftover else ""


def _kept(home: str, cause: Cause | None = None) -> str:
    """A pod that someone has deleted may have gone with its whole namespace."""
    unless = ", unless it was deleted too" if cause is Cause.DELETED else ""
    return f" Files in your home folder, {home}, are kept{unless}." if home else ""
