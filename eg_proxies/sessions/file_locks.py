"""Locks on files in a folder that gateways share, and whether the folder's volume has locks that reach other hosts."""

import errno
import fcntl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from eg_proxies.sessions.mounts import keeps_locks_local
from eg_proxies.sessions.record import StoreError


@contextmanager
def file_lock(folder: Path, number: int) -> Iterator[None]:
    """Hold one of the folder's numbered locks. It blocks, and raises OSError if the lock cannot be had."""
    with (folder / f".lock-{number}").open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def has_shared_locks(folder: Path) -> bool:
    """True if `file_lock` keeps out the gateways of other hosts too.

    Only what is true of the volume on every host counts as a no. Any other failure, such as that of a lock server
    that is down, raises StoreError or OSError.
    """
    if keeps_locks_local(folder):
        return False
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return True
    except OSError as error:
        if error.errno == errno.ENOLCK:
            remedy = "start the volume's lock service, or mount it with nolock"
            raise StoreError(f"the files in {folder} cannot be locked ({remedy})") from None
        if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP):
            raise
    return False
