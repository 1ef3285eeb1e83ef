"""What the public classes are on an Enterprise Gateway that we cannot run on.

The gateway still starts, so that its other kernelspecs work and `eg-proxies doctor` has somewhere to run.
"""

from typing import Any

from enterprise_gateway.services.kernels.remotemanager import RemoteMappingKernelManager

from eg_proxies.gateway.compatibility import mismatch
from eg_proxies.gateway.errors import Refused
from eg_proxies.model.errors import Failure, Refusal


class ManagedMappingKernelManager(RemoteMappingKernelManager):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.log.error("%s Its kernelspecs will not start.", mismatch())


class ManagedKubernetesProcessProxy:
    def __init__(self, *_: object, **__: object) -> None:
        raise Refused(Refusal(mismatch(), 500, Failure.REFUSED))


ManagedSparkOperatorProcessProxy = ManagedKubernetesProcessProxy
