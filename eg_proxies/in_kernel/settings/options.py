"""The options and generators of well-known libraries, whoever has set them. Only what is not the default is saved."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from typing import Any

from eg_proxies.in_kernel.settings import Reading


def _pandas(reading: Reading, pandas: Any) -> None:
    config = pandas._config.config
    for key, option in config._registered_options.items():
        value = config._global_config
        for part in key.split("."):
            value = value[part]
        if value is not option.defval and value != option.defval:
            reading.keep(f"pandas's option {key}", set_pandas_option, key, value)
    if inner := vars(pandas.Series).get("progress_apply"):
        given = dict(zip(inner.__code__.co_freevars, (each.cell_contents for each in inner.__closure__ or ())))
        if "tqdm_kwargs" in given:
            reading.keep("tqdm.pandas()", add_progress_bars, given["cls"], given["tqdm_kwargs"])


def set_pandas_option(shell: Any, key: str, value: Any) -> None:
    importlib.import_module("pandas").set_option(key, value)


def add_progress_bars(shell: Any, kind: Any, options: dict[str, Any]) -> None:
    kind.pandas(**options)


def _matplotlib(reading: Reading, matplotlib: Any) -> None:
    """Loading a backend changes some of `rcParams`. The wake has done that by now, if the notebook had."""
    now, first = dict(dict.items(matplotlib.rcParams)), dict(dict.items(matplotlib.rcParamsOrig))
    changed = {key: value for key, value in now.items() if value is not first.get(key) and value != first.get(key)}
    is_loaded = getattr(sys.modules.get("matplotlib.pyplot"), "_backend_mod", None)
    if is_loaded or not isinstance(changed.get("backend"), str) or "use(" not in reading.text:
        changed.pop("backend", None)
    if changed or is_loaded:
        reading.keep("matplotlib's rcParams", set_rc_params, changed)
    if reading.mentions("addfont"):
        reading.keep("matplotlib's fonts", add_fonts, list(matplotlib.font_manager.fontManager.ttflist))
    registry: Any = getattr(matplotlib, "colormaps", None)
    for name in registry._cmaps.keys() - registry._builtin_cmaps if registry and reading.mentions("register") else ():
        reading.keep(f"the colormap {name}", add_colormap, name, registry._cmaps[name])


def set_rc_params(shell: Any, changed: dict[str, Any]) -> None:
    matplotlib = importlib.import_module("matplotlib")
    first = {key: value for key, value in dict.items(matplotlib.rcParamsOrig) if key != "backend"}
    dict.update(matplotlib.rcParams, first, **changed)


def add_fonts(shell: Any, fonts: list[Any]) -> None:
    known = importlib.import_module("matplotlib.font_manager").fontManager.ttflist
    files = {font.fname for font in known}
    known += [font for font in fonts if font.fname not in files and Path(font.fname).exists()]


def add_colormap(shell: Any, name: str, colormap: Any) -> None:
    importlib.import_module("matplotlib").colormaps._cmaps.setdefault(name, colormap)


def _decimal(reading: Reading, decimal: Any) -> None:
    if reading.mentions("context"):
        reading.keep("decimal's context", set_decimal_context, decimal.getcontext())


def set_decimal_context(shell: Any, context: Any) -> None:
    importlib.import_module("decimal").setcontext(context)


def _torch(reading: Reading, torch: Any) -> None:
    if reading.mentions("torch", "seed", "Seed"):
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        states = [bytes(each.tolist()) for each in (torch.get_rng_state(), *on_gpus)]
        seed = torch.initial_seed() if not on_gpus and reading.mentions("seed", "Seed") else None
        reading.keep("torch's generators", set_torch_generators, states, seed)
    if mode := torch.get_deterministic_debug_mode():
        reading.keep("torch's deterministic mode", set_torch_determinism, mode)


def set_torch_generators(shell: Any, states: list[bytes], seed: int | None) -> None:
    """`seed` is for GPUs that have not been used yet."""
    torch = importlib.import_module("torch")
    if seed is not None:
        torch.cuda.manual_seed_all(seed)
    on_cpu, *on_gpus = (torch.tensor(list(each), dtype=torch.uint8, device="cpu") for each in states)
    torch.set_rng_state(on_cpu)
    torch.cuda.set_rng_state_all(on_gpus[: torch.cuda.device_count()] if on_gpus else [])


def set_torch_determinism(shell: Any, mode: int) -> None:
    importlib.import_module("torch").set_deterministic_debug_mode(mode)


def _polars(reading: Reading, polars: Any) -> None:
    if reading.mentions("Config", "POLARS_"):
        reading.keep("polars's Config", set_polars_config, polars.Config.save())


def set_polars_config(shell: Any, text: str) -> None:
    importlib.import_module("polars").Config.load(text)


def _pyarrow(reading: Reading, pyarrow: Any) -> None:
    if reading.mentions("register_extension_type"):
        for kind in filter(reading.is_notebooks, pyarrow.lib._python_extension_types_registry):
            reading.keep(f"the Arrow type {kind.extension_name}", add_arrow_type, kind)


def add_arrow_type(shell: Any, kind: Any) -> None:
    importlib.import_module("pyarrow").register_extension_type(kind)


def _duckdb(reading: Reading, duckdb: Any) -> None:
    """Asking for the default connection would open it, so that is done only if a cell has used it."""
    calls = ("sql", "execute", "query", "register", "create_function", "default_connection", "set_default")
    names = [name for name, value in reading.shell.user_ns.items() if value is duckdb]
    if reading.mentions("from duckdb import", *(f"{name}.{call}" for name in ("duckdb", *names) for call in calls)):
        connection = duckdb.default_connection
        reading.keep("duckdb's default connection", set_duckdb, connection() if callable(connection) else connection)


def set_duckdb(shell: Any, connection: Any) -> None:
    importlib.import_module("duckdb").set_default_connection(connection)


def _nest_asyncio(reading: Reading, module: Any) -> None:
    if hasattr(sys.modules["asyncio"], "_nest_patched") and reading.mentions("nest_asyncio"):
        reading.keep("nest_asyncio.apply()", allow_nested_loops)


def allow_nested_loops(shell: Any) -> None:
    importlib.import_module("nest_asyncio").apply()


LIBRARIES = {
    "pandas": _pandas,
    "matplotlib": _matplotlib,
    "decimal": _decimal,
    "torch": _torch,
    "polars": _polars,
    "pyarrow": _pyarrow,
    "duckdb": _duckdb,
    "nest_asyncio": _nest_asyncio,
}


def read(reading: Reading) -> None:
    for name, read_library in LIBRARIES.items():
        if module := sys.modules.get(name):
            with reading.apart(f"the options of {name}"):
                read_library(reading, module)
