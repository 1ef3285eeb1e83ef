"""SQLAlchemy's engines. One is made again from its address and its options, and connects when it is next used."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from eg_proxies.in_kernel import rebuild
from eg_proxies.in_kernel.instances import Saving
from eg_proxies.in_kernel.reasons import LeftOut

_POOL_OPTIONS = {
    "_recycle": "pool_recycle",
    "_pre_ping": "pool_pre_ping",
    "_max_overflow": "max_overflow",
    "_timeout": "pool_timeout",
}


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
        given = inspect.getclosurevars(pool._creator).nonlocals
        options["connect_args"] = dict(next(value for name, value in given.items() if name.startswith("cparams")))
    else:
        options["creator"] = pool._creator
    listeners = [
        (name, listener)
        for holder in (engine, pool, dialect)
        for name in holder.dispatch._event_names
        for listener in getattr(holder.dispatch, name).listeners
        if not _is_the_librarys(listener)
    ]
    return new_engine, (engine.url, options, _in_memory(engine, saving)), listeners, None, None, listen


def _is_the_librarys(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("sqlalchemy.")


def _kept_connection(engine: Any) -> Any:
    """The record of its connection, if its pool keeps just one."""
    pool = vars(engine.pool)
    return pool.get("connection") or getattr(pool.get("_conn"), "current", lambda: None)()


def _in_memory(engine: Any, saving: Saving) -> Any:
    """The contents of its database, if that lives in the one connection that its pool keeps."""
    record = _kept_connection(engine)
    if not (connection := getattr(record, "dbapi_connection", None)) or engine.url.database not in (
        None,
        "",
        ":memory:",
    ):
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


def listen(engine: Any, listeners: list[tuple[str, Any]]) -> None:
    """A database in memory has connected already, so the listeners for that are called here."""
    import sqlalchemy

    record = _kept_connection(engine)
    for name, listener in listeners:
        sqlalchemy.event.listen(engine, name, getattr(listener, "__wrapped__", listener))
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
