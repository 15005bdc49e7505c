"""Takes each candidate of one task from the strategy to the store."""

import asyncio
import dataclasses
import functools
import time
from collections.abc import Sequence

from farm.db.run_storage import RunStorage
from farm.records.candidate import Candidate, Observation, assignments
from farm.records.errors import NoResultError
from farm.records.job import Build
from farm.records.measurement import Measurement, Trial
from farm.records.spelling import option
from farm.records.task import Task
from farm.search.space import Space
from farm.search.strategies import Knowledge
from farm.search.study import Study
from farm.tuning import race
from farm.tuning.confirmation import Confirmation
from farm.tuning.executor_client import LostJobError
from farm.tuning.group_commit import GroupCommit
from farm.tuning.history import TrialHistory
from farm.tuning.incumbent import Incumbent
from farm.tuning.measurer import Measurer
from farm.tuning.options import SearchOptions
from farm.tuning.progress import TaskProgress
from farm.tuning.promotion import Promotion
from farm.tuning.proposer import Proposer

_LOST_IN_A_ROW = 5
_MOST_MISFITS = 1000  # any more count as trials, so that a budget of trials ends every search
_CATCH_UP_S = 1.0
_INDEPENDENT = ("auto", "gp", "grid", "random")  # strategies whose tasks may be searched side by side


