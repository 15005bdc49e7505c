"""The process's belief about a pool of candidates, kept up to date at a cost that is linear in the pool."""

import math
from collections.abc import Sequence

import numpy as np
import scipy
from numpy.typing import NDArray

from farm.search.surrogate.encoding import Array, Points
from farm.search.surrogate.process import Covariance

_SHORTLIST = 600
_SPARE = 1000  # members that the pool may gain before the matrices are copied


class Posterior:
    """The posterior over a pool. `design` lists the members tried or under way, with `room` for so many more."""

    def __init__(self, kernel: Covariance, pool: Points, design: Sequence[int], room: int) -> None:
        self._kernel, self._pool, self.design, self.room = kernel, kernel.scaled(pool), list(design), room
        size, tried = len(design), self._pool[self.design]
        precise = Points(tried.inputs.astype(float), tried.trends.astype(float), tried.prior)
        factor = np.linalg.cholesky(kernel.between(precise, precise) + kernel.noise * np.eye(size))
        self._whitening = np.zeros((size + room, size + room))  # the inverse of the Cholesky factor
        if size:
            self._whitening[:size, :size] = scipy.linalg.solve_triangular(factor, np.eye(size), lower=True)
        self._whitened, self._variance = self._whiten(self._pool)
        self._buffer = self._whitened

    def _whiten(self, points: Points) -> tuple[Array, Array]:
        """Their covariance with the design, whitened, and the variance that this leaves them."""
        size, whitened = len(self.design), np.zeros((len(self._whitening), len(points.prior)), np.float32)
        covariance = self._kernel.between(self._pool[self.design], points)
        np.matmul(self._whitening[:size, :size].astype(np.float32), covariance, out=whitened[:size])
        return whitened, self._kernel.variance(points) - np.einsum("ij,ij->j", whitened[:size], whitened[:size])

    def grow(self, pool: Points) -> None:
        """Take in the members that `pool` has gained."""
        if len(known := self._variance) < len(pool.prior):
            new = self._kernel.scaled(pool[np.arange(len(known), len(pool.prior))])
            whitened, variance = self._whiten(new)
            self._pool, self._variance = self._pool + new, np.concatenate([known, variance])
            if self._buffer.shape[1] < len(self._variance):
                self._buffer = np.pad(self._buffer, ((0, 0), (0, len(variance) + _SPARE)))
            self._whitened = self._buffer[:, : len(self._variance)]
            self._whitened[:, len(known) :] = whitened

    def add(self, members: Sequence[int]) -> None:
        """To the design. Where they lie is enough to shrink the variance: their scores may come later."""
        size, overlaps = len(self.design), self._whitened[: len(self.design), members].T
        left = self._kernel.between(self._pool[members], self._pool) - overlaps @ self._whitened[:size]
        inverse = np.hstack([-overlaps @ self._whitening[:size, :size], np.eye(len(members))])
        for at, member in enumerate(members):
            new, row = slice(size, size + at), size + at
            overlap, pivot = self._whitened[new, member], math.sqrt(max(self._variance[member], 0) + self._kernel.noise)
            self._whitened[row] = (left[at] - overlap @ self._whitened[new]) / pivot
            self._whitening[row, : row + 1] = (
                inverse[at, : row + 1] - overlap @ self._whitening[new, : row + 1]
            ) / pivot
            self._variance -= self._whitened[row] ** 2
        self.design += members
        self.room -= len(members)

    def belief(self, scores: Array) -> tuple[Array, Array]:
        """The mean and the standard deviation of each member's score.

        `scores` go with the design, and are NaN for those under way, which are taken to turn out as expected.
        """
        size, waiting = len(self.design), np.isnan(scores)
        whitening, prior = self._whitening[:size, :size], self._pool.prior
        level = 0 if waiting.all() else float(prior[self.design][~waiting].mean())
        residuals = whitening @ np.where(waiting, 0, scores - prior[self.design] + level)
        if waiting.any():
            residuals -= whitening[:, waiting] @ np.linalg.lstsq(whitening[:, waiting], residuals)[0]
        mean = prior - level + residuals.astype(np.float32) @ self._whitened[:size]
        return mean, np.sqrt(np.maximum(self._variance, 1e-6))

    def improvement(self, scores: Array, margin: float, closed: Array) -> Array:
        """For each member, a number that ranks its expected improvement by more than `margin` on the best score.

        `closed` is infinite for the members that cannot be proposed.
        """
        mean, deviation = self.belief(scores)
        # The improvement is costly to work out, so only the most hopeful get it. They rank above all the others.
        improvement: Array = (mean + 2 * deviation - closed - 1e3).astype(float)
        short = _most_hopeful(improvement)
        improvement[short] = _expected_gain(mean[short] - self._best(scores, mean) - margin, deviation[short])
        return improvement

    def batch(self, scores: Array, margin: float, turns: Sequence[Array]) -> list[int]:
        """A member for each turn, which is a `closed`, or for as many as there are. It leaves the posterior as it is.

        Each is the best if those before it turn out as expected. Only the most hopeful are followed from turn to turn.
        """
        mean, deviation = self.belief(scores)
        masks = {id(closed): closed for closed in turns}.values()
        short = np.unique(np.concatenate([_most_hopeful(mean + 2 * deviation - closed) for closed in masks]))
        best, size, chosen = self._best(scores, mean), len(self.design), list[int]()
        mean, variance, points = mean[short], deviation[short] ** 2, self._pool[short]
        whitened = np.pad(self._whitened[:size, short], ((0, len(turns)), (0, 0)))
        for closed in turns[: len(short)]:
            gain = _expected_gain(mean - best - margin, np.sqrt(np.maximum(variance, 1e-6)))
            gain[chosen] = -math.inf
            allowed = gain - closed[short]
            chosen.append(at := int((allowed if allowed.max() > -math.inf else gain).argmax()))
            left = self._kernel.between(points[[at]], points)[0] - whitened[:size, at] @ whitened[:size]
            whitened[size] = left / math.sqrt(max(variance[at], 0) + self._kernel.noise)
            best, variance, size = max(best, mean[at]), variance - whitened[size] ** 2, size + 1
        return [int(short[at]) for at in chosen]

    def _best(self, scores: Array, mean: Array) -> float:
        best: float = np.where(np.isnan(scores), mean[self.design], scores).max() if self.design else mean.max()
        return best


def _most_hopeful(hope: Array) -> NDArray[np.intp]:
    short = np.argpartition(-hope, min(_SHORTLIST, len(hope) - 1))[:_SHORTLIST]
    return short[hope[short] > -math.inf]


def _expected_gain(lead: Array, deviation: Array) -> Array:
    gain = (lead / deviation).astype(float)
    expected: Array = deviation * (gain * scipy.special.ndtr(gain) + np.exp(-(gain**2) / 2) / math.sqrt(math.tau))
    return expected
