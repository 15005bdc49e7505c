"""Takes from a winner each PTX transform that does not make it measurably faster."""

import math
from collections.abc import Awaitable, Callable, Sequence

from farm.records import timing
from farm.records.candidate import Candidate
from farm.records.job import SamplingPlan
from farm.records.measurement import Trial

_LEAST_GAIN = 0.005
_STANDARD_ERRORS = 3


def _is_faster(trial: Trial, other: Trial) -> bool:
    ours, theirs = trial.measurement, other.measurement
    if trial.code == other.code or ours.cost is None or theirs.cost is None or ours.is_disturbed:
        return False
    errors = [timing.standard_error(each.costs) for each in (ours, theirs) if trial.evidence != "estimated"]
    return theirs.cost - ours.cost > max(_LEAST_GAIN * ours.cost, _STANDARD_ERRORS * math.hypot(*errors))


async def pruned(
    trial: Trial, time: Callable[[Sequence[Candidate], SamplingPlan], Awaitable[list[Trial]]], budget_ms: float
) -> Trial | None:
    """None if the candidate fails. `time` leaves out the trials of candidates that are not sound."""
    while sequence := trial.candidate.transforms:
        without = [(), *(sequence[:at] + sequence[at + 1 :] for at in range(len(sequence)))]
        candidates = [trial.candidate, *(Candidate(trial.candidate.values, each) for each in dict.fromkeys(without))]
        trials = await time(
            candidates, SamplingPlan(8, 100, budget_ms / len(candidates) / len(sequence), _LEAST_GAIN / 4)
        )
        if not trials or trials[0].candidate != trial.candidate:
            return None
        if not (as_fast := [other for other in trials[1:] if not _is_faster(trials[0], other)]):
            return trials[0]
        trial = min(as_fast, key=lambda other: (len(other.candidate.transforms), other.measurement.cost))
    return trial
