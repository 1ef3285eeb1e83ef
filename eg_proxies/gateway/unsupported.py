"""What the public classes are on an Enterprise Gateway that we cannot run on.

The gateway still starts, so that its other kernelspecs work and `eg-proxies doctor` has somewhere to run.
Where users have tokens it starts no kernel at all, since nothing would check those.
"""

import os
from typing import Any

from enterprise_gateway.services.kernels.remotemanager import RemoteMappingKernelManager

from eg_proxies.config.precedence import resolve_access, traitlets_values
from eg_proxies.gateway.compatibility import mismatch
from eg_proxies.gateway.errors import Refused
from eg_proxies.model.errors import Failure, Refusal


class ManagedMappingKernelManager(RemoteMappingKernelManager):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.log.error("%s Its kernelspecs will not start.", mismatch())

    async def start_kernel(self, *arguments: Any, **options: Any) -> Any:
        settings = resolve_access(traitlets_values(self.config), os.environ)
        if settings.access.user_signing_key or settings.access.access_secret or settings.problem:
            raise Refused(Refusal(f"{mismatch()} So it cannot check users' tokens.", 500, Failure.REFUSED))
        return await super().start_kernel(*arguments, **options)


class ManagedKubernetesProcessProxy:
    def __init__(self, *_: object, **__: object) -> None:
        raise Refused(Refusal(mismatch(), 500, Failure.REFUSED))


ManagedSparkOperatorProcessProxy = ManagedKubernetesProcessProxy
