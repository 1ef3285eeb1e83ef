"""EG's session store, read afresh and written off the event loop.

EG itself would write and delete our kernels' sessions on the loop, and delete any that it fails to revive.
It is made to leave them to this.
"""

import asyncio
import copy
import fcntl
import json
import os
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from enterprise_gateway.services.sessions.kernelsessionmanager import KERNEL_SESSIONS_DIR_NAME, FileKernelSessionManager

from eg_proxies.gateway.compatibility import require
from eg_proxies.model.types import Json
from eg_proxies.sessions.record import KEY, State, StoredSession, StoreError, read_session, write_session
from eg_proxies.sessions.store import Change

T = TypeVar("T")

THREADS = 8


class GatewaySessionStore:
    def __init__(self, app: Any) -> None:
        self._shared = app.kernel_manager
        self._store = store = app.kernel_session_manager
        require(store, "_sessions", "_sessionsByUser")
        if self._folder:
            self._folder.mkdir(
                parents=True, exist_ok=True
            )  # its absence later is a store that fails, and not an empty one
        self._threads = ThreadPoolExecutor(THREADS, "eg-proxies-sessions")
        self._sessions: dict[str, Json] = {}  # EG's own part of each of our kernels' sessions
        self._unwritten: dict[str, Json] = {}  # those of them that have changed
        self.left_out: dict[str, str] = {}  # why each session could not be revived
        self._stock_save, self._stock_delete = store.save_session, store.delete_sessions
        store.save_session, store.delete_sessions = self._save_for_gateway, self._delete_for_gateway

    # What the adapter calls

    @property
    def root(self) -> str | None:
        """The folder that holds that of the sessions, if they are files."""
        return str(self._folder.parent) if self._folder else None

    def keep(self, kernel_id: str, session: Json) -> None:
        """EG's part of the session, with whatever a site's subclass adds to it. It goes out with the next write."""
        self._sessions[kernel_id] = self._unwritten[kernel_id] = session

    def keep_process_info(self, kernel_id: str, process_info: Json) -> None:
        self.keep(kernel_id, self._sessions[kernel_id] | {"process_info": process_info})

    def revived(self, kernel_id: str, *, counts: bool) -> None:
        """EG leaves a revived kernel out of `max_kernels_per_user`."""
        session = self._sessions[kernel_id] = self._store._sessions[kernel_id]
        self.left_out.pop(kernel_id, None)
        kernels = self._store._sessionsByUser.setdefault(session["username"], [])
        if counts and kernel_id not in kernels:
            kernels.append(kernel_id)

    def leave_out(self, kernel_id: str, why: str) -> None:
        if self.left_out.get(kernel_id) != why:
            what = f"kernel {kernel_id} ({self._file(kernel_id) or 'in the session store'})"
            self._store.log.error("eg-proxies leaves out %s, and keeps its session and its pod: %s.", what, why)
        self.left_out[kernel_id] = why

    def forget(self, kernel_id: str) -> None:
        self._sessions.pop(kernel_id, None)
        self._unwritten.pop(kernel_id, None)

    # What the core calls

    async def read(self, kernel_id: str) -> StoredSession | None:
        session = await self._run(self._read, kernel_id)
        return read_session(session) if session else None

    async def read_all(self) -> dict[str, StoredSession]:
        return await self._run(self._read_all)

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
        session = await self._run(self._read, kernel_id)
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
            return await asyncio.wrap_future(self._threads.submit(function, *arguments))
        except StoreError:
            raise
        except Exception as error:  # a site's own store may raise anything, and its text may hold credentials
            why = getattr(error, "strerror", None) if self._folder else None
            raise StoreError(f"the session store failed ({why or type(error).__name__})") from None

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

    def _read_all(self) -> dict[str, StoredSession]:
        sessions: Json = {}
        if self._folder:
            for file in self._folder.glob("*.json"):
                with suppress(OSError, ValueError, AttributeError):
                    sessions[file.stem] = self._read(file.stem)
        else:
            self._holding(sessions).load_sessions()
        found = {}
        for kernel_id, session in sessions.items():
            with suppress(StoreError):
                if session and KEY in session.get("process_info", ()):
                    found[kernel_id] = read_session(session)
        return found

    def _write(self, kernel_id: str, session: Json) -> None:
        if file := self._file(kernel_id):  # EG's own writer lets a replica read half a file
            draft = file.with_suffix(f".{uuid.uuid4().hex}.tmp")
            try:
                draft.write_text(json.dumps(self._store.pre_save_transformation({kernel_id: session})))
                draft.replace(file)
            finally:
                draft.unlink(missing_ok=True)
        else:
            type(self._store).save_session(self._holding({kernel_id: session}), kernel_id)

    @contextmanager
    def _locked(self, kernel_id: str) -> Iterator[None]:
        """Makes a read and a write one step between replicas. Other stores than files offer nothing for that."""
        while file := self._file(kernel_id):
            try:
                opened = file.open("r+b")
            except FileNotFoundError:
                break
            with opened:
                with suppress(OSError):  # a file system that has no locks
                    fcntl.flock(opened, fcntl.LOCK_EX)
                if _is_same_file(opened.fileno(), file):  # or it was replaced while this waited
                    yield
                    return
        yield

    @property
    def _folder(self) -> Path | None:
        is_files = type(self._store) is FileKernelSessionManager
        return Path(self._store.persistence_root, KERNEL_SESSIONS_DIR_NAME) if is_files else None

    def _file(self, kernel_id: str) -> Path | None:
        return self._folder and self._folder / f"{kernel_id}.json"

    def _holding(self, sessions: Json) -> Any:
        """The store with a table of its own, since its methods work on one that the event loop also uses."""
        store = copy.copy(self._store)
        store._sessions = sessions
        return store


def _is_same_file(descriptor: int, file: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), file.stat())
    except FileNotFoundError:
        return False
