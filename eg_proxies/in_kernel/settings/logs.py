"""The levels, handlers and filters of loggers."""

from __future__ import annotations

import logging
import sys
from typing import Any

from eg_proxies.in_kernel.settings import Reading, places

KERNELS_LOGGERS = ("launch_ipykernel", "IPKernelApp", "traitlets", "tornado")


def read(reading: Reading) -> None:
    """A library adds its own handlers as it is imported, so its loggers are only given those that a cell has made."""
    held = {id(value) for value in (*reading.shell.user_ns.values(), *logging.root.handlers)}
    known = {"": logging.root, **logging.root.manager.loggerDict}
    loggers = {name: each for name, each in known.items() if isinstance(each, logging.Logger)}
    for name, logger in loggers.items():
        package = name.partition(".")[0]
        is_named = id(logger) in held or reading.mentions(f"'{name}'", f'"{name}"')
        is_mentioned = is_named or reading.mentions(package)
        is_users = package in ("", "__main__", *reading.own_sources) or (is_mentioned and package not in sys.modules)
        is_whole = is_users or (is_named and reading.mentions("Handler", "handlers"))
        handlers = [
            each for each in logger.handlers if is_whole or id(each) in held or type(each) is logging.FileHandler
        ]
        filters = [each for each in logger.filters if is_whole or reading.wraps_notebooks(each)]
        is_set = logger.level or logger.disabled or not logger.propagate or is_named or not name
        label = f"the logger {name}" if name else "the root logger"
        if package in KERNELS_LOGGERS and not is_named:
            continue
        if is_set and (is_users or is_mentioned or logger.disabled):
            reading.keep(label, set_logger, name, logger.level, logger.propagate, logger.disabled)
        if handlers or filters or (is_whole and is_set):
            reading.keep(f"the handlers of {label}", set_handlers, name, handlers, filters, is_whole)
    levels = dict(logging._levelToName)
    captures = getattr(logging, "_warnings_showwarning", None) is not None
    reading.keep("the levels of logging", set_levels, logging.root.manager.disable, levels, captures)
    for name in ("_loggerClass", "_logRecordFactory"):
        if reading.is_notebooks(value := getattr(logging, name)):
            reading.keep(f"logging.{name}", places.assign, logging, [(".", name)], value)


def set_logger(shell: Any, name: str, level: int, propagates: bool, is_disabled: bool) -> None:
    logger = logging.getLogger(name)
    logger.propagate, logger.disabled = propagates, is_disabled
    logger.setLevel(level)


def set_handlers(shell: Any, name: str, handlers: list[Any], filters: list[Any], is_all: bool) -> None:
    logger = logging.getLogger(name)
    if is_all:
        logger.handlers, logger.filters = [], []
    for handler in handlers:
        if is_all or not any(_is_twin(each, handler) for each in logger.handlers):
            logger.addHandler(handler)
    for each in filters:
        logger.addFilter(each)


def _is_twin(one: Any, other: Any) -> bool:
    """Whether the import has opened that log file again by itself."""
    return hasattr(other, "baseFilename") and getattr(one, "baseFilename", None) == other.baseFilename


def set_levels(shell: Any, disabled: int, names: dict[int, str], captures_warnings: bool) -> None:
    logging.disable(disabled)
    for level, name in names.items():
        logging.addLevelName(level, name)
    if captures_warnings:
        logging.captureWarnings(True)
