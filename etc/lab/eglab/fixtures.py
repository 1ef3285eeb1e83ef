"""The pytest fixtures of every test that runs in the lab."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import Any

import pytest

from eg_proxies.model.tasks import UNEXPECTED

from . import kube
from .gateway import Gateway
from .jupyterlab import JupyterLab
from .registry import Registry, slow_registry
from .second_node import SecondNode, reserved
from .storage import Storage, storage_class

# asyncio's words, Tornado's, and those of each of our own handlers that catch everything.
LOST_ERRORS = ("exception was never retrieved", "Exception in callback", "Uncaught exception", UNEXPECTED)

# The gateways that a test uses, each with the length of its log when the test began.
_WATCHED = pytest.StashKey[dict[Gateway, int]]()
_LABS = pytest.StashKey[list[JupyterLab]]()


def _watch(request: pytest.FixtureRequest, gateway: Gateway, start: int) -> Callable[[], None]:
    """Show the gateway's log if the test fails. Returns the check of that log."""
    request.node.stash.setdefault(_WATCHED, {})[gateway] = start

    def check() -> None:
        del request.node.stash[_WATCHED][gateway]
        log = gateway.log[start:]
        lost = [line for line in log.splitlines() if any(error in line for error in LOST_ERRORS)]
        if expected := request.node.get_closest_marker("logs_unexpected_error"):
            lost = [line for line in lost if expected.args[0] not in line]
        if lost:
            pytest.fail(f"The gateway lost an exception:\n{log}", pytrace=False)

    return check


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        for gateway, start in item.stash.get(_WATCHED, {}).items():
            report.sections.append((f"gateway on port {gateway.port}", gateway.log[start:][-20_000:]))
        for lab in item.stash.get(_LABS, []):
            report.sections.append((f"JupyterLab on port {lab.port}", lab.log[-5_000:]))
    return report


@pytest.fixture(scope="session")
def _shared_gateway() -> Iterator[Gateway]:
    with Gateway() as gateway:
        yield gateway


@pytest.fixture
def _cleanup() -> Iterator[ExitStack]:
    """Holds what must outlast a test's gateways, in whatever order the test names its fixtures."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def gateway(_shared_gateway: Gateway, _cleanup: ExitStack, request: pytest.FixtureRequest) -> Iterator[Gateway]:
    """A gateway with default settings that all tests share. Its kernels are deleted after each."""
    if not _shared_gateway.running:
        _shared_gateway.start()
    check = _watch(request, _shared_gateway, len(_shared_gateway.log))
    yield _shared_gateway
    _shared_gateway.delete_kernels()
    check()


@pytest.fixture
def make_gateway(_cleanup: ExitStack, request: pytest.FixtureRequest) -> Iterator[Callable[..., Gateway]]:
    """Starts a gateway for this test alone. It takes the arguments of `Gateway`, and `start=False`."""
    with ExitStack() as stack:

        def make(*arguments: Any, start: bool = True, **options: Any) -> Gateway:
            gateway = Gateway(*arguments, **options)
            stack.callback(gateway.close)
            stack.callback(_watch(request, gateway, 0))
            return gateway.start() if start else gateway

        yield make


@pytest.fixture
def make_jupyterlab(request: pytest.FixtureRequest) -> Iterator[Callable[..., JupyterLab]]:
    """Starts a JupyterLab for this test alone. It takes a gateway, and the other arguments of `JupyterLab`."""
    with ExitStack() as stack:

        def make(*arguments: Any, **options: Any) -> JupyterLab:
            lab = stack.enter_context(JupyterLab(*arguments, **options))
            request.node.stash.setdefault(_LABS, []).append(lab)
            stack.callback(request.node.stash[_LABS].remove, lab)
            return lab

        yield make


@pytest.fixture
def jupyterlab(gateway: Gateway, make_jupyterlab: Callable[..., JupyterLab]) -> JupyterLab:
    """A JupyterLab in front of the shared gateway."""
    return make_jupyterlab(gateway)


@pytest.fixture
def make_namespace(_cleanup: ExitStack) -> Callable[..., str]:
    return lambda labels=None: _cleanup.enter_context(kube.namespace(labels))


@pytest.fixture
def namespace(make_namespace: Callable[..., str]) -> str:
    return make_namespace()


@pytest.fixture
def registry() -> Iterator[Registry]:
    with slow_registry() as registry:
        yield registry


@pytest.fixture
def second_node(_cleanup: ExitStack) -> SecondNode:
    """A second node that has not joined yet. It outlasts the test's gateways."""
    return _cleanup.enter_context(reserved())


@pytest.fixture
def storage(_cleanup: ExitStack) -> Storage:
    """A storage class for homes. It outlasts the test's gateways."""
    return _cleanup.enter_context(storage_class())
