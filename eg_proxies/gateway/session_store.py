"""EG's session store, read afresh and written off the event loop.

EG itself would write and delete our kernels' sessions on the loop, and delete any that it fails to revive. It is made
to leave them to this. An update is one step among this gateway's threads. With the file store or a subclass of it, and
a volume whose locks reach other hosts, it is also one step among gateways, which `sessions/lock.py` builds on.
"""

import copy
import json
import os
import threading
import uuid
import zlib
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from enterprise_gateway.services.sessions.kernelsessionmanager import FileKernelSessionManager

from eg_proxies.kube.threads import DaemonThreads
from eg_proxies.model.types import Json
from eg_proxies.sessions.file_locks import file_lock, has_shared_locks
from eg_proxies.sessions.mounts import goes_with_pod
from eg_proxies.sessions.record import KEY, State, StoredSession, StoreError, read_session, write_session
from eg_proxies.sessions.store import Change

T = TypeVar("T")

THREADS = 8
STRIPES = 64  # the sessions share this many locks, whose files are never deleted


def _made_folder(store: Any) -> Path:
    """EG looks for the folder and then makes it, which fails if another replica has done so in between."""
    with suppress(FileExistsError):
        return Path(store._get_sessions_loc())
    return Path(store._get_sessions_loc())


class GatewaySessionStore:
    def __init__(self, app: Any) -> None:
        self._shared = app.kernel_manager
        self._store = store = app.kernel_session_manager
        self._app = app
        # EG makes the folder. Its absence later is a store that fails, and not an empty one.
        self._lock_folder = _made_folder(store) if isinstance(store, FileKernelSessionManager) else None
        # A subclass's sessions pass through its own methods, which may change or move them.
        self._folder = self._lock_folder if type(store) is FileKernelSessionManager else None
        if self._lock_folder:
            self._make_private(self._lock_folder)
        self.is_lasting = not (self._folder and goes_with_pod(self._folder))
        self._threads = DaemonThreads(THREADS, "eg-proxies-sessions")
        self._stripes = [threading.Lock() for _ in range(STRIPES)]
        self.on_kept: Callable[[str], None] = lambda _: None  # asks for a write of that kernel's session
        self._sessions: dict[str, Json] = {}  # EG's own part of each of our kernels' sessions
        self._unwritten: dict[str, Json] = {}  # those of them that have changed
        self.left_out: dict[str, str] = {}  # why each session could not be revived
        self._stock_save, self._stock_delete = store.save_session, store.delete_sessions
        store.save_session, store.delete_sessions = self._save_for_gateway, self._delete_for_gateway

    def _make_private(self, folder: Path) -> None:
        """Close the folder to other users. EG leaves it open, and sessions hold the keys to kernels and saves."""
        try:
            folder.chmod(0o700)
        except OSError as error:
            why = f"{error.strerror}. Sessions hold the keys to saves, so let only the gateway's user read that folder"
            self._store.log.warning("eg-proxies could not make %s private: %s.", folder, why)

    # What the adapter calls

    @property
    def root(self) -> str | None:
        """The folder that holds that of the sessions, if they are files."""
        return str(self._folder.parent) if self._folder else None

    def keep(self, kernel_id: str, session: Json) -> None:
        """Take EG's part of the session, with whatever a site's subclass adds to it, for the next write."""
        self._sessions[kernel_id] = self._unwritten[kernel_id] = session
        self.on_kept(kernel_id)

    def keep_process_info(self, kernel_id: str, process_info: Json) -> None:
        self.keep(kernel_id, self._sessions[kernel_id] | {"process_info": process_info})

    def revived(self, kernel_id: str, *, counts: bool) -> None:
        """Take over a revived kernel's session, and list it under its user, which EG forgets to do."""
        session = self._sessions[kernel_id] = self._store._sessions[kernel_id]
        self.left_out.pop(kernel_id, None)
        kernels = self._store._sessionsByUser.setdefault(session["username"], [])
        if counts and kernel_id not in kernels:
            kernels.append(kernel_id)

    async def launch_arguments(self, kernel_id: str) -> Json | None:
        """What a stored kernel was started with, whatever its process proxy."""
        session = await self._run(self._read_whole, kernel_id)
        return dict(session.get("launch_args", {})) if session else None

    def leave_out(self, kernel_id: str, why: str) -> None:
        if self.left_out.get(kernel_id) != why:
            what = f"kernel {kernel_id} ({self._file(kernel_id) or 'in the session store'})"
            self._store.log.error("eg-proxies leaves out %s, and keeps its session and its pod: %s.", what, why)
        self.left_out[kernel_id] = why

    def forget(self, kernel_id: str) -> None:
        self._sessions.pop(kernel_id, None)
        self._unwritten.pop(kernel_id, None)

    # What the core calls

    @property
    def has_replicas(self) -> bool:
        return bool(self._app.availability_mode == "replication")

    async def is_atomic(self) -> bool:
        return await self._run(lambda: self._has_file_locks)

    async def versions(self) -> dict[str, object]:
        return await self._run(self._versions)

    async def read(self, kernel_id: str) -> StoredSession | None:
        session = await self._run(self._read_whole, kernel_id)
        return read_session(session) if session else None

    async def read_all(self, but: Container[str] = ()) -> dict[str, StoredSession]:
        return await self._run(self._read_all, but)

    async def update(self, kernel_id: str, change: Change) -> StoredSession | None:
        known, unwritten = self._sessions.get(kernel_id), self._unwritten.get(kernel_id)

        def update() -> StoredSession | None:
            with self._locked(kernel_id):
                session = self._read(kernel_id)
                found = read_session(session) if session else None
                new = change(found) or (
                    found if unwritten and found and found.record.state is not State.ENDED else None
                )
                if new and (base := unwritten or session or known):
                    self._write(kernel_id, write_session(base, new))
                return new or found

        stored = await self._run(update)
        if self._unwritten.get(kernel_id) is unwritten:
            self._unwritten.pop(kernel_id, None)
        return stored

    async def delete(self, kernel_id: str) -> None:
        def delete() -> None:
            with self._locked(kernel_id), suppress(FileNotFoundError):
                type(self._store).delete_sessions(self._holding({}), [kernel_id])

        await self._run(delete)

    async def revive(self, kernel_id: str) -> bool:
        session = await self._run(self._read_whole, kernel_id)
        if session and kernel_id not in self._shared:
            self._store._sessions[kernel_id] = session
            try:
                if not self._store.start_session(kernel_id):
                    self._store._sessions.pop(kernel_id, None)
            except Exception as error:  # another proxy's, which may raise anything
                raise StoreError(f"the session cannot be revived ({type(error).__name__})") from None
            if why := self.left_out.get(kernel_id):
                raise StoreError(why)
        return session is not None

    # What EG calls

    def _save_for_gateway(self, kernel_id: str) -> None:
        if kernel_id in self._sessions:
            self.keep(kernel_id, dict(self._store._sessions[kernel_id]))
        else:
            self._stock_save(kernel_id)

    def _delete_for_gateway(self, kernel_ids: list[str]) -> None:
        if others := [each for each in kernel_ids if each not in self._sessions and each not in self.left_out]:
            self._stock_delete(others)

    # In the threads

    async def _run(self, function: Callable[..., T], *arguments: object) -> T:
        try:
            return await self._threads.run(partial(function, *arguments))
        except StoreError:
            raise
        except Exception as error:  # a site's own store may raise anything, and its text may hold credentials
            why = getattr(error, "strerror", None) if self._lock_folder else None
            raise StoreError(f"the session store failed ({why or type(error).__name__})") from None

    def _read_whole(self, kernel_id: str) -> Json | None:
        """Read a session, and never half of one. A subclass of the file store writes its files in place."""
        with self._locked(kernel_id) if self._lock_folder and not self._folder else nullcontext():
            return self._read(kernel_id)

    def _read(self, kernel_id: str) -> Json | None:
        if file := self._file(kernel_id):  # EG's own reader makes an unreadable file look absent
            try:
                sessions = self._store.post_load_transformation(json.loads(file.read_bytes()))
            except FileNotFoundError:
                file.parent.stat()
                return None
        else:
            sessions = {}
            try:
                self._holding(sessions).load_session(kernel_id)
            except OSError as error:
                if getattr(getattr(error, "response", None), "status_code", None) != 404:
                    raise
        session: Json | None = sessions.get(kernel_id)
        return session

    def _versions(self) -> dict[str, object]:
        versions: dict[str, object] = {}
        if not self._folder:
            sessions: Json = {}
            self._holding(sessions).load_sessions()
            return {kernel_id: hash(repr(session)) for kernel_id, session in sessions.items()}
        for file in (each for each in self._folder.iterdir() if each.suffix == ".json"):
            with suppress(FileNotFoundError):
                status = file.stat()
                versions[file.stem] = status.st_ino, status.st_mtime_ns, status.st_size
        return versions

    def _read_all(self, but: Container[str]) -> dict[str, StoredSession]:
        sessions: Json = {}
        if self._folder:
            # Each user's listing comes here, and a Path for each of thousands of files would cost ten times as much.
            names = (name.removesuffix(".json") for name in os.listdir(self._folder) if name.endswith(".json"))  # noqa: PTH208
            for kernel_id in (each for each in names if each not in but):
                with suppress(OSError, ValueError, AttributeError):
                    sessions[kernel_id] = self._read(kernel_id)
        else:
            self._holding(sessions).load_sessions()
        found = {}
        for kernel_id, session in sessions.items():
            with suppress(StoreError):
                if session and kernel_id not in but and KEY in session.get("process_info", ()):
                    found[kernel_id] = read_session(session)
        return found

    def _write(self, kernel_id: str, session: Json) -> None:
        if file := self._file(kernel_id):  # EG's own writer lets a replica read half a file
            draft = file.with_suffix(f".{uuid.uuid4().hex}.tmp")
            try:
                draft.touch(0o600, exist_ok=False)
                draft.write_text(json.dumps(self._store.pre_save_transformation({kernel_id: session})))
                draft.replace(file)
            finally:
                draft.unlink(missing_ok=True)
        else:
            type(self._store).save_session(self._holding({kernel_id: session}), kernel_id)

    @contextmanager
    def _locked(self, kernel_id: str) -> Iterator[None]:
        """Keep this gateway's other threads off the session, and other gateways too where the store allows."""
        stripe = zlib.crc32(kernel_id.encode()) % STRIPES
        folder = self._lock_folder if self._has_file_locks else None
        with self._stripes[stripe], file_lock(folder, stripe) if folder else nullcontext():
            yield

    @cached_property
    def _has_file_locks(self) -> bool:
        return self._lock_folder is not None and has_shared_locks(self._lock_folder)

    def _file(self, kernel_id: str) -> Path | None:
        return self._folder and self._folder / f"{kernel_id}.json"

    def _holding(self, sessions: Json) -> Any:
        """The store with a table of its own, since its methods work on one that the event loop also uses."""
        store = copy.copy(self._store)
        store._sessions = sessions
        return store
