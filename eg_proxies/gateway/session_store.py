"""EG's session store, read afresh and written off the event loop."""

import asyncio
import copy
import json
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from enterprise_gateway.services.sessions.kernelsessionmanager import (
    KERNEL_SESSIONS_DIR_NAME,
    FileKernelSessionManager,
)

from eg_proxies.model.types import Json

T = TypeVar("T")


class StoreError(Exception):
    """The store did not answer, which says nothing about what it holds."""


class Sessions:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._thread = ThreadPoolExecutor(1, "eg-proxies-sessions")  # one, so that writes keep their order

    @property
    def persistent(self) -> bool:
        return bool(self._store.enable_persistence)

    def count(self, kernel_id: str) -> None:
        """EG leaves a revived kernel out of `max_kernels_per_user`."""
        kernels = self._store._sessionsByUser.setdefault(self._store._sessions[kernel_id]["username"], [])
        if kernel_id not in kernels:
            kernels.append(kernel_id)

    async def load(self, kernel_id: str) -> bool:
        """Revive the kernel, unless this gateway has it already. False if the store does not list it."""
        session = await self.read(kernel_id)
        if session and kernel_id not in self._app.kernel_manager:
            self._store._sessions[kernel_id] = session
            try:
                self._store.start_session(kernel_id)
            except Exception as error:  # its kernelspec may be gone
                raise StoreError(f"the session cannot be revived ({type(error).__name__})") from None
        return session is not None

    async def read(self, kernel_id: str) -> Json | None:
        return await self._run(self._read, kernel_id)

    async def write(self, kernel_id: str, connection_info: Json, process_info: Json) -> None:
        if session := self._store._sessions.get(kernel_id):  # EG writes the first, once the start has succeeded
            fresh = session | {"connection_info": connection_info, "process_info": process_info}
            await self._run(self._write, kernel_id, copy.deepcopy(fresh))

    @property
    def _store(self) -> Any:
        return self._app.kernel_session_manager

    async def _run(self, function: Callable[..., T], *arguments: object) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(function, *arguments))
        except Exception as error:  # a site's own store may raise anything, and its text may hold credentials
            raise StoreError(f"the session store failed ({type(error).__name__})") from None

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

    def _write(self, kernel_id: str, session: Json) -> None:
        if file := self._file(kernel_id):  # EG's own writer lets a replica read half a file
            draft = file.with_suffix(f".{uuid.uuid4().hex}.tmp")
            try:
                draft.write_text(json.dumps(self._store.pre_save_transformation({kernel_id: session})))
                draft.replace(file)
            finally:
                draft.unlink(missing_ok=True)
        else:
            self._holding({kernel_id: session}).save_session(kernel_id)

    def _file(self, kernel_id: str) -> Path | None:
        if type(self._store) is not FileKernelSessionManager:
            return None
        return Path(self._store.persistence_root, KERNEL_SESSIONS_DIR_NAME, f"{kernel_id}.json")

    def _holding(self, sessions: Json) -> Any:
        """The store with a table of its own, since its methods work on one that the event loop also uses."""
        store = copy.copy(self._store)
        store._sessions = sessions
        return store
