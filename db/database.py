"""Opening a store, checking its format, and running transactions that survive a busy or restarting server."""

import contextlib
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar

from sqlalchemy import Connection, create_engine, event, inspect, text
from sqlalchemy.exc import DBAPIError, OperationalError
from sqlalchemy.pool import StaticPool

from db.location import Location
from db.tables import FORMAT_VERSION, VERSION_TABLE
from records.errors import FarmError
from records.extras import import_extra

T = TypeVar("T")

OUTAGE_S = 60.0  # how long a write waits for a store that is locked or away
_CONNECT_TIMEOUT_S = 5
_MIGRATION_LOCK = 0x6661726D  # "farm"


class StoreError(FarmError):
    """The store cannot be reached, read or written."""


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # we say BEGIN ourselves: the driver would not, before DDL or reads
    connection.execute("PRAGMA foreign_keys = ON")


class Database:
    """A connection to a store. Reading one that does not exist yet finds it `empty`, and creates nothing."""

    def __init__(self, location: Location, writable: bool) -> None:
        self.location = location
        self.give_up: Callable[[], bool] = lambda: False  # asked while a write waits
        # Where nobody is there to try again, it waits until `give_up`, also for room on the disk, and says so here.
        self.unattended: Callable[[str], None] | None = None
        self._sqlite = location.path is not None
        self._engine = self._create_engine(writable)
        try:
            self.empty = not self._prepare(writable)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._engine.dispose()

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
        with self._engine.connect() as connection:
            if self._sqlite:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[Connection]:
        with self._engine.begin() as connection:
            if self._sqlite:
                # A transaction that reads first and asks for the write lock later can be refused it.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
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
                    if not self._will_pass(error) or (waited_s > OUTAGE_S and not self.unattended) or self.give_up():
                        raise
                    if self.unattended and waited_s > _CONNECT_TIMEOUT_S and not has_said:
                        has_said = True
                        self.unattended(f"waiting for the store {self.location}: {self._cause(error)}")
                    time.sleep(0.2)

    def _will_pass(self, error: DBAPIError) -> bool:
        if self._sqlite:
            passing = ("SQLITE_BUSY", "SQLITE_LOCKED", *(("SQLITE_FULL", "SQLITE_IOERR") if self.unattended else ()))
            return getattr(error.orig, "sqlite_errorname", "").startswith(passing)
        return error.connection_invalidated or isinstance(error, OperationalError)

    def _cause(self, error: Exception) -> str:
        return self.location.scrub(str(getattr(error, "orig", error)).strip().partition("\n")[0])

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, sqlite3.Error) as error:
            cause = self._cause(error)
            raise StoreError(f"cannot {verb} the store {self.location}: {cause}; check --db or FARM_DB") from None

    def _create_engine(self, writable: bool) -> Any:
        path = self.location.path
        if path is None:
            import_extra("psycopg", "postgres", "a Postgres store")
            given = self.location.url.query
            # Without the keep-alives, a cut link would leave a commit waiting for a quarter of an hour.
            defaults = {
                "connect_timeout": _CONNECT_TIMEOUT_S,
                "keepalives_idle": 10,
                "tcp_user_timeout": 20_000,
            }
            return create_engine(
                self.location.url,
                connect_args={key: value for key, value in defaults.items() if key not in given},
            )
        if path.is_dir():
            raise FarmError(f"the store {path} is a folder; give --db a file's path")
        if not path.parent.is_dir():
            raise FarmError(f"cannot open the store {path}: the folder {path.parent} does not exist; check --db")
        url = self.location.url if writable or path.exists() else "sqlite://"
        engine = create_engine(url, poolclass=StaticPool, connect_args={"timeout": 2 if writable else 30})
        event.listen(engine, "connect", _configure_sqlite)
        return engine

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
        if self._sqlite and writable:
            self._use_write_ahead_log()
        if version < int(FORMAT_VERSION):
            self.transact(self._migrate)
        return True

    def _use_write_ahead_log(self) -> None:
        """So that readers and a writer do not block each other. Switching does not wait for locks by itself."""
        deadline = time.monotonic() + OUTAGE_S
        with self._explained("open"), self._engine.connect() as connection:
            while True:
                try:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                    return
                except DBAPIError as error:
                    if not self._will_pass(error) or time.monotonic() > deadline:
                        raise
                    time.sleep(0.05)

    def _migrate(self, connection: Connection) -> None:
        from db.migrations import upgrade  # Alembic takes longer to import than `farm best` takes to run

        if not self._sqlite:
            connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _MIGRATION_LOCK})
        if self._format(connection) < int(FORMAT_VERSION):  # another farm may have been first
            upgrade(connection)
