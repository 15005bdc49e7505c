"""One task's way through a sweep: it is opened, gets trials as its queue grants them, and is finished."""

import contextlib
import dataclasses
import itertools

from farm.db.run_storage import RunStorage
from farm.records.candidate import Candidate
from farm.records.device import DeviceType
from farm.records.job import Build
from farm.records.sweep_result import Finding, SweepResult
from farm.records.task import Winner
from farm.search.allocation import TaskStatistics
from farm.search.space import Space
from farm.spec.problem import Problem
from farm.sweep import baselines
from farm.sweep.comparison import Comparison, changes, unresolved
from farm.sweep.context import Context
from farm.sweep.retry import NoTimeError, RetryingMeasurer
from farm.text.formatting import time_text
from farm.text.options import Request
from farm.tuning import race
from farm.tuning.executor_client import ExecutorClient
from farm.tuning.identity import identified
from farm.tuning.progress import Progress, TaskProgress
from farm.tuning.tuner import Tuner
from farm.tuning.workloads import Workloads

_RECHECK_MS = 300.0
_RACE_S, _COMPARISON_S = 1.0, 1.5  # at the least, for the quickest of kernels
_COMPARISON_SHARE = 0.6  # of a finish
_CALLS = 7  # in the shortest timing that counts: five samples, and the checks


