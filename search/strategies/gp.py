"""A Gaussian process, informed by the kernel's other tasks, proposes the candidate of most expected improvement."""

import bisect
import functools
import math
import statistics
from collections.abc import Sequence

import numpy as np

from farm.records.candidate import Candidate, Observation
from farm.records.log import Log
from farm.search.predictor import subsets
from farm.search.predictor.model import Predictor
from farm.search.strategies import Strategy
from farm.search.strategies.random import RandomSearch
from farm.search.surrogate import process
from farm.search.surrogate.encoding import Array
from farm.search.surrogate.pool import CandidatePool
from farm.search.surrogate.posterior import Posterior
from farm.search.surrogate.prior import Prior

_OPENING = 6  # random proposals before the process takes over, if there is no history
_PREDICTED, _OF_A_SHAPE = 2, 40  # proposals of the model across shapes, and the trials that it gets of each source
_COPIES = 5  # of the nearest sources' winners
# The first trials follow the history closely. All are near the top, so they are taken to have the scores that it
# expects of them, in the order of their times and spread a little. A candidate gets little credit for its uncertainty.
_TRUSTING, _TRUSTING_SPREAD, _TRUSTING_HOPE = 10, 0.12, 0.5
_PROBES = 2  # random candidates in a row that must beat most of those trials for the history to be given up
# The process holds the fastest results, the latest, and others at random, so its cost does not grow with the run.
_FASTEST, _LATEST, _OTHERS = 120, 60, 60
_ROOM, _MOST_ROOMS = 48, 4  # candidates between two fits, at most; with batches, up to so many times that
_GROWTH = 1.25  # of the results, between two fits
_MARGIN = 0.3  # of score, by which a candidate must beat the best to count as an improvement
_DOUBT = 0.6  # of each input's relevance
# With history the search starts near the top, and what is left is to find the few values in which this task differs.
# So it looks harder at differences among the fast, and every so often changes just one thing of the leader.
_WARM_SPEED_WEIGHT, _LOCAL_TURN = 1.0, 3
_IN_FLIGHT = 256  # a proposal that is older than so many others is taken to be lost
_RANDOM_DRAWS, _CLIMBS = 12, 2  # for each proposal in a large space: random members, and hill-climbing steps
_OF_A_CLIMB = 16  # candidates of a batch


