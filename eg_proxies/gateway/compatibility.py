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
    if Version(metadata.version("jupyter-enterprise-gateway")).base_version in SUPPORTED:
        return ""
    ours, gateway, server = map(metadata.version, ("eg-proxies", "jupyter-enterprise-gateway", "jupyter-server"))
    return (
        f"eg-proxies {ours} cannot run on Enterprise Gateway {gateway} with jupyter_server {server}: "
        f"that version is not supported. Install jupyter-enterprise-gateway{SUPPORTED}."
    )
