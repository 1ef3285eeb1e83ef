"""How the values of particular libraries are pickled. A module here is compiled only for a kernel that needs it.

Saved bytes name functions of these modules, so those functions' names and arguments are part of the saved format.
"""

_CLASSES = {
    "standard": {
        "dict_view": "builtins.dict_keys builtins.dict_values builtins.dict_items builtins.mappingproxy",
        "ordered_view": "builtins.odict_keys builtins.odict_values builtins.odict_items",
        "method": "builtins.method builtins.builtin_function_or_method",
        "method_wrapper": "builtins.classmethod builtins.staticmethod",
        "any_property": "builtins.property",
        "cached_property": "functools.cached_property",
        "traceback": "builtins.traceback",
        "parent": "builtins.super",
        "key": "functools.KeyWrapper",
        "match": "re.Match",
        "struct": "_struct.Struct builtins.Struct",
        "count": "itertools.count",
        "json_scanner": "_json.Scanner",
        "stateless": "random.SystemRandom",
        "ufunc": "numpy.ufunc",
    },
    "calls": {
        "cached": "functools._lru_cache_wrapper",
        "generator": "builtins.generator",
        "context_variable": "_contextvars.ContextVar builtins.ContextVar",
    },
    "weak": {
        "reference": "weakref.ReferenceType builtins.weakref",
        "proxy": "weakref.ProxyType weakref.CallableProxyType builtins.weakproxy builtins.weakcallableproxy",
        "container": "weakref.WeakKeyDictionary weakref.WeakValueDictionary _weakrefset.WeakSet",
        "finalizer": "weakref.finalize",
    },
    "threads": {
        "lock": "_thread.lock",
        "reentrant_lock": "_thread.RLock",
        "condition": "threading.Condition",
        "local": "_thread._local",
        "thread": "threading.Thread",
        "simple_queue": "_queue.SimpleQueue",
        "future": "concurrent.futures._base.Future",
        "thread_pool": "concurrent.futures.thread.ThreadPoolExecutor",
        "process_pool": "concurrent.futures.process.ProcessPoolExecutor",
        "process_context": "multiprocessing.context.BaseContext",
        "closed_pool": "multiprocessing.pool.Pool",
        "ended_process": "multiprocessing.process.BaseProcess",
        "shared_memory": "multiprocessing.shared_memory.SharedMemory multiprocessing.shared_memory.ShareableList",
        "child": "subprocess.Popen",
        "watched_process": "psutil.Process",
        "event_loop": "asyncio.events.AbstractEventLoop",
        "task": "_asyncio.Future",
    },
    "streams": {
        "raw_file": "_io.FileIO",
        "buffered_file": "_io.BufferedReader _io.BufferedWriter _io.BufferedRandom",
        "text_file": "_io.TextIOWrapper",
        "in_memory": "_io.StringIO _io.BytesIO",
        "other_stream": "_io._IOBase",
        "temporary_folder": "tempfile.TemporaryDirectory",
        "folder_entry": "posix.DirEntry",
        "closed_socket": "socket.socket",
        "csv_reader": "_csv.reader",
        "csv_writer": "_csv.writer",
        "logger": "logging.Logger",
        "log_handler": "logging.Handler",
    },
    "sqlite": {"connection": "sqlite3.Connection", "cursor": "sqlite3.Cursor", "row": "sqlite3.Row"},
    "duck": {
        "connection": "_duckdb.DuckDBPyConnection duckdb.duckdb.DuckDBPyConnection duckdb.DuckDBPyConnection",
        "type": "_duckdb._sqltypes.DuckDBPyType duckdb.duckdb.typing.DuckDBPyType",
    },
    "alchemy": {"engine": "sqlalchemy.engine.base.Engine", "connection": "sqlalchemy.engine.base.Connection"},
    "plots": {
        "callbacks": "matplotlib.cbook.CallbackRegistry",
        "figure": "matplotlib.figure.Figure",
        "graph_object": "plotly.basedatatypes.BaseFigure plotly.basedatatypes.BasePlotlyType",
    },
    "refused": {
        "matrix": "xgboost.core.DMatrix",
        "script_module": "torch.jit._script.ScriptModule",
        "script_function": "torch.jit.ScriptFunction torch._C.ScriptFunction",
        "parametrized": "torch.nn.utils.parametrize.*",
        "data_loader": "torch.utils.data.dataloader.DataLoader",
        "sql_context": "polars.sql.context.SQLContext",
    },
}

# The module here, and its function, for each class and its subclasses. Some have other names in other versions.
REDUCERS = {
    name: (module, f"reduce_{function}")
    for module, functions in _CLASSES.items()
    for function, names in functions.items()
    for name in names.split()
}
