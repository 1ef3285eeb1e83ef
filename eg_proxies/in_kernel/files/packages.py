"""Says which files belong to what pip and conda installed, and fits those packages into an image that has changed."""

from __future__ import annotations

import csv
import json
import os
import re
import sys
from contextlib import suppress
from typing import Iterator, NamedTuple

from eg_proxies.in_kernel.files.disk import Disk

PYTHON = "{}.{}".format(*sys.version_info)

_TOP_FOLDER = re.compile(rb".*/(site|dist)-packages/[^/]+(?=/)")


class Package(NamedTuple):
    description: bytes  # the path of pip's `.dist-info` folder, or of conda's JSON file
    files: list[bytes]

    @property
    def folder(self) -> bytes:
        return os.path.dirname(self.description)

    @property
    def is_conda(self) -> bool:
        return self.description.endswith(b".json")


class Plan(NamedTuple):
    """What to do about the saved packages in another image."""

    replaced: list[bytes]  # the files of the image's own versions
    skipped: set[bytes]  # saved files and folders
    lost: dict[str, str]  # why, by the package's name


def describe(disk: Disk, folders: list[bytes]) -> bytes:
    """The body of the archive's record, for the packages that the kernel has installed in those folders."""
    new = (each for each in _descriptions(disk, folders) if _is_new(disk, each))
    packages = {_text(each): [_text(path) for path in _files_of(disk, each)] for each in new}
    return json.dumps({"python": PYTHON, "packages": packages}).encode()


def plan(disk: Disk, body: bytes) -> Plan:
    saved = json.loads(body)
    packages = [Package(_path(name), [_path(each) for each in files]) for name, files in saved["packages"].items()]
    made = Plan([], set(), {})
    for folder in {each.folder for each in packages if each.is_conda}:
        _fit_conda(disk, [each for each in packages if each.folder == folder], saved["python"], made)
    brought = {path for each in packages if each.is_conda for path in each.files} - made.skipped
    for package in packages:
        if package.description + b"/METADATA" in made.skipped:  # conda installed it
            _skip(package, made)
        elif not package.is_conda:
            _fit_pip(disk, package, saved["python"], brought, made)
    skipped = [each for each in packages if each.description in made.skipped]
    kept = [each for each in packages if each.description not in made.skipped]
    made.skipped.update(_top_folders(skipped) - _top_folders(kept))  # Python would import an empty one
    return made


def _fit_pip(disk: Disk, package: Package, python: str, brought: set[bytes], made: Plan) -> None:
    """It takes the place of the image's version, whose RECORD says exactly what to remove."""
    name = project(package.description)
    rivals = [each for each in _descriptions(disk, [package.folder]) if project(each) == name]
    old_files = [_files_of(disk, each) for each in rivals if not _is_new(disk, each)]
    prefix, is_for_it, _ = package.folder.rpartition(f"/lib/python{python}/".encode())
    program = prefix + f"/bin/python{python}".encode()  # an environment may have a Python of its own
    if python != PYTHON and is_for_it and not (program in brought or os.path.exists(disk.root + program)):
        made.lost[name] = f"it was installed for Python {python}, and the image now has {PYTHON}"
    elif not all(old_files):
        made.lost[name] = "the image has changed, and has a version that pip cannot replace"
    else:
        made.replaced.extend(path for files in old_files for path in files)
        return
    _skip(package, made)


def _fit_conda(disk: Disk, packages: list[Package], python: str, made: Plan) -> None:
    """Conda chose them to suit each other and the old image. So if one clashes with the new image, none is restored."""
    folder = packages[0].folder
    present = {each for each in _descriptions(disk, [folder]) if not _is_new(disk, each)}
    wanted = [each for each in packages if each.description not in present]
    taken = {project(each) for each in present}
    clashes = python != PYTHON or any(project(each.description) in taken for each in wanted)
    if present and clashes:
        for each in wanted:
            made.lost[project(each.description)] = "the image has changed: install it again with conda"
            _skip(each, made)


def _skip(package: Package, made: Plan) -> None:
    made.skipped.update([package.description, *package.files])


def _top_folders(packages: list[Package]) -> set[bytes]:
    return {found[0] for each in packages for found in map(_TOP_FOLDER.match, each.files) if found}


def project(description: bytes) -> str:
    """A package's name, spelt one way."""
    name = os.path.basename(description).decode(errors="replace")
    name = name.rsplit("-", 2)[0] if name.endswith(".json") else name.rpartition(".")[0].partition("-")[0]
    return re.sub(r"[-_.]+", "-", name).lower()


def _descriptions(disk: Disk, folders: list[bytes]) -> Iterator[bytes]:
    for folder in folders:
        ends = (b".json",) if folder.endswith(b"/conda-meta") else (b".dist-info", b".egg-info")
        with suppress(OSError):
            yield from (folder + b"/" + name for name in os.listdir(disk.root + folder) if name.endswith(ends))


def _is_new(disk: Disk, path: bytes) -> bool:
    with suppress(OSError):
        return os.lstat(disk.root + path).st_ctime_ns >= disk.kernel_began
    return False


def _files_of(disk: Disk, description: bytes) -> list[bytes]:
    """Nothing, if its list is missing or damaged."""
    base = os.path.dirname(description)
    with suppress(OSError, ValueError, LookupError, TypeError, csv.Error):
        if description.endswith(b".json"):
            with open(disk.root + description, "rb") as file:
                base, names = os.path.dirname(base), json.load(file)["files"]
        else:
            with open(disk.root + description + b"/RECORD", encoding="utf-8", newline="") as text:
                names = [row[0] for row in csv.reader(text) if row]
        return [os.path.normpath(os.path.join(base, _path(name))) for name in names]
    return []


def _text(path: bytes) -> str:
    return path.decode("utf-8", "surrogateescape")


def _path(text: str) -> bytes:
    return bytes(text, "utf-8", "surrogateescape")
