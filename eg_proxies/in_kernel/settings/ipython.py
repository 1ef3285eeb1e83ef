"""IPython's own settings: extensions, magics, aliases, `%config`, events and formatters."""

from __future__ import annotations
import __future__

import re
import sys
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

from eg_proxies.in_kernel.settings import BEFORE_WAKE, Reading, places

# What a magic sets, from the shell.
SWITCHES = {
    "precision": "display_formatter.formatters[text/plain].float_precision",
    "pprint": "display_formatter.formatters[text/plain].pprint",
    "pdb": "call_pdb",
    "automagic": "magics_manager.auto_magic",
    "autocall": "autocall",
    "colors": "colors",
}
RELOADER = ("enabled", "check_all", "autoload_obj", "modules", "skip_modules", "hide_errors")

_MAGIC = re.compile(r"""(?:run_line_magic\(|\.magic\()['"]%?(\w+)(?:['"], ['"]| |['"])(.*)""")


def read(reading: Reading) -> None:
    shell = reading.shell
    magics = _MAGIC.findall(reading.text)
    used = {name for name, _ in magics}
    for name in sorted(shell.extension_manager.loaded - {"storemagic"}):
        reading.keep(f"the extension {name}", load_extension, name)
    if "AutoreloadMagics" in shell.magics_manager.registry:
        reloader = shell.magics_manager.registry["AutoreloadMagics"]._reloader
        reading.keep(
            "%autoreload", set_reloader, {key: vars(reloader)[key] for key in RELOADER if key in vars(reloader)}
        )
    for line in [line for name, line in magics if name == "pylab"][-1:]:
        if "getfigs" in shell.user_ns_hidden:
            reading.keep("what %pylab imports", import_pylab, "--no-import-all" not in line, is_early=True)
    for kind, trait in dict.fromkeys(re.findall(r"""['"]config['"], ['"]\s*(\w+)\.(\w+)""", reading.text)):
        if kind in shell.config and trait in shell.config[kind]:
            reading.keep(f"%config {kind}.{trait}", configure, kind, trait, shell.config[kind][trait])
    for name in used & SWITCHES.keys():
        steps = [("[", key) if key else (".", each) for each, key in re.findall(r"(\w+)|\[(.*?)\]", SWITCHES[name])]
        reading.keep(f"%{name}", places.assign, shell, steps, places.follow(shell, steps))
    if "xmode" in used:
        reading.keep(
            "%xmode", places.call, shell, [(".", "InteractiveTB"), (".", "set_mode")], [shell.InteractiveTB.mode], {}
        )
    if used & {"cd", "pushd"}:
        reading.keep("the history of %cd", set_folders, list(shell.history_manager.dir_hist), shell.dir_stack)
    for handler in reading.notebooks_in(shell.CustomTB):
        reading.keep("set_custom_exc()", set_error_handler, shell.custom_exceptions, handler)
    if "logstart" in used and shell.logger.log_active:
        reading.lose("%logstart", "it is not started again")
    if flag := shell.compile.flags & __future__.annotations.compiler_flag:  # which holds for all later cells
        reading.keep("from __future__ import annotations", add_compiler_flag, flag)
    _read_magics(reading, used)
    for event, callbacks in shell.events.callbacks.items():
        for callback in filter(reading.wraps_notebooks, callbacks):
            reading.keep(f"a callback for {event}", register_callback, event, callback)
    _read_formatters(reading)


def _read_magics(reading: Reading, used: set[str]) -> None:
    for kind, table in reading.shell.magics_manager.magics.items():
        for name, magic in list(table.items()):
            label, made_by = f"the magic {'%' if kind == 'line' else '%%'}{name}", type(magic).__name__
            if made_by == "Alias":
                if "alias" in used or "define_alias" in reading.text:
                    reading.keep(label, define_alias, name, magic.cmd)
            elif made_by == "MagicAlias" or reading.is_notebooks(magic):
                is_builtin = made_by == "MagicAlias" and not re.search(rf"alias_magic.*\b{name}\b", reading.text)
                if not is_builtin:
                    reading.keep(label, register_magic, kind, name, magic)
            elif hasattr(magic, "__wrapped__") and reading.is_notebooks(magic.__wrapped__):
                reading.keep(label, register_magic, kind, name, magic)


