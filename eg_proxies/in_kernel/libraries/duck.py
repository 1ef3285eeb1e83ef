"""Connections to duckdb. Its databases in memory are saved whole, and those in files are opened again.

Several connections may share one instance, which has the databases. Each has temporary tables of its own.
"""

from __future__ import annotations

import re
import sys
from contextlib import closing, suppress
from functools import partial
from typing import Any

from eg_proxies.in_kernel.instances import Call, Saving
from eg_proxies.in_kernel.libraries.streams import if_there, read_by, written_by
from eg_proxies.in_kernel.reasons import LeftOut

COPY = "eg_proxies_copy"  # the name under which a database is attached for a moment

_SETTINGS = "select name, value from duckdb_settings() where value is not null"
_FUNCTIONS = "select distinct function_name from duckdb_functions() where function_type in ('scalar', 'macro') and "


def _ask(connection: Any, query: str) -> list[Any]:
    """Unlike `execute`, it leaves the connection's last result in place."""
    result = connection.sql(query)
    return [] if result is None else list(result.fetchall())


def _quoted(name: str, mark: str = '"') -> str:
    return mark + name.replace(mark, 2 * mark) + mark


def reduce_connection(connection: Any, saving: Saving) -> Any:
    duckdb = sys.modules["duckdb"]
    try:
        other = connection.cursor()
    except duckdb.ConnectionException:
        return closed_connection, ()
    instance, lacking = _instance(other, saving)
    try:
        if _ask(connection, "select txid_current()") == _ask(connection, "select txid_current()"):
            raise LeftOut("a duckdb connection with an open transaction")
        own = saving.once(id(connection), partial(_own_state, connection))
    except getattr(duckdb, "ResourceInUseException", ()):
        own, lacking = (b"", [], []), [*lacking, "its unfinished result or any temporary table"]
    for words in lacking:
        saving.lacks(words)
    is_default = hasattr(duckdb, "set_default_connection") and duckdb.default_connection() is connection
    return new_connection, (instance, *own), is_default or None, None, None, make_default


def _instance(cursor: Any, saving: Saving) -> tuple[Call, list[str]]:
    """What makes its instance again, and what that lacks. One is known by a database that is attached as a mark."""
    known: list[tuple[Any, tuple[Call, list[str]]]] = saving.once("duckdb", list)
    if known:
        with suppress(sys.modules["duckdb"].Error):  # One that is read-only takes none, and is shared by its path.
            _ask(cursor, f"attach ':memory:' as {COPY}")
            try:
                for other, found in known:
                    if _ask(other, f"select 1 from duckdb_databases() where database_name = '{COPY}'"):
                        return found
            finally:
                _ask(cursor, f"detach {COPY}")
    known.append((cursor, _described(cursor)))
    return known[-1][1]


def _described(cursor: Any) -> tuple[Call, list[str]]:
    query = "select database_name, path, type, readonly from duckdb_databases() where not internal"
    [(first,)], databases = _ask(cursor, "select current_database()"), []
    for name, path, kind, is_read_only in sorted(_ask(cursor, query), key=lambda each: each[0] != first):
        if kind != "duckdb":
            raise LeftOut(f"a duckdb connection to {kind}")
        copy = partial(_export, cursor, [f"copy from database {_quoted(name)} to {COPY}"])
        databases.append((name, Call(if_there, path, str, path) if path else written_by(copy), is_read_only))
    extensions = [name for (name,) in _ask(cursor, "select extension_name from duckdb_extensions() where loaded")]
    with closing(sys.modules["duckdb"].connect()) as fresh:
        for name in extensions:
            with suppress(Exception):
                _ask(fresh, f"load {name}")
        query = f"{_FUNCTIONS} database_name = 'system'"
        lacking = ["the functions that were added to it"] * bool({*_ask(cursor, query)} - {*_ask(fresh, query)})
    with suppress(Exception):
        lacking += ["its secrets"] * bool(_ask(cursor, "select 1 from duckdb_secrets() where not persistent"))
    return Call(new_instance, databases, extensions), lacking


def _export(connection: Any, statements: list[str], path: str) -> None:
    _ask(connection, f"attach {_quoted(path, chr(39))} as {COPY} (read_only false)")
    try:
        for statement in statements:
            _ask(connection, statement)
    finally:
        _ask(connection, f"detach {COPY}")


