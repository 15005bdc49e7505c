import collections
import itertools
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.search.expression import Expression
from farm.search.space import EmptySpaceError, Space
from tests.fuzz.expressions import NAMES, expressions, python_value

values = st.lists(st.integers(-3, 8), min_size=1, max_size=4, unique=True)
HUGE = {f"P{index}": list(range(1, 11)) for index in range(18)}


def space_of(params, *constraints, **fixed):
    return Space(params, [Expression(text) for text in constraints], fixed)


@settings(max_examples=200)
@given(st.fixed_dictionaries(dict.fromkeys(NAMES, values)), st.lists(expressions, max_size=3))
def test_is_the_filtered_product(params, constraints):
    everything = [dict(zip(params, point, strict=True)) for point in itertools.product(*params.values())]
    valid = [config for config in everything if all(python_value(text, config) for text in constraints)]
    if not valid:
        with pytest.raises(EmptySpaceError, match="no config meets"):
            space_of(params, *constraints)
        return
    space, generator = space_of(params, *constraints), random.Random(0)
    assert sorted(tuple(config.values()) for config in space) == sorted(tuple(config.values()) for config in valid)
    assert [config for config in everything if config in space] == valid
    assert space.default == valid[0]
    assert (space.size(len(valid)), space.size(len(valid) - 1)) == (len(valid), None)
    assert space.sample(generator) in valid
    assert space.repair(everything[-1], generator) in valid
    assert space.neighbour(valid[0], generator) in valid


def test_sampling_is_uniform():
    space, generator = space_of({"A": [1, 2, 3, 4], "B": [1, 2, 3, 4]}, "B <= A"), random.Random(0)
    counts = collections.Counter(tuple(space.sample(generator).values()) for _ in range(10_000))
    assert len(counts) == 10
    assert all(880 < count < 1120 for count in counts.values())


@pytest.mark.parametrize(
    ("constraint", "holds"),
    [
        (" + ".join(HUGE) + " == 170", lambda v: sum(v) == 170),
        (" * ".join(HUGE) + " == 720", lambda v: math.prod(v) == 720),
        (" <= ".join(HUGE), lambda v: v == sorted(v)),
        (" and ".join(f"P{i} + P{i + 1} == 11" for i in range(17)), lambda v: v[2:] == v[:-2] and v[0] + v[1] == 11),
    ],
    ids=["sum", "product", "order", "chain"],
)
def test_finds_needles_among_10_to_the_18(constraint, holds):
    space, generator = space_of(HUGE, constraint), random.Random(0)
    drawn = [list(space.sample(generator).values()) for _ in range(20)]
    assert space.combinations == 10**18
    assert all(map(holds, [*drawn, list(space.default.values()), list(next(iter(space)).values())]))
    assert len(set(map(tuple, drawn))) >= 6


@pytest.mark.parametrize("constraint", [" + ".join(HUGE) + " > 180", f"({' + '.join(HUGE)}) * 2 % 2 == 1"])
def test_gives_up_on_a_huge_empty_space(constraint):
    with pytest.raises(EmptySpaceError, match="P17"):
        space_of(HUGE, constraint)


def test_constraints_see_the_shape_and_the_device():
    space = space_of({"TILE": [16, 3, 4, 5]}, "N % TILE == 0", "TILE < device_limit", N=60, device_limit=5)
    assert (space.default, list(space)) == ({"TILE": 3}, [{"TILE": 3}, {"TILE": 4}])


def test_no_parameters_is_one_config():
    assert list(space_of({})) == [{}]


def test_counts_valid_configs_unless_that_is_slow():
    free = {f"P{index}": list(range(10)) for index in range(18)}
    assert Space(free, [Expression("P0 + P1 < 3")]).count() == 6 * 10**16
    assert Space(free, [Expression(" + ".join(free) + " <= 60")]).count() is None