def _read_formatters(reading: Reading) -> None:
    """All formats but plain text begin with no printers. A figure's are saved together, as one replaces another."""
    figure = getattr(sys.modules.get("matplotlib.figure"), "Figure", None)
    formatter, for_figure = reading.shell.display_formatter, {}
    for mime, each in formatter.formatters.items():
        for kind, printer in list(each.type_printers.items()):
            if kind is figure:
                for_figure[mime] = printer
            elif mime != "text/plain" or not str(getattr(printer, "__module__", "")).startswith("IPython"):
                reading.keep(f"the {mime} formatter for {kind.__name__}", add_printer, mime, kind, printer)
        for key, printer in list(each.deferred_printers.items()):
            if reading.wraps_notebooks(printer):
                reading.keep(f"the {mime} formatter for {key[1]}", add_printer, mime, ".".join(key), printer)
    if for_figure and reading.mentions("matplotlib_formats", "figure_formats", "for_type"):
        reading.keep("the formats of figures", set_figure_printers, figure, for_figure)


def load_extension(shell: Any, name: str) -> None:
    """What it defines must not replace a variable that has been restored."""
    variables = {key: value for key, value in shell.user_ns.items() if key not in shell.user_ns_hidden}
    try:
        with redirect_stdout(StringIO()):
            shell.extension_manager.load_extension(name)
    finally:
        shell.user_ns.update(variables)


def set_reloader(shell: Any, values: dict[str, Any]) -> None:
    reloader = shell.magics_manager.registry["AutoreloadMagics"]._reloader
    vars(reloader).update(values)


def import_pylab(shell: Any, is_all: bool) -> None:
    from IPython.core import pylabtools

    names: dict[str, Any] = {}
    pylabtools.import_pylab(names, is_all)
    del names["__builtins__"]
    shell.user_ns.update(names)
    shell.user_ns_hidden.update(names)


def configure(shell: Any, kind: str, trait: str, value: Any) -> None:
    """As `%config` does. A class that has no instance yet takes it from the shell's `config` later."""
    for each in shell.configurables:
        each.update_config(type(shell.config)({kind: {trait: value}}))


def add_compiler_flag(shell: Any, flag: int) -> None:
    shell.compile.flags |= flag


def set_folders(shell: Any, visited: list[Any], stack: list[str]) -> None:
    shell.history_manager.dir_hist[:], shell.dir_stack[:] = visited, stack


def set_error_handler(shell: Any, errors: tuple[type, ...], handler: Any) -> None:
    shell.set_custom_exc(errors, handler)


def define_alias(shell: Any, name: str, command: str) -> None:
    shell.alias_manager.define_alias(name, command)


def register_magic(shell: Any, kind: str, name: str, magic: Any) -> None:
    shell.magics_manager.magics[kind][name] = magic


def register_callback(shell: Any, event: str, callback: Any) -> None:
    """It takes the place of its twin, if a start-up file has registered that again."""
    callbacks, code = shell.events.callbacks[event], getattr(callback, "__code__", None)
    callbacks[:] = [each for each in callbacks if not _is_from_start(shell, each, code)]
    callbacks.append(callback)


def _is_from_start(shell: Any, callback: Any, code: Any) -> bool:
    is_cells = code is None or code.co_filename in shell.meta.get(BEFORE_WAKE, ((), ()))[1]
    return not is_cells and getattr(callback, "__code__", None) == code


def add_printer(shell: Any, mime: str, kind: type | str, printer: Any) -> None:
    shell.display_formatter.formatters[mime].for_type(kind, printer)


def set_figure_printers(shell: Any, figure: type, printers: dict[str, Any]) -> None:
    for mime, formatter in shell.display_formatter.formatters.items():
        formatter.pop(figure, None)
        if mime in printers:
            formatter.for_type(figure, printers[mime])
