"""What a predictor loses at shapes that it has not seen, against tuning each of them."""

import math
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from farm.records.candidate import Candidate, shape_distance
from farm.records.log import Log
from farm.search.predictor.model import Predictor

_FOLDS, _ENOUGH = 5, 30  # further folds are left out once so many tasks have been held out


@dataclass(frozen=True)
class HeldOut:
    """Losses on held-out tasks: the geometric mean of the chosen candidate's time over the best one's, less 1."""

    loss: float
    nearest_loss: float  # of taking the nearest task's fastest candidate
    tasks: int
    by: str  # `shape`, or `device` for a kernel of one shape


def _times(log: Log) -> dict[Candidate, float]:
    return {each.candidate: each.time_ms for each in log.observations if each.time_ms}


def _loss(ratios: Sequence[float]) -> float:
    return statistics.geometric_mean(ratios) - 1


def ratios(predictor: Predictor, logs: Sequence[Log]) -> list[float]:
    """For each log, the time of the first of the predictor's ranking that it has, over its least time."""
    times = list(map(_times, logs))
    # In an order that says nothing of their times, since the first wins a tie.
    offers = [(log.subject, sorted(its, key=str)) for log, its in zip(logs, times, strict=True)]
    rankings = predictor.rankings(offers)
    return [its[ranking[0]] / min(its.values()) for its, ranking in zip(times, rankings, strict=True)]


def loss(predictor: Predictor, logs: Sequence[Log]) -> float:
    return _loss(ratios(predictor, logs))


def nearest_ratios(known: Sequence[Log], logs: Sequence[Log]) -> list[float]:
    """As `ratios`, for the ranking of the nearest known task that shares a candidate."""
    rankings = [(log.subject, sorted(its := _times(log), key=its.__getitem__)) for log in known]

    def ratio(log: Log) -> float:
        def distance(number: int) -> tuple[bool, float]:
            other = rankings[number][0]
            shared = {name: size for name, size in log.subject.shape.items() if name in other.shape}
            return other.device != log.subject.device, shape_distance(shared, other.shape)

        times = _times(log)
        ranked = (each for number in sorted(range(len(known)), key=distance) for each in rankings[number][1])
        return times[next((each for each in ranked if each in times), min(times, key=str))] / min(times.values())

    return list(map(ratio, logs))


def held_out(logs: Sequence[Log], seed: int = 0, deadline: float = math.inf) -> HeldOut | None:
    """By cross-validation, in which a shape is held out on all devices at once. None if there is only one task."""
    logs = [log for log in logs if len(_times(log)) > 1]
    shapes = [str(sorted(log.subject.shape.items())) for log in logs]
    by, keys = ("shape", shapes) if len(set(shapes)) > 1 else ("device", [log.subject.device for log in logs])
    if len(distinct := sorted(set(keys))) < 2:
        return None
    random.Random(seed).shuffle(distinct)
    own: list[float] = []
    nearest: list[float] = []
    folds = max(min(_FOLDS, len(distinct)), math.ceil(len(distinct) / 200))
    for fold in (set(distinct[at::folds]) for at in range(folds)):
        known = [log for log, key in zip(logs, keys, strict=True) if key not in fold]
        unseen = [log for log, key in zip(logs, keys, strict=True) if key in fold]
        own += ratios(Predictor(known), unseen)
        nearest += nearest_ratios(known, unseen)
        if len(own) >= _ENOUGH or time.monotonic() > deadline:
            break
    return HeldOut(_loss(own), _loss(nearest), len(own), by)
