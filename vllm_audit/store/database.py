# SPDX-License-Identifier: Apache-2.0
"""Connects, migrates, and hides how the two databases differ."""

import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from vllm_audit.store.schema import REVISION
from vllm_verify.cli.exits import CommandError
from vllm_verify.optional import needing_extra

T = TypeVar("T")

DatabaseDown = sa.exc.DBAPIError, sa.exc.TimeoutError
_MIGRATION_LOCK = 0x61756469
_SQLITE_WAIT_SECONDS = 30


class Database:
    def __init__(self, address: str, must_exist: bool = False) -> None:
        try:
            url = sa.make_url(address)
        except (sa.exc.ArgumentError, ValueError):
            url = sa.URL.create("unknown")
        self.is_sqlite = url.drivername == "sqlite" and bool(url.database)
        if self.is_sqlite:
            if must_exist and not Path(str(url.database)).exists():
                raise CommandError(f"There is no {url.database} here. Name the --db.")
            Path(str(url.database)).touch(0o600)  # It will hold prompts.
            options = {"timeout": _SQLITE_WAIT_SECONDS}
        elif url.get_backend_name() in ("postgres", "postgresql"):
            url = url.set(drivername="postgresql+psycopg")
            options = {"connect_timeout": 3, "tcp_user_timeout": 10_000}
        else:
            raise CommandError("--db must be sqlite:///FILE or postgresql://HOST/NAME.")
        with needing_extra("postgres", "PostgreSQL", CommandError):
            # An error's text would otherwise quote prompts.
            self._engine = sa.create_engine(
                url,
                connect_args=options,
                hide_parameters=True,
                pool_pre_ping=not self.is_sqlite,
            )
        if self.is_sqlite:
            sa.event.listen(self._engine, "connect", _set_up_sqlite)
        self._watcher: sa.Connection | None = None
        self._watching = threading.Lock()
        self._insert: Any = sqlite.insert if self.is_sqlite else postgresql.insert
        self._migrating, self._is_migrated = threading.Lock(), False

    def close(self) -> None:
        with self._watching:
            if self._watcher:
                self._watcher.close()
            self._watcher = None
        self._engine.dispose()

    def cached(self, step: Callable[[], T]) -> Callable[[], T]:
        """`step`, which runs again only once a process has written, or in a new
        minute. So a loop costs next to nothing while nothing happens."""
        latest = lru_cache(1)(lambda *_: step())
        return lambda: latest(self._version(), time.time() // 60)

    def _version(self) -> object:
        if not self.is_sqlite:
            with self.reading() as tx:
                return tx.scalar(
                    sa.text("SELECT CAST(txid_current_snapshot() AS text)")
                )
        with self._watching:  # Each connection has its own count of others' writes.
            self._watcher = self._watcher or self._engine.connect()
            return self._watcher.exec_driver_sql("PRAGMA data_version").scalar()

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """All that is read is of one moment."""
        self.migrate()
        with self._engine.connect() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        self.migrate()
        with self._transaction() as connection:
            yield connection

    def upsert(self, table: sa.Table, row: dict, changes: dict) -> Any:
        """Inserts the row, or makes the changes to the one that has its key."""
        insert, key = self._insert(table).values(row), table.primary_key
        return insert.on_conflict_do_update(index_elements=key, set_=changes)

    def insert_new(self, tx: sa.Connection, table: sa.Table, row: dict) -> bool:
        """False if a row has its key already."""
        return tx.execute(_inserting(self._insert, table), row).first() is not None

    def locked_row(self, tx: sa.Connection, table: sa.Table, **first: Any) -> Any:
        """The row with the key of `first`, which is inserted if there is none."""
        key = {f"key_{column.name}": first[column.name] for column in table.primary_key}
        while (row := tx.execute(_locking(table), key).first()) is None:
            self.insert_new(tx, table, first)
        return row

    def empty_log(self) -> bool:
        """SQLite's log holds deleted rows until this. False if it is in use now."""
        if not self.is_sqlite:
            return True
        with self._one_writer(), self._engine.connect() as connection:
            run = connection.exec_driver_sql
            run("PRAGMA busy_timeout=100")  # Writers wait while this waits for readers.
            try:
                return not run("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
            finally:
                run(f"PRAGMA busy_timeout={1000 * _SQLITE_WAIT_SECONDS}")

    def migrate(self) -> None:
        """On first use, since a gateway has to start while its database is down."""
        if self._is_migrated:
            return
        with self._migrating, self._transaction() as connection:
            if not self.is_sqlite:
                lock = sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)
                connection.execute(sa.select(lock))
            if _revision(connection) != REVISION:
                _upgrade(connection)
        self._is_migrated = True

    @contextmanager
    def _one_writer(self) -> Iterator[None]:
        """SQLite's own wait is a sleep, in which a busy worker keeps going first."""
        if not self.is_sqlite:
            yield
            return
        path = f"{self._engine.url.database}-lock"
        with open(path, "ab", 0, opener=partial(os.open, mode=0o600)) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    @contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        with self._one_writer(), self._engine.begin() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection


def update_row(tx: sa.Connection, table: sa.Table, *key: object, **values: Any) -> None:
    names = (f"key_{column.name}" for column in table.primary_key)
    tx.execute(_updating(table), values | dict(zip(names, key, strict=True)))


# To build a statement takes longer than to run it.
@cache
def _inserting(insert: Any, table: sa.Table) -> Any:
    return insert(table).on_conflict_do_nothing().returning(*table.primary_key)


@cache
def _locking(table: sa.Table) -> sa.Select:
    return table.select().where(*_has_key(table)).with_for_update()


@cache
def _updating(table: sa.Table) -> sa.Update:
    return table.update().where(*_has_key(table))


def _has_key(table: sa.Table) -> list[sa.ColumnElement[bool]]:
    return [c == sa.bindparam(f"key_{c.name}") for c in table.primary_key]


def _set_up_sqlite(connection: Any, _: Any) -> None:
    connection.isolation_level = None  # Transactions begin where we say.
    pragmas = "journal_mode=WAL", "synchronous=NORMAL", "secure_delete=ON"
    for pragma in *pragmas, "foreign_keys=ON":
        connection.execute(f"PRAGMA {pragma}")


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    return connection.scalar(sa.text("SELECT version_num FROM alembic_version"))


def _upgrade(connection: sa.Connection) -> None:
    from alembic import command, config, util  # Slow to load, and seldom needed.

    settings = config.Config(attributes={"connection": connection})
    folder = str(Path(__file__).with_name("migrations"))
    settings.set_main_option("script_location", folder.replace("%", "%%"))
    try:
        command.upgrade(settings, "head")
    except util.CommandError:
        raise CommandError(
            "The database is of a newer vllm-audit, or of another program."
        ) from None
