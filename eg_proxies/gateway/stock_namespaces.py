"""Applies `manifests/isolation.py` to the kernels of EG's stock Kubernetes proxies, and to kernels that are taken over.

The stock proxy gives every pod a token that may create any pod, in a namespace whose name the client can choose. Here
it only names its namespace. That is made, as one of ours would be, just before the launch script runs. The proxy still
deletes it, so it carries none of the labels by which our sweep finds orphans.

A site's subclass that finds or makes its namespaces in another way keeps that way.
"""

import asyncio
import os
from contextlib import suppress
from typing import Any

from enterprise_gateway.services.processproxies import k8s
from enterprise_gateway.services.processproxies.container import ContainerProcessProxy
from enterprise_gateway.services.processproxies.crd import CustomResourceProcessProxy
from jupyter_client.localinterfaces import public_ips

from eg_proxies.config.precedence import Settings, resolve, traitlets_values
from eg_proxies.config.settings import KernelSettings
from eg_proxies.gateway.errors import as_refusal, as_reply
from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.gateways import ThisGateway
from eg_proxies.kube.namespaces import (
    confine,
    ensure_namespace,
    ensure_policy,
    grant_role,
    is_ours,
    lacks_policy,
    with_policy,
    withdraw_old_bindings,
)
from eg_proxies.kube.objects import belongs_to, check_user
from eg_proxies.kube.paths import path
from eg_proxies.kube.retries import persistently
from eg_proxies.launch.failures import rejected
from eg_proxies.manifests import spark
from eg_proxies.manifests.isolation import check_spark, gets_token, hiding_token, kernel_namespace, network_policy
from eg_proxies.manifests.names import MAX_LABEL, USER_ANNOTATION, kernel_labels, slug
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import Tasks
from eg_proxies.model.types import Json
from eg_proxies.sessions.record import KEY

_SETTING = "service_account_token"