def _own_state(connection: Any) -> tuple[Any, list[str], list[str]]:
    """Its temporary tables, the statements that bring those back, and those for its settings."""
    copies: list[str] = []
    statements = []

    def copied(name: str) -> str:
        copies.append(f"create table {COPY}.t{len(copies)} as from temp.{_quoted(name)}")
        return f"{COPY}.t{len(copies) - 1}"

    for (sql,) in _ask(connection, "select sql from duckdb_sequences() where temporary"):
        statements.append(re.sub(r"^CREATE (TEMP\w* )?", "CREATE TEMP ", sql))
    for name, sql in _ask(connection, "select table_name, sql from duckdb_tables() where temporary order by table_oid"):
        statements += [sql, f"insert into temp.{_quoted(name)} from {copied(name)}"]
    views = "select view_name, sql from duckdb_views() where temporary and not internal order by view_oid"
    for name, sql in _ask(connection, views):
        if not sql or re.search(r"\b(pandas|arrow\w*|python\w*)_scan\w*\(", sql):  # It shows a Python object.
            table = _quoted(f"{name} (registered)")
            statements.append(f"create or replace temp table {table} as from {copied(name)}")
            sql = f"create temp view {_quoted(name)} as from {table}"
        statements.append(sql)
    macros = "select function_name, parameters, macro_definition, function_type from duckdb_functions()"
    for name, parameters, body, kind in _ask(connection, f"{macros} where database_name = 'temp' and not internal"):
        statements.append(
            f"create temp macro {_quoted(name)}({', '.join(parameters)}) as {'table ' * ('table' in kind)}{body}"
        )
    with suppress(sys.modules["duckdb"].CatalogException):  # Before version 1.1 there are no variables.
        for name, value, kind in _ask(connection, "select name, value, type from duckdb_variables()"):
            statements.append(
                f"set variable {_quoted(name)} = {'null' if value is None else _quoted(value, chr(39))}::{kind}"
            )
    with closing(sys.modules["duckdb"].connect()) as fresh:
        changed = sorted({*_ask(connection, _SETTINGS)} - {*_ask(fresh, _SETTINGS)}, key=lambda x: "lock" in x[0])
    settings = [f"set {name} = {_quoted(value, chr(39))}" for name, value in changed if name != "temp_directory"]
    return written_by(partial(_export, connection, copies)) if copies else b"", statements, settings


def _import(connection: Any, statements: list[str], path: str) -> None:
    connection.execute(f"attach {_quoted(path, chr(39))} as {COPY} (read_only)")
    for statement in (*statements, f"detach {COPY}"):
        connection.execute(statement)


def new_instance(databases: list[tuple[str, str | bytes, bool]], extensions: list[str]) -> Any:
    import duckdb

    _, first, is_read_only = databases[0]
    made = duckdb.connect(first, read_only=is_read_only) if isinstance(first, str) else duckdb.connect()
    for name in extensions:
        with suppress(duckdb.Error):
            made.execute(f"load {name}")
    for name, source, is_read_only in databases:
        path = _quoted(source if isinstance(source, str) else ":memory:", chr(39))
        made.execute(f"attach if not exists {path} as {_quoted(name)} (read_only {is_read_only})")
        if not isinstance(source, str):
            read_by(partial(_import, made, [f"copy from database {COPY} to {_quoted(name)}"]), source)
    return made


def new_connection(instance: Any, tables: bytes, statements: list[str], settings: list[str]) -> Any:
    made = instance.cursor()
    if tables:
        read_by(partial(_import, made, statements), tables)
    for statement in () if tables else statements:
        made.execute(statement)
    for statement in settings:
        with suppress(Exception):  # Some can be given only at the start, as `read_only` has been.
            made.execute(statement)
    return made


def make_default(connection: Any, _: bool) -> None:
    """A relation that `duckdb.sql` has made can be used only with the connection that it came from."""
    sys.modules["duckdb"].set_default_connection(connection)


def reduce_type(kind: Any, saving: Saving) -> Any:
    return type(kind), (str(kind),)


def closed_connection() -> Any:
    import duckdb

    with duckdb.connect() as made:
        return made
