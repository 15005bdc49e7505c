"""The configs that may serve a range: where each can run, how they compare, and the tree that follows."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from farm.records import decision_tree
from farm.records.candidate import Candidate
from farm.records.decision_tree import Box, Node, Sizes, Split
from farm.records.log import Subject
from farm.records.ranges import Sizing
from farm.runtime.sizing import parsed, takes
from farm.search.bounds import may_hold, must_hold
from farm.search.predictor.model import Predictor, Settings
from farm.search.tree_fitting import Losses, fit_tree
from farm.spec.ranges import ShapeRange, distance
from farm.tuning.ranges.sample import Sample

_OF_A_SHAPE = 3  # its fastest configs, which the other shapes then try
_RIVALS, _WITHIN_REACH = 10, 1.3  # at one shape, and by their predicted time over the best
_GRID = 40  # shapes for each variable, at which the tree is fitted to predictions
_SHARE_OF_MEASURED = 0.6  # of the weight of all shapes in a fit
_UNTIMED = 0.02  # added to a predicted loss at a measured shape, where it competes with timings
_SLOWEST = 3.0


@dataclass(frozen=True)
class Choice:
    """A tree whose leaves number the `candidates`."""

    root: Node
    candidates: Sequence[Candidate]


class Portfolio:
    """What is known of one range on one device type."""

    def __init__(self, shapes: ShapeRange) -> None:
        self.shapes, self.samples = shapes, list[Sample]()
        self.fruitless: list[Sample] = []  # shapes at which no config worked. They have no timings, but show faults
        # By a candidate: the untuned shapes at which it has passed its check, and the errors at the others.
        self.passed: dict[Candidate, list[Sizes]] = {}
        self.failures: dict[Candidate, dict[str, str]] = {}
        self._sizings: dict[Candidate, Sizing] = {}
        self._settings: Settings | None = None

    @functools.cached_property
    def grid(self) -> list[Sizes]:
        return [*self.shapes.spread(_GRID * min(len(self.shapes.box), 3)), *self.shapes.landmarks()]

    def is_suspect(self, candidate: Candidate) -> bool:
        """Whether it has been wrong at any shape."""
        trials = ((each.history, each.history.by_candidate.get(candidate)) for each in self.samples)
        return candidate in self.failures or any(trial and history.is_wrong(trial) for history, trial in trials)

    def checked_at(self, candidate: Candidate) -> list[Sizes]:
        """One that some data set has caught counts as checked only where it has passed them all."""
        tried = [*self.samples, *self.fruitless]
        trials = filter(None, (each.history.by_candidate.get(candidate) for each in tried))
        if any("data_set" in trial.measurement.conditions for trial in trials):
            return [each.sizes for each in self.samples if each.is_verified(candidate)]
        found = [*(each.sizes for each in self.samples if each.is_sound(candidate)), *self.passed.get(candidate, ())]
        failed = [each.sizes for each in tried if each.has_failed(candidate)]
        return [each for at, each in enumerate(found) if each not in failed and each not in found[:at]]

    def sizing(self, candidate: Candidate) -> Sizing:
        if candidate not in self._sizings:
            first = self.samples[0]
            self._sizings[candidate] = first.problem.sizing(candidate.config, first.measurer.device_type)
        only = self.checked_at(candidate) if self.is_suspect(candidate) else None
        return dataclasses.replace(self._sizings[candidate], only=only)

    def pool(self, samples: Sequence[Sample]) -> list[Candidate]:
        """Each shape's fastest, and its fastest that have never been wrong."""
        is_suspect, found = functools.cache(self.is_suspect), list[Candidate]()
        for ranked in (each.fastest() for each in samples):
            found += [*ranked[:1], *[each for each in ranked if not is_suspect(each)][:_OF_A_SHAPE]]
        return list(dict.fromkeys(found))

    def predictor(self, samples: Sequence[Sample]) -> Predictor:
        parameters = {name: each.values for name, each in samples[0].space.parameters.items()}
        made = Predictor([each.log for each in samples], parameters, self._settings)
        self._settings = made.settings if len(samples) == len(self.samples) else self._settings
        return made

    def least_sure(self, count: int, tried: Collection[Sizes]) -> list[Sizes]:
        """The untried shapes at which the best config is most in doubt.

        Between configs that are as good as each other the doubt never ends, so it counts less near a tried shape.
        """
        pool, predictor, doubts = self.pool(self.samples), self.predictor(self.samples), []
        sizings = list(map(self.sizing, pool))
        for sizes in (each for each in self.grid if each not in tried):
            able = [each for each, sizing in zip(pool, sizings, strict=True) if takes(sizing, sizes)]
            doubts.append((sizes, predictor.predict(self._subject(sizes), able).doubt if able else math.inf))
        chosen: list[Sizes] = []

        def worth(pair: tuple[Sizes, float]) -> float:
            return (min(pair[1], _SLOWEST) + 1e-4) * min(distance(pair[0], each) for each in (*tried, *chosen))

        while len(chosen) < count and (left := [each for each in doubts if each[0] not in chosen]):
            chosen.append(max(left, key=worth)[0])
        return chosen

    def rivals(self) -> Iterator[tuple[Sample, list[Candidate]]]:
        """For each shape: its own fastest, its neighbours' best, and any others that may be as fast."""
        pool, predictor = self.pool(self.samples), self.predictor(self.samples)
        for sample in self.samples:
            able = [each for each in pool if each.config in sample.space and not sample.has_failed(each)]
            relative = predictor.relative([(sample.record.subject, able)])[0] if able else np.zeros(0)
            likely = [able[at] for at in np.argsort(relative)[:_RIVALS] if relative[at] <= _WITHIN_REACH]
            nearest = sorted(self.samples, key=lambda other: distance(sample.sizes, other.sizes))
            theirs = [each for other in nearest[1 : 1 + 2 * len(sample.sizes)] for each in other.fastest()[:1]]
            yield sample, [*sample.fastest()[:_OF_A_SHAPE], *theirs, *likely]

    def fit(self, samples: Sequence[Sample], among: Collection[Candidate] | None = None) -> Choice:
        """To the timings at these shapes, and to the model's predictions between them."""
        pool = [each for each in self.pool(samples) if among is None or each in among]
        if not (pool := list(dict.fromkeys([*pool, *(among or ())]))):
            return Choice((), [])
        sizings, measured = list(map(self.sizing, pool)), [each.sizes for each in samples]
        others = [*self.grid, *(sizes for each in sizings for sizes in each.only or ())]
        shapes = [*measured, *(each for at, each in enumerate(others) if each not in (*measured, *others[:at]))]
        runs = np.array([[takes(sizing, sizes) for sizing in sizings] for sizes in shapes])
        values = self._losses(samples, shapes, pool, runs)
        weights = np.full(len(shapes), (1 - _SHARE_OF_MEASURED) / max(len(shapes) - len(samples), len(samples)))
        weights[: len(samples)] = _SHARE_OF_MEASURED / len(samples)
        root = fit_tree(Losses(shapes, values, weights / weights.sum(), len(samples)))
        used = list(dict.fromkeys(each for leaf, _ in decision_tree.leaves(root, self.shapes.box) for each in leaf))
        root = decision_tree.renumbered(root, {column: at for at, column in enumerate(used)})
        return Choice(_with_fallbacks(root, self.shapes.box, [sizings[at] for at in used]), [pool[at] for at in used])

    def served_by(self, choice: Choice, sizes: Sizes) -> Candidate | None:
        leaf = (choice.candidates[number] for number in decision_tree.leaf_at(choice.root, sizes))
        return next((each for each in leaf if takes(self.sizing(each), sizes)), None)

    def _losses(
        self, samples: Sequence[Sample], shapes: Sequence[Sizes], pool: Sequence[Candidate], runs: NDArray[np.bool_]
    ) -> NDArray[np.float64]:
        """The samples' shapes come first. At the others, a prediction is kept within what those around it show.

        From a few noisy shapes a model may well make up a config that is fast between two at which it is slow.
        """
        predictor, values = self.predictor(samples), np.full(runs.shape, math.inf)
        predicted = np.log(np.array(predictor.relative([(self._subject(sizes), pool) for sizes in shapes])))
        predicted = np.minimum(predicted - np.where(runs, predicted, _SLOWEST).min(1, keepdims=True), _SLOWEST)
        for row, sample in enumerate(samples):
            deviation = predictor.predict(sample.record.subject, pool).deviation
            for column in np.flatnonzero(runs[row]).tolist():
                loss = math.inf if sample.has_failed(pool[column]) else sample.loss(pool[column])
                values[row, column] = predicted[row, column] + deviation[column] + _UNTIMED if loss is None else loss
        for row in range(len(samples), len(shapes)):
            around = values[_around(shapes[row], shapes[: len(samples)])]
            least, most = around.min(0), np.where(np.isfinite(around), around, -math.inf).max(0)
            held = np.where(np.isfinite(least), np.minimum(np.maximum(predicted[row], least), most), predicted[row])
            values[row] = np.where(runs[row], held, math.inf)
        return values

    def _subject(self, sizes: Sizes) -> Subject:
        return dataclasses.replace(self.samples[0].record.subject, shape=self.shapes.shape(sizes))


