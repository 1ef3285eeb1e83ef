"""Gives the kernel's password to the sockets of a program that talks to a pod itself, as nbclient does."""

import uuid
from functools import partial
from typing import Any

import zmq

from eg_proxies.in_kernel import keeper


def admit_clients_of(manager: Any) -> None:
    """For the clients that its `client` makes, and the sockets that its own `connect_` methods do."""
    manager.client = partial(_client, manager)
    manager._create_connected_socket = partial(_connected_socket, manager)


def _client(manager: Any, **options: Any) -> Any:
    client = type(manager).client(manager, **options)
    client._create_connected_socket = partial(_connected_socket, client)
    client.hb_channel.context = context = zmq.Context()  # it makes its sockets itself
    context.setsockopt(zmq.IDENTITY, keeper.password_for(client.session.key) + uuid.uuid4().bytes)
    return client


def _connected_socket(owner: Any, channel: str, identity: bytes | None = None) -> Any:
    password = keeper.password_for(owner.session.key)
    socket = type(owner)._create_connected_socket(owner, channel, password + (identity or uuid.uuid4().bytes))
    if channel == "iopub":
        socket.subscribe(keeper.subscription_with(password))
    return socket
