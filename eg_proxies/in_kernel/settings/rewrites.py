"""Imports a module of the user's that begins a file afresh, such as its log, without losing what that file holds."""

from __future__ import annotations

import importlib
import os
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from eg_proxies.in_kernel.settings import Reading

_MAY_REWRITE = re.compile(r"""["']w[bt+]*["']|\.write_(text|bytes)\(|\.to_csv\(""")


def read(reading: Reading) -> None:
    if names := [name for name, source in reading.own_sources.items() if _MAY_REWRITE.search(source)]:
        reading.keep("the files that your modules write", import_sparing_files, names, is_early=True)


def import_sparing_files(shell: Any, names: list[str]) -> None:
    """Each file that the imports truncate gets its contents back, and whoever has it open writes on at its end."""
    copies: dict[Path, IO[bytes]] = {}
    watched = ["open"]

    def copy_first(event: str, arguments: Any) -> None:  # an audit hook cannot be removed, only left idle
        if event in watched and arguments[2] & os.O_TRUNC and not isinstance(arguments[0], int):
            file = Path(os.fsdecode(arguments[0])).resolve()
            if file not in copies and file.is_file():
                with file.open("rb") as source:
                    shutil.copyfileobj(source, copies.setdefault(file, tempfile.TemporaryFile()))  # noqa: SIM115

    sys.addaudithook(copy_first)
    try:
        for name in names:
            with suppress(Exception):  # the variables that need it are named when they fail to load
                importlib.import_module(name)
    finally:
        watched.clear()
        while copies:
            _put_back(*copies.popitem())


def _put_back(file: Path, copy: IO[bytes]) -> None:
    from eg_proxies.in_kernel.files.open_files import flush_open_files, open_for_writing

    flush_open_files()
    with copy, file.open("wb") as target:
        copy.seek(0)
        shutil.copyfileobj(copy, target)
    for number in open_for_writing(os.getpid()):
        if os.path.samestat(os.fstat(number), file.stat()):
            os.lseek(number, 0, os.SEEK_END)
