"""Stores the search trials that arrive together in one transaction, whichever tasks they are of."""

import math
import time
from collections.abc import Callable

from farm.db.run_storage import RunStorage
from farm.records.measurement import Trial

# After a commit, the next waits so many times as long as that one took. A trial that comes alone is stored at once.
_REST, _LONGEST_REST_S = 8, 0.1


class GroupCommit:
    """Its owner must `flush` it when that is due. `wake` tells the owner that a trial has begun to wait."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake, self._rests_until = wake, 0.0
        self._waiting: list[tuple[RunStorage, int, Trial]] = []
        self._afterwards: list[Callable[[], None]] = []

    @property
    def due_in_s(self) -> float:
        return self._rests_until - time.monotonic() if self._waiting else math.inf

    def add(self, storage: RunStorage, task_id: int, trial: Trial, on_commit: Callable[[], None]) -> None:
        if not self._waiting:
            self._wake()
        self._waiting.append((storage, task_id, trial))
        self._afterwards.append(on_commit)

    def flush(self) -> None:
        waiting, afterwards, began = self._waiting, self._afterwards, time.monotonic()
        if not waiting:
            return
        self._waiting, self._afterwards = [], []
        waiting[0][0].commit_together(waiting)
        ended = time.monotonic()
        self._rests_until = ended + min(_REST * (ended - began), _LONGEST_REST_S)
        for on_commit in afterwards:
            on_commit()