class Tuner:
    """One task's search: it builds, measures and stores candidates, and tells the study of them."""

    def __init__(
        self,
        options: SearchOptions,
        task: Task,
        space: Space,
        measurer: Measurer,
        storage: RunStorage,
        progress: TaskProgress,
        commits: GroupCommit,
    ) -> None:
        self._options, self._measurer, self._progress = options, measurer, progress
        self._default, kernel = Candidate.of(space.default), measurer.problem.kernel
        self._evidence, self._joint = task.device_type.device.evidence, kernel.searches_transforms
        self._history = TrialHistory(kernel, space, self._evidence)
        self._incumbent = Incumbent(storage, task, self._history, self._default, commits)
        self.task_id = self._incumbent.task_id
        known = self._incumbent.restore()
        # With the same draws as last time, a run that carries on would begin by meeting all of its old ones.
        seed = options.seed + len(known) * 2**64
        history = functools.partial(storage.history, task.subject, self.task_id, self._evidence == "estimated")
        knowledge = Knowledge(task.subject, history, options.policy, storage.starting_points(task.subject))
        study = functools.partial(Study, space, options.strategy, seed, options.trials, self._joint, knowledge)
        is_independent = isinstance(options.strategy, str) and options.strategy in _INDEPENDENT and not options.policy
        self._proposer = Proposer(study, is_independent)
        self.costs: list[float | None] = []  # of all that the search has learned from, in order
        self._tell(known)
        self._asked = self._lost_in_a_row = self._misfits = 0
        self._default_settled = asyncio.Event()
        # By machine code: the attempt, its end, and when it asked for a device.
        self._measuring: dict[str, tuple[object, asyncio.Event, float]] = {}
        self._caught_up = time.monotonic()
        self._storage, self._stored_reads = storage, 0
        self._promotion = Promotion(measurer, self._history, self._incumbent, progress, self._learn)
        self.confirmation = Confirmation(measurer, self._history, self._incumbent, self._promotion, progress)
        progress.start(space, len(known), self._incumbent.winner)
        if (namesake := storage.namesake(task)) is not None:
            progress.warn(
                f"{namesake[0]} has the name {task.kernel!r} too. From now on `farm best` and `farm export` answer for "
                f"this spec, and for that one with {option('version', namesake[1])}; rename one of them"
            )
        if displaced := self._incumbent.displaced:
            config = assignments(displaced.candidate.config)
            progress.warn(f"the spec has changed, and the stored winner {config} no longer stands; its trials are kept")

    async def start(self) -> None:
        """Set the study up. The default is its first candidate, unless that is known."""
        is_new = self._default not in self._history.by_candidate
        if is_new:
            await self.ask(1)
        await self._proposer.call(lambda study: study.keep(self._default) if is_new else None)

    async def stop(self) -> None:
        """There will be no more attempts."""
        if await self._proposer.call(lambda study: study.gave_up):
            self._progress.warn("the search ends early: the constraints hide any configs that are left")
        self._proposer.close()

    def measuring_since(self) -> dict[object, float]:
        """When the asyncio task of each `attempt` that waits for a measurement asked for it."""
        return {task: since for task, _, since in self._measuring.values()}

    def catch_up(self) -> bool:
        """Another farm may be on the same task. Returns whether it was time to look."""
        if is_due := time.monotonic() - self._caught_up > _CATCH_UP_S:
            self._tell(self._incumbent.catch_up())
            self._caught_up = time.monotonic()
        return is_due

    async def ask(self, most: int) -> list[Candidate]:
        """The next to `attempt`. After none there may be more, once those under way have ended."""
        count = most if self._options.trials is None else min(most, self._options.trials - self._asked)
        candidates = await self._proposer.call(lambda study: study.ask_batch(count)) if count else []
        self._asked += len(candidates)
        return candidates

    def _tell(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            self._learn(trial)
            self.costs.append(trial.measurement.cost)

    def _learn(self, trial: Trial) -> None:
        self._proposer.tell(Observation(trial.candidate, trial.measurement.cost, trial.features))

    async def recheck(self, earlier: Candidate | None, budget_ms: float) -> None:
        """Time the incumbent again, and an earlier one if the space has it and this task does not know it."""
        if winner := self._incumbent.winner:
            await self.confirmation.recheck(winner.candidate, budget_ms)
        if earlier is not None and self._history.is_new(earlier):
            await self._proposer.call(lambda study: study.suggest(earlier))
            if wishes := await self.ask(1):
                await self.attempt(wishes[0])
            else:  # no new candidate is allowed, and it is not one
                self._tell([await self.confirmation.recheck(earlier, budget_ms)])

    async def open(self) -> None:
        """Settle the default. Other candidates are built meanwhile, but wait to be measured."""
        self._promotion.prepare()
        is_new, judges = self._default not in self._history.by_candidate, self._history.judge is not None
        built = await self._measurer.build(self._default) if is_new or judges else None
        if judges and isinstance(built, Build):
            self._measurer.judge_by(self._default, built)
        if built is not None and (is_new or isinstance(built, Measurement)):
            await self._finish(self._default, built)
        if judges and self._incumbent.default_trial is None:
            failure = self._history.by_candidate[self._default].measurement
            raise NoResultError(
                f"the default config, whose output is the reference, failed: {failure.status}: {failure.error}\n"
                "Repair it, list other values first, or give the spec a `reference`."
            )
        self._default_settled.set()
        await self._promotion.promote()  # the default, or the next best if the spec has just lost its winner

    async def attempt(self, candidate: Candidate) -> None:
        try:
            built = await self._measurer.build(candidate.plain)
            if self._joint:
                offered, features = (built.offered, built.features) if isinstance(built, Build) else ((), None)
                settled = await self._proposer.call(lambda study: study.settle(candidate, offered, features))
                if settled is None:
                    self._asked -= 1
                    return
                candidate, built = settled, await self._measurer.build(settled) if settled.transforms else built
            await self._default_settled.wait()
            await self._finish(candidate, built)
            await self._promotion.promote()
            self._lost_in_a_row = 0
        except LostJobError as error:
            # Nothing is stored, so the next run tries the candidate again.
            self._progress.warn(f"gave up on {assignments(candidate.config)}: {error}")
            self._lost_in_a_row += 1
            if self._lost_in_a_row >= _LOST_IN_A_ROW:
                raise

    async def _finish(self, candidate: Candidate, built: Build | Measurement) -> None:
        if isinstance(built, Measurement):
            if not self._leaves_out(candidate, built):
                self._record(candidate, built, None)
            return
        while built.code in self._measuring:
            await self._measuring[built.code][1].wait()
        if (twin := self._history.by_code.get(built.code)) and not twin.measurement.is_disturbed:
            conditions = {**twin.measurement.conditions, "same_code_as": twin.uid}
            measurement = dataclasses.replace(twin.measurement, conditions=conditions)
        else:
            self._measuring[built.code] = (asyncio.current_task(), asyncio.Event(), time.monotonic())
            try:
                leader = self._history.leader
                # The default is never cut short: every speed-up is figured from it.
                best_ms = leader.measurement.time_ms if leader and candidate != self._default else None
                plan = race.search_plan(best_ms, self._measurer.problem.kernel.method.samples)
                (measurement,) = await self._measurer.measure([built], plan)
            finally:
                self._measuring.pop(built.code)[1].set()
        if self._leaves_out(candidate, measurement):
            return
        if candidate == self._default and measurement.status == "ok":
            await self._promotion.check_first(candidate, built, measurement)
        self._record(candidate, measurement, built)

    def _leaves_out(self, candidate: Candidate, measurement: Measurement) -> bool:
        """A config that the device cannot launch costs no trial, even where only the compiler could tell."""
        if not measurement.conditions.get("misfit") or candidate == self._default or self._misfits == _MOST_MISFITS:
            return False
        self._misfits, self._asked = self._misfits + 1, self._asked - 1
        self._proposer.tell(Observation(candidate, None))
        self._progress.left_out(candidate, measurement)
        return True

    def _record(self, candidate: Candidate, measurement: Measurement, build: Build | None) -> None:
        trial = self._history.trial(candidate, "search", measurement, build)
        trial = dataclasses.replace(
            trial, strategy=self._options.strategy_name, policy=self._proposer.policy_of(candidate)
        )
        if len(self._measurer.reads) > self._stored_reads:
            self._storage.add_reads(self.task_id, self._measurer.reads)
            self._stored_reads = len(self._measurer.reads)
        self._incumbent.commit_soon(trial, lambda: self._show(trial))
        self.costs.append(measurement.cost)
        self._promotion.consider(trial, build)

    def _show(self, trial: Trial) -> None:
        self._learn(trial)
        self._progress.trial(trial, trial.candidate == self._default)
