"""In a kernel, the source of the gateway's own cloudpickle takes this module's place. The image's copy is not used."""

from cloudpickle.cloudpickle import _BUILTIN_TYPE_NAMES, Pickler, _class_reduce, _should_pickle_by_reference

__all__ = ["_BUILTIN_TYPE_NAMES", "Pickler", "_class_reduce", "_should_pickle_by_reference"]
