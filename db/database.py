"""Opening a store, checking its format, and running transactions that survive a busy or restarting server."""

import contextlib
import importlib
import os
import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self, TypeVar

from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, inspect, text
from sqlalchemy.exc import DBAPIError, OperationalError
from sqlalchemy.pool import StaticPool

from farm.db import sqlite_files
from farm.db.location import Location
from farm.db.tables import FORMAT_VERSION, VERSION_TABLE
from farm.records import lock_holders
from farm.records.errors import FarmError
from farm.records.extras import import_extra
from farm.records.spelling import option

T = TypeVar("T")

OUTAGE_S = 60.0  # how long a write waits for a store that is locked or away
_CONNECT_TIMEOUT_S, _QUIET_WAIT_S = 5, 3
_MIGRATION_LOCK = 0x6661726D  # "farm"
_LOCK_HOLDERS = """
    SELECT DISTINCT format('the server''s process %s (%s of %s, from %s)', pid,
        coalesce(nullif(application_name, ''), 'a client'), usename, coalesce(host(client_addr), 'its own machine'))
    FROM pg_locks JOIN pg_stat_activity USING (pid) JOIN pg_class ON pg_class.oid = relation
    WHERE granted AND relname ^@ 'farm_' AND mode <> 'AccessShareLock' AND wait_event_type IS DISTINCT FROM 'Lock'
        AND datname = current_database() AND pid <> pg_backend_pid()
"""


class StoreError(FarmError):
    """The store cannot be reached, read or written."""


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # we say BEGIN ourselves: the driver would not, before DDL or reads
    connection.execute("PRAGMA foreign_keys = ON")


def _sqlite_engine(url: URL | str, writable: bool) -> Engine:
    engine = create_engine(url, poolclass=StaticPool, connect_args={"timeout": 2 if writable else 30})
    event.listen(engine, "connect", _configure_sqlite)
    return engine


def insert_or(connection: Connection, table: Table) -> Any:
    """An INSERT that has `ON CONFLICT`, which both databases spell alike. Only the dialect in use is imported."""
    return importlib.import_module(f"sqlalchemy.dialects.{connection.dialect.name}").insert(table)


