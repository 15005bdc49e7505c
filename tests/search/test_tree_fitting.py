"""Trees fitted to planted losses."""

import math
import random

import numpy as np
import pytest

from farm.records.decision_tree import leaf_at, leaves
from farm.search.tree_fitting import Losses, fit_tree

SIZES = [1 << power for power in range(9)]


def fitted(shapes, values, measured=None):
    return fit_tree(Losses(shapes, np.array(values), np.full(len(shapes), 1 / len(shapes)), measured or len(shapes)))


@pytest.mark.parametrize("seed", range(5))
def test_it_finds_planted_regions_and_ignores_noise(seed):
    generator = random.Random(seed)
    (m, n), winners = generator.choices(SIZES[1:-2], k=2), generator.sample(range(20), 3)
    shapes = [{"M": a, "N": b} for a in SIZES for b in SIZES]
    best = [winners[0 if each["M"] <= m else 1 + (each["N"] > n)] for each in shapes]
    root = fitted(shapes, [[0.2 * (at != its) + generator.uniform(0, 0.01) for at in range(20)] for its in best])
    assert [leaf_at(root, each) for each in shapes] == [(its,) for its in best]
    assert len(list(leaves(root, {"M": (1, 256), "N": (1, 256)}))) <= 4


def test_predictions_move_a_cut_but_make_no_leaf_of_their_own():
    shapes = [{"N": size} for size in (1, 1000, 3, 10, 30, 100, 300)]
    best = [0, 1, 0, 1, 2, 1, 1]
    root = fitted(shapes, [[0.3 * (at != its) for at in range(3)] for its in best], measured=2)
    assert [leaf_at(root, each) for each in shapes] == [(0,), (1,), (0,), (1,), (1,), (1,), (1,)]


def test_a_fast_candidate_that_takes_few_shapes_goes_before_one_that_takes_all():
    shapes = [{"N": size} for size in range(1, 40)]
    assert fitted(shapes, [[0.5, 0.6, math.inf if each["N"] % 4 else 0] for each in shapes]) == (2, 0)
