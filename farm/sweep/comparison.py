"""Whether a winner is slower or faster than the last sweep's, beyond noise, and still so when measured again.

A machine's speed drifts by more than any useful threshold. So where the code has changed, the two binaries are
timed side by side, which cancels the drift. What that cannot show, such as a slower driver, shows only against
the stored time, and there the margin grows with every sign that the machine is unsteady.
"""

import asyncio
import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from farm.records import timing
from farm.records.job import Build
from farm.records.measurement import Measurement
from farm.records.sweep_result import Finding, SweepResult, Word
from farm.records.task import Task, Winner, version_label
from farm.tuning import race
from farm.tuning.confirmation import Confirmation

_STANDARD_ERRORS = 3
_PAIRED_ROUNDS, _ROUNDS = 6, 3
# Samples that scatter are the mark of a shared machine, which from sweep to sweep drifts by many times as much.
_DRIFT_PER_SCATTER = 10


def changes(task: Task, last: SweepResult, is_allowed: bool) -> dict[str, Any]:
    pairs = {
        "source": (last.version, version_label(task.version, task.revision)),
        "toolchain": (last.toolchain, task.device_type.toolchain),
        "driver": (last.driver, task.device_type.device.driver),
    }
    found: dict[str, Any] = {name: list(pair) for name, pair in pairs.items() if pair[0] != pair[1]}
    return found if is_allowed else found | {"space": [last.trial.candidate.config, None]}


def unresolved(
    finding: Finding, earlier: Mapping[str, Any] | None, threshold: float, sweep_id: int
) -> Mapping[str, Any] | None:
    """What is left of a regression after this sweep. One that was seen side by side is not undone by a fast day."""
    if earlier is None:
        found = {"found": sweep_id, "previous_time_ms": finding.previous_time_ms, "ratio": finding.ratio}
        return (
            found | {"compared": finding.compared, "changed": finding.changed}
            if finding.verdict == "regression"
            else None
        )
    counts = finding.verdict != "same" or finding.compared == "side by side" or earlier["compared"] != "side by side"
    ratio = earlier["ratio"] * ((finding.ratio or 1) if counts else 1)
    return {**earlier, "ratio": ratio} if ratio > 1 + threshold else None


def noise_of(measurements: Sequence[Measurement]) -> float:
    """Of one sweep's measurements of one machine code."""
    times = [each.cost for each in measurements if each.cost]
    scatter = [(each.spread_ms or 0) / each.time_ms for each in measurements if each.time_ms]
    return max(statistics.median_low(times) / min(times) - 1, _DRIFT_PER_SCATTER * statistics.median_low(scatter))


class Comparison:
    """Compares a winner with `earlier` sweeps' results, the latest first. The winner may fail meanwhile."""

    def __init__(
        self,
        confirmation: Confirmation,
        winner: Winner,
        earlier: Sequence[SweepResult],
        threshold: float,
        budget_ms: float,
    ):
        self._confirmation, self._winner, self._earlier = confirmation, winner, earlier
        self._threshold, self._budget_ms = threshold, budget_ms

    async def finding(self, baselines: Sequence[Build]) -> Finding:
        """The fastest of the `baselines` stands for the last sweep. There are none if its code is today's."""
        if self._winner.trial.evidence == "estimated":
            return Finding("estimated")
        for _ in range(_ROUNDS):
            if not self._todays_timings():
                await self._recheck()
        if not self._todays_timings():
            return Finding("unchecked")  # and so the next sweep does not compare with this one
        if not self._earlier:
            return Finding("new", noise=noise_of(self._todays_timings()))
        found = await self._side_by_side(baselines) if baselines else None
        if self._earlier[0].trial.measurement.is_disturbed:
            found = found or Finding("new")
        elif found is None or found.verdict == "same":
            stored = await self._with_the_stored_time()
            found = stored if found is None or stored.verdict != "same" else found
        previous_ms = self._earlier[0].trial.measurement.time_ms
        return dataclasses.replace(found, previous_time_ms=previous_ms, noise=noise_of(self._todays_timings()))

    def _todays_timings(self) -> list[Measurement]:
        its = (trial.measurement for trial in self._confirmation.trials if trial.code == self._winner.trial.code)
        return [each for each in its if each.time_ms and not each.is_disturbed]

    async def _recheck(self) -> None:
        await asyncio.sleep(self._budget_ms / 1000 / 6)  # a slow spell may pass
        await self._confirmation.recheck(self._winner.trial.candidate, self._budget_ms / 6)

    def _word(self, least: float, most: float, margin: float) -> Word:
        """For a ratio that lies between `least` and `most`."""
        return "regression" if least > 1 + margin else "gain" if most < 1 / (1 + margin) else "same"

    async def _side_by_side(self, baselines: Sequence[Build]) -> Finding | None:
        against: list[list[float]] = [[] for _ in baselines]  # the logs of the ratios of neighbouring samples
        found, is_first = None, True
        for _ in range(_PAIRED_ROUNDS):
            plan = race.careful_plan(self._budget_ms / 6)
            (ours,), others = await self._confirmation.time([self._winner.trial.candidate], plan, baselines)
            if not ours.measurement.time_ms or not others[0].time_ms:
                return None  # the kernel may now be meant to compute something else
            if ours.measurement.is_disturbed:
                continue
            for its, theirs in zip(against, others, strict=True):
                its += [math.log(a / b) for a, b in zip(ours.measurement.costs, theirs.costs, strict=False)]
            logs = max(filter(None, against), key=timing.typical)
            ratio, doubt = math.exp(timing.typical(logs)), math.exp(_STANDARD_ERRORS * timing.standard_error(logs))
            verdict = self._word(ratio / doubt, ratio * doubt, self._threshold)
            could_be = self._word(ratio * doubt, ratio / doubt, self._threshold)
            is_first, found = found is None, Finding(verdict, ratio=ratio, compared="side by side")
            if could_be == "same" or (verdict != "same" and not is_first):
                return found
        return found if found and (found.verdict == "same" or not is_first) else None  # one round proves no change

    async def _with_the_stored_time(self) -> Finding:
        last = self._earlier[0].trial.measurement.cost or math.inf
        findings = [each.finding for each in self._earlier]
        drifts = [
            max(each.ratio, 1 / each.ratio) - 1
            for each in findings
            if each.ratio and each.verdict == "same" and each.compared == "with the stored time" and not each.changed
        ]
        known = max(findings[0].noise, statistics.median(each.noise for each in findings), *drifts)
        for round_ in range(_ROUNDS + 1):
            ratios = [(each.cost or 0) / last for each in self._todays_timings()]
            verdict = self._word(
                min(ratios), max(ratios), self._threshold + max(known, noise_of(self._todays_timings()))
            )
            if verdict == "same" or round_ == _ROUNDS:
                break
            await self._recheck()
        ratio = (self._winner.trial.measurement.cost or 0) / last
        return Finding(verdict, ratio=ratio, compared="with the stored time")