class GpSearch(Strategy):
    """Bayesian optimization with a Gaussian process and expected improvement."""

    def start(self) -> None:
        self._random = RandomSearch().for_task(self.setting)
        self._times: dict[Candidate, float | None] = {}
        self._fastest: list[tuple[float, Candidate]] = []
        self._waiting: dict[Candidate, None] = {}
        self._unheard: list[Candidate] = []  # by the posterior
        self._posterior: Posterior | None = None
        self._kernel: process.Covariance | None = None
        self._next_fit = 0.0
        self._followed: list[Candidate] = []  # what was proposed on the history's word
        self._probes: list[Candidate] = []

    @functools.cached_property
    def _history(self) -> Sequence[Log]:
        return self.setting.knowledge.history()

    @functools.cached_property
    def _predicted(self) -> list[Candidate]:
        """The sources' fast candidates that should do best at this shape, if the sources have several shapes."""
        offered = list(dict.fromkeys(each for its in self._prior.top_candidates for each in its))
        if not offered or len({frozenset(log.subject.shape.items()) for log in self._history}) < 2:
            return []
        predictor = Predictor([subsets.cut(log, _OF_A_SHAPE, self.setting.generator) for log in self._history])
        (relative,) = predictor.relative([(self.setting.knowledge.subject, offered)])
        return [offered[at] for at in np.argsort(relative, kind="stable")[:_PREDICTED]]

    @functools.cached_property
    def _prior(self) -> Prior:
        setting = self.setting
        return Prior(setting.space, setting.joint, self._history, setting.generator)

    @functools.cached_property
    def _pool(self) -> CandidatePool:
        setting = self.setting
        action_masks = setting.action_masks if setting.joint else None
        pool = CandidatePool(setting.space, setting.generator, setting.taken, action_masks, self._prior)
        pool.close(self._times)
        if not pool.is_whole:
            top_candidates = [[self._offered(each) for each in its] for its in self._prior.top_candidates]
            pool.explore([its[0] for its in top_candidates], [each for its in top_candidates for each in its])
        return pool

    @property
    def _begun(self) -> int:
        return len(self._times) + len(self._waiting)

    @property
    def _trusts(self) -> bool:
        return self._prior.is_warm and self._begun < _TRUSTING

    def propose(self) -> Candidate | None:
        return next(iter(self.propose_batch(1)), None)

    def propose_batch(self, most: int) -> list[Candidate]:
        with process.one_thread():
            candidate = self._probe() or self._open()
            batch = [candidate] if candidate else self._choose(1 if self._trusts else most)
        for candidate in batch:
            self._followed += [candidate] * self._trusts
            self.expect(candidate)
        return batch

    def expect(self, candidate: Candidate) -> None:
        """Keep away from a candidate that is under way."""
        self._waiting[candidate] = None
        self._unheard.append(candidate)
        if len(self._waiting) > _IN_FLIGHT:
            del self._waiting[next(iter(self._waiting))]

    def tell(self, observation: Observation) -> None:
        candidate, time_ms = observation.candidate, observation.time_ms
        # The result may be of another sequence than was proposed, if some of that did not apply.
        wishes = (each for each in self._waiting if each.values == candidate.values)
        self._waiting.pop(candidate if candidate in self._waiting else next(wishes, candidate), None)
        if candidate in self._times:
            self._fastest = [entry for entry in self._fastest if entry[1] != candidate]
        self._times[candidate] = time_ms
        self._unheard.append(candidate)
        if time_ms is not None:
            bisect.insort(self._fastest, (time_ms, candidate), key=lambda entry: entry[0])
            del self._fastest[_FASTEST:]

    def _offered(self, candidate: Candidate) -> Candidate:
        return (
            self.setting.action_masks[candidate.plain].candidate(candidate.transforms)
            if self.setting.joint
            else candidate
        )

    def _probe(self) -> Candidate | None:
        """Trials that all follow the history cannot show that it misleads. A random candidate that beats them does."""
        if self._trusts or not self._followed or any(probe in self._waiting for probe in self._probes):
            return None
        times = {each.values: time_ms or math.inf for each, time_ms in self._times.items()}
        usual = statistics.median([times[each.values] for each in self._followed if each.values in times] or [0])
        if any(times.get(probe.values, math.inf) >= usual for probe in self._probes):
            self._followed = []
        elif len(self._probes) < _PROBES:
            self._probes += (drawn := self._draw(1))
            return next(iter(drawn), None)
        else:
            self._followed, self._history, self._predicted = [], [], []
            self._posterior = self._kernel = None
            for name in ("_prior", "_pool"):
                vars(self).pop(name, None)
        return None

    def _open(self) -> Candidate | None:
        """What the history favours, or else random candidates, until there is something to learn from."""
        prior = self._prior
        copies = [its[0] for its in prior.top_candidates[: 1 if self._trusts else _COPIES]]
        for candidate in map(self._offered, [*self._predicted, *copies]):
            if candidate not in self.setting.taken:
                return candidate
        if prior.is_warm or (self._begun >= _OPENING and len(self._times) > 2):
            return None
        drawn = self._draw(16)
        return self.setting.generator.choices(drawn, prior.chances(drawn))[0] if drawn else None

    def _draw(self, count: int) -> list[Candidate]:
        drawn: list[Candidate] = []
        while len(drawn) < count and (candidate := self._random.propose()):
            drawn.append(candidate)
        return drawn

    def _choose(self, most: int) -> list[Candidate]:
        pool, posterior = self._pool, self._catch_up(_ROOM * min(most, _MOST_ROOMS))
        if not pool.is_whole:
            pool.explore([candidate for _, candidate in self._fastest[:3]], self._draw(_RANDOM_DRAWS + most - 1))
        scores = self._scores(posterior.design)
        if most > 1 and (batch := self._best_batch(posterior, scores, most)):
            return batch
        best = self._trusted(posterior, scores) if self._trusts else self._best(posterior, scores)
        return [best] if best else []

    def _best_batch(self, posterior: Posterior, scores: Array, most: int) -> list[Candidate]:
        pool = self._pool
        if not pool.is_whole:  # the batch shares one climb, from a few of the most promising
            posterior.grow(pool.points)
            starts = posterior.batch(scores, _MARGIN, [pool.closed] * (1 + most // _OF_A_CLIMB))
            pool.explore(pool.members[number] for number in starts)
        posterior.grow(pool.points)
        near = pool.closed_beyond(self._fastest[0][1]) if self._prior.is_warm and self._fastest else pool.closed
        turns = [pool.closed if (self._begun + at) % _LOCAL_TURN else near for at in range(most)]
        return list(filter(None, map(pool.if_free, posterior.batch(scores, _MARGIN, turns))))

    def _best(self, posterior: Posterior, scores: Array) -> Candidate | None:
        pool = self._pool
        if self._prior.is_warm and self._fastest and self._begun % _LOCAL_TURN == 0:
            posterior.grow(pool.points)
            if near := pool.best(posterior.improvement(scores, _MARGIN, pool.closed_beyond(self._fastest[0][1]))):
                return near
        for climb in range(_CLIMBS + 1):
            posterior.grow(pool.points)
            best = pool.best(posterior.improvement(scores, _MARGIN, pool.closed))
            if best is None or pool.is_whole or climb == _CLIMBS or not pool.explore([best]):
                break
        return best

    def _trusted(self, posterior: Posterior, scores: Array) -> Candidate | None:
        pool, told = self._pool, np.flatnonzero(~np.isnan(scores))
        posterior.grow(pool.points)
        if len(told):
            expected = np.sort(pool.points.prior[posterior.design][told])
            scores = _TRUSTING_SPREAD * scores
            scores[told[np.argsort(scores[told], kind="stable")]] += expected - expected.mean()
        mean, deviation = posterior.belief(scores)
        return pool.best(mean + _TRUSTING_HOPE * deviation - pool.closed)

    def _scores(self, design: list[int]) -> Array:
        members, scores = [self._pool.members[number] for number in design], np.full(len(design), math.nan)
        if told := [at for at, member in enumerate(members) if member in self._times]:
            speed_weight = _WARM_SPEED_WEIGHT * self._prior.is_warm
            scores[told] = process.scores([self._times[members[at]] for at in told], speed_weight)
        return scores

    def _catch_up(self, room: int) -> Posterior:
        pool, posterior, unheard, self._unheard = self._pool, self._posterior, self._unheard, []
        pool.close(unheard)
        if posterior is not None and len(self._times) < self._next_fit:
            known = {pool.members[number] for number in posterior.design}
            if len(new := [each for each in dict.fromkeys(unheard) if each not in known]) <= posterior.room:
                numbers = pool.admit(new)
                posterior.grow(pool.points)
                posterior.add(numbers)
                return posterior
        if posterior is not None and not pool.is_whole:
            pool.thin(posterior.improvement(self._scores(posterior.design), _MARGIN, pool.closed))
        self._posterior = self._fit(room)
        return self._posterior

    def _fit(self, room: int) -> Posterior:
        pool, expected, told = self._pool, self._prior.kernel, list(self._times)
        if len(told) > _FASTEST + _LATEST + _OTHERS:
            others = self.setting.generator.sample(told, _OTHERS)
            told = list(dict.fromkeys([*(candidate for _, candidate in self._fastest), *told[-_LATEST:], *others]))
        design = pool.admit([*told, *(each for each in self._waiting if each not in self._times)])
        if len(told) > 2 and not self._trusts:
            points = pool.points[design[: len(told)]]
            residuals = self._scores(design[: len(told)]) - points.prior + points.prior.mean()
            self._kernel = process.fit(points, residuals, expected, _DOUBT, self._kernel or expected, steps=12)
        self._next_fit = max(len(self._times) + 2, _GROWTH * len(self._times))
        return Posterior(self._kernel or expected, pool.points, design, room)
