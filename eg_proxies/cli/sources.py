"""Finds the kernelspec that a gateway would use for a folder or a name, with its flavour applied."""

from pathlib import Path

from jupyter_client.kernelspec import KernelSpecManager

from eg_proxies.cli import kernel_json
from eg_proxies.model.errors import Refusal
from eg_proxies.specs.flavours import left_out
from eg_proxies.specs.gateway_config import GatewayConfig
from eg_proxies.specs.offered import Spec, no_base, with_flavour, with_true_name


def installed() -> dict[str, Path]:
    return {
        name: Path(folder) for name, folder in KernelSpecManager(ensure_native_kernel=False).find_kernel_specs().items()
    }


def offered(name: str, folder: Path | None, gateway: GatewayConfig) -> Spec:
    """`folder` is None for a name that only a flavour has. Raises a Refusal, for a bad entry too."""
    flavours = gateway.flavours
    if problem := flavours.problems.get(name):
        raise Refusal(problem)
    if (flavour := flavours.entries.get(name)) is None:
        assert folder
        spec = Spec(folder, kernel_json.read(folder))
        return with_true_name(spec, gateway) if gateway.names_our_manager else spec
    try:
        if (base := folder if flavour.base == name else installed().get(flavour.base)) is None:
            raise no_base(flavour, flavours)
        return with_flavour(Spec(base, kernel_json.read(base)), flavour, gateway)
    except Refusal as refusal:
        raise Refusal(left_out(name, refusal)) from None
