from types import SimpleNamespace

import pytest
from enterprise_gateway.services.kernels.remotemanager import RemoteMappingKernelManager
from enterprise_gateway.services.sessions.kernelsessionmanager import FileKernelSessionManager
from tornado.web import HTTPError
from traitlets.config import Configurable

from eg_proxies.config.settings import GatewaySettings
from eg_proxies.gateway.kernel_limits import KernelLimits
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.sessions.record import KernelRecord, State


class Site(Configurable):
    """EG's own kernel manager and session manager, with kernels that are only records."""

    def __init__(self, max_kernels=None, max_kernels_per_user=-1, **settings):
        super().__init__()
        self.max_kernels, self.max_kernels_per_user = max_kernels, max_kernels_per_user
        self.kernel_manager = RemoteMappingKernelManager(parent=self)
        self.kernel_session_manager = FileKernelSessionManager(self.kernel_manager, enable_persistence=False)
        self.kernels = {}
        self.limits = KernelLimits(self, self.kernels, GatewaySettings(**settings))

    def add(self, user, state=None, **fields):
        """With no state, it is another proxy's kernel."""
        kernel_id = str(len(self.kernel_manager._kernels))
        self.kernel_manager._kernels[kernel_id] = SimpleNamespace(
            last_activity=None, kernel_name="", execution_state="idle"
        )
        self.kernel_session_manager._save_session(kernel_id, {"username": user})
        if state:
            self.kernels[kernel_id] = SimpleNamespace(record=KernelRecord(state, user=user, **fields))
        return kernel_id

    def may_start(self, user):
        try:
            self.kernel_manager._enforce_kernel_limits(user)
        except HTTPError:
            return False
        return True


def refusal(call, *arguments):
    with pytest.raises(Refusal) as refused:
        call(*arguments)
    return refused.value.status, refused.value.reason


BOTH = pytest.mark.parametrize("limit", ["max_kernels", "max_kernels_per_user"])


@BOTH
@pytest.mark.parametrize(
    ("state", "counts"),
    [
        *[(state, True) for state in (None, State.QUEUED, State.STARTING, State.RUNNING, State.STOPPING)],
        *[(state, False) for state in (State.SUSPENDED, State.FAILED, State.ENDED)],
    ],
)
def test_only_a_kernel_that_has_a_pod_takes_a_place(limit, state, counts):
    site = Site(**{limit: 1})
    site.add("ada", state)
    assert site.may_start("ada") is not counts
    assert (len(site.kernel_manager.list_kernel_ids()), site.kernel_session_manager.active_sessions("ada")) == (1, 1)


def test_another_users_sleeping_kernel_frees_no_place_of_mine():
    site = Site(max_kernels_per_user=1)
    site.add("ada", State.RUNNING)
    site.add("bob", State.SUSPENDED)
    assert (site.may_start("ada"), site.may_start("bob")) == (False, True)


@BOTH
def test_a_wake_holds_the_last_place_against_a_start_and_another_wake(limit):
    site = Site(**{limit: 1})
    first, second = site.add("ada", State.SUSPENDED), site.add("ada", State.SUSPENDED)
    with site.limits.place_for(first):
        assert not site.may_start("ada")
        assert refusal(site.limits.place_for(second).__enter__) == (403, Failure.QUOTA)
    site.limits.check_wake(site.kernels[second].record)


@BOTH
@pytest.mark.parametrize(
    "record",
    [{"state": State.RUNNING}, {"state": State.STOPPING}, {"state": State.FAILED, "awaits_deletion": True}],
    ids=["running", "between pods", "stuck"],
)
def test_a_kernel_is_never_refused_its_own_place(limit, record):
    site = Site(**{limit: 1})
    site.add("ada")
    with site.limits.place_for(site.add("ada", **record)):
        assert not site.may_start("ada")


def test_sleeping_kernels_have_limits_of_their_own_that_refuse_only_starts():
    site = Site(max_sleeping_kernels=3, max_sleeping_kernels_per_user=2)
    for state in (State.RUNNING, State.ENDED, State.SUSPENDED):
        site.add("ada", state)
    site.limits.check_start("ada")
    site.add("ada", State.FAILED)
    assert refusal(site.limits.check_start, "ada") == (403, Failure.QUOTA)
    site.limits.check_start("bob")
    last = site.add("eve", State.SUSPENDED)
    assert refusal(site.limits.check_start, "bob") == (403, Failure.QUOTA)
    site.limits.check_wake(site.kernels[last].record)


def test_zero_is_no_bound_on_sleeping_kernels():
    site = Site(max_sleeping_kernels=0, max_sleeping_kernels_per_user=0)
    site.add("ada", State.SUSPENDED)
    site.limits.check_start("ada")
