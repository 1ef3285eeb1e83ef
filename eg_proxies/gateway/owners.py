"""Whose each kernel is, and EG's managers as they look to one caller.

The handlers that list, or that take an id from a request's body, get these views in place of the managers, and so hold
only what their caller may have. Nothing here revives a kernel.
"""

import time
from contextvars import ContextVar
from datetime import datetime, timezone
from typing import Any

from tornado.web import HTTPError

from eg_proxies.config.access import Action, Caller, Role, decide
from eg_proxies.gateway.session_store import GatewaySessionStore
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json
from eg_proxies.runtime.listing import STORE_WAIT
from eg_proxies.sessions.record import State, StoredSession, StoreError
from eg_proxies.sessions.store import answered_within

# Whose request this task serves. It is unset in the starts that began before we were loaded.
CALLER: ContextVar[Caller] = ContextVar("eg_proxies_caller")
MOST_REMEMBERED = 100_000  # kernels whose users a listing knows. Those that have ended are forgotten only with all.


class Owners:
    def __init__(self, shared: Any, store: GatewaySessionStore | None) -> None:
        self._shared = shared
        self._store = store
        self._stored_users: dict[str, str] = {}  # by kernel, so that a listing reads only its own caller's sessions

    def of_loaded(self, kernel_id: str) -> str | None:
        """The user of a kernel that this gateway has loaded."""
        manager = self._shared._kernels.get(kernel_id)
        return None if manager is None else _user_in(manager._launch_args)

    async def find(self, kernel_id: str) -> str | None:
        """The user of any kernel, which is not revived for this. Raises a Refusal if the session store fails."""
        if (owner := self.of_loaded(kernel_id)) is not None or not self._store:
            return owner
        try:
            arguments = await self._store.launch_arguments(kernel_id)
        except StoreError as error:
            raise Refusal(f"Kernel {kernel_id} cannot be loaded: {error}.", 503) from None
        return None if arguments is None else _user_in(arguments)

    async def unloaded_kernels(self, caller: Caller) -> dict[str, StoredSession]:
        """The caller's kernels that are only in the store, as sleeping ones are after a rollout."""
        if not (self._store and self._store.has_replicas and caller.role in (Role.USER, Role.ADMIN)):
            return {}
        others = {kernel_id for kernel_id, user in self._stored_users.items() if decide(caller, Action.SEE, user)}
        try:
            found = await answered_within(STORE_WAIT, self._store.read_all(others | self._shared._kernels.keys()))
        except StoreError:  # the kernels that are loaded are still listed
            return {}
        if len(self._stored_users) > MOST_REMEMBERED:
            self._stored_users.clear()
        self._stored_users |= {kernel_id: stored.record.user for kernel_id, stored in found.items()}
        return {
            kernel_id: stored
            for kernel_id, stored in found.items()
            if stored.record.state is not State.ENDED and not decide(caller, Action.SEE, stored.record.user)
        }


class _View:
    """One of EG's managers as one request sees it."""

    def __init__(self, shared: Any, owners: Owners) -> None:
        self._shared = shared
        self._owners = owners

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shared, name)

    def _allows(self, action: Action, kernel_id: str) -> bool:
        caller, owner = CALLER.get(None), self._owners.of_loaded(kernel_id)
        return caller is not None and owner is not None and not decide(caller, action, owner)


class OwnKernels(_View):
    """EG passes a start's `env` by binding it onto this. On the shared manager, another's start could inherit it."""

    def __contains__(self, kernel_id: str) -> bool:
        return self._allows(Action.USE, kernel_id)

    async def list_kernels(self) -> list[Json]:
        """A Jupyter server may take a kernel that is missing here for dead."""
        shared, caller = self._shared, CALLER.get(None)
        unloaded = await self._owners.unloaded_kernels(caller) if caller else {}
        models = [shared.kernel_model(each) for each in shared.list_kernel_ids() if self._allows(Action.SEE, each)]
        return models + [_model(each, stored) for each, stored in unloaded.items() if each not in shared]


class OwnSessions(_View):
    """Two users may each have a session with the same path. Jupyter's handlers await what EG's manager returns."""

    def list_sessions(self) -> list[Json]:
        return list(map(self._shared.row_to_model, self._rows(Action.SEE)))

    def session_exists(self, path: str) -> bool:
        return any(row["path"] == path for row in self._rows(Action.SEE))

    async def get_session(self, **by: str) -> Json:
        for row in self._rows(Action.SEE if "path" in by else Action.USE):
            if by.items() <= row.items():
                return dict(self._shared.row_to_model(row))
        raise HTTPError(404, "Session not found: %s", *by.values())

    async def update_session(self, session_id: str, **changes: str) -> None:
        self._shared.update_session(session_id, **changes)

    def _rows(self, action: Action) -> list[Json]:
        return [row for row in self._shared._sessions if self._allows(action, row["kernel_id"])]


def _user_in(launch_arguments: Json) -> str:
    return str((launch_arguments.get("env") or {}).get("KERNEL_USERNAME", ""))


def _model(kernel_id: str, stored: StoredSession) -> Json:
    is_starting = stored.record.state in (State.QUEUED, State.STARTING)
    return {
        "id": kernel_id,
        "name": stored.kernelspec,
        "last_activity": f"{datetime.fromtimestamp(stored.last_active, timezone.utc):%Y-%m-%dT%H:%M:%S.%fZ}",
        "execution_state": "starting" if is_starting else "busy" if stored.is_running_code else "idle",
        "connections": stored.connections(time.time()),
    }
