"""The process's belief about a pool of candidates, kept up to date at a cost that is linear in the pool."""

import math
from collections.abc import Sequence

import numpy as np
import scipy

from farm.search.surrogate.encoding import Array, Points
from farm.search.surrogate.process import Covariance

_SHORTLIST = 600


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
            self._whitened = np.hstack([self._whitened, whitened])

    def add(self, member: int) -> None:
        """To the design. Where it lies is enough to shrink the variance: its score may come later."""
        size = len(self.design)
        overlap = self._whitened[:size, member]
        pivot = math.sqrt(max(self._variance[member], 0) + self._kernel.noise)
        covariance = self._kernel.between(self._pool[[member]], self._pool)[0]
        self._whitened[size] = (covariance - overlap @ self._whitened[:size]) / pivot
        self._whitening[size, : size + 1] = np.append(-overlap @ self._whitening[:size, :size], 1) / pivot
        self._variance -= self._whitened[size] ** 2
        self.design.append(member)
        self.room -= 1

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
        best = np.where(np.isnan(scores), mean[self.design], scores).max() if self.design else mean.max()
        # The improvement is costly to work out, so only the most hopeful get it. They rank above all the others.
        improvement: Array = (mean + 2 * deviation - closed - 1e3).astype(float)
        short = np.argpartition(-improvement, min(_SHORTLIST, len(improvement) - 1))[:_SHORTLIST]
        short = short[closed[short] == 0]
        gain = ((mean[short] - best - margin) / deviation[short]).astype(float)
        improvement[short] = deviation[short] * (
            gain * scipy.special.ndtr(gain) + np.exp(-(gain**2) / 2) / math.sqrt(math.tau)
        )
        return improvement
