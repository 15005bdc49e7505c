"""A Gaussian process over the configs, shapes and devices of one kernel."""

import collections
import functools
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from farm.records.candidate import Candidate, Value
from farm.records.log import Log, Subject
from farm.search.predictor import subsets, tiling
from farm.search.predictor.covariance import Covariance
from farm.search.predictor.extents import Extents
from farm.search.predictor.features import Features, Offer, Points
from farm.search.predictor.tiling import Tiling
from farm.search.surrogate.encoding import Array

# The target is log(1 + log(time / the task's least time) / _KNEE), so the slow candidates weigh little.
_KNEE, _SLOWEST = 0.5, math.log(20)  # a failure counts as the slowest
_LEAST_SPREAD, _USUAL_SPREAD = 0.02, 0.4  # of the targets
# In trials. The cost of a process is cubic in them, so each region of shapes has its own, of the trials nearest to it.
_OF_A_PROCESS, _OF_A_REGION, _OF_THE_FIT, _OF_A_GROUP = 2000, 1000, 1440, 360
_GROWTH = 1.3  # of a device's trials, after which settings are fitted again
_STEPS, _CHUNK, _KEPT_PROCESSES = 12, 1024, 4


@dataclass(frozen=True)
class Settings:
    """What is fitted to a kernel's trials. It stays good while they grow a little, and saves most of a fit's time."""

    key: str  # of the features
    trials: Mapping[str, int]  # on each device
    tiling: Tiling
    logs: Sequence[float]  # of the covariance

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Settings":
        factors = tuple((size, tile) for size, tile in data["tiling"]["factors"])
        return cls(data["key"], data["trials"], Tiling(factors, data["tiling"]["units"]), data["logs"])


@dataclass(frozen=True)
class Prediction:
    """How some candidates are expected to compare at one shape on one device."""

    relative: Array  # each one's time over that of the one that is expected to be fastest
    deviation: Array  # the standard deviation of the log of that ratio

    @property
    def best(self) -> int:
        return int(self.relative.argmin())

    @property
    def doubt(self) -> float:
        """The largest gain in log time that is expected of another candidate over the best. 0 if it is sure."""
        gaps = np.log(self.relative) / np.maximum(self.deviation, 1e-9)
        tails = np.array([math.erfc(gap / math.sqrt(2)) / 2 for gap in gaps.tolist()])
        return float((self.deviation * (np.exp(-(gaps**2) / 2) / math.sqrt(math.tau) - gaps * tails)).max())


def _targets(log: Log) -> Array:
    times = np.array([each.time_ms or math.inf for each in log.observations])
    least = times.min() if np.isfinite(times.min()) else 1
    targets: Array = np.log1p(np.minimum(np.log(times / least), _SLOWEST) / _KNEE)
    return targets


def _offers(logs: Sequence[Log]) -> list[Offer]:
    return [(log.subject, [each.candidate for each in log.observations]) for log in logs]


class Process:
    """The posterior, given as many trials as can be solved for."""

    def __init__(self, covariance: Covariance, points: Points, targets: Array, logs: Sequence[Log]) -> None:
        self.covariance, self.logs, self._points = covariance, logs, points
        white = covariance.whitening(points)
        self._weights, self._whitening = white.T @ (white @ targets), white.astype(np.float32)

    def mean(self, points: Points) -> Array:
        chunks = (points[at : at + _CHUNK] for at in range(0, len(points.tasks), _CHUNK))
        return np.concatenate([self.covariance.between(chunk, self._points) @ self._weights for chunk in chunks])

    def whitened(self, points: Points) -> Array:
        """The covariance of two points falls by the product of their rows."""
        whitened: Array = self.covariance.between(points, self._points).astype(np.float32) @ self._whitening.T
        return whitened.astype(float)

    def deviation(self, points: Points, others: Points) -> Array:
        """Of each point's difference from the other in its row."""
        explained = []
        for rows in (slice(at, at + _CHUNK) for at in range(0, len(points.tasks), _CHUNK)):
            own, theirs = (self.covariance.between(each[rows], self._points) for each in (points, others))
            explained.append((((own - theirs).astype(np.float32) @ self._whitening.T) ** 2).sum(1))
        variance: Array = np.maximum(self.covariance.apart(points, others) - np.concatenate(explained), 0)
        return np.sqrt(variance)


