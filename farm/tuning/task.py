"""The steps of one task, as a device queue runs them."""

from farm.db.run_storage import RunStorage
from farm.records.candidate import Candidate
from farm.search.allocation import TaskStatistics
from farm.search.space import Space
from farm.tuning import race
from farm.tuning.group_commit import GroupCommit
from farm.tuning.identity import identified
from farm.tuning.measurer import Measurer
from farm.tuning.options import SearchOptions
from farm.tuning.progress import TaskProgress
from farm.tuning.tuner import Tuner

_ROUNDS, _IN_FLIGHT = 6, 32  # a budget of trials is spent in so many rounds, or else so many at a time


class TuningTask:
    """One kernel at one shape on one device type: `start`, `open`, any number of `attempt`s, and `conclude`."""

    searches_while_opening = True  # whether candidates are built before `open` has ended

    def __init__(
        self,
        measurer: Measurer,
        space: Space,
        options: SearchOptions,
        progress: TaskProgress,
        storage: RunStorage | None,
        is_local: bool,
    ) -> None:
        self.measurer, self.problem, self.options, self.progress = measurer, measurer.problem, options, progress
        self.record, self.statistics = self.problem.task(measurer.device_type), TaskStatistics()
        self._space, self._storage, self._is_local = space, storage, is_local
        self._tuner: Tuner | None = None
        self.outcome: str | None = None
        self.stored_id: int | None = None  # if it had a winner before the run lost its cluster

    def __str__(self) -> str:
        return f"{self.problem} on {self.record.device_type.device.name}"

    @property
    def tuner(self) -> Tuner:
        assert self._tuner is not None
        return self._tuner

    @property
    def task_id(self) -> int | None:
        """Its id in the store, once it has started."""
        return self._tuner.task_id if self._tuner else self.stored_id

    @property
    def winning_task_id(self) -> int | None:
        """Its id in the store, if it has a winner under today's spec."""
        if self._tuner is None:
            return self.stored_id
        return self._tuner.task_id if self._tuner.confirmation.incumbent.winner else None

    @property
    def wanted_trials(self) -> int:
        """How many more to begin at once. A strategy that learns must see results before its trials are used up."""
        statistics, trials = self.statistics, self.options.trials
        if trials is None or self.options.strategy in ("grid", "random"):
            return statistics.largest_batch
        return min(statistics.largest_batch, max(_IN_FLIGHT, trials // _ROUNDS) - statistics.in_flight)

    async def start(self, commits: GroupCommit) -> None:
        """Find the task in the store, and take up what is known of it."""
        assert self._storage is not None
        self.record = await identified(self.record, self.measurer, self._storage, self._is_local)
        self._tuner = Tuner(
            self.options, self.record, self._space, self.measurer, self._storage, self.progress, commits
        )
        await self._tuner.start()

    async def open(self, budget_s: float) -> None:
        """Measure the default."""
        await self.tuner.open()
        self._learn()

    def measuring_since(self) -> dict[object, float]:
        return self._tuner.measuring_since() if self._tuner else {}

    async def attempt(self, candidate: Candidate, limit_s: float) -> None:
        await self.tuner.attempt(candidate)
        self._learn()

    async def conclude(self, allowed_s: float) -> None:
        await self.tuner.stop()
        await self.finish(allowed_s)

    async def finish(self, allowed_s: float) -> None:
        """Confirm the winner. Raises `NoResultError` if no candidate is sound."""
        await self.tuner.confirmation.confirm(race.race_budget_ms(self.progress.spent_s))

    def cut_short(self) -> str | None:
        """The deadline has come before `finish` ended. Returns what that leaves undone."""
        return None

    def end(self, outcome: str) -> None:
        self.outcome = outcome
        self.progress.end()

    def _learn(self) -> None:
        for cost in self.tuner.costs[self.statistics.trials :]:
            self.statistics.learn(cost)
