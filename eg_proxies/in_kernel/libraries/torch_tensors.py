"""torch's tensors, storages, optimizers and modules, with what torch's own pickles drop.

That is shared storage, a view's link to its base, gradients, hooks, and most of an optimizer's attributes. The graph
behind a computed tensor cannot be saved. Such a tensor keeps its numbers and is named, and `backward` raises an error
where it would have gone through it.
"""

from __future__ import annotations

import copyreg
from functools import lru_cache, partial
from itertools import islice
from typing import Any, Callable, Iterator

import torch
from torch.utils.hooks import RemovableHandle

from eg_proxies.in_kernel.arrays import pickles_like
from eg_proxies.in_kernel.regions import Allocation, Call, Regions, first, free, window
from eg_proxies.in_kernel.watchdog import unrefused

_PROTOCOL = 5
_MAX_NODES = 20  # of a graph, that are looked at
_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
_NO_GRAPH = "This tensor's autograd graph was not kept when the kernel moved to a new pod. Compute the tensor again."


def reduce_tensor(tensor: Any, regions: Regions) -> Any:
    with torch._C.DisableTorchFunction():  # a subclass may refuse to be looked at, as a lazy module's parameters do
        is_view = _is_plain_view(tensor)
        is_cut = tensor.grad_fn is not None and not (is_view and tensor._base.grad_fn is None)
        extras = {name: getattr(tensor, name, None) for name in (*(() if is_cut else _HOOKS), "grad")}
        extras = {name: value for name, value in extras.items() if value is not None}
        is_irregular = type(tensor) is torch.Tensor and (tensor.layout != torch.strided or tensor.is_nested)
        modes = tensor.is_inference(), tensor.requires_grad, is_cut and not is_view, tensor.retains_grad
        if is_cut and not is_view and not _is_spent(tensor.grad_fn):
            regions.note_change("its autograd graph")
    if is_view:
        layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        reduced, attributes = (view, (tensor._base, *layout, tensor.grad_fn is not None)), vars(tensor)
    elif type(tensor) is torch.Tensor:
        reduced, attributes = (tensor.detach() if is_irregular else tensor)._reduce_ex_internal(_PROTOCOL), vars(tensor)
    elif len(reduced := tensor.__reduce_ex__(_PROTOCOL)) == 2:
        reduced, attributes = _without_attributes(type(tensor), *reduced)
    else:
        return reduced
    state = (extras, attributes, RemovableHandle.next_id) if extras or attributes else None
    return remade, (*reduced, *modes), state, None, None, finish_tensor


def _without_attributes(kind: Any, make: Any, arguments: tuple[Any, ...]) -> tuple[Any, dict[str, Any]]:
    """torch passes a subclass's attributes as an argument, which loses those that lead back to the tensor."""
    has_state = getattr(make, "__name__", "") in ("_rebuild_parameter_with_state", "_rebuild_from_type_v2")
    is_plain = all(
        getattr(kind, name) is getattr(torch.Tensor, name) for name in ("__setstate__", "__torch_dispatch__")
    )
    if has_state and is_plain and type(arguments[-1]) is dict:
        return (make, (*arguments[:-1], {})), arguments[-1]
    return (make, arguments), {}


def _is_plain_view(tensor: Any) -> bool:
    """Whether `as_strided` makes the same of its base, for autograd too."""
    base = tensor._base
    if base is None or type(tensor) is not torch.Tensor or type(base) not in (torch.Tensor, torch.nn.Parameter):
        return False
    for each in (tensor, base):
        if each.layout != torch.strided or each.is_nested or each.is_quantized or each.is_conj() or each.is_neg():
            return False
    if tensor.dtype != base.dtype or tensor.untyped_storage()._cdata != base.untyped_storage()._cdata:
        return False
    step = tensor.grad_fn
    while step is not None and step is not base.grad_fn and getattr(step, "variable", None) is not base:
        if isinstance(step, torch.autograd.function.BackwardCFunction) or len(step.next_functions) != 1:
            return False  # the user's own function may return a view, and do anything to the gradient
        step = step.next_functions[0][0]
    return tensor.grad_fn is None or (step is not None and base.requires_grad)


def view(base: Any, shape: Any, strides: Any, offset: int, follows_base: bool) -> Any:
    """A view that was made with gradients off differs only if its base has them on."""
    with torch.set_grad_enabled(follows_base or not base.requires_grad):
        return base.as_strided(shape, strides, offset)


def remade(
    make: Callable[..., Any], arguments: Any, is_inference: bool, requires_grad: bool, is_cut: bool, retains_grad: bool
) -> Any:
    with torch.inference_mode(is_inference), torch.enable_grad():
        made = make(*_with_typed_storages(arguments))
        torch._utils._sparse_tensors_to_validate.clear()  # which would keep them alive until the next `torch.load`
        with torch._C.DisableTorchFunction():
            if requires_grad and not made.requires_grad:
                made.requires_grad_()
        if is_cut:
            plain, made = made, torch._C._functions.DelayedError(_NO_GRAPH, 1)(made)
            made = made if type(plain) is torch.Tensor else made.as_subclass(type(plain))
            vars(made).update(vars(plain))
    if retains_grad:
        made.retain_grad()
    return made


def _with_typed_storages(arguments: tuple[Any, ...]) -> Iterator[Any]:
    """For its newer types torch pickles an untyped storage, but expects a typed one back, as `torch.load` gives."""
    for each in arguments:
        if type(each) is tuple:  # a subclass's has the plain tensor's within it
            yield tuple(_with_typed_storages(each))
        else:
            yield typed_storage(each, torch.uint8) if isinstance(each, torch.UntypedStorage) else each


