"""Times a task's known candidates again: to choose its winner, and to see whether that still holds."""

import asyncio
from collections.abc import Sequence

from farm.tuning import race
from farm.tuning.bench import Bench
from farm.tuning.ledger import Ledger
from farm.tuning.progress import TaskProgress
from farm.tuning.standing import Standing
from records.candidate import Candidate
from records.errors import NoResultError
from records.job import Build, Plan
from records.measurement import Measurement, Trial
from records.task import Winner


class Finals:
    def __init__(self, bench: Bench, ledger: Ledger, standing: Standing, progress: TaskProgress) -> None:
        self._bench, self.ledger, self.standing, self._progress = bench, ledger, standing, progress
        self._builds: dict[Candidate, Build] = {}
        self.trials: list[Trial] = []  # all that it has made

    async def confirm(self, budget_ms: float, most: int | None = None, rival: Trial | None = None) -> Winner:
        """Race at `most` so many finalists, and a `rival`. Raises `NoResultError` if no candidate is sound."""
        while finalists := self.ledger.finalists()[:most]:
            # Today's figures decide whether the standing winner keeps its place, however it looked before.
            for other in (self.standing.winner, rival):
                if other and self.ledger.is_sound(other) and all(other.code != trial.code for trial in finalists):
                    finalists.append(other)
            self._progress.confirming(len(finalists))
            if outcome := await race.race(finalists, self.standing.default_trial, self._retime, budget_ms):
                self.standing.crown(winner := Winner(outcome[0], self._builds[outcome[0].candidate], outcome[1]))
                return winner
        counts = ", ".join(f"{count} {status}" for status, count in self.ledger.failures().most_common())
        first = self.ledger.by_candidate[self.standing.default].measurement
        raise NoResultError(f"no candidate works ({counts}). The default's {first.status}: {first.error}")

    async def recheck(self, candidate: Candidate, budget_ms: float) -> Trial:
        (trial,), _ = await self.time([candidate], race.careful_plan(budget_ms))
        return trial

    async def time(
        self, candidates: Sequence[Candidate], plan: Plan, guests: Sequence[Build] = ()
    ) -> tuple[list[Trial], list[Measurement]]:
        """Interleaved with `guests`, which are not of this task: their measurements are returned and not stored."""
        unbuilt = [candidate for candidate in candidates if candidate not in self._builds]
        results: dict[Candidate, Measurement] = {}
        for candidate, built in zip(unbuilt, await asyncio.gather(*map(self._bench.build, unbuilt)), strict=True):
            if isinstance(built, Build):
                self._builds[candidate] = built
            else:
                results[candidate] = built
        built_ones = [candidate for candidate in candidates if candidate not in results]
        builds = [*(self._builds[each] for each in built_ones), *guests]
        measurements = await self._bench.measure(builds, plan) if builds else []
        results.update(zip(built_ones, measurements, strict=False))
        trials = [self.ledger.trial(each, "confirm", results[each], self._builds.get(each)) for each in candidates]
        self.standing.commit(trials)
        self._progress.confirmed(trials)
        self.trials += trials
        return trials, measurements[len(built_ones) :]

    async def _retime(self, earlier: Sequence[Trial], plan: Plan) -> list[Trial]:
        return (await self.time([trial.candidate for trial in earlier], plan))[0]
