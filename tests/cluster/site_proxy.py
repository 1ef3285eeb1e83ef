"""A site's subclass, which a gateway under test imports. Its route terminates a pod from another thread."""

import asyncio

from tornado.web import RequestHandler

from eg_proxies import ManagedKubernetesProcessProxy
from eg_proxies.config.access import Action


class Terminate(RequestHandler):
    action = Action.ENTER

    async def get(self, kernel_id):
        proxy = self.settings["kernel_manager"].get_kernel(kernel_id).process_proxy
        before = proxy.poll()
        result = await asyncio.to_thread(proxy.terminate_container_resources)
        self.finish({"before": before, "result": result, "after": proxy.poll()})


class SiteProxy(ManagedKubernetesProcessProxy):
    def override_settings(self, env):
        return {"memory_limit": "300Mi"} if "KERNEL_SITE" in env else {}

    async def launch_process(self, kernel_cmd, **kwargs):
        self.kernel_manager.parent.parent.web_app.add_handlers(".*", [("/terminate/(.*)", Terminate)])
        kwargs["env"]["KERNEL_SITE"] = kwargs["env"].get("KERNEL_SITE", "") + "added once"
        await super().launch_process(kernel_cmd, **kwargs)
        self.log.info("site: launched %s", self.kernel_pod_name)
        return self

    def terminate_container_resources(self):
        self.log.info("site: terminating %s", self.kernel_pod_name)
        return super().terminate_container_resources()


class ClumsyProxy(ManagedKubernetesProcessProxy):
    home_size = home_path = namespace = "the site's own, and no setting"

    def override_settings(self, env):
        return {"deletion_timeout": self.setting("deletion_timeout") * int(env["KERNEL_PATIENCE"])}

    def terminate_container_resources(self):
        raise RuntimeError("a bug of the site's")


class DeclaringProxy(ManagedKubernetesProcessProxy):
    orphan_grace = "1h"


class AssigningProxy(ManagedKubernetesProcessProxy):
    async def launch_process(self, kernel_cmd, **kwargs):
        self.memory_limit = "300Mi"
        return await super().launch_process(kernel_cmd, **kwargs)


class PatientProxy(ManagedKubernetesProcessProxy):
    def override_settings(self, env):
        return {"suspend_timeout": env["KERNEL_KEEP_FOR"]}
