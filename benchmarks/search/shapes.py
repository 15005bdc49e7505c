"""The loss of predicted configs on held-out shapes of recorded tables. Nothing here is timed."""

import random
import statistics
from collections.abc import Sequence
from pathlib import Path

import threadpoolctl

from benchmarks.report import benchmark, targets
from farm.formats.tables.reading import read_tables
from farm.records.candidate import Observation
from farm.records.log import Log, Subject
from farm.search.predictor import validation
from farm.search.predictor.acquisition import next_trials
from farm.search.predictor.candidates import proven
from farm.search.predictor.model import Predictor
from farm.text.formatting import table

CREDIT = "The times of mixed_mm are by Alnis Murtovi: github.com/AlnisM/autoheuristic-datasets, commit 3ed2bc4."
_TARGETS = {200: 0.017, 60: 0.035}  # by the number of measured shapes
_TRIALS, _BATCH, _TRANSFER_TARGET = 200, 20, 0.04
_HELD_OUT = 400


def _logs(path: Path, variables: Sequence[str]) -> list[Log]:
    return [
        Log(Subject(its.kernel, its.shape, its.device), [Observation(row.candidate, row.time_ms) for row in its.rows])
        for its in read_tables(path, shape_columns=variables)
        if its.winner
    ]


def _split(logs: Sequence[Log], seed: int) -> tuple[list[Log], list[Log]]:
    """Those that may be measured, in a random order, and those that are held out."""
    shuffled, count = random.Random(seed).sample(list(logs), len(logs)), min(_HELD_OUT, len(logs) // 2)
    return shuffled[count:], shuffled[:count]


def _from_shapes(logs: Sequence[Log], count: int, seed: int) -> tuple[float, float, float]:
    """The loss, that of the nearest shape's ranking, and how often the very first choice has no recorded time."""
    others, unseen = _split(logs, seed)
    predictor = Predictor(known := others[:count])
    candidates = proven(known, (), known[0].subject.device)
    rankings = predictor.rankings([(log.subject, candidates) for log in unseen[:100]])
    untimed = [
        its[0] not in {each.candidate for each in log.observations} for its, log in zip(rankings, unseen, strict=False)
    ]
    nearest = statistics.geometric_mean(validation.nearest_ratios(known, unseen)) - 1
    return validation.loss(predictor, unseen), nearest, statistics.fmean(untimed)


def _from_history(history: Sequence[Log], logs: Sequence[Log], seed: int) -> float:
    """The predictor is told which configs each shape allows, and the times of only those that it asks for."""
    others, unseen = _split(logs, seed)
    offers = [(log.subject, sorted((each.candidate for each in log.observations), key=str)) for log in others]
    recorded = {(str(log.subject), each.candidate): each for log in others for each in log.observations}
    measured: dict[str, tuple[Subject, list[Observation]]] = {}
    predictor = Predictor(history)
    for done in range(0, _TRIALS, _BATCH):
        for subject, candidate in next_trials(predictor, offers, _BATCH, seed=seed * _TRIALS + done):
            measured.setdefault(str(subject), (subject, []))[1].append(recorded[str(subject), candidate])
        own = [Log(subject, list(its)) for subject, its in measured.values()]
        predictor = Predictor([*history, *own], settings=predictor.settings)
    return validation.loss(predictor, unseen)


def _spread(figures: Sequence[float]) -> list[str]:
    return [f"{figure:.4f}" for figure in (statistics.fmean(figures), min(figures), max(figures))]


@benchmark
def main(shapes: Path, columns: str = "M,K,N", seeds: int = 3, first_seed: int = 1000, transfer: bool = True) -> None:
    """SHAPES is a folder of KERNEL/GPU.csv.gz, whose --columns give the shape. Each GPU is the history of the next."""
    if not (paths := sorted(shapes.glob("*/*.csv*"))):
        raise SystemExit(f"{shapes} holds no KERNEL/GPU.csv.gz")
    print(CREDIT)
    logs, drawn = {path: _logs(path, columns.split(",")) for path in paths}, range(first_seed, first_seed + seeds)
    rows, judged = [], []
    with threadpoolctl.threadpool_limits(1):
        for earlier, path in zip([None, *paths], paths, strict=False):
            name = f"{path.parent.name} on the {logs[path][0].subject.device}"
            for count, target in _TARGETS.items():
                losses, nearest, untimed = zip(*(_from_shapes(logs[path], count, seed) for seed in drawn), strict=True)
                others = [f"{statistics.fmean(nearest):.4f}", f"{statistics.fmean(untimed):.0%}"]
                rows.append([what := f"{name}, from {count} shapes", *_spread(losses), *others])
                judged.append((what, statistics.fmean(losses), target))
            if transfer and earlier and earlier.parent == path.parent:
                losses = tuple(_from_history(logs[earlier], logs[path], seed) for seed in drawn)
                what = f"{name}, from the {logs[earlier][0].subject.device} and {_TRIALS} trials"
                rows.append([what, *_spread(losses), "-", "-"])
                judged.append((what, statistics.fmean(losses), _TRANSFER_TARGET))
    print(table((f"loss, {seeds} seeds", "mean", "least", "most", "nearest shape", "first choice untimed"), rows))
    for each in judged:
        targets.at_most(*each)
