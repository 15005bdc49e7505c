"""A task of a sweep: its winner is also compared with the last sweep's."""

import contextlib
import dataclasses

from farm.db.run_storage import RunStorage
from farm.records.candidate import Candidate
from farm.records.job import Build
from farm.records.sweep_result import Finding, SweepResult
from farm.records.task import Winner
from farm.search.space import Space
from farm.sweep import baselines
from farm.sweep.comparison import Comparison, changes, unresolved
from farm.sweep.context import SweepContext
from farm.sweep.retry import NoTimeError, RetryingMeasurer
from farm.sweep.spending import gain_of
from farm.text.formatting import counted, time_text
from farm.tuning import race
from farm.tuning.group_commit import GroupCommit
from farm.tuning.progress import TaskProgress
from farm.tuning.task import TuningTask

_RECHECK_MS = 300.0
_RACE_S, _COMPARISON_S = 1.0, 1.5  # at the least, for the quickest of kernels
_COMPARISON_SHARE = 0.6  # of a finish
_CALLS = 7  # in the shortest timing that counts: five samples, and the checks


class SweepTask(TuningTask):
    """A task with a run of its own in the store, which records a finding for the sweep when it finishes."""

    searches_while_opening = False  # the earlier winner is timed first
    measurer: RetryingMeasurer

    def __init__(self, context: SweepContext, measurer: RetryingMeasurer, space: Space) -> None:
        progress = TaskProgress(context.progress, measurer.problem, measurer.device_type.device, is_quiet=True)
        super().__init__(measurer, space, context.options, progress, None, context.address is None)
        self._context = context
        self._earlier: list[SweepResult] = []  # the latest first
        self._start: Candidate | None = None  # the winner that the sweep began with
        self._is_open = self._is_recorded = False

    async def start(self, commits: GroupCommit) -> None:
        context, task, options = self._context, self.record, self.options
        trials = options.trials and max(options.trials - context.storage.tried(task), 0)
        self.options = dataclasses.replace(options, trials=trials)
        is_compared = task.device_type.device.evidence == "measured" and not context.config.weights
        self._earlier = context.storage.earlier_results(task) if is_compared else []
        stored = {"trials": trials, "address": context.address, "policy": options.policy and options.policy.name}
        self._storage = RunStorage(
            context.database, task.kernel, options.strategy_name, options.seed, stored, context.storage.id
        )
        await super().start(commits)

    async def open(self, budget_s: float) -> None:
        """Measure the default, and time the incumbent again."""
        known = len(self.tuner.costs)
        await self.tuner.open()
        earlier = self._earlier[0].trial.candidate if self._earlier else None
        self._start = self._context.storage.winner_before(self.tuner.task_id) or earlier
        await self.tuner.recheck(earlier, min(_RECHECK_MS, 1000 * budget_s))
        self._is_open = True
        self._context.trials[self.record.device_type.device.name] += len(self.tuner.costs) - known
        self._learn()

    async def attempt(self, candidate: Candidate, limit_s: float) -> None:
        self.measurer.limit_s = limit_s
        with contextlib.suppress(NoTimeError):  # nothing is stored, so another sweep tries it again
            await super().attempt(candidate, limit_s)
            self._context.trials[self.record.device_type.device.name] += 1

    @property
    def _check_s(self) -> float:
        return self._tuner.confirmation.promotion.verifier.full_check_s if self._tuner else 0

    @property
    def _timing_s(self) -> float:
        """What a build in a race holds a device for, at the least."""
        if self._tuner is None or (leader := self._tuner.confirmation.history.leader) is None:
            return 0
        return min(self.measurer.quickest_s, self.measurer.device_s) + _CALLS * (leader.measurement.time_ms or 0) / 1000

    def finish_needs_s(self) -> tuple[float, float]:
        """The least that its checks, its race and its comparison need, and the most that they have a use for."""
        # The leader races the stored winner, and then the default. One more timing is to spare.
        timings, least_s = 5, _RACE_S + 2 * self.measurer.core_s / max(self.statistics.ended, 1)
        if self._earlier:
            is_edited = self._tuner is not None and self._earlier[0].task_id != self._tuner.task_id
            timings, least_s = timings + 6, least_s + _COMPARISON_S * (1 + is_edited)
        least_s += timings * self._timing_s + self._check_s  # the leader's; a race may end with another
        more_s = 2 * race.race_budget_ms(self.measurer.device_s) / 1000 + 32 * self._timing_s + self._check_s
        return least_s, least_s + more_s

    async def finish(self, allowed_s: float) -> None:
        """Choose the winner, compare it with the last sweep's, and store the finding."""
        confirmation, last = self.tuner.confirmation, self._earlier[0] if self._earlier else None
        allowed_s = max(allowed_s - 2 * self._check_s, allowed_s / 2)
        race_s = allowed_s * (1 - _COMPARISON_SHARE * bool(last))
        # A race of n takes 2n timings, and about half of its time goes on what is not kernel time.
        most = max(1, int(race_s / 2 / max(self._timing_s, 1e-3)) - 1)
        race_ms = min(race.race_budget_ms(self.measurer.device_s), 500 * race_s)
        comparison_ms = max(600, min(race_ms, 500 * (allowed_s - race_s)))
        changed = changes(self.record, last, last.trial.candidate.config in self._space) if last else {}
        while True:
            runner_up = confirmation.history.by_candidate.get(last.trial.candidate) if last else None
            winner = await confirmation.confirm(race_ms, most, runner_up)
            if last and confirmation.history.is_wrong(last.trial):  # its speed was no standard
                last, self._earlier, changed = None, [], {}
            comparison = Comparison(confirmation, winner, self._earlier, self._context.config.regression, comparison_ms)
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
            threshold, sweep_id = self._context.config.regression, self._context.storage.id
            gain = gain_of(winner.trial, winner.default, confirmation.history, self._start)
            finding = dataclasses.replace(finding, changed=changed, **gain)
            left = unresolved(finding, self._context.storage.unresolved(last), threshold, sweep_id)
            finding = dataclasses.replace(finding, unresolved=left)
            self._context.storage.record(self.tuner.task_id, winner.trial, winner.default, finding)
            if not (is_doubtful and is_first):
                break
        took = f"{time_text(winner.trial.measurement.time_ms)} after {counted(self.statistics.trials, 'trial')}"
        self._context.progress.say(f"{self}: {took}" + f"; {finding.verdict}" * (not self._context.config.weights))

    async def _baselines(self, last: SweepResult, winner: Winner) -> list[Build]:
        if last.trial.code == winner.trial.code:
            return []
        if last.task_id == self.tuner.task_id:
            return [built] if isinstance(built := await self.measurer.build(last.trial.candidate), Build) else []
        return await baselines.of_another_task(
            self.measurer, self._context.storage, self.problem, self.record.device_type, last, winner
        )

    def cut_short(self) -> str | None:
        """Store the incumbent as it is, if this sweep has timed it. Returns what that leaves undone."""
        incumbent = self._tuner.confirmation.incumbent if self._tuner and self._is_open else None
        if incumbent is None or incumbent.winner is None:
            return "it had a result"
        if self._is_recorded:
            return None
        self._context.storage.record(incumbent.task_id, incumbent.winner, incumbent.default_trial, Finding("unchecked"))
        if self._earlier:
            return "its winner was compared with the last sweep's"
        self._context.progress.warn(f"{self}: there was no time to confirm the winner")
        return None

    def end(self, outcome: str) -> None:
        if self._storage is not None:
            self._storage.end(outcome)
        self._tuner = self._storage = None
        self.problem.release()
        super().end(outcome)
