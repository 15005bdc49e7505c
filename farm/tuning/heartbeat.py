"""Tells the store every few seconds how far a run or a sweep has come, for `farm status`."""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

from farm.db.database import Database
from farm.db.location import Location
from farm.records.errors import FarmError
from farm.tuning.device_use import DeviceUse
from farm.tuning.progress import Progress

BEAT_S = 2.0
_MOST_TASKS = 20


def snapshot(progress: Progress, use: DeviceUse) -> dict[str, Any]:
    """What every command has to tell: its latest tasks under way, its devices and its last warnings."""
    under_way = list(progress.tasks)
    return {
        "pid": os.getpid(),
        "tasks_open": len(under_way),
        "open_tasks": [task.as_json() for task in under_way[-_MOST_TASKS:]],
        "devices": use.devices(),
        "warnings": list(progress.warnings),
    }


class Heartbeat:
    """Calls `write` from a thread with a connection of its own, so it neither waits for the search nor holds it up.

    A beat that fails is left out. The run's own writes tell of a store that is away.
    """

    def __init__(
        self,
        location: Location,
        describe: Callable[[], Mapping[str, Any]],
        write: Callable[[Database, Mapping[str, Any]], None],
    ) -> None:
        self._location, self._describe, self._write, self._ended = location, describe, write, threading.Event()
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._ended.set()
        self._thread.join(1)

    def _beat(self) -> None:
        while not self._ended.wait(BEAT_S):
            with contextlib.suppress(FarmError), Database(self._location, writable=True) as database:
                database.give_up = lambda: True
                while not self._ended.is_set():
                    self._write(database, self._describe())
                    self._ended.wait(BEAT_S)
