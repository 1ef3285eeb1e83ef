"""Which namespace a kernel runs in, and whether it has a home there."""

from collections.abc import Mapping
from dataclasses import dataclass

from eg_proxies.config.parsing.names import check_name
from eg_proxies.config.parsing.user_patterns import names_user, with_user
from eg_proxies.config.settings import KernelSettings
from eg_proxies.manifests.homes import DEFAULT_NAMESPACE, Home, lasting_namespace
from eg_proxies.manifests.names import user_slug
from eg_proxies.model.types import Json


@dataclass(frozen=True)
class Placement:
    """What a kernel's first launch fixes for all its later ones."""

    namespace: str
    owns_namespace: bool  # it is made for this kernel, and goes with it
    first_name: str


def first_placement(env: Mapping[str, str], settings: KernelSettings, shared_namespace: str) -> Placement:
    pod_name, pattern = env["KERNEL_POD_NAME"], _pattern(settings, shared_namespace)
    named = env.get("KERNEL_NAMESPACE") or with_user(pattern, user_slug(env["KERNEL_USERNAME"])) or shared_namespace
    return Placement(check_name("KERNEL_NAMESPACE", named or pod_name), not named, pod_name)


def namespace_to_keep(placement: Placement, user: str, settings: KernelSettings, shared_namespace: str) -> Json | None:
    """The manifest of the kernel's namespace, if that is the one which the settings have us make and keep."""
    pattern = _pattern(settings, shared_namespace)
    if placement.namespace != with_user(pattern, user_slug(user)):
        return None
    return lasting_namespace(placement.namespace, user if names_user(pattern) else None)


def is_private(placement: Placement, user: str, settings: KernelSettings, shared_namespace: str) -> bool:
    """Whether the namespace is the kernel's own, or the one that the settings give its user alone."""
    pattern = _pattern(settings, shared_namespace)
    return placement.owns_namespace or (
        names_user(pattern) and placement.namespace == with_user(pattern, user_slug(user))
    )


def home_in(placement: Placement, user: str, settings: KernelSettings) -> Home | None:
    """The user's home, if the kernel can have one.

    A kernel from before homes were turned on gets none, since its namespace would take the home with it.
    """
    return None if placement.owns_namespace else Home.of(user, settings)


def _pattern(settings: KernelSettings, shared_namespace: str) -> str:
    return settings.namespace or (DEFAULT_NAMESPACE if settings.home_size and not shared_namespace else "")
