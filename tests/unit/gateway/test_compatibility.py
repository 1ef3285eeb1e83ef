from importlib import metadata

import pytest

import eg_proxies
from eg_proxies.gateway import compatibility


@pytest.fixture(autouse=True)
def afresh():
    compatibility.mismatch.cache_clear()
    yield
    compatibility.mismatch.cache_clear()


def pretend_version(monkeypatch, version):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: version if name.endswith("gateway") else real(name))


def test_the_installed_gateway_is_supported():
    assert compatibility.mismatch() == ""


@pytest.mark.parametrize("version", ["3.2.3", "3.4.0.dev0", "4.0.0"])
def test_another_version_gets_one_line_that_names_it(monkeypatch, version):
    pretend_version(monkeypatch, version)
    [line] = compatibility.mismatch().splitlines()
    assert f"cannot run on Enterprise Gateway {version} with jupyter_server 1." in line


def test_the_proxy_then_refuses_each_start_with_that_line(monkeypatch):
    pretend_version(monkeypatch, "3.2.3")
    with pytest.raises(Exception, match=r"cannot run on Enterprise Gateway 3\.2\.3"):
        eg_proxies.ManagedKubernetesProcessProxy(kernel_manager=None, proxy_config={})
