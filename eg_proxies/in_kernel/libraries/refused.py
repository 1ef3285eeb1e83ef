"""What xgboost, torch and polars refuse to pickle, although they have other ways to make it again."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from eg_proxies.in_kernel import rebuild
from eg_proxies.in_kernel.instances import Saving, reduce_bare
from eg_proxies.in_kernel.libraries.streams import read_by, written_by
from eg_proxies.in_kernel.reasons import unsaveable


def reduce_matrix(matrix: Any, saving: Saving) -> Any:
    if unsaveable(type(matrix)):
        return NotImplemented
    data = saving.once(id(matrix), partial(written_by, matrix.save_binary))
    attributes = {name: value for name, value in vars(matrix).items() if name != "handle"}
    return new_matrix, (type(matrix), data), attributes, None, None, rebuild.update_dict


def new_matrix(kind: type, data: bytes) -> Any:
    import xgboost

    made = read_by(partial(xgboost.DMatrix, silent=True), data)
    made.__class__ = kind
    return made


def reduce_script_module(module: Any, saving: Saving) -> Any:
    """Its tensors are saved by themselves too, so that an optimizer still changes the module's own."""
    data = saving.once(id(module), partial(written_by, partial(sys.modules["torch"].jit.save, module)))
    tensors = {
        (path, name): tensor
        for path, part in module.named_modules()
        for name, tensor in (*part._parameters.items(), *part._buffers.items())
    }
    return script, (data,), tensors, None, None, set_tensors


def reduce_script_function(function: Any, saving: Saving) -> Any:
    """It comes back as a module, which is called in the same way."""
    return script, (function.save_to_buffer(),)


def script(data: bytes) -> Any:
    import torch

    return read_by(torch.jit.load, data)


def set_tensors(module: Any, tensors: dict[tuple[str, str], Any]) -> None:
    parts = dict(module.named_modules())
    for (path, name), tensor in tensors.items():
        parts[path]._c.setattr(name, tensor)


def reduce_parametrized(module: Any, saving: Saving) -> Any:
    """torch refuses only because pickle could not find the class that it makes for such a module."""
    return reduce_bare(module) if "parametrizations" in vars(module).get("_modules", ()) else NotImplemented


def reduce_sql_context(context: Any, saving: Saving) -> Any:
    tables = {name: context.execute(f'select * from "{name}"', eager=False) for name in context.tables()}
    return sql_context, (type(context), tables, context._eager_execution)


def sql_context(kind: Any, tables: dict[str, Any], is_eager: bool) -> Any:
    return kind(tables, eager=is_eager)


def reduce_data_loader(loader: Any, saving: Saving) -> Any:
    """It starts its persistent workers again at its next epoch."""
    if getattr(loader, "_iterator", None) is None:
        return NotImplemented
    saving.lacks("its workers, which start again")
    return reduce_bare(loader, {**vars(loader), "_iterator": None})
