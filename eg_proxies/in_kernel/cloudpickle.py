"""In a kernel, the source of the gateway's own cloudpickle takes this module's place. The image's copy is not used."""

from cloudpickle import Pickler

__all__ = ["Pickler"]
