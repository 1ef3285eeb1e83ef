"""Launches as the planner makes them, with a stand-in for what Enterprise Gateway contributes."""

from eg_proxies.config.precedence import resolve
from eg_proxies.launch.plan import GatewayRules, Kernelspec, StartRequest, plan_launch

from .builders import IMAGE

_STOCK = {"KERNEL_UID": "1000", "KERNEL_GID": "100", "KERNEL_IMAGE": IMAGE, "KERNEL_EXECUTOR_IMAGE": IMAGE}
_OPEN = {"EG_PROXIES_CLIENT_MAY_CHOOSE": "all"}
_CALLBACK = {"RESPONSE_ADDRESS": "gateway:8877", "PORT_RANGE": "0..0", "PUBLIC_KEY": "key"}


def plan(sent=None, *, env=None, command=(), template=None, operator=False, **settings):
    """`sent` are the client's variables, and `env` the kernelspec's."""
    sent, env = {"KERNEL_USERNAME": "jo"} | (sent or {}), env or {}
    spec = Kernelspec("python", "python", env, list(command), template, operator, resolve(settings, {}, _OPEN))
    rules = GatewayRules(lambda given: _STOCK | given, "", "default", 0, 60, _CALLBACK, {})
    return plan_launch(spec, StartRequest("k1", sent, env | sent), rules, None)
