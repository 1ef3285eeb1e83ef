from functools import partial

import pytest

from eg_proxies.in_kernel.files import packages  # noqa: F401 (the tests' user may be unable to read the checkout)

from .pods import Pod, scratch


@pytest.fixture
def pod():
    with scratch() as folder:
        yield partial(Pod, folder)