def _around(sizes: Sizes, measured: Sequence[Sizes]) -> list[int]:
    """The nearest on each side along each variable."""
    nearest = sorted(range(len(measured)), key=lambda at: distance(sizes, measured[at]))
    sides = (
        (at for at in nearest if sign * (measured[at][name] - size) >= 0)
        for name, size in sizes.items()
        for sign in (1, -1)
    )
    return [at for side in sides for at in itertools.islice(side, 1)]


def _with_fallbacks(node: Node, box: Box, sizings: Sequence[Sizing]) -> Node:
    """Each leaf with the other binaries after its own, up to one that takes all of its shapes."""
    if isinstance(node, Split):
        low, high = node.boxes(box)
        then, otherwise = _with_fallbacks(node.then, low, sizings), _with_fallbacks(node.otherwise, high, sizings)
        return then if then == otherwise else dataclasses.replace(node, then=then, otherwise=otherwise)
    kept = []
    for number in dict.fromkeys([*node, *range(len(sizings))]):
        only, conditions = sizings[number].only, [parsed(text).tree for text in sizings[number].requires]
        is_near = only is None or any(decision_tree.holds(box, each) for each in only)
        if is_near and all(may_hold(each, box) for each in conditions):
            kept.append(number)
            if only is None and all(must_hold(each, box) for each in conditions):
                break
    return tuple(kept)
