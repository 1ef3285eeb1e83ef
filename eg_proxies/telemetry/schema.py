"""The history's tables, and the migrations that bring a file of any earlier schema up to them.

`PRAGMA user_version` holds the schema's version. To change the schema, add a step to `_STEPS`, and a fixture of the
result to the tests. Each step runs once, in the transaction of the first write. A new file takes them all.
"""

import sqlite3

from eg_proxies.telemetry import records, spans

_RECORDS = """(
    id INTEGER PRIMARY KEY, time REAL NOT NULL, event TEXT NOT NULL, kernel TEXT NOT NULL, user TEXT NOT NULL,
    kernelspec TEXT NOT NULL, pod TEXT NOT NULL, node TEXT NOT NULL, cause TEXT NOT NULL, message TEXT NOT NULL,
    "limit" INTEGER, age REAL)"""
_SPANS = """(
    id INTEGER PRIMARY KEY, kernel TEXT NOT NULL, user TEXT NOT NULL, kernelspec TEXT NOT NULL, pod TEXT NOT NULL,
    began REAL NOT NULL, seen REAL NOT NULL, is_open INTEGER NOT NULL, memory_request INTEGER, memory_limit INTEGER,
    millicores INTEGER, gpus INTEGER, peak INTEGER, oom_at REAL)"""


def _to_1(db: sqlite3.Connection) -> None:
    db.execute(f"CREATE TABLE history {_RECORDS}")


def _to_2(db: sqlite3.Connection) -> None:
    db.execute(f"CREATE TABLE failures {_RECORDS}")
    db.execute(f"CREATE TABLE spans {_SPANS}")
    db.execute("CREATE INDEX spans_by_pod ON spans (kernel, pod)")
    db.execute("CREATE TABLE meta AS SELECT 2 AS version, 0 AS accounted_id, 0.0 AS trimmed_until")


def _to_3(db: sqlite3.Connection) -> None:
    """Give spans to the records that have none, which in schema 2 are those after `accounted_id`."""
    [(accounted_id, trimmed_until)] = db.execute("SELECT accounted_id, trimmed_until FROM meta")
    spans.derive(db, records.after(db, accounted_id))
    db.execute("DROP TABLE meta")
    db.execute("CREATE TABLE meta (trimmed_until REAL NOT NULL)")
    db.execute("INSERT INTO meta VALUES (?)", (trimmed_until,))


_STEPS = (_to_1, _to_2, _to_3)
VERSION = len(_STEPS)


def version_of(db: sqlite3.Connection) -> int:
    """The schema that a file has, which is 0 for an empty one. Raises an error for a later one than ours."""
    [(version,)] = db.execute("PRAGMA user_version")
    if version > VERSION:
        raise sqlite3.NotSupportedError(f"it has schema version {version}, from a newer eg-proxies")
    if version == 1 and db.execute("SELECT 1 FROM sqlite_master WHERE name = 'meta'").fetchone():
        return 2  # which left the pragma at 1
    return int(version)


def migrate(db: sqlite3.Connection) -> None:
    for version in range(version_of(db), VERSION):
        _STEPS[version](db)
        db.execute(f"PRAGMA user_version = {version + 1}")
