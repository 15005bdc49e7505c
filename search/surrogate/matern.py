"""The distances of a Matérn 3/2 covariance, which is (1 + distance) * exp(-distance)."""

import numpy as np

from farm.search.surrogate.encoding import Array


def distances(a: Array, b: Array) -> Array:
    """Between the rows of `a` and of `b`, times the root of three."""
    squares = a @ (-6 * b.T)
    squares += 3 * (a * a).sum(1)[:, None]
    squares += 3 * (b * b).sum(1)
    found: Array = np.sqrt(np.maximum(squares, 0, out=squares), out=squares)
    return found


def relevance_gradient(scaled: Array, pull: Array) -> Array:
    """By each input's log scale. `pull` is twice the gradient by the covariance, times amplitude * exp(-distance)."""
    gradient: Array = 3 * ((scaled * (pull @ scaled)).sum(0) - (scaled * scaled).T @ pull.sum(1))
    return gradient
