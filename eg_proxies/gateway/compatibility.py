"""Checks that the installed Enterprise Gateway (EG) is a version whose private parts the adapter knows.

It imports nothing of EG's, since an import is the first thing to fail on another version.
"""

from functools import cache
from importlib import metadata

from packaging.specifiers import SpecifierSet
from packaging.version import Version

SUPPORTED = SpecifierSet(">=3.3,<3.4")


@cache
def mismatch() -> str:
    """One line that names the versions, or "" if all is well."""
    if Version(metadata.version("jupyter-enterprise-gateway")).base_version not in SUPPORTED:
        return _line("that version is not supported")
    return ""


def require(instance: object, *attributes: str) -> None:
    """For the parts that exist only on a running gateway's objects."""
    if missing := [name for name in attributes if not hasattr(instance, name)]:
        raise ImportError(_line(f"it lacks {type(instance).__name__}.{missing[0]}"))


def _line(why: str) -> str:
    ours, gateway, server = map(metadata.version, ("eg-proxies", "jupyter-enterprise-gateway", "jupyter-server"))
    return (
        f"eg-proxies {ours} cannot run on Enterprise Gateway {gateway} with jupyter_server {server}: {why}. "
        f"Install jupyter-enterprise-gateway{SUPPORTED}."
    )
