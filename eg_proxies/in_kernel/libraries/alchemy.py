"""SQLAlchemy's engines. One is made again from its address and its options, and connects when it is next used."""

from __future__ import annotations

import inspect
import sys
from pathlib import Path
from typing import Any

from eg_proxies.in_kernel import rebuild
from eg_proxies.in_kernel.instances import Saving
from eg_proxies.in_kernel.libraries.streams import if_there
from eg_proxies.in_kernel.reasons import LeftOut

_POOL_OPTIONS = {
    "_recycle": "pool_recycle",
    "_pre_ping": "pool_pre_ping",
    "_max_overflow": "max_overflow",
    "_timeout": "pool_timeout",
}
_WRAPPED = ("before_execute", "before_cursor_execute")  # events whose listeners are wrapped, unless they give values


def reduce_engine(engine: Any, saving: Saving) -> Any:
    if hasattr(engine, "_proxied"):
        return with_options, (engine._proxied, dict(engine.get_execution_options()))
    pool, dialect = engine.pool, engine.dialect
    options = {option: vars(pool)[name] for name, option in _POOL_OPTIONS.items() if name in vars(pool)}
    options.update(poolclass=type(pool), echo=engine.echo, hide_parameters=engine.hide_parameters)
    options.update(execution_options=dict(engine.get_execution_options()))
    if "max_overflow" in options:
        options["pool_size"] = pool.size()
    if level := getattr(dialect, "_on_connect_isolation_level", None):
        options["isolation_level"] = level
    for name in ("json_serializer", "json_deserializer", "fast_executemany"):
        if value := getattr(dialect, f"_{name}", None) or getattr(dialect, name, None):
            options[name] = value
    if _is_the_librarys(pool._creator):
        held = inspect.getclosurevars(pool._creator).nonlocals
        options["connect_args"] = dict(next(value for name, value in held.items() if name.startswith("cparams")))
    else:
        options["creator"] = pool._creator
    listeners = [
        (name, listener, name in _WRAPPED and listener is given)
        for holder in (engine, pool, dialect)
        for name in holder.dispatch._event_names
        for given in getattr(holder.dispatch, name).listeners
        if not _is_the_librarys(listener := _unwrapped(given))
    ]
    has_file = dialect.name in ("sqlite", "duckdb") and Path(engine.url.database or "").is_file()
    made = (
        str(Path(engine.url.database).resolve()) if has_file else None,
        new_engine,
        engine.url,
        options,
        _in_memory(engine, saving),
    )
    return if_there, made, listeners, None, None, listen


def _unwrapped(listener: Any) -> Any:
    """The function that the notebook gave."""
    is_wrapper = inspect.isfunction(listener) and _is_the_librarys(listener)
    return inspect.getclosurevars(listener).nonlocals.get("orig_fn", listener) if is_wrapper else listener


def _is_the_librarys(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("sqlalchemy.")


def _kept_connection(engine: Any) -> Any:
    """The record of its connection, if its pool keeps just one."""
    pool = vars(engine.pool)
    return pool.get("connection") or getattr(pool.get("_conn"), "current", lambda: None)()


def _is_in_memory(url: Any) -> bool:
    is_embedded = url.get_backend_name() in ("sqlite", "duckdb")
    return is_embedded and (":memory:" in (url.database or ":memory:") or url.query.get("mode") == "memory")


def _in_memory(engine: Any, saving: Saving) -> Any:
    """The contents of its database, if that lives in the one connection that its pool keeps."""
    connection = getattr(_kept_connection(engine), "dbapi_connection", None)
    if not (_is_in_memory(engine.url) and (connection or getattr(engine.pool, "checkedin", int)())):
        return None
    if not isinstance(connection, getattr(sys.modules.get("sqlite3"), "Connection", ())):
        raise LeftOut("an engine whose database is in memory")
    from eg_proxies.in_kernel.libraries.sqlite import contents

    return contents(connection, saving)


def new_engine(url: Any, options: dict[str, Any], contents: bytes | None) -> Any:
    import sqlalchemy

    engine = sqlalchemy.create_engine(url, **options)
    if contents:
        from eg_proxies.in_kernel.libraries.sqlite import load_contents

        with engine.connect() as connection:
            load_contents(connection.connection.dbapi_connection, contents)
    return engine


def listen(engine: Any, listeners: list[tuple[str, Any, bool]]) -> None:
    """A database in memory has connected already, so the listeners for that are called here."""
    import sqlalchemy

    record = _kept_connection(engine)
    for name, listener, gives_values in listeners:
        sqlalchemy.event.listen(engine, name, listener, **({"retval": True} if gives_values else {}))
        if record and name == "connect":
            listener(record.dbapi_connection, record)


def with_options(engine: Any, options: dict[str, Any]) -> Any:
    return engine.execution_options(**options)


def reduce_connection(connection: Any, saving: Saving) -> Any:
    if not connection.closed:
        raise LeftOut("an open database connection")
    return closed_connection, (type(connection), connection.engine)


def closed_connection(kind: Any, engine: Any) -> Any:
    """It is given a stand-in for a connection, so that nothing connects at the wake."""
    made = kind(engine, object(), _has_events=False)
    rebuild.update_dict(made, {"_dbapi_connection": None, "_Connection__can_reconnect": False})
    return made
