"""Names the packages that were replaced on disk after their import. The wake imports the new ones."""

from __future__ import annotations

import re
import sys
import time
from contextlib import suppress
from importlib.metadata import PathDistribution
from itertools import islice
from pathlib import Path
from typing import Any

from eg_proxies.in_kernel.proc import SECOND, TICK, Stat
from eg_proxies.in_kernel.settings import Reading
from eg_proxies.in_kernel.settings.versions import has_made

MAX_COMPARED = 20  # modules of a package that states no version


def read(reading: Reading) -> None:
    began = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + Stat("self").started * TICK / SECOND
    for record in (each for folder in dict.fromkeys(sys.path) for each in Path(folder).glob("*.dist-info/RECORD")):
        with suppress(OSError):
            if record.stat().st_mtime > began:
                _read_distribution(reading, record)


def _read_distribution(reading: Reading, record: Path) -> None:
    version = PathDistribution(record.parent).version
    for name in sys.modules.keys() & re.findall(r"(?m)^(\w+)(?:/__init__)?\.py,", record.read_text("utf-8")):
        names = getattr(sys.modules[name], "__dict__", {})
        if type(old := names.get("__version__")) is str and names.get("__file__"):
            if old != version and not _states(Path(names["__file__"]), old):
                reading.lose(
                    f"version {old} of {name}", f"{version} was installed after its import, and takes its place"
                )
        elif any(map(_is_outdated, islice(_modules_of(name), MAX_COMPARED))):
            reading.lose(f"the old version of {name}", f"{version} was installed after its import, and takes its place")


def _states(file: Path, version: str) -> bool:
    """Some packages give another version than their distribution's."""
    files = [file, *file.parent.glob("*version*.py"), *file.parent.glob("__about__.py")]
    stated = re.compile(rf"""(?i)version\w* *(:.*)?= *['"]{re.escape(version)}['"]""")
    return any(stated.search(each.read_text("utf-8", "replace")) for each in files if each.exists())


def _modules_of(package: str) -> list[Any]:
    return [module for name, module in sorted(sys.modules.copy().items()) if name.partition(".")[0] == package]


def _is_outdated(module: Any) -> bool:
    if not str(file := getattr(module, "__file__", "")).endswith(".py"):
        return False
    if not Path(file).exists():
        return True
    text = Path(file).read_text("utf-8", "replace")
    own = (
        each for each in list(vars(module).values()) if isinstance(each, type) and each.__module__ == module.__name__
    )
    is_gone = any(each.__name__ not in text for each in own) and not re.search(
        r"__module__|globals\(|set_module|import \*", text
    )
    return is_gone or not has_made(compile(text, file, "exec", dont_inherit=True), module)
