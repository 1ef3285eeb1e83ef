"""What became of a kernel's variables when it gave up a pod."""

import secrets
from dataclasses import dataclass, field, replace
from enum import Enum


class Shortfall(str, Enum):
    """What a save or a restore lacked. Unlike a socket, what it left out for that reason could be kept another time."""

    STORE = "store"  # the store of saves failed, or did not answer
    ROOM = "room"
    TIME = "time"
    MEMORY = "memory"
    VALUE = "value"  # one is nested too deeply, hung, or was changed by a thread meanwhile
    KERNEL = "kernel"  # it did not answer, or its cell did not stop
    SESSION = "session"  # the session store did not take the save's name


@dataclass(frozen=True, slots=True)
class Files:
    """What a kernel has made, changed or removed outside its volumes."""

    count: int = 0  # of files, without folders
    size: int = 0
    has_packages: bool = False  # whether pip or conda has changed any


@dataclass(frozen=True, slots=True)
class Variables:
    """With a `failure`, all are lost, and it is the sentence that says why."""

    count: int = 0
    size: int = 0
    left_out: tuple[tuple[str, str], ...] = ()  # each name, and why
    unnamed: int = 0  # how many more were left out
    shortfall: Shortfall | None = None
    cell_was_interrupted: bool = False
    is_counted: bool = True  # False for another gateway's rescue, of which only the size is known until its restore
    is_restored: bool = False
    has_leftover: bool = False  # what the restore left out is still saved
    failure: str = ""
    files: Files | None = None  # None if they are no part of the save. One that was left out is in `left_out`.
    only_files: bool = False  # the variables were discarded, as by a restart
    ended: tuple[str, ...] = ()  # the threads and child processes that end with the pod, as in "thread poller"
    remarks: tuple[str, ...] = ()  # the kernel's own sentences about its restore

    @property
    def is_whole(self) -> bool:
        """Whether it holds all that any save could."""
        return not (self.only_files or self.failure or self.shortfall or self.has_leftover)


@dataclass(frozen=True, slots=True)
class Save:
    """Where saved variables lie, and what opens them. Only a kernel's session may hold one."""

    location: str
    name: str
    size: int  # without its header and tags
    version: int  # of its file's format
    key: str = field(repr=False)  # which opens that one file. Version 1 has none.
    only_files: bool = False  # after a restart, which has discarded whatever else the file holds
    # The files come first, and the frame that closes the save last. Between them lie the variables.
    files_end: int = 0
    closing_at: int = 0

    @property
    def variables_at(self) -> range:
        """It is empty where that is not known, as for another gateway's rescue."""
        return range(self.files_end, self.closing_at)

    @property
    def variables_size(self) -> int:
        """The bytes that a restore loads into memory."""
        return 0 if self.only_files else self.size - self.files_end

    def without_variables(self) -> "Save | None":
        """None if it is known to hold no files."""
        return replace(self, only_files=True) if self.files_end else None


def new_secret() -> str:
    """Make what a save's key is derived from."""
    return secrets.token_hex(32)


@dataclass(frozen=True, slots=True)
class Leftover:
    """A save that is kept because its restore left something out, which `%kernel restore` can still bring."""

    save: Save
    parts: tuple[int, ...]  # the numbers of those that did not load. With none, nothing of it has been loaded.
    names: tuple[str, ...]  # of their variables, as far as those were reported