class StockNamespaces:
    def __init__(self, api: Api, gateway: ThisGateway, tasks: Tasks) -> None:
        self._api = api
        self._gateway = gateway
        self._tasks = tasks
        self._takeovers = asyncio.Semaphore(4)  # so that thousands of them leave the API's threads to the kernels

    def install(self) -> None:
        stock_launch, stock_load = ContainerProcessProxy.launch_process, k8s.KubernetesProcessProxy.load_process_info

        def name_namespace(proxy: Any, _account: str) -> str:
            proxy._eg_proxies_makes_namespace = True
            return namespace_name(proxy.kernel_pod_name, proxy.kernel_id)

        async def launch_process(proxy: Any, kernel_cmd: list[str], **kwargs: Any) -> Any:
            if isinstance(proxy, k8s.KubernetesProcessProxy):
                with as_reply():
                    await self._prepare(proxy, kwargs["env"])
            return await stock_launch(proxy, kernel_cmd, **kwargs)

        def load_process_info(proxy: Any, process_info: Json) -> None:
            """Our own classes come this way too."""
            stock_load(proxy, process_info)
            was_bound = process_info.get(KEY, {}).get("version") == 1 and not _gets_token(proxy)
            self._tasks.spawn(self._take_over(proxy.kernel_namespace, withdraws=was_bound))

        k8s.KubernetesProcessProxy._create_kernel_namespace = name_namespace
        k8s.KubernetesProcessProxy.load_process_info = load_process_info
        ContainerProcessProxy.launch_process = launch_process

    async def _prepare(self, proxy: Any, env: dict[str, str]) -> None:
        """Raises a Refusal."""
        makes_namespace = vars(proxy).pop("_eg_proxies_makes_namespace", False)
        with as_refusal():  # which EG would ask only once the namespace is there, and then leave that behind
            proxy._enforce_authorization(env=env)
        if _is_spark(proxy):
            check_spark(_settings(proxy), proxy.kernel_namespace, is_private=makes_namespace)
        if not _gets_token(proxy):
            env |= hiding_token(env)
        try:
            if makes_namespace:
                await self._make_namespace(proxy, env)
            elif _is_shared(proxy.kernel_namespace):
                await ensure_policy(self._api, proxy.kernel_namespace, await self._policy())
        except ApiError as error:
            if error.retryable:
                raise Refusal(f"The kernel's namespace could not be prepared: {error}", 503, Failure.REFUSED) from None
            raise rejected(str(error), error.status) from None

    async def _make_namespace(self, proxy: Any, env: dict[str, str]) -> None:
        api, name, has_token = self._api, proxy.kernel_namespace, _gets_token(proxy)
        user, is_restart = env["KERNEL_USERNAME"][:253], proxy.kernel_manager.restarting
        if is_restart and name != proxy.kernel_pod_name:  # a kernel from before we were loaded stays where it is
            found = await api.get(path("namespaces", name=proxy.kernel_pod_name))
            name = proxy.kernel_pod_name if found and belongs_to(found, proxy.kernel_id) else name
        metadata = {"name": name, "labels": kernel_labels(proxy.kernel_id), "annotations": {USER_ANNOTATION: user}}

        async def find() -> Json:
            manifest = kernel_namespace(metadata, has_token=has_token)
            namespace = await ensure_namespace(api, manifest, is_expected=is_restart)
            check_user(namespace, "Namespace", user)
            return namespace

        namespace = await with_policy(api, name, await self._policy(), find())
        proxy.kernel_namespace = env["KERNEL_NAMESPACE"] = name
        proxy.delete_kernel_namespace = True
        if has_token and not _settings(proxy).service_account_token:
            await confine(api, name, namespace)
        if has_token:
            await grant_role(api, name, env["KERNEL_SERVICE_ACCOUNT_NAME"], k8s.kernel_cluster_role)

    async def _take_over(self, name: str, *, withdraws: bool) -> None:
        """Admit this gateway to a kernel that another has launched, and take back the rights that a release gave it."""

        async def attempt() -> None:
            policy = await self._policy()
            if not (withdraws or await lacks_policy(self._api, name, policy)):
                return
            if _is_shared(name) or is_ours(await self._api.get(path("namespaces", name=name))):
                await ensure_policy(self._api, name, policy)
                if withdraws:
                    await withdraw_old_bindings(self._api, name)

        async with self._takeovers:
            with suppress(ApiError):  # the namespace has gone, or is a site's
                await persistently()(attempt)

    async def _policy(self) -> Json:
        return network_policy(await self._gateway.pod(), k8s.enterprise_gateway_namespace, public_ips())


def namespace_name(pod_name: str, kernel_id: str) -> str:
    """It ends with the kernel's id, so KERNEL_POD_NAME cannot take the name of a user's or a site's namespace."""
    stem = slug(pod_name.removesuffix(kernel_id), MAX_LABEL - len(kernel_id) - 1)
    return f"{stem}-{kernel_id}" if stem else kernel_id


def _is_shared(namespace: str) -> bool:
    return bool(k8s.share_gateway_namespace and namespace == k8s.enterprise_gateway_namespace)


def _is_spark(proxy: Any) -> bool:
    return isinstance(proxy, CustomResourceProcessProxy) or spark.is_spark(proxy.kernel_manager.kernel_spec.env)


def _gets_token(proxy: Any) -> bool:
    return gets_token(_settings(proxy), is_spark=_is_spark(proxy))


def _settings(proxy: Any) -> KernelSettings:
    """Only `service_account_token` applies to a stock kernelspec. A value that cannot be read counts as unset."""
    if isinstance(settings := vars(proxy).get("settings"), Settings):  # one of our classes
        return settings.kernel
    own = {_SETTING: proxy.proxy_config.get(_SETTING)}
    return resolve(own, traitlets_values(proxy.kernel_manager.config), os.environ).kernel
