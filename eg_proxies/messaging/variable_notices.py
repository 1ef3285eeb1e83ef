"""The sentences about a kernel's variables, of which the notices are made.

`home` is where the kernel's pods mount the user's home, and is empty for a kernel that has none.
"""

from eg_proxies.model.causes import Cause
from eg_proxies.model.variables import Variables

ONLY_PYTHON = "Only Python kernels can save their variables."

_ALL = "Variables, background jobs and files outside volumes"


def fate(variables: Variables | None, home: str, cause: Cause | None = None, verb: str = "are lost") -> str:
    """What went with a pod, and what did not."""
    if variables is None or variables.failure:
        return f"{_ALL} {verb}.{_kept(home, cause)} {variables.failure if variables else ''}".rstrip()
    rest = f"Background jobs and files outside volumes ended with the old pod.{_kept(home, cause)}"
    return f"{summary(variables)}\n{rest}"


def forecast(home: str, *, saves: bool, is_python: bool) -> str:
    """The same before a sleep."""
    if saves:
        return f"Its variables will be saved. Background jobs and files outside volumes will be gone.{_kept(home)}"
    return f"{_ALL} will be gone.{_kept(home)}{'' if is_python else f' {ONLY_PYTHON}'}"


def summary(variables: Variables) -> str:
    return f"{'Restored' if variables.is_restored else 'Saved'} {amount(variables)}.{not_kept(variables)}"


def amount(variables: Variables) -> str:
    return f"{variables.count:,} variable{'' if variables.count == 1 else 's'} ({size_label(variables.size)})"


def not_kept(variables: Variables) -> str:
    more = f", and {variables.unnamed:,} more" if variables.unnamed else ""
    named = ", ".join(f"{name} ({why})" for name, why in variables.left_out)
    return f" Not kept: {named}{more}." if named else ""


def failure(verb: str, why: str, *, needs_operator: bool) -> str:
    return f"The variables could not be {verb}, because {why}.{' Tell an operator.' if needs_operator else ''}"


def still_saved(failed: Variables) -> str:
    return f"{failed.failure} The save is kept for another try, unless you restart the kernel, which starts it empty."


def progress(verb: str, done: int, total: int) -> str:
    return f"{verb} variables: {size_label(done)} of {size_label(total)}" if total else f"{verb} variables"


def size_label(size: int) -> str:
    for unit, factor in (("GB", 10**9), ("MB", 10**6)):
        if size >= 0.9995 * factor:
            return f"{size / factor:.3g} {unit}"
    return f"{max(1, round(size / 1000))} kB"


def _kept(home: str, cause: Cause | None = None) -> str:
    """A pod that someone has deleted may have gone with its whole namespace."""
    unless = ", unless it was deleted too" if cause is Cause.DELETED else ""
    return f" Files in your home folder, {home}, are kept{unless}." if home else ""
