"""Imports modules while a kernel waits in the warm pool."""

from __future__ import annotations

import importlib


def main(modules: list[str]) -> list[str]:
    """Returns a line for each that failed."""
    failures = []
    for name in modules:
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:
            failures.append(f"{name} ({type(error).__name__}: {error})"[:300])
    return failures