class Database:
    """A connection to a store. Reading one that does not exist yet finds it `empty`, and creates nothing."""

    def __init__(self, location: Location, writable: bool, warn: Callable[[str], None] = lambda _: None) -> None:
        self.location = location
        self.give_up: Callable[[], bool] = lambda: False  # asked while a write waits
        # Where nobody is there to try again, it waits until `give_up`, also for room on the disk.
        self.is_unattended = False
        self._warn, self._sqlite = warn, location.path is not None
        # SQLite has one connection, at which threads take turns.
        self._turn: AbstractContextManager[Any] = threading.RLock() if self._sqlite else contextlib.nullcontext()
        with contextlib.ExitStack() as self._held:
            self._engine = self._create_engine(writable)
            self._held.callback(self._engine.dispose)
            self.empty = not self._prepare(writable)
            held = self._held.pop_all()
        self._held = held

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._held.close()

    @contextlib.contextmanager
    def reading(self) -> Iterator[Connection]:
        """A connection whose queries all see one state of the store."""
        with self._explained("read"), self._snapshot() as connection:
            yield connection

    def read(self, work: Callable[[Connection], T]) -> T:
        """As `reading`, for a run that must outlast a restart of the server."""
        return self._persist("read", self._snapshot, work)

    def transact(self, work: Callable[[Connection], T]) -> T:
        """Commit `work`, which may be run again if the store was locked or the connection broke."""
        return self._persist("write to", self._transaction, work)

    def own_connection(self) -> Connection:
        """To a server, outside any transaction, for as long as the caller keeps it. It raises the driver's errors."""
        connection: Connection = self._engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        return connection

    @contextlib.contextmanager
    def _snapshot(self) -> Iterator[Connection]:
        with self._turn, self._engine.connect() as connection:
            if self._sqlite:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[Connection]:
        with self._turn, self._engine.begin() as connection:
            if self._sqlite:
                # A transaction that reads first and asks for the write lock later can be refused it.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:  # or else it would wait for ever, and say nothing
                connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{_QUIET_WAIT_S}s'")
            yield connection

    def _persist(
        self, verb: str, connect: Callable[[], AbstractContextManager[Connection]], work: Callable[[Connection], T]
    ) -> T:
        began, has_said = time.monotonic(), False
        with self._explained(verb):
            while True:
                try:
                    with connect() as connection:
                        return work(connection)
                except DBAPIError as error:
                    waited_s = time.monotonic() - began
                    if not self._will_pass(error) or (waited_s > OUTAGE_S and not self.is_unattended) or self.give_up():
                        raise
                    if waited_s > _QUIET_WAIT_S and not has_said:
                        has_said = True
                        self._warn(f"waiting for the store {self.location}: {self._cause(error)}")
                    time.sleep(0.2)

    def _will_pass(self, error: DBAPIError) -> bool:
        if self._sqlite:
            passing = ("SQLITE_BUSY", "SQLITE_LOCKED", *(("SQLITE_FULL", "SQLITE_IOERR") if self.is_unattended else ()))
            return getattr(error.orig, "sqlite_errorname", "").startswith(passing)
        return error.connection_invalidated or isinstance(error, OperationalError)

    def _cause(self, error: Exception) -> str:
        cause = self.location.scrub(str(getattr(error, "orig", error)).strip().partition("\n")[0])
        holders = self._lock_holders() if "lock" in cause else []
        return cause + f", and {' or '.join(holders)} holds the lock" * bool(holders)

    def _lock_holders(self) -> list[str]:
        if (path := self.location.path) is None:
            with contextlib.suppress(DBAPIError), self._engine.connect() as connection:
                return list(connection.scalars(text(_LOCK_HOLDERS)))
            return []
        locks = lock_holders.locks_on([path, Path(f"{path.resolve()}-shm")])
        others = [lock for lock in locks if lock.pid != os.getpid() and not lock.is_awaited]
        pids = {lock.pid for lock in others if lock.is_exclusive} or {lock.pid for lock in others}
        return [lock_holders.described(pid) for pid in sorted(pids)]

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, sqlite3.Error) as error:
            cause = self._cause(error)
            raise StoreError(
                f"cannot {verb} the store {self.location}: {cause}; check {option('db')} or FARM_DB"
            ) from None

    def _create_engine(self, writable: bool) -> Engine:
        path = self.location.path
        if path is None:
            import_extra("psycopg", "postgres", "a Postgres store")
            given = self.location.url.query
            # Without the keep-alives, a cut link would leave a commit waiting for a quarter of an hour.
            defaults = {
                "connect_timeout": _CONNECT_TIMEOUT_S,
                "keepalives_idle": 10,
                "tcp_user_timeout": 20_000,
                "fallback_application_name": f"kernelfarm {os.getpid()}",
            }
            return create_engine(
                self.location.url, connect_args={key: value for key, value in defaults.items() if key not in given}
            )
        if path.is_dir():
            raise FarmError(f"the store {path} is a folder; give {option('db')} a file's path")
        if not path.parent.is_dir():
            raise FarmError(
                f"cannot open the store {path}: the folder {path.parent} does not exist; check {option('db')}"
            )
        if not path.exists():
            return _sqlite_engine(self.location.url if writable else "sqlite://", writable)
        if sqlite_files.is_writable(path):
            sqlite_files.unblock(path)
            return _sqlite_engine(self.location.url, writable)
        if writable:
            raise StoreError(
                f"cannot write to the store {path}: it or its folder is read-only; check {option('db')} or FARM_DB"
            )
        try:
            return self._read_only_engine(path)
        except OSError as error:
            raise StoreError(
                f"cannot read the store {path}: {error.strerror}; check {option('db')} or FARM_DB"
            ) from None

    def _read_only_engine(self, path: Path) -> Engine:
        """On a copy, if the store must be recovered or migrated first."""
        if options := sqlite_files.read_only_options(path):
            url = URL.create("sqlite", database=path.resolve().as_uri(), query={"uri": "true", **options})
            self._held.callback((engine := _sqlite_engine(url, writable=False)).dispose)
            with contextlib.suppress(DBAPIError), engine.connect() as connection:
                if self._format(connection) in (0, int(FORMAT_VERSION)):
                    return engine
        folder = Path(self._held.enter_context(tempfile.TemporaryDirectory()))
        return _sqlite_engine(URL.create("sqlite", database=str(sqlite_files.copy(path, folder))), writable=False)

    def _format(self, connection: Connection) -> int:
        """The store's format version; 0 if it has no tables of ours yet."""
        if not inspect(connection).has_table(VERSION_TABLE):
            return 0
        found = str(connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}")))
        if found not in map(str, range(1, int(FORMAT_VERSION) + 1)):
            raise FarmError(
                f"the store {self.location} has format version {found}, from a newer release of kernelfarm; "
                f"this one reads up to {FORMAT_VERSION}. Upgrade kernelfarm. The store was not changed."
            )
        return int(found)

    def _prepare(self, writable: bool) -> bool:
        """Migrate if need be, and return whether the store has our tables."""
        with self._explained("open"), self._engine.connect() as connection:
            version = self._format(connection)
        if not version and not writable:
            return False
        if self.location.path and writable:
            # With a write-ahead log readers and a writer do not block each other.
            mode = "WAL" if sqlite_files.is_local(self.location.path) else "DELETE"
            self._persist(
                "open", self._engine.connect, lambda its: its.exec_driver_sql(f"PRAGMA journal_mode = {mode}").all()
            )
        if version < int(FORMAT_VERSION):
            self.transact(self._migrate)
        return True

    def _migrate(self, connection: Connection) -> None:
        from farm.db.migrations import upgrade  # Alembic takes longer to import than `farm best` takes to run

        if not self._sqlite:
            connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _MIGRATION_LOCK})
        if self._format(connection) < int(FORMAT_VERSION):  # another farm may have been first
            upgrade(connection)
