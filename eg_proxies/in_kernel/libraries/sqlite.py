"""Connections to sqlite. A database in memory is saved whole, and one in a file is opened again."""

from __future__ import annotations

import gc
import os
import re
import sqlite3
import stat
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from eg_proxies.in_kernel import rebuild
from eg_proxies.in_kernel.instances import Call, Saving, attributes_of
from eg_proxies.in_kernel.libraries.standard import initialized
from eg_proxies.in_kernel.libraries.streams import if_there, read_by, written_by
from eg_proxies.in_kernel.reasons import LeftOut

_PRAGMAS = ("busy_timeout", "cache_size", "foreign_keys", "recursive_triggers", "synchronous", "query_only")
_ATTRIBUTES = ("isolation_level", "row_factory", "text_factory", "autocommit")
_EXTENSIONS = ("select name from pragma_function_list where not builtin", "select name from pragma_collation_list")
_CREATE = re.compile(r"CREATE (UNIQUE |VIRTUAL )?\w+ ")


def _ask(connection: Any, query: str, *parameters: Any) -> list[Any]:
    """Plain rows, whatever the notebook has asked of its connection."""
    texts, connection.text_factory = connection.text_factory, str
    try:
        with closing(sqlite3.Cursor(connection)) as cursor:
            return cursor.execute(query, parameters).fetchall()
    finally:
        connection.text_factory = texts


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _is_closed(connection: Any) -> bool:
    try:
        _ask(connection, "select 1")
    except sqlite3.ProgrammingError as error:
        if "thread" in str(error):
            raise LeftOut("a sqlite3 connection of another thread") from None
        return True
    return False


def reduce_connection(connection: Any, saving: Saving) -> Any:
    if _is_closed(connection):
        return closed_connection, (type(connection),)
    databases = {name: path for _, name, path in _ask(connection, "pragma database_list")}
    if connection.in_transaction and any(databases.values()):
        raise LeftOut("a sqlite3 connection with an open transaction")
    if connection.in_transaction:
        saving.lacks("the means to roll back its open transaction")
    if _extensions(connection) - _extensions(sqlite3.connect(":memory:")):
        saving.lacks("the functions that were added to it")
    sources = {
        name: _address(path) if path else _statements(connection, name)
        for name, path in databases.items()
        if name != "main"
    }
    main = _address(databases["main"]) if databases["main"] else contents(connection, saving)
    pragmas = {name: _ask(connection, f"pragma {name}")[0][0] for name in _PRAGMAS}
    made = type(connection), main, _detected_types(connection), sources, pragmas
    attributes = {name: getattr(connection, name) for name in _ATTRIBUTES if hasattr(connection, name)}
    state = {**attributes, **attributes_of(connection)}, connection.in_transaction
    return new_connection, made, state, None, None, finish_connection


def _extensions(connection: Any) -> set[Any]:
    with suppress(sqlite3.OperationalError):  # Before version 3.30, sqlite does not list its functions.
        return {name for query in _EXTENSIONS for (name,) in _ask(connection, query)}
    return set()


def _address(path: str) -> Call:
    """A file that this process has open only for reading stays so. One that has gone is not made again."""
    is_writable = False
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            is_writable |= os.readlink(link) == path and bool(link.lstat().st_mode & stat.S_IWUSR)
    if not Path(path).exists():
        raise LeftOut("a sqlite3 connection to a file that has been removed")
    return Call(if_there, path, str, f"{Path(path).as_uri()}?mode={'rw' if is_writable else 'ro'}")


def contents(connection: Any, saving: Saving) -> Any:
    """The main database, as its connection sees it. A backup would wait for an open transaction for ever."""

    def back_up(path: str) -> None:
        with closing(sqlite3.connect(path)) as copy:
            connection.backup(copy)

    if not connection.in_transaction:
        return saving.once(connection, lambda: written_by(back_up))
    if not hasattr(connection, "serialize"):
        raise LeftOut("a sqlite3 connection with an open transaction")
    return connection.serialize() if _ask(connection, "pragma page_count")[0][0] else b""


def load_contents(connection: Any, data: bytes) -> None:
    def read(path: str) -> None:
        with closing(sqlite3.connect(path)) as copy:
            copy.backup(connection)

    read_by(read, data)


