import pytest
from eglab import kube, node
from eglab.release import built_image, empty_site


@pytest.fixture(scope="session")
def image():
    with built_image() as image:
        yield image


@pytest.fixture
def site():
    with empty_site() as site:
        yield site


@pytest.fixture
def release(image, site):
    """The README's install."""
    site.add_volume()
    site.install(image)
    return site


@pytest.fixture
def check_restart():
    def check(gateway, spec="python_managed"):
        """Start a kernel and restart it into a fresh pod. Returns its id."""
        kernel = gateway.start_kernel(spec)
        notebook = gateway.notebook(kernel)
        assert notebook.run("x = 6 * 7; x").text == "42"
        old = kube.pod(kernel)
        assert gateway.restart(kernel).status == 200
        assert kube.pod(kernel)["metadata"]["name"] != old["metadata"]["name"]
        assert not node.live_pids(old)
        assert notebook.run("'x' in dir()").text == "False"
        return kernel

    return check
