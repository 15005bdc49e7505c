"""Chooses the trials that do most to settle which candidate is best, over all the shapes that matter."""

import random
from collections.abc import Container, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from farm.records.candidate import Candidate
from farm.records.log import Subject
from farm.search.predictor.features import Offer
from farm.search.predictor.model import Predictor
from farm.search.surrogate.encoding import Array

_SHAPES, _POINTS = 128, 640  # that are weighed at once
_SCREENED = 2  # times as many points, of those expected to be fastest, are looked at to find them
_HOPE = 2.0  # standard deviations

Trial = tuple[Subject, Candidate]
_Place = tuple[str, frozenset[tuple[str, int | str]]]


def _place(subject: Subject) -> _Place:
    return subject.device, frozenset(subject.shape.items())


def _leaders(offers: Sequence[Offer]) -> NDArray[np.intp]:
    """For each candidate, the number of its offer's first."""
    sizes = np.array([len(candidates) for _, candidates in offers])
    return np.repeat(sizes.cumsum() - sizes, sizes)


def _first(
    offers: Sequence[Offer], keys: Array, tried: Mapping[_Place, Container[Candidate]], most: int
) -> list[Offer]:
    """Of each offer, the candidate with the least key, and the next that are untried."""
    found, start = list[Offer](), 0
    for subject, candidates in offers:
        leader, *others = (candidates[at] for at in np.argsort(keys[start : start + len(candidates)], kind="stable"))
        untried = [each for each in others if each not in tried.get(_place(subject), ())]
        found.append((subject, [leader, *untried[: most - 1]]))
        start += len(candidates)
    return found


def _contenders(
    predictor: Predictor, offers: Sequence[Offer], tried: Mapping[_Place, Container[Candidate]], most: int
) -> list[Offer]:
    """At each shape, the candidate that is expected to be best, and then those likeliest to beat it."""
    process = predictor.overall
    offers = _first(offers, process.mean(predictor.points(offers)), tried, _SCREENED * most)
    points, leaders = predictor.points(offers), _leaders(offers)
    hope = process.mean(points) - _HOPE * process.deviation(points, points[leaders])
    hope[leaders] = -np.inf
    return _first(offers, hope, tried, most)


class _Belief:
    """The joint posterior of the contenders, as it will be once some more of them have been measured."""

    def __init__(self, predictor: Predictor, offers: Sequence[Offer]) -> None:
        process, self.leaders = predictor.overall, _leaders(offers)
        tasks = {_place(log.subject): number for number, log in enumerate(process.logs)}
        numbers = [tasks.get(_place(subject), len(process.logs) + at) for at, (subject, _) in enumerate(offers)]
        points = predictor.points(offers, numbers)
        mean, whitened = process.mean(points), process.whitened(points)
        self._gaps, self._noise = mean - mean[self.leaders], process.covariance.noise
        self._covariance = process.covariance.between(points, points) - whitened @ whitened.T

    def expect(self, rows: Sequence[int]) -> None:
        noisy = self._covariance[np.ix_(rows, rows)] + self._noise * np.eye(len(rows))
        self._covariance -= self._covariance[:, rows] @ np.linalg.solve(noisy, self._covariance[rows])

    def gains(self) -> Array:
        """For each contender, how much its time would lower the loss that is expected over all the shapes."""
        contrasts = self._covariance - self._covariance[self.leaders]
        variance = np.maximum(contrasts.diagonal() - contrasts[np.arange(len(contrasts)), self.leaders], 1e-6)
        # How fast the loss from overlooking each rival falls with its variance.
        stakes = np.exp(-np.minimum(self._gaps**2 / variance / 2, 30)) / np.sqrt(variance)
        gains: Array = stakes @ contrasts**2 / (np.maximum(self._covariance.diagonal(), 0) + self._noise)
        return gains


def next_trials(
    predictor: Predictor, offers: Sequence[Offer], count: int, under_way: Sequence[Trial] = (), seed: int = 0
) -> list[Trial]:
    """Up to `count` trials from `offers`, the most useful first, that are neither in the logs nor under way.

    `offers` are the shapes that matter, each with the candidates allowed there; of a large space, give a sample and the
    neighbours of the fastest. One time alone compares nothing, so a new shape's first two trials come together.
    """
    done: dict[_Place, set[Candidate]] = {}
    for log in predictor.logs:
        done.setdefault(_place(log.subject), set()).update(each.candidate for each in log.observations)
    waiting = {(_place(subject), candidate) for subject, candidate in under_way}
    begun, generator = {place for place, _ in waiting} | done.keys(), random.Random(seed)
    offers = [(subject, generator.sample(list(its), len(its))) for subject, its in offers if its]
    if not offers:
        return []
    generator.shuffle(offers)
    # A trial costs less at a shape that has others, so such shapes go first for half of the places.
    half = _SHAPES // 2
    offers = [*offers[:half], *sorted(offers[half:], key=lambda offer: _place(offer[0]) not in begun)[:half]]
    offers = _contenders(predictor, offers, done, min(_POINTS // len(offers), 32 + count + len(waiting)))

    belief = _Belief(predictor, offers)
    trials = [(subject, candidate) for subject, candidates in offers for candidate in candidates]
    is_open = np.array([candidate not in done.get(_place(subject), ()) for subject, candidate in trials])
    is_new = np.array([_place(subject) not in begun for subject, _ in trials])
    pending = [row for row, (subject, candidate) in enumerate(trials) if (_place(subject), candidate) in waiting]
    is_open[pending] = False
    # The leader's time at a new shape tells only the shape's offset, and is paid for with the first rival's.
    belief.expect([*pending, *np.unique(belief.leaders[is_new]).tolist()])
    chosen: list[int] = []
    while len(chosen) < count and is_open.any():
        row = int(np.where(is_open, belief.gains() / (1 + is_new), -1).argmax())
        rows = list(dict.fromkeys([int(belief.leaders[row]), row])) if is_new[row] else [row]
        belief.expect([row])
        chosen += rows
        is_open[rows], is_new[belief.leaders == belief.leaders[row]] = False, False
    return [trials[row] for row in chosen[:count]]