def _statements(connection: Any, database: str) -> list[tuple[str, list[Any]]]:
    """What makes a temporary or an attached database again, each with its rows. A backup can only fill the main one."""
    schema, statements = _quoted(database), []
    query = f"select type, name, sql from {schema}.sqlite_master where name not like 'sqlite%' order by type != 'table'"
    for kind, name, sql in _ask(connection, query):
        start = _CREATE.match(sql)
        assert start
        statements.append((f"{start[0]}IF NOT EXISTS {schema}.{sql[start.end() :]}", [()]))
        if kind == "table" and not start[1]:
            columns = [_quoted(row[1]) for row in _ask(connection, f"pragma {schema}.table_info({_quoted(name)})")]
            table, values = f"{schema}.{_quoted(name)}", ", ".join("?" * len(columns))
            rows = _ask(connection, f"select {', '.join(f'+{each} as x' for each in columns)} from {table}")
            statements.append((f"replace into {table} ({', '.join(columns)}) values ({values})", rows))
    return statements


def _detected_types(connection: Any) -> int:
    """Its `detect_types`, which it shows only by using a converter."""
    before = dict(sqlite3.converters)
    sqlite3.converters["TEXT"] = lambda _: None
    try:
        by_name = _ask(connection, 'select 1 as "x [text]"') == [(None,)]
        by_type = _ask(connection, "select type from sqlite_master limit 1") == [(None,)]
    finally:
        sqlite3.converters.clear()
        sqlite3.converters.update(before)
    return by_name * sqlite3.PARSE_COLNAMES | by_type * sqlite3.PARSE_DECLTYPES


def new_connection(kind: Any, main: str | bytes, types: int, others: dict[str, Any], pragmas: dict[str, int]) -> Any:
    made = sqlite3.Connection.__new__(kind)
    address = main if isinstance(main, str) else ":memory:"
    sqlite3.Connection.__init__(made, address, detect_types=types, check_same_thread=False, uri=True)
    if not isinstance(main, str):
        load_contents(made, main)
    for name, source in others.items():
        if name != "temp":
            _ask(made, f"attach ? as {_quoted(name)}", source if isinstance(source, str) else ":memory:")
        for statement, rows in () if isinstance(source, str) else source:
            _ask(made, statement) if rows == [()] else sqlite3.Cursor(made).executemany(statement, rows)
        made.commit()
    for name, value in pragmas.items():
        _ask(made, f"pragma {name} = {value}")
    return made


def finish_connection(connection: Any, state: tuple[dict[str, Any], bool]) -> None:
    rebuild.set_attributes(connection, state[0])
    if state[1] and not connection.in_transaction:
        _ask(connection, "begin")


def closed_connection(kind: type) -> Any:
    made = initialized(kind, sqlite3.Connection, ":memory:")
    sqlite3.Connection.close(made)
    return made


def reduce_cursor(cursor: Any, saving: Saving) -> Any:
    """From Python 3.11, a cursor holds its statement only while it has rows left."""
    held = any(type(each).__name__ == "Statement" for each in gc.get_referents(cursor))
    if cursor.description and (held or sys.version_info < (3, 11)) and not _is_closed(cursor.connection):
        saving.lacks("any rows that it had not fetched")
    names = [column[0] for column in cursor.description or ()]
    attributes = {"arraysize": cursor.arraysize, "row_factory": cursor.row_factory, **attributes_of(cursor)}
    return new_cursor, (type(cursor), cursor.connection, names), attributes, None, None, rebuild.set_attributes


def new_cursor(kind: type, connection: Any, names: list[str]) -> Any:
    """One that has fetched all the rows of a query with those columns."""
    made = initialized(kind, sqlite3.Cursor, connection)
    if names and not _is_closed(connection):
        sqlite3.Cursor.execute(made, f"select {', '.join(f'0 as {_quoted(name)}' for name in names)} where 0")
    return made


def reduce_row(row: Any, saving: Saving) -> Any:
    names = saving.once(("columns", *row.keys()), lambda: Call(described, row.keys()))
    return type(row), (names, tuple(row))


def described(names: list[str]) -> Any:
    return new_cursor(sqlite3.Cursor, sqlite3.connect(":memory:"), names)
