"""A search whose results come from a recorded table, as they would from workers."""

import collections
import math
import random
from collections.abc import Sequence

from farm.records.candidate import Candidate, Observation
from farm.records.table import Table
from farm.search.listed import ListedSpace
from farm.search.strategies import Knowledge, Strategy
from farm.search.study import Study


class Replay:
    """Runs a strategy against a recorded table, with no device."""

    def __init__(self, table: Table) -> None:
        self._table, self._rows = table, table.representatives
        self._space = ListedSpace(table.parameters, self._rows)
        self.joint = self._space.has_sequences

    def run(
        self,
        strategy: str | Strategy,
        trials: int,
        seed: int,
        knowledge: Knowledge | None = None,
        in_flight: int = 1,
        noise: float = 0,
        batch: int = 1,
    ) -> list[int]:
        """The rows tried, in order. A strategy hears of a result once `in_flight` - 1 more have been proposed.

        It is asked for a `batch` whenever so many places are free.
        """
        joint, errors = self.joint, random.Random(f"noise {seed}")
        study = Study(self._space, strategy, seed, trials, joint, knowledge)
        tried: list[int] = []
        waiting: collections.deque[Candidate] = collections.deque()
        while wishes := study.ask_batch(min(batch, trials - len(tried))):
            for wish in wishes:
                if candidate := study.settle(wish, ()) if joint else wish:
                    tried.append(self._rows[candidate])
                    waiting.append(candidate)
            while len(waiting) + batch > max(in_flight, batch):
                time_ms = self._table.rows[self._rows[done := waiting.popleft()]].time_ms
                study.tell(Observation(done, time_ms and time_ms * errors.lognormvariate(0, noise)))
        return tried


def regret(table: Table, rows: Sequence[int]) -> float:
    """1 - the optimum's time over the best time in `rows`. It is 1 if none of them works."""
    best_ms = min((time_ms for row in rows if (time_ms := table.rows[row].time_ms)), default=math.inf)
    return 1 - (table.optimum_ms or 0) / best_ms