class Entry:
    def __init__(
        self,
        context: Context,
        client: ExecutorClient,
        workloads: Workloads,
        problem: Problem,
        model: DeviceType,
        space: Space,
    ) -> None:
        self._context, self.problem, self._space, self._task = context, problem, space, problem.task(model)
        self.measurer, self.statistics = RetryingMeasurer(client, problem, model, workloads), TaskStatistics()
        self._tuner: Tuner | None = None
        self._storage: RunStorage | None = None
        self._nights: list[SweepResult] = []
        self._is_open = self._is_recorded = False

    def __str__(self) -> str:
        return f"{self.problem} on {self._task.model.device.name}"

    @property
    def tuner(self) -> Tuner:
        assert self._tuner is not None
        return self._tuner

    async def open(self, budget_s: float) -> None:
        """Settle the default, and time the standing winner again."""
        context, task, sweep_config = self._context, self._task, self._context.sweep_config
        trials = sweep_config.file.trials and max(sweep_config.file.trials - context.storage.tried(task), 0)
        request = Request(
            self.problem.kernel.path,
            None,
            trials,
            None,
            sweep_config.strategy,
            context.seed,
            None,
            None,
            None,
            context.policy,
        )
        options = {"trials": trials, "address": context.address, "policy": context.policy and context.policy.name}
        is_compared = task.model.device.evidence == "measured" and not sweep_config.uses
        self._nights = context.storage.nights(task) if is_compared else []
        self._storage = RunStorage(
            context.database, task.kernel, sweep_config.strategy, context.seed, options, context.storage.id
        )
        progress = TaskProgress(Progress(shown=False), request, str(self.problem), task.model.device)
        self._task = await identified(self.problem, task.model, self.measurer, self._storage, context.address is None)
        self._tuner = Tuner(request, self.problem, self._task, self._space, self.measurer, self._storage, progress)
        await self.tuner.open()
        earlier = self._nights[0].trial.candidate if self._nights else None
        await self.tuner.recheck(earlier, min(_RECHECK_MS, 1000 * budget_s))
        self._is_open = True
        self._learn()

    def ask(self) -> Candidate | None:
        self.tuner.catch_up()
        return self.tuner.ask()

    async def attempt(self, candidate: Candidate) -> None:
        with contextlib.suppress(NoTimeError):  # nothing is stored, so another night tries it again
            await self.tuner.attempt(candidate)
            self._context.use_of(self._task.model.device.name)["trials"] += 1
        self._learn()

    def _learn(self) -> None:
        for cost in itertools.islice(self.tuner.costs, self.statistics.trials, None):
            self.statistics.learn(cost)

    @property
    def _timing_s(self) -> float:
        """What a build in a race holds a device for, at the least."""
        if self._tuner is None or (leader := self._tuner.confirmation.history.leader) is None:
            return 0
        return min(self.measurer.quickest_s, self.measurer.device_s) + _CALLS * (leader.measurement.time_ms or 0) / 1000

    def finish_s(self) -> tuple[float, float]:
        """The least that its checks, its race and its comparison need, and the most that they have a use for."""
        timings, least_s = 3, _RACE_S + 2 * self.measurer.core_s / max(self.statistics.ended, 1)
        if self._nights:
            is_edited = self._tuner is not None and self._nights[0].task_id != self._tuner.task_id
            timings, least_s = timings + 6, least_s + _COMPARISON_S * (1 + is_edited)
        least_s += timings * self._timing_s + self.measurer.last_check_s  # the leader's; a race may end with another
        more_s = (
            2 * race.race_budget_ms(self.measurer.device_s) / 1000 + 32 * self._timing_s + self.measurer.last_check_s
        )
        return least_s, least_s + more_s

    async def finish(self, allowed_s: float) -> None:
        """Choose the winner, compare it with the last sweep's, and store the finding."""
        confirmation, last = self.tuner.confirmation, self._nights[0] if self._nights else None
        allowed_s = max(allowed_s - 2 * self.measurer.last_check_s, allowed_s / 2)
        race_s = allowed_s * (1 - _COMPARISON_SHARE * bool(last))
        # A race of n takes 2n timings, and about half of its time goes on what is not kernel time.
        most = max(1, int(race_s / 2 / max(self._timing_s, 1e-3)) - 1)
        race_ms = min(race.race_budget_ms(self.measurer.device_s), 500 * race_s)
        comparison_ms = max(600, min(race_ms, 500 * (allowed_s - race_s)))
        changed = changes(self._task, last, last.trial.candidate.config in self._space) if last else {}
        while True:
            runner_up = confirmation.history.by_candidate.get(last.trial.candidate) if last else None
            winner = await confirmation.confirm(race_ms, most, runner_up)
            if last and confirmation.history.is_wrong(last.trial):  # its speed was no standard
                last, self._nights, changed = None, [], {}
            comparison = Comparison(
                confirmation, winner, self._nights, self._context.sweep_config.file.regression, comparison_ms
            )
            finding = await comparison.finding(await self._baselines(last, winner) if last else [])
            latest = confirmation.history.by_candidate[winner.trial.candidate].measurement
            has_cleared = winner.trial.measurement.is_disturbed and not latest.is_disturbed
            if has_cleared or not confirmation.history.may_win(winner.trial):
                continue
            # If the last winner can still be had and seems the faster, it may be the race that was wrong.
            is_doubtful = (
                finding.verdict == "regression" and runner_up is not None and runner_up.code != winner.trial.code
            )
            is_first, self._is_recorded, most = not self._is_recorded, True, 1
            threshold, sweep_id = self._context.sweep_config.file.regression, self._context.storage.id
            finding = dataclasses.replace(finding, changed=changed)
            left = unresolved(finding, self._context.storage.unresolved(last), threshold, sweep_id)
            finding = dataclasses.replace(finding, unresolved=left)
            self._context.storage.record(self.tuner.task_id, winner.trial, winner.default, finding)
            if not (is_doubtful and is_first):
                break
        took = f"{time_text(winner.trial.measurement.time_ms)} after {self.statistics.trials:,} trials"
        self._context.progress.say(f"{self}: {took}" + f"; {finding.verdict}" * (not self._context.sweep_config.uses))

    async def _baselines(self, last: SweepResult, winner: Winner) -> list[Build]:
        if last.trial.code == winner.trial.code:
            return []
        if last.task_id == self.tuner.task_id:
            return [built] if isinstance(built := await self.measurer.build(last.trial.candidate), Build) else []
        return await baselines.of_another_task(
            self.measurer, self._context.storage, self.problem, self._task.model, last, winner
        )

    def cut_short(self) -> str | None:
        """Store the standing winner as it is, if this sweep has timed it. Returns what that leaves undone."""
        standing = self._tuner.confirmation.standing if self._tuner and self._is_open else None
        if standing is None or standing.winner is None:
            return "it had a result"
        if self._is_recorded:
            return None
        self._context.storage.record(standing.task_id, standing.winner, standing.default_trial, Finding("unchecked"))
        if self._nights:
            return "its winner was compared with the last sweep's"
        self._context.progress.warn(f"{self}: there was no time to confirm the winner")
        return None

    def end(self, outcome: str) -> None:
        if self._storage is not None:
            self._storage.end(outcome)
        self._tuner = self._storage = None
