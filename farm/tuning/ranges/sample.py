"""One measured shape of a range."""

import math
import statistics
from collections.abc import Iterable

from farm.db.run_storage import RunStorage
from farm.records.candidate import Candidate, Observation
from farm.records.job import SamplingPlan
from farm.records.log import Log
from farm.search.space import Space
from farm.tuning.history import TrialHistory
from farm.tuning.measurer import Measurer
from farm.tuning.options import SearchOptions
from farm.tuning.progress import TaskProgress
from farm.tuning.promotion import Promotion
from farm.tuning.task import TuningTask

_FEWEST_SAMPLES, _MOST_SAMPLES, _PRECISION = 3, 30, 0.005
_ANCHORS = 2  # the best so far, which are timed again to put new timings on the same scale
_FINALISTS = 2  # of a brief race. All that were close have just been timed side by side


class Sample(TuningTask):
    """A task whose winner is confirmed only once the other shapes' best configs have been timed beside its own."""

    def __init__(
        self,
        measurer: Measurer,
        space: Space,
        options: SearchOptions,
        progress: TaskProgress,
        storage: RunStorage,
        is_local: bool,
    ) -> None:
        super().__init__(measurer, space, options, progress, storage, is_local)
        self.space, shape = space, self.problem.shape
        self.sizes = self.problem.kernel.range_at(shape).sizes(shape)
        self.costs: dict[Candidate, float] = {}  # of those that were timed side by side, on one scale

    @property
    def history(self) -> TrialHistory:
        return self.tuner.confirmation.history

    @property
    def promotion(self) -> Promotion:
        return self.tuner.confirmation.promotion

    @property
    def log(self) -> Log:
        trials = self.history.by_candidate.values()
        seen = [
            Observation(its.candidate, its.measurement.cost if self.history.is_sound(its) else None) for its in trials
        ]
        return Log(self.record.subject, seen, self.record.device_type.device.evidence)

    def is_sound(self, candidate: Candidate) -> bool:
        return self.history.is_sound(self.history.by_candidate.get(candidate))

    def has_failed(self, candidate: Candidate) -> bool:
        return candidate in self.history.by_candidate and not self.is_sound(candidate)

    def is_verified(self, candidate: Candidate) -> bool:
        """Whether it has passed all of a winner's data sets here."""
        code = self.is_sound(candidate) and self.history.by_candidate[candidate].code
        return bool(code and self.promotion.verifier.has_checked(code))

    def fastest(self) -> list[Candidate]:
        return [trial.candidate for trial in self.history.fastest_first()]

    def loss(self, candidate: Candidate) -> float | None:
        """The log of its cost over the least, if it was timed side by side."""
        sound = {each: cost for each, cost in self.costs.items() if self.is_sound(each)}
        return math.log(sound[candidate] / min(sound.values())) if candidate in sound else None

    async def finish(self, allowed_s: float) -> None:
        if self.history.leader is None:
            await super().finish(allowed_s)

    async def compare(self, candidates: Iterable[Candidate], budget_ms: float) -> bool:
        """Time those that are allowed and not yet in `costs`, beside the best so far. Returns whether any were."""
        allowed = (each for each in dict.fromkeys(candidates) if each.config in self.space)
        if not (new := [each for each in allowed if each not in self.costs and not self.has_failed(each)]):
            return False
        known = sorted(filter(self.is_sound, self.costs), key=self.costs.__getitem__)[:_ANCHORS]
        best_ms = self.history.leader.measurement.time_ms if self.history.leader else None
        plan = SamplingPlan(_FEWEST_SAMPLES, _MOST_SAMPLES, budget_ms / len(new), _PRECISION, best_ms and 1.3 * best_ms)
        trials, _ = await self.tuner.confirmation.time([*known, *new], plan)
        costs = {trial.candidate: trial.measurement.cost for trial in trials if trial.measurement.cost}
        scale = statistics.geometric_mean([self.costs[each] / costs[each] for each in known if each in costs] or [1])
        scaled = {each: cost * scale for each, cost in costs.items()}
        self.costs |= {each: math.sqrt(cost * self.costs.get(each, cost)) for each, cost in scaled.items()}
        return True

    async def confirm(self, brief_ms: float | None) -> None:
        """As for any task, or in a race of `brief_ms`. Raises `NoResultError` if no candidate is sound."""
        if brief_ms is None:
            await super().finish(math.inf)
        else:
            await self.tuner.confirmation.confirm(brief_ms, _FINALISTS)
