"""Keeps two sweeps of one file off a store. The system lets go of a claim however its holder ends."""

import fcntl
import os
import time
from collections.abc import Sequence

from sqlalchemy import Connection, text
from sqlalchemy.exc import DBAPIError, OperationalError

from farm.db.database import Database, StoreError

# So that the server notices within a minute when the holder's machine has gone without a word.
_KEEP_ALIVE = "SET tcp_keepalives_idle = 20; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 4"
_END_SESSION = (
    "SELECT pg_terminate_backend(pid, 2000) FROM pg_stat_activity WHERE pid = :pid AND backend_start = :start"
)


class Claim:
    """An exclusive lock on hexadecimal `keys`: a lock file beside an SQLite store, or a Postgres advisory lock."""

    def __init__(self, database: Database, keys: Sequence[str]) -> None:
        self._database, self._keys = database, keys
        self._file: int | None = None
        self._connection: Connection | None = None
        self._session: dict[str, object] | None = None

    def hold(self) -> bool:
        """False if another has it. Call it now and then: a server that restarts forgets its locks."""
        if (path := self._database.location.path) is not None:
            return self._hold_in_a_file(f"{path.resolve()}-sweeps.lock")
        while True:
            try:
                return self._hold_on_the_server()
            except DBAPIError as error:
                self.close()
                if self._database.give_up() or not isinstance(error, OperationalError):
                    raise StoreError(f"cannot take an advisory lock in the store {self._database.location}") from None
                time.sleep(0.2)

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
        if self._connection is not None:
            self._connection.invalidate()  # in the pool it would keep its locks
            self._connection.close()
        self._file = self._connection = None

    def _hold_in_a_file(self, path: str) -> bool:
        try:
            if self._file is None:
                self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            for key in self._keys:  # each locks one byte, far beyond the file's end
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(key[:12], 16))
        except BlockingIOError:
            self.close()
            return False
        except OSError as error:
            raise StoreError(f"cannot lock {path}: {error.strerror}") from None
        return True

    def _hold_on_the_server(self) -> bool:
        if self._connection is not None:
            return bool(self._connection.scalar(text("SELECT true")))
        self._connection = connection = self._database.own_connection()
        connection.exec_driver_sql(_KEEP_ALIVE)
        if self._session:  # after a cut link, the server may still keep our old session, with the locks
            connection.execute(text(_END_SESSION), self._session)
        own = text("SELECT pid, backend_start AS start FROM pg_stat_activity WHERE pid = pg_backend_pid()")
        self._session = dict(connection.execute(own).mappings().one())
        lock = text("SELECT pg_try_advisory_lock(:key)")
        if not (held := all(connection.scalar(lock, {"key": int(key[:15], 16)}) for key in self._keys)):
            self.close()
        return held
