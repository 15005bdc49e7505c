"""A Gaussian process on scores: a Matérn 3/2 kernel with a length scale for each input, a constant, and trends."""

import contextlib
import functools
import importlib
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
import threadpoolctl

from farm.search.surrogate import matern
from farm.search.surrogate.encoding import Array, Points

JITTER = 2e-3  # added to the noise, so that single precision will do
_LOG_NOISE = -4.0
# Standard deviations of the priors on the logs of the amplitude, of the trends' variance and of the noise.
_DOUBTS = (0.7, 1.5, 1.5)


@functools.cache
def _libraries() -> Any:
    # SciPy loads each of its parts on first use, which spares a short run. This one brings a BLAS of its own.
    importlib.import_module("scipy.linalg")
    return threadpoolctl.ThreadpoolController()


class _OneThread:
    """The limit is the whole process's, so of several threads the first sets it, and the last lifts it."""

    def __init__(self) -> None:
        self._lock, self._users, self._limit = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit.enter_context(_libraries().limit(limits=1, user_api="blas"))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.close()


_ONE_THREAD = _OneThread()


def one_thread() -> contextlib.AbstractContextManager[None]:
    """BLAS threads spin after their work, which would disturb a kernel that is being timed."""
    return _ONE_THREAD


def _standard(values: Array) -> Array:
    standard: Array = (values - values.mean()) / (values.std() or 1)
    return standard


def scores(times_ms: Sequence[float | None], speed_weight: float = 0) -> Array:
    """Higher is faster: the normal scores of the ranks, which no outlier can sway. A failure ranks last.

    `speed_weight` mixes in the speed itself, which spreads the fast ones out and packs the slow ones together.
    """
    times = np.array([math.inf if time_ms is None else time_ms for time_ms in times_ms])
    distinct, which, counts = np.unique(times, return_inverse=True, return_counts=True)
    ranked = _standard(-scipy.special.ndtri((counts.cumsum() - counts / 2)[which] / len(times)))
    if not speed_weight or len(distinct) == 1:
        return ranked
    return _standard(ranked + speed_weight * _standard(distinct[0] / np.maximum(times, 1e-12)))


@dataclass(frozen=True)
class Covariance:
    """The hyperparameters of the Gaussian process's covariance function."""

    logs: Array  # of each input's inverse length scale, the amplitude, the trends' variance and the noise

    @classmethod
    def expected(cls, relevance: Array) -> "Covariance":
        return cls(np.array([*relevance, 0, 0, _LOG_NOISE]))

    @property
    def relevance(self) -> Array:
        return self.logs[:-3]

    @property
    def noise(self) -> float:
        return math.exp(self.logs[-1]) + JITTER

    def scaled(self, points: Points) -> Points:
        """As `between` and `variance` take them."""
        scales = np.exp(self.relevance).astype(points.inputs.dtype)
        return Points(points.inputs * scales, points.trends * math.exp(self.logs[-2] / 2), points.prior)

    def between(self, a: Points, b: Points) -> Array:
        distances = matern.distances(a.inputs, b.inputs)
        covariance: Array = np.exp(float(self.logs[-3]) - distances)
        distances += 1
        covariance *= distances
        covariance += 1
        covariance += a.trends @ b.trends.T
        return covariance

    def variance(self, points: Points) -> Array:
        variance: Array = math.exp(self.logs[-3]) + 1 + (points.trends**2).sum(1)
        return variance


def inverse(covariance: Array) -> tuple[Array, float]:
    """With half the log of the determinant."""
    factor = scipy.linalg.cholesky(covariance, lower=True, check_finite=False)
    lower, _ = scipy.linalg.lapack.dpotri(factor, lower=1)
    return lower + np.tril(lower, -1).T, float(np.log(factor.diagonal()).sum())


def fit(
    points: Points, residuals: Array, expected: Covariance, doubt: float, start: Covariance, steps: int
) -> Covariance:
    """The likeliest kernel. `doubt` is the standard deviation of the prior on each input's relevance."""
    inputs, trends = points.inputs.astype(float), points.trends.astype(float)
    linear, doubts = trends @ trends.T, np.array([doubt] * inputs.shape[1] + [*_DOUBTS])

    def cost(logs: Array) -> tuple[float, Array]:
        scaled, (amplitude, slopes, noise) = inputs * np.exp(logs[:-3]), np.exp(logs[-3:])
        distances = matern.distances(scaled, scaled)
        decay = amplitude * np.exp(-distances)
        smooth = decay * (1 + distances)
        precision, log_root = inverse(smooth + 1 + slopes * linear + (noise + JITTER) * np.eye(len(inputs)))
        weights = precision @ residuals
        pull = precision - np.outer(weights, weights)  # twice the gradient with respect to the covariance
        decay *= pull
        by_relevance = matern.relevance_gradient(scaled, decay)
        by_rest = np.array([np.vdot(pull, smooth), slopes * np.vdot(pull, linear), noise * pull.trace()]) / 2
        surprise = (logs - expected.logs) / doubts
        value = (residuals @ weights + surprise @ surprise) / 2 + log_root
        return float(value), np.concatenate([by_relevance, by_rest]) + surprise / doubts

    bounds = [(-8, 4)] * len(doubts)
    found = scipy.optimize.minimize(
        cost, start.logs, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": steps}
    )
    return Covariance(found.x)
