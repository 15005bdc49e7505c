"""The model's covariance: a smooth and a fine Matérn term, linear trends, an offset for each task, and noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from farm.search.predictor.features import Points
from farm.search.surrogate import matern
from farm.search.surrogate.encoding import Array

# A task's times say how its candidates compare, and not how fast they are: its fastest may not have been tried.
_OFFSET = 4.0
_JITTER = 1e-3
_AMPLITUDES, _NOISE = (0.0, -2.0), -4.5  # logs of variances
_FIRST_STEP, _LONGER, _SHORTER = 0.3, 1.2, 0.5
_SMALL = 64


def whitening(covariance: Array) -> Array:
    """The inverse of the Cholesky factor. It goes by halves, since NumPy has no triangular solver."""
    if (size := len(covariance)) <= _SMALL:
        return np.linalg.inv(np.linalg.cholesky(covariance))
    half, found = size // 2, np.zeros_like(covariance)
    found[:half, :half] = upper = whitening(covariance[:half, :half])
    overlap = covariance[half:, :half] @ upper.T
    found[half:, half:] = lower = whitening(covariance[half:, half:] - overlap @ overlap.T)
    found[half:, :half] = -lower @ (overlap @ upper)
    return found


@dataclass(frozen=True)
class Covariance:
    """Its hyperparameters, as logs: each term's scales and amplitude, each trend's deviation, and the noise."""

    logs: Array
    width: int  # how many inputs there are

    @classmethod
    def expected(cls, relevance: Array, slopes: Array) -> "Covariance":
        return cls(np.array([*np.column_stack([relevance, _AMPLITUDES]).flat, *slopes, _NOISE]), relevance.shape[1])

    @property
    def _terms(self) -> list[tuple[Array, float]]:
        terms = np.exp(self.logs[: len(_AMPLITUDES) * (self.width + 1)]).reshape(len(_AMPLITUDES), -1)
        return [(term[:-1], float(term[-1])) for term in terms]

    @property
    def _slopes(self) -> Array:
        return np.exp(self.logs[len(_AMPLITUDES) * (self.width + 1) : -1])

    @property
    def noise(self) -> float:
        return math.exp(self.logs[-1]) + _JITTER

    def _linear(self, a: Points, b: Points) -> Array:
        linear: Array = (a.trends * self._slopes**2) @ b.trends.T
        np.add(linear, _OFFSET, out=linear, where=(a.tasks[:, None] == b.tasks) & (b.tasks >= 0))
        return linear

    def between(self, a: Points, b: Points) -> Array:
        covariance = self._linear(a, b)
        for scales, amplitude in self._terms:
            first, second = a.inputs * scales, b.inputs * scales
            for rows in (slice(at, at + _SMALL) for at in range(0, len(first), _SMALL)):  # which stay in the cache
                distances = matern.distances(first[rows], second).astype(np.float32)
                covariance[rows] += np.exp(math.log(amplitude) - distances) * (distances + 1)
        return covariance

    def whitening(self, points: Points) -> Array:
        covariance = self.between(points, points)
        covariance[np.diag_indices_from(covariance)] += self.noise
        return whitening(covariance)

    def apart(self, a: Points, b: Points) -> Array:
        """The variance of the difference of each two in a row, before any trial."""
        variance: Array = (((a.trends - b.trends) * self._slopes) ** 2).sum(1)
        for scales, amplitude in self._terms:
            distances = math.sqrt(3) * np.linalg.norm((a.inputs - b.inputs) * scales, axis=1)
            variance += 2 * amplitude * (1 - np.exp(-distances) * (distances + 1))
        return variance

    def likelihood(self, points: Points, targets: Array) -> float:
        """Its log, but for a constant."""
        white = self.whitening(points)
        return float(np.log(white.diagonal()).sum() - ((white @ targets) ** 2).sum() / 2)

    def gradient(self, points: Points, targets: Array) -> Array:
        """Of the negative log likelihood."""
        covariance, inputs, parts = self._linear(points, points), points.inputs - points.inputs.mean(0), []
        covariance[np.diag_indices_from(covariance)] += self.noise
        for scales, amplitude in self._terms:
            distances = matern.distances(scaled := inputs * scales, scaled).astype(np.float32)
            decay = np.exp(math.log(amplitude) - distances)
            covariance += (term := decay * (distances + 1))
            parts.append((scaled.astype(np.float32), decay, term))
        white = whitening(covariance).astype(np.float32)
        weights = white.T @ (white @ targets.astype(np.float32))
        pull, trends = white.T @ white - np.outer(weights, weights), (points.trends * self._slopes).astype(np.float32)
        by_terms = [
            np.append(matern.relevance_gradient(scaled, pull * decay), np.vdot(pull, term) / 2)
            for scaled, decay, term in parts
        ]
        by_noise = math.exp(self.logs[-1]) * pull.trace() / 2
        return np.concatenate([*by_terms, (trends * (pull @ trends)).sum(0), [by_noise]])

    def fitted(self, groups: Sequence[tuple[Points, Array]], steps: int) -> "Covariance":
        """The likeliest near this one, taking the groups to be independent. It takes Rprop's steps."""
        found, step, last = self, np.full(len(self.logs), _FIRST_STEP), np.zeros(len(self.logs))
        for _ in range(steps):
            gradient = found.logs - self.logs + sum(found.gradient(*group) for group in groups)
            direction = np.sign(gradient) * (np.abs(gradient) > 1e-3)
            step *= np.select([direction * last > 0, direction * last < 0], [_LONGER, _SHORTER], 1)
            found, last = Covariance(np.clip(found.logs - direction * step, -9, 3), self.width), direction
        return found
