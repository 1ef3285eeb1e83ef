"""What became of a kernel's variables when it gave up a pod."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Variables:
    """With a `failure`, all are lost, and it is the sentence that says why."""

    count: int = 0
    size: int = 0
    left_out: tuple[tuple[str, str], ...] = ()  # each name, and why
    unnamed: int = 0  # how many more were left out
    lacked_room: bool = False  # one was left out for lack of storage, memory or time
    cell_was_interrupted: bool = False
    is_restored: bool = False
    failure: str = ""


@dataclass(frozen=True, slots=True)
class Save:
    """Where saved variables lie."""

    location: str
    name: str
    size: int  # without its header and checksums
