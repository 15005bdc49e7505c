import random
import statistics

import pytest
from scipy import stats

from farm.records import timing


@pytest.mark.parametrize("count", [5, 10, 37, 400])
def test_typical_is_the_trimmed_mean(count):
    samples = [random.Random(index).lognormvariate(0, 1) for index in range(count)]
    assert timing.typical(samples) == pytest.approx(stats.trim_mean(samples, 0.2))


def test_one_interruption_in_three_samples_does_not_count():
    assert timing.typical([1.0, 50.0, 1.1]) == 1.1


def test_standard_error_predicts_the_scatter_of_the_estimate():
    generator = random.Random(0)
    batches = [[generator.gauss(1, 0.05) for _ in range(40)] for _ in range(500)]
    scatter = statistics.stdev(map(timing.typical, batches))
    assert statistics.fmean(map(timing.standard_error, batches)) == pytest.approx(scatter, rel=0.1)
