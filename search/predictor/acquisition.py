"""Chooses the trials that do most to settle which candidate is best, over all the shapes that matter."""

import random
from collections.abc import Sequence

import numpy as np

from farm.records.candidate import Candidate
from farm.records.log import Subject
from farm.search.predictor.features import Offer
from farm.search.predictor.model import Predictor

_SHAPES, _RIVALS, _SCREENED = 160, 6, 48  # weighed at once; at each shape; and looked at to find those
_POINTS = _SHAPES * _RIVALS
_HOPE = 2.0  # standard deviations

Trial = tuple[Subject, Candidate]


def _key(subject: Subject) -> tuple[str, frozenset[tuple[str, int | str]]]:
    return subject.device, frozenset(subject.shape.items())


def _contenders(predictor: Predictor, offer: Offer, most: int) -> Offer:
    """The candidate that is expected to be best, and then those likeliest to beat it."""
    (subject, candidates), process = offer, predictor.overall
    mean = process.mean(points := predictor.points([offer]))
    near = np.argsort(mean, kind="stable")[: max(_SCREENED, 4 * most)]
    hope = mean[near] - _HOPE * process.deviation(points[near], 0)
    hope[0] = -np.inf
    return subject, [candidates[number] for number in near[np.argsort(hope, kind="stable")[:most]]]


def next_trials(
    predictor: Predictor, offers: Sequence[Offer], count: int, under_way: Sequence[Trial] = (), seed: int = 0
) -> list[Trial]:
    """Up to `count` trials from `offers`, the most useful first, that are neither in the logs nor under way.

    `offers` are the shapes that matter, each with the candidates allowed there; of a large space, give a sample and the
    neighbours of the fastest. One time alone compares nothing, so a new shape's first two trials come together.
    """
    tried: dict[object, set[Candidate]] = {}
    for log in predictor.logs:
        tried.setdefault(_key(log.subject), set()).update(each.candidate for each in log.observations)
    waiting = {(_key(subject), candidate) for subject, candidate in under_way}
    begun = {key for key, _ in waiting} | tried.keys()
    generator = random.Random(seed)
    offers = [(subject, generator.sample(list(its), len(its))) for subject, its in offers if its]
    generator.shuffle(offers)
    # A trial at a shape that has others is cheaper, so such shapes are always among those weighed.
    offers = [*sorted(offers[_SHAPES // 2 :], key=lambda offer: _key(offer[0]) not in begun)[: _SHAPES // 2],
              *offers[: _SHAPES // 2]]  # fmt: skip
    if not offers:
        return []
    rivals = min(_POINTS // len(offers), _RIVALS + count)
    offers = [
        _contenders(predictor, offer, rivals + min(len(tried.get(_key(offer[0]), ())), 4 * rivals) * (rivals > _RIVALS))
        for offer in offers
    ]

    process = predictor.overall
    known = {_key(log.subject): number for number, log in enumerate(process.logs)}
    points = predictor.points(
        offers, [known.get(_key(each), len(known) + len(process.logs) + at) for at, (each, _) in enumerate(offers)]
    )
    trials = [(subject, candidate) for subject, candidates in offers for candidate in candidates]
    sizes = [len(candidates) for _, candidates in offers]
    leader = np.repeat(np.cumsum(sizes) - sizes, sizes)
    mean, whitened = process.mean(predictor.points(offers)), process.whitened(points)
    covariance, gaps = process.covariance.between(points, points) - whitened @ whitened.T, mean - mean[leader]
    is_open = np.array([candidate not in tried.get(_key(subject), ()) for subject, candidate in trials])
    is_new = np.array([_key(subject) not in begun for subject, _ in trials])

    def observe(rows: Sequence[int]) -> None:
        noisy = covariance[np.ix_(rows, rows)] + process.covariance.noise * np.eye(len(rows))
        covariance[:] -= covariance[:, rows] @ np.linalg.solve(noisy, covariance[rows])

    pending = [row for row, (subject, candidate) in enumerate(trials) if (_key(subject), candidate) in waiting]
    is_open[pending] = False
    # The leader's time at a new shape tells only the shape's offset. It is paid for with the first rival's.
    observe([*pending, *np.unique(leader[is_new]).tolist()])
    chosen: list[int] = []
    while len(chosen) < count and is_open.any():
        contrasts = covariance - covariance[leader]
        variance = np.maximum(contrasts.diagonal() - contrasts[np.arange(len(leader)), leader], 1e-9)
        # How fast the loss that is expected from overlooking each rival falls with its variance.
        stakes = np.exp(-np.minimum(gaps**2 / variance / 2, 30)) / np.sqrt(variance)
        gains = stakes @ contrasts**2 / (covariance.diagonal() + process.covariance.noise) / (1 + is_new)
        row = int(np.where(is_open, gains, -1).argmax())
        rows = list(dict.fromkeys([int(leader[row]), row])) if is_new[row] else [row]
        observe([row])
        chosen += rows
        is_open[rows], is_new[leader == leader[row]] = False, False
    return [trials[row] for row in chosen[:count]]
