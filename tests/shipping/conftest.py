import pytest
from eglab import kube, node
from eglab.release import built_image, stock_release


@pytest.fixture(scope="session")
def kernelspec_image():
    with built_image("Build the kernelspec image", extras="object-storage") as image:
        yield image


@pytest.fixture
def release():
    with stock_release() as release:
        yield release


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