class Predictor:
    """Learns from the logs of one kernel, at any shapes and on any devices, how its candidates compare elsewhere.

    A log may have any few of the candidates, and there may be no logs. `parameters` are the values of the space, if
    candidates that no log has will be asked about. `settings` are those of an earlier predictor, which are used if they
    still fit. The same logs give the same predictions.
    """

    def __init__(
        self,
        logs: Sequence[Log],
        parameters: Mapping[str, Sequence[Value]] | None = None,
        settings: Settings | None = None,
    ) -> None:
        self.logs = [log for log in logs if log.observations]
        self._features = Features(self.logs, parameters or {})
        self._places = np.array([self._features.place(log.subject) for log in self.logs])
        every = np.concatenate([[], *(_targets(log) for log in self.logs if log.compares)])
        self._level = float(every.mean()) if len(every) else 0.0
        self._spread = max(float(every.std()), _LEAST_SPREAD) if len(every) else _USUAL_SPREAD
        trials: collections.Counter[str] = collections.Counter()
        for log in self.logs:
            trials[log.subject.device] += len(log.observations)
        is_current = (
            settings is not None
            and settings.key == self._features.key
            and all(1 / _GROWTH <= settings.trials.get(name, 0) / count <= _GROWTH for name, count in trials.items())
        )
        self.settings = settings if settings and is_current else self._fit(dict(trials.most_common()))
        width = self._features.relevance(self.settings.tiling).shape[1]
        self._covariance = Covariance(np.array(self.settings.logs), width)
        is_small = trials.total() <= _OF_A_PROCESS
        self._regions = [] if is_small else subsets.regions(self.logs, self._places, _OF_A_REGION)
        self._process_of = functools.lru_cache(_KEPT_PROCESSES)(self._process)

    def predict(self, subject: Subject, candidates: Sequence[Candidate]) -> Prediction:
        """There must be a candidate. The caller chooses them, and so sees to the constraints."""
        process, points = self._process_of(self._region(subject)), self.points([(subject, candidates)])
        mean = process.mean(points)
        deviation = process.deviation(points, points[np.full(len(mean), mean.argmin())])
        return Prediction(self._relative(mean), self._spread * _KNEE * deviation)

    def relative(self, offers: Sequence[Offer]) -> list[Array]:
        """The `relative` of `predict` for many shapes, at much less cost."""
        found, regions = dict[int, Array](), [self._region(subject) for subject, _ in offers]
        for region in dict.fromkeys(regions):
            numbers = [number for number, its in enumerate(regions) if its == region]
            means = self._process_of(region).mean(self.points([offers[number] for number in numbers]))
            ends = np.cumsum([len(offers[number][1]) for number in numbers])
            found |= dict(zip(numbers, map(self._relative, np.split(means, ends[:-1])), strict=True))
        return [found[number] for number in range(len(offers))]

    def rankings(self, offers: Sequence[Offer]) -> list[list[Candidate]]:
        """The fastest first. One that seems to have been ruled out at such a shape comes after all the others."""
        found = []
        for (subject, candidates), relative in zip(offers, self.relative(offers), strict=True):
            place = self._features.place(subject)
            is_out = np.array([self._extents.excludes(each, place) for each in candidates])
            found.append([candidates[at] for at in np.lexsort((relative, is_out))])
        return found

    @functools.cached_property
    def _extents(self) -> Extents:
        return Extents(self.logs, self._places)

    @property
    def overall(self) -> Process:
        """One process for all shapes."""
        return self._process_of(None)

    def points(self, offers: Sequence[Offer], tasks: Sequence[int] | None = None) -> Points:
        return self._features(offers, self.settings.tiling, [-1] * len(offers) if tasks is None else tasks)

    def _relative(self, mean: Array) -> Array:
        logs: Array = _KNEE * np.expm1(np.minimum(self._spread * (mean - mean.min()), 6))
        return np.exp(logs)

    def _region(self, subject: Subject) -> int | None:
        if not self._regions:
            return None
        distances = ((self._places - self._features.place(subject)) ** 2).sum(1)
        return int(np.argmin([distances[region].min() for region in self._regions]))

    def _data(self, logs: Sequence[Log], found: Tiling) -> tuple[Points, Array]:
        if not logs:
            return self._features([(Subject(), [Candidate(())])], found, [0])[:0], np.zeros(0)
        targets = (np.concatenate(list(map(_targets, logs))) - self._level) / self._spread
        return self._features(_offers(logs), found, range(len(logs))), targets

    def _process(self, region: int | None) -> Process:
        if region is None:
            order = random.Random(0).sample(range(len(self.logs)), len(self.logs))
        else:
            order = subsets.nearest_first(self._places, self._regions[region])
        logs = subsets.first([self.logs[number] for number in order], _OF_A_PROCESS, _OF_A_PROCESS)
        return Process(self._covariance, *self._data(logs, self.settings.tiling), logs)

    def _expected(self, found: Tiling) -> Covariance:
        return Covariance.expected(self._features.relevance(found), self._features.slopes(self._data([], found)[0]))

    def _fit(self, trials: Mapping[str, int]) -> Settings:
        useful = [log for log in self.logs if log.compares]
        logs = subsets.first(random.Random(0).sample(useful, len(useful)), _OF_THE_FIT, _OF_A_GROUP // 2)
        places = np.array([self._features.place(log.subject) for log in logs])
        groups = [[logs[number] for number in its] for its in subsets.regions(logs, places, _OF_A_GROUP)]
        evidence, expected = [], self._expected(Tiling())
        for group in groups:
            points, targets = self._data(group, Tiling())
            white = expected.whitening(points).astype(np.float32)
            evidence.append(tiling.Evidence(self._features.geometry(_offers(group)), white, white @ targets))

        def likelihood(tried: Tiling) -> float:
            covariance = self._expected(tried)
            return sum(covariance.likelihood(*self._data(group, tried)) for group in groups)

        found = tiling.find(evidence, list(trials), likelihood) if evidence else Tiling()
        covariance = self._expected(found).fitted([self._data(group, found) for group in groups], _STEPS)
        return Settings(self._features.key, trials, found, covariance.logs.round(3).tolist())
