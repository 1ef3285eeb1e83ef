"""Checks that the installed Enterprise Gateway (EG) has the private parts that the adapter relies on.

It imports nothing of EG's until it is asked, since an import is the first thing to fail on another version.
"""

from functools import cache
from importlib import import_module, metadata
from operator import attrgetter

from packaging.specifiers import SpecifierSet
from packaging.version import Version

SUPPORTED = SpecifierSet(">=3.3,<3.4")

_SERVICES = "enterprise_gateway.services"
_PARTS = {
    f"{_SERVICES}.kernels.remotemanager": """default_kernel_launch_timeout RemoteKernelManager._launch_args
        RemoteKernelManager._capture_user_overrides RemoteKernelManager._get_process_proxy
        RemoteKernelManager._connect_control_socket RemoteKernelManager.pre_start_kernel
        RemoteMappingKernelManager._kernels RemoteMappingKernelManager._starting_kernels
        RemoteMappingKernelManager._kernel_connections RemoteMappingKernelManager._kernel_ports
        RemoteMappingKernelManager.start_kernel_from_session""",
    f"{_SERVICES}.kernels.handlers": """MainKernelHandler.kernel_manager ZMQChannelsHandler.pre_get
        ZMQChannelsHandler._open_sessions""",
    f"{_SERVICES}.processproxies.processproxy": """env_pop_list ResponseManager._decode_payload
        BaseProcessProxyABC._enforce_authorization""",
    f"{_SERVICES}.processproxies.container": """mirror_working_dirs ContainerProcessProxy._enforce_prohibited_ids
        ContainerProcessProxy._determine_kernel_images""",
    f"{_SERVICES}.sessions.kernelsessionmanager": "KERNEL_SESSIONS_DIR_NAME KernelSessionManager.delete_sessions",
    "jupyter_server.base.zmqhandlers": "AuthenticatedZMQStreamHandler",
    "tornado.websocket": """WebSocketProtocol13._receive_frame WebSocketProtocol13._write_frame
        WebSocketProtocol13._abort""",
}


@cache
def mismatch() -> str:
    """One line that names the versions, or "" if all is well."""
    if Version(metadata.version("jupyter-enterprise-gateway")).base_version not in SUPPORTED:
        return _line("that version is not supported")
    for module, parts in _PARTS.items():
        for part in parts.split():
            try:
                attrgetter(part)(import_module(module))
            except (ImportError, AttributeError):
                return _line(f"it lacks {module}.{part}")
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
