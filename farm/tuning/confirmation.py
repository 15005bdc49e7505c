"""Times a task's known candidates again: to choose its winner, and to see whether that still holds."""

import asyncio
import functools
import time
from collections.abc import Sequence

from farm.records.candidate import Candidate
from farm.records.errors import NoResultError
from farm.records.job import Build, SamplingPlan
from farm.records.measurement import Measurement, Trial
from farm.records.task import Winner
from farm.tuning import race
from farm.tuning.history import TrialHistory
from farm.tuning.incumbent import Incumbent
from farm.tuning.measurer import Measurer
from farm.tuning.progress import TaskProgress
from farm.tuning.promotion import Promotion
from farm.tuning.pruning import pruned

_PAUSE_S = 0.3
_PRUNING_SHARE = 0.3  # of a race's budget, and on top of it
_RETRY_S = 3.0  # with disturbances, for a whole race


class Confirmation:
    """Times a task's finalists again, interleaved with the default, and stores the winner."""

    def __init__(
        self,
        measurer: Measurer,
        history: TrialHistory,
        incumbent: Incumbent,
        promotion: Promotion,
        progress: TaskProgress,
    ) -> None:
        self._measurer, self.history, self.incumbent, self._progress = measurer, history, incumbent, progress
        self.promotion, self._builds = promotion, promotion.builds
        self.trials: list[Trial] = []  # all that it has made
        self._retry_s = _RETRY_S

    async def confirm(self, budget_ms: float, most: int | None = None, challenger: Trial | None = None) -> Winner:
        """Race at `most` so many finalists, and a `challenger`. Raises `NoResultError` if no candidate is sound."""
        self._retry_s = min(_RETRY_S, budget_ms / 1000)
        await self._clear_doubts(budget_ms)
        while True:
            await self.promotion.screen(budget_ms / 1000)
            if not (finalists := self.history.finalists()[:most]):
                break
            # Today's figures decide whether the incumbent keeps its place, however it looked before.
            for other in (self.incumbent.winner, challenger):
                if other and self.history.is_sound(other) and all(other.code != trial.code for trial in finalists):
                    finalists.append(other)
            self._progress.confirming(len(finalists))
            settle = functools.partial(self._settle, budget_ms=_PRUNING_SHARE * budget_ms)
            outcome = await race.race(finalists, self.incumbent.default_trial, self._retime, settle, budget_ms)
            if outcome and await self.promotion.passes(outcome[0]):
                self.incumbent.promote(winner := self.promotion.winner(*outcome))
                self.promotion.report(winner)
                return winner
        counts = ", ".join(f"{count} {status}" for status, count in self.history.failures().most_common())
        first = self.history.by_candidate[self.incumbent.default].measurement
        raise NoResultError(f"no candidate works ({counts}). The default's {first.status}: {first.error}")

    async def recheck(self, candidate: Candidate, budget_ms: float) -> Trial:
        (trial,), _ = await self.time([candidate], race.careful_plan(budget_ms))
        return trial

    async def time(
        self, candidates: Sequence[Candidate], plan: SamplingPlan, guests: Sequence[Build] = ()
    ) -> tuple[list[Trial], list[Measurement]]:
        """Interleaved with `guests`, which are not of this task: their measurements are returned and not stored."""
        unbuilt = [candidate for candidate in candidates if candidate not in self._builds]
        results: dict[Candidate, Measurement] = {}
        for candidate, built in zip(unbuilt, await asyncio.gather(*map(self._measurer.build, unbuilt)), strict=True):
            if isinstance(built, Build):
                self._builds[candidate] = built
            else:
                results[candidate] = built
        built_ones = [candidate for candidate in candidates if candidate not in results]
        builds = [*(self._builds[each] for each in built_ones), *guests]
        measurements = await self._measurer.measure(builds, plan) if builds else []
        results.update(zip(built_ones, measurements, strict=False))
        trials = [self.history.trial(each, "confirm", results[each], self._builds.get(each)) for each in candidates]
        self.incumbent.commit(trials)
        self._progress.confirmed(trials)
        self.trials += trials
        return trials, measurements[len(built_ones) :]

    async def _settle(self, survivor: Trial, budget_ms: float) -> Trial | None:
        async def time_sound(candidates: Sequence[Candidate], plan: SamplingPlan) -> list[Trial]:
            return [trial for trial in (await self.time(candidates, plan))[0] if self.history.is_sound(trial)]

        trial = await pruned(survivor, time_sound, budget_ms)
        return trial if trial and await self.promotion.passes(trial) else None

    async def _clear_doubts(self, budget_ms: float) -> None:
        """A disturbed timing may be all that keeps a candidate from being a finalist."""
        deadline = time.monotonic() + budget_ms / 1000
        for earlier in self.history.disturbed():
            best_ms = self.history.leader.measurement.time_ms if self.history.leader else None
            (trial,) = await self._retime([earlier], race.search_plan(best_ms))
            if trial.measurement.is_disturbed or time.monotonic() > deadline:
                return

    async def _retime(self, earlier: Sequence[Trial], plan: SamplingPlan) -> list[Trial]:
        """If a timing stays disturbed, the candidate's last clean one stands in for it, where it has one."""
        candidates = [trial.candidate for trial in earlier]
        trials, _ = await self.time(candidates, plan)
        # A failure must stand, so a round that has one is never repeated.
        while self._retry_s > 0 and all(trial.measurement.is_disturbed for trial in trials):
            began = time.monotonic()
            await asyncio.sleep(_PAUSE_S)
            trials, _ = await self.time(candidates, plan)
            self._retry_s -= time.monotonic() - began
        return [self.history.by_candidate[candidate] for candidate in candidates]
