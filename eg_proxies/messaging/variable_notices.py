"""The sentences about a kernel's variables, of which the notices are made.

`home` is where the kernel's pods mount the user's home, and is empty for a kernel that has none.
"""

from eg_proxies.model.causes import Cause
from eg_proxies.model.variables import Shortfall, Variables

ONLY_PYTHON = "Only Python kernels can save their variables."
SAVING_IS_OFF = "This kernel does not save its variables (save_variables is off)."
HOW_TO_RESTORE = "What could not be loaded is still saved. Mend the cause, and then run `%kernel restore`."

_ALL = "Variables, background jobs and files outside volumes"
_REMEDIES = {
    Shortfall.STORE: "Tell an operator.",
    Shortfall.SESSION: "Tell an operator.",
    Shortfall.ROOM: "Delete large variables, shut down sleeping kernels of yours, or ask an operator for more room.",
    Shortfall.TIME: "Delete large variables, or ask an operator to raise save_timeout.",
    Shortfall.MEMORY: "Delete variables that you no longer need, to leave memory for the save.",
    Shortfall.VALUE: "Store what you need of them in a file, and then delete them.",
    Shortfall.KERNEL: "",
}


def fate(variables: Variables | None, home: str, cause: Cause | None = None, verb: str = "are lost") -> str:
    """What went with a pod, and what did not."""
    if variables is None:
        return f"{_ALL} {verb}.{_kept(home, cause)}"
    if variables.failure:
        what = f"{_ALL} {verb}.{_kept(home, cause)} {variables.failure}"
        return f"{what}{' Tell an operator.' * needs_operator(variables)}{_how_to_restore(variables)}"
    rest = f"Background jobs and files outside volumes ended with the old pod.{_kept(home, cause)}"
    return f"{summary(variables)}{_how_to_restore(variables)}\n{rest}"


def forecast(home: str, *, saves: bool, is_python: bool) -> str:
    """The same before a sleep."""
    if saves:
        return f"Its variables will be saved. Background jobs and files outside volumes will be gone.{_kept(home)}"
    return f"{_ALL} will be gone.{_kept(home)}{'' if is_python else f' {ONLY_PYTHON}'}"


def summary(variables: Variables) -> str:
    verb = "Restored" if variables.is_restored else "Saved"
    return f"{verb} {amount(variables)}.{not_kept(variables)}" if variables.is_counted else "Its variables were saved."


def amount(variables: Variables) -> str:
    return f"{variables.count:,} variable{'' if variables.count == 1 else 's'} ({size_label(variables.size)})"


def not_kept(variables: Variables, label: str = "Not kept") -> str:
    more = f", and {variables.unnamed:,} more" if variables.unnamed else ""
    named = ", ".join(f"{name} ({why})" for name, why in variables.left_out)
    return f" {label}: {named}{more}." if named else ""


def cause_of_shortfall(variables: Variables) -> str:
    if variables.shortfall is Shortfall.STORE and not variables.failure:
        return "The store for saved variables does not answer."
    return variables.failure or not_kept(variables, "These cannot be saved").strip()


def why_not_saved(variables: Variables) -> str:
    """Why a save is not whole, and what its user can do."""
    return f"{cause_of_shortfall(variables)} {_REMEDIES[variables.shortfall] if variables.shortfall else ''}".strip()


def needs_operator(variables: Variables | None) -> bool:
    return variables is not None and variables.shortfall in (Shortfall.STORE, Shortfall.SESSION, Shortfall.ROOM)


def progress(verb: str, done: int, total: int) -> str:
    return f"{verb} variables: {size_label(done)} of {size_label(max(done, total))}" if total else f"{verb} variables"


def size_label(size: int) -> str:
    for unit, factor in (("GB", 10**9), ("MB", 10**6)):
        if size >= 0.9995 * factor:
            return f"{size / factor:.3g} {unit}"
    return f"{max(1, round(size / 1000))} kB"


def _how_to_restore(variables: Variables) -> str:
    return f" {HOW_TO_RESTORE}" if variables.has_leftover else ""


def _kept(home: str, cause: Cause | None = None) -> str:
    """A pod that someone has deleted may have gone with its whole namespace."""
    unless = ", unless it was deleted too" if cause is Cause.DELETED else ""
    return f" Files in your home folder, {home}, are kept{unless}." if home else ""
