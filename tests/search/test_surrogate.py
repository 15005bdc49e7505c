"""The incremental posterior, against the textbook's formulas."""

import numpy as np
from scipy import spatial, stats

from farm.search.surrogate import process
from farm.search.surrogate.encoding import Points
from farm.search.surrogate.posterior import Posterior


def points(inputs):
    return Points(inputs.astype(np.float32), np.zeros((len(inputs), 0), np.float32), np.zeros(len(inputs), np.float32))


def test_expected_improvement_after_growing_and_adding():
    generator = np.random.default_rng(0)
    inputs, scores = generator.random((60, 3)), generator.normal(size=12)
    kernel = process.Covariance.expected(np.log([2.0, 1.0, 0.5]))
    posterior = Posterior(kernel, points(inputs[:40]), range(8), room=4)
    posterior.grow(points(inputs))
    posterior.add([8])
    posterior.add([9, 10, 11])
    distances = np.sqrt(3) * spatial.distance.cdist(*[inputs * [2, 1, 0.5]] * 2)
    covariance = 1 + (1 + distances) * np.exp(-distances)
    weights = np.linalg.solve(covariance[:12, :12] + kernel.noise * np.eye(12), covariance[:12])
    gain, deviation = scores @ weights - scores.max() - 0.1, np.sqrt(2 - (weights * covariance[:12]).sum(0))
    expected = gain * stats.norm.cdf(gain / deviation) + deviation * stats.norm.pdf(gain / deviation)
    np.testing.assert_allclose(
        posterior.improvement(scores, 0.1, np.zeros(60, np.float32)), expected, rtol=0.01, atol=1e-6
    )


def test_a_batch_is_what_choosing_one_by_one_gives():
    generator, kernel = np.random.default_rng(1), process.Covariance.expected(np.log([2.0, 1.0, 0.5]))
    posterior = Posterior(kernel, points(generator.random((200, 3))), range(10), room=12)
    scores, closed = generator.normal(size=10), np.where(np.arange(200) < 10, np.inf, 0)
    odd = np.where(np.arange(200) % 2, closed, np.inf)
    batch, single = posterior.batch(scores, 0.1, turns := [closed, odd] * 6), []
    for turn in turns:
        single.append(member := int(posterior.improvement(scores, 0.1, turn).argmax()))
        posterior.add([member])
        scores, closed[member], odd[member] = np.append(scores, np.nan), np.inf, np.inf
    assert batch == single


def test_the_fit_finds_which_input_matters():
    inputs, start = np.random.default_rng(0).random((50, 3)), process.Covariance.expected(np.zeros(3))
    relevance = process.fit(points(inputs), np.sin(6 * inputs[:, 1]), start, 1.0, start, steps=30).relevance
    assert relevance[1] > max(relevance[0], relevance[2]) + 2