def finish_tensor(tensor: Any, state: tuple[dict[str, Any], dict[str, Any], int]) -> None:
    extras, attributes, next_hook = state
    _reserve_hook_numbers(next_hook)
    vars(tensor).update(attributes)
    if "grad" in extras and extras["grad"].dtype != tensor.dtype and hasattr(tensor, "grad_dtype"):
        tensor.grad_dtype = extras["grad"].dtype
    for name, value in extras.items():
        setattr(tensor, name, value)
    if "_backward_hooks" in extras and tensor.grad_fn is not None:
        tensor.grad_fn._register_hook_dict(tensor)


def reduce_typed_storage(storage: Any, regions: Regions) -> Any:
    return typed_storage, (storage._untyped_storage, storage.dtype)


def typed_storage(untyped: Any, dtype: Any) -> Any:
    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def reduce_storage(value: Any, regions: Regions) -> Any:
    size, device = value.nbytes(), value.device
    if not size or device.type == "meta":
        return blank_storage, (size, str(device))
    if device.type != "cpu":
        if (known := regions.stand_in(("storage", value._cdata), lambda: value)) is not value:
            return first, ((known,), None)
        return regions.copied(Call(blank_storage, size, str(device)), size, partial(_read_slice, value), write_slice)
    start, allocation = value.data_ptr(), None
    if value.is_shared() and not getattr(value, "filename", None):
        allocation = Allocation(start, size, shared_storage, (size,))
    elif value.resizable():
        allocation = Allocation(start, size, blank_storage, (size, "cpu"))
    return storage, (*regions.locate(value, start, size, allocation), size, allocation is not None)


def blank_storage(size: int, device: str) -> Any:
    return torch.UntypedStorage(size, device=device)


def shared_storage(size: int) -> Any:
    return torch.UntypedStorage._new_shared(size)


def storage(memory: Any, offset: int, size: int, is_owner: bool) -> Any:
    if is_owner and isinstance(memory, torch.UntypedStorage):
        return memory
    return torch.frombuffer(window(memory, offset, size, True), dtype=torch.uint8).untyped_storage()


def _read_slice(source: Any, start: int, piece: memoryview) -> None:
    with unrefused(0):  # a driver reserves much address space, and torch may start its threads
        torch.frombuffer(piece, dtype=torch.uint8).copy_(_bytes_of(source)[start : start + len(piece)])


def write_slice(target: Any, start: int, data: bytearray) -> None:
    _bytes_of(target)[start : start + len(data)].copy_(torch.frombuffer(data, dtype=torch.uint8))
    free(data)


def _bytes_of(value: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=value.device).set_(value)


def reduce_optimizer(optimizer: Any, regions: Regions) -> Any:
    """Its own pickle holds only its groups and their state. A scheduler's wrapper of `step` is made anew."""
    if type(optimizer).__getstate__ is not torch.optim.Optimizer.__getstate__:
        return NotImplemented
    state = dict(vars(optimizer))
    if is_watched := hasattr(state.get("step"), "_wrapped_by_lr_sched"):
        del state["step"]
    made = copyreg.__newobj__, (type(optimizer),)  # type: ignore[attr-defined]
    return (*made, (state, is_watched, RemovableHandle.next_id), None, None, finish_optimizer)


def finish_optimizer(optimizer: Any, state: tuple[dict[str, Any], bool, int]) -> None:
    attributes, is_watched, next_hook = state
    _reserve_hook_numbers(next_hook)
    optimizer.__setstate__(attributes)
    if is_watched:  # A scheduler warns if the wrapper is missing, and one with no groups to set only adds it.
        groups, optimizer.param_groups = optimizer.param_groups, []
        torch.optim.lr_scheduler.ConstantLR(optimizer)
        optimizer.param_groups = groups


def reduce_module(module: Any, regions: Regions) -> Any:
    has_hooks = any(name.endswith("_hooks") and hooks for name, hooks in vars(module).items() if type(name) is str)
    if not has_hooks or not pickles_like(module, torch.nn.Module):
        return NotImplemented
    make, arguments, *rest = module.__reduce_ex__(_PROTOCOL)
    return (with_hooks, (make, arguments, RemovableHandle.next_id), *rest)


def with_hooks(make: Callable[..., Any], arguments: tuple[Any, ...], next_hook: int) -> Any:
    _reserve_hook_numbers(next_hook)
    return make(*arguments)


def _reserve_hook_numbers(next_hook: int) -> None:
    """Hooks are stored by number, so a new one would otherwise replace a restored one."""
    RemovableHandle.next_id = max(RemovableHandle.next_id, next_hook)


def _is_spent(node: Any) -> bool:
    """Whether going back through it fails already: `backward` has freed the graph, or an earlier wake has cut it."""
    nodes = [node]
    for each in islice(nodes, _MAX_NODES):
        for name in _saved_names(each.__class__):
            try:  # A hook may compute, as a checkpoint's does.
                if getattr(getattr(each, f"_raw{name}"), "unpack_hook", True) is None:
                    getattr(each, name)
            except RuntimeError:
                return True
        nodes += (earlier for earlier, _ in each.next_functions if earlier is not None)
    return bool(node.name().endswith("::Error"))


@lru_cache(maxsize=None)
def _saved_names(kind: type) -> list[str]:
    return [name[len("_raw") :] for name in dir(kind) if name.startswith("_raw_saved_")]
