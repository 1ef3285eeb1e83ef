"""What the gateway's hooks need from one of our kernels, and how they tell ours from the others."""

from dataclasses import dataclass
from typing import Any, Protocol

from eg_proxies.messaging.message import Message

ATTRIBUTE = "_eg_proxies_kernel"  # on the kernel manager, which outlives every proxy


class Client(Protocol):
    """An open websocket. `key` is the same again when its notebook reconnects."""

    @property
    def key(self) -> str: ...
    def deliver(self, message: Message) -> None: ...


class Room(Protocol):
    def join(self, client: Client) -> None: ...
    def leave(self, client: Client) -> None: ...
    def receive(self, client: Client, message: Message) -> None: ...


@dataclass(frozen=True)
class View:
    """The changing part of the kernel model."""

    execution_state: str
    last_active: float
    reason: str
    follows_gateway_culler: bool


class Managed(Protocol):
    @property
    def room(self) -> Room: ...
    def view(self) -> View: ...
    async def restart(self) -> None: ...
    async def interrupt(self) -> None: ...
    async def shutdown(self, *, culled: bool) -> None: ...


def managed(manager: Any) -> Managed | None:
    return getattr(manager, ATTRIBUTE, None)
