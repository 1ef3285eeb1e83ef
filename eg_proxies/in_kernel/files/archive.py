"""The stored format of the files: a sequence of records, each a head, a path and a body.

A folder comes before all that is in it, and the largest files come last. An archive that stops early is true as far as
it goes.
"""

from __future__ import annotations

import os
import struct

ALL = "the files"  # what a notice calls it
PART = 2**40  # its number among a save's parts, which no variable has
HEAD = struct.Struct("!cHIIqIII")  # kind, mode, owner, group, mtime in seconds and nanoseconds, and the two lengths
EXTENT = struct.Struct("!qI")  # where in the file the bytes that follow belong, and how many they are
UNREADABLE = -1  # in place of the size that ends a large file

PACKAGES = b"P"  # its body is JSON, for `packages.py`
FOLDER = b"D"  # its body is its listing: the changed names, a zero byte, and the others, with slashes between names
ANCESTOR = b"d"  # a folder that is saved only for what lies below it
SMALL = b"f"  # its body is its content
LARGE = b"F"  # extents follow. The last has no bytes, and gives the size.
HARD_LINK = b"h"  # its body is the path of an earlier file
SYMLINK = b"l"  # its body is its target
FIFO = b"p"


def record(kind: bytes, path: bytes, status: os.stat_result, body: bytes = b"") -> bytes:
    seconds, nanoseconds = divmod(status.st_mtime_ns, 10**9)
    mode = status.st_mode & 0o7777
    return HEAD.pack(kind, mode, status.st_uid, status.st_gid, seconds, nanoseconds, len(path), len(body)) + path + body


def listing(changed: list[bytes], others: list[bytes]) -> bytes:
    return b"/".join(changed) + b"\0" + b"/".join(others)


def names_in(body: bytes) -> tuple[set[bytes], set[bytes]]:
    changed, others = (set(names.split(b"/")) - {b""} for names in body.split(b"\0"))
    return changed, others
