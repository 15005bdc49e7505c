"""Decides among the finalists, and gives the winner a time that the choosing has not biased.

The fastest of many noisy times is too low. So the finalists race in rounds, interleaved, the slower half
dropping out each time, and then the survivor and the default are timed on fresh samples. Those are reported.
"""

import asyncio
import math
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence

from farm.records import timing
from farm.records.candidate import Candidate
from farm.records.job import SamplingPlan
from farm.records.measurement import Trial

# Times some trials' candidates again, interleaved, and returns a new trial for each.
Retime = Callable[[Sequence[Trial], SamplingPlan], Awaitable[list[Trial]]]

_ROUND_SAMPLES = 200  # shared by all who are still in the race
_FINAL_SAMPLES = 480
_ROUND_PRECISION = 0.004
_FINAL_PRECISION = 0.0025
_FINAL_SHARE = 0.35
_STANDARD_ERRORS = 3
# The default wins a tie: a lead within so many standard errors, up to this share of its time, may well be a loss.
_DEFAULT_ERRORS, _MOST_DOUBT = 2, 0.05
# A round this much slower than the same candidates' earlier trials fell into a slow spell of the machine.
_SLOW_SPELL = 1.2
_SLOW_SPELL_PAUSE_S = 0.3
_SLOW_SPELL_RETRY_S = 3.0  # for a whole race


def search_plan(best_ms: float | None, samples: int | None = None) -> SamplingPlan:
    """For a candidate's first trial: so many samples, or else enough to tell whether it is a finalist."""
    if samples:
        return SamplingPlan(min_samples=samples, max_samples=samples, budget_ms=150, precision=0)
    return SamplingPlan(min_samples=3, max_samples=6, budget_ms=150, precision=0.01, best_ms=best_ms)


def careful_plan(budget_ms: float) -> SamplingPlan:
    """For a time that is compared with another sweep's."""
    return SamplingPlan(5, _ROUND_SAMPLES // 2, budget_ms, _ROUND_PRECISION)


def race_budget_ms(search_s: float) -> float:
    """The kernel time that a race may use. A quiet machine needs far less, and stops early."""
    return 1000 * max(3.0, min(0.15 * search_s, 10.0), 0.02 * search_s)


class _Steady:
    """Repeats a round that fell into a slow spell.

    Interleaving makes such a round fair, but not telling: when a neighbour takes half of a core, other
    configs are the fast ones. If the machine stays slow, that is how it is now, and the round counts.
    """

    def __init__(self, retime: Retime, earlier: Sequence[Trial], retry_s: float) -> None:
        self._retime = retime
        self._usual_ms = {trial.candidate: trial.measurement.time_ms for trial in earlier}
        self._retry_s = retry_s

    async def __call__(self, running: Sequence[Trial], plan: SamplingPlan) -> list[Trial]:
        trials = await self._retime(running, plan)
        while self._retry_s > 0 and self._slowdown(trials) > _SLOW_SPELL:
            began = time.monotonic()
            await asyncio.sleep(_SLOW_SPELL_PAUSE_S)
            trials = await self._retime(running, plan)
            self._retry_s -= time.monotonic() - began
        return trials

    def _slowdown(self, trials: Sequence[Trial]) -> float:
        pairs = [(trial.measurement.time_ms, self._usual_ms.get(trial.candidate)) for trial in trials]
        # A failure must stand, so a round that has one is never repeated.
        ratios = [now / usual for now, usual in pairs if now and usual]
        return statistics.median_low(ratios) if len(ratios) == len(trials) else 1.0


async def _narrow(finalists: Sequence[Trial], retime: Retime, budget_ms: float) -> Trial | None:
    pooled: dict[Candidate, list[float]] = {trial.candidate: [] for trial in finalists}
    running = list(finalists)
    while len(running) > 1:
        round_ms = budget_ms / math.ceil(math.log2(len(running)))
        plan = SamplingPlan(4, _ROUND_SAMPLES // len(running), round_ms / len(running), _ROUND_PRECISION)
        running = [trial for trial in await retime(running, plan) if trial.measurement.status == "ok"]
        if not running:
            return None
        budget_ms -= round_ms
        for trial in running:
            pooled[trial.candidate] += trial.measurement.costs
        times = {trial.candidate: timing.typical(pooled[trial.candidate]) for trial in running}
        errors = {trial.candidate: timing.standard_error(pooled[trial.candidate]) for trial in running}
        running.sort(key=lambda trial: times[trial.candidate])
        first = running[0].candidate
        running = [
            trial
            for trial in running[: (len(running) + 1) // 2]
            if times[trial.candidate] - times[first]
            <= _STANDARD_ERRORS * math.hypot(errors[trial.candidate], errors[first])
        ]
        if all(errors[trial.candidate] <= _FINAL_PRECISION * times[first] for trial in running):
            break  # more samples would only split hairs
    return running[0]


async def race(
    finalists: Sequence[Trial],
    default: Trial | None,
    retime: Retime,
    settle: Callable[[Trial], Awaitable[Trial | None]],
    budget_ms: float,
) -> tuple[Trial, Trial | None] | None:
    """The winner's final trial and the default's. None if the winner failed, so that others must race.

    `settle` gives the candidate that stands for the survivor, or None if that is out.
    """
    retime = _Steady(retime, [*finalists, *filter(None, [default])], min(_SLOW_SPELL_RETRY_S, budget_ms / 1000))
    survivor = await _narrow(finalists, retime, budget_ms * (1 - _FINAL_SHARE))
    if survivor is None or (survivor := await settle(survivor)) is None:
        return None
    pair = [survivor] if default is None else list({survivor.code: survivor, default.code: default}.values())
    plan = SamplingPlan(5, _FINAL_SAMPLES, budget_ms * _FINAL_SHARE / len(pair), _FINAL_PRECISION)
    final = await retime(pair, plan)
    if final[0].measurement.cost is None:
        return None
    if default is None or final[-1].measurement.cost is None:
        return final[0], None
    timed = (trial for trial in final if trial.evidence != "estimated")  # an estimate is the same every time
    doubt = _DEFAULT_ERRORS * math.hypot(*(timing.standard_error(trial.measurement.costs) for trial in timed))
    to_beat = final[-1].measurement.cost - min(doubt, _MOST_DOUBT * final[-1].measurement.cost)
    return final[0] if final[0].measurement.cost < to_beat else final[-1], final[-1]
