import pytest
from eglab.api_proxy import ApiProxy


@pytest.fixture
def proxy():
    with ApiProxy() as proxy:
        yield proxy


@pytest.fixture
def resizing(make_gateway):
    """A gateway with the optional role."""
    gateway = make_gateway()
    gateway.account.grant_optional_role()
    return gateway
