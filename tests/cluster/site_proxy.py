"""A site's subclass, which a gateway under test imports. Its route terminates a pod from another thread."""

import asyncio

from tornado.web import RequestHandler
from traitlets import Unicode

from eg_proxies import ManagedKubernetesProcessProxy


class Terminate(RequestHandler):
    async def get(self, kernel_id):
        proxy = self.settings["kernel_manager"].get_kernel(kernel_id).process_proxy
        before = proxy.poll()
        result = await asyncio.to_thread(proxy.terminate_container_resources)
        self.finish({"before": before, "result": result, "after": proxy.poll()})


class SiteProxy(ManagedKubernetesProcessProxy):
    async def launch_process(self, kernel_cmd, **kwargs):
        self.kernel_manager.parent.parent.web_app.add_handlers(".*", [("/terminate/(.*)", Terminate)])
        kwargs["env"]["KERNEL_SITE"] = kwargs["env"].get("KERNEL_SITE", "") + "added once"
        self.memory_limit = "300Mi"
        await super().launch_process(kernel_cmd, **kwargs)
        self.log.info("site: launched %s", self.kernel_pod_name)
        return self

    def terminate_container_resources(self):
        self.log.info("site: terminating %s", self.kernel_pod_name)
        return super().terminate_container_resources()


class ClumsyProxy(ManagedKubernetesProcessProxy):
    team = Unicode("blue")
    deletion_timeout = "2m"
    home_size = home_path = namespace = "the site's own, and no setting"

    async def launch_process(self, kernel_cmd, **kwargs):
        self.log.info('site: team "%s", deletion_timeout %d', self.team, self.deletion_timeout)
        return await super().launch_process(kernel_cmd, **kwargs)

    def terminate_container_resources(self):
        raise RuntimeError("a bug of the site's")
