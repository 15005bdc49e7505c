"""A constraint's function and its traced expression agree, also at shapes that the tracer never saw."""

import itertools
import math
import random

import numpy as np
import pytest

from farm.search.expression import Expression
from farm.search.function_constraint import FunctionConstraint
from farm.search.solver import holds
from farm.search.tracing import as_expression

PARAMETERS = {"BM": [1, 16, 48, 64], "BN": [-2, 0, 8, 32], "KIND": ["half", "it's"], "FLAG": [True, False]}
BYTES, LIMIT = {"half": 2, "it's": 4}, np.int64(512)


def fits(tile, size):
    return size % tile == 0 or size > 100 * tile


def with_branches(BM, BN, M, FLAG):
    if FLAG:
        return min(BM, M) > BN
    return all(fits(tile, M) for tile in (BM, BN))


def traced(function):
    constraint = FunctionConstraint(function, [*PARAMETERS, "M"], ["device_cores"])
    return constraint, as_expression(constraint, PARAMETERS, {"M": 96, "device_cores": 4})


def require_agreement(function):
    constraint, text = traced(function)
    expression = Expression(text)
    for *values, size in itertools.product(*PARAMETERS.values(), (0, 1, 31, 48, 1000, 4801, 65536)):
        names = dict(zip(PARAMETERS, values, strict=True)) | {"M": size, "device_cores": 7}
        assert holds(expression, names) == holds(constraint, names), (text, names)


@pytest.mark.parametrize(
    "function",
    [
        with_branches,
        lambda BM, M, device_cores: math.ceil(M / BM) >= device_cores,
        lambda BM, BN, KIND: LIMIT >= BM * BN * BYTES[KIND] > 0,
        lambda p: p["BM"] in {16, 64} and p["M"] % p["BM"] == 0,
        lambda **named: named["KIND"] != "it's" or abs(named["BN"] - named["M"]) > 25,
        lambda BM, M: 2 ** int(math.log2(BM)) == BM or M < 40,
        lambda BM, KIND, M: (isinstance(KIND, str) and KIND.startswith("h")) or BM < M,
        lambda BM, M, scale=3: (M - 1) & M == 0 and -scale * BM < -10,
    ],
)
def test_a_function_becomes_an_expression(function):
    require_agreement(function)


def test_random_functions():
    generator = random.Random(0)

    def number(depth):
        if not depth:
            return generator.choice(["BM", "BN", "M", "FLAG", "3", "-5"])
        form = generator.choice(["({} + {})", "({} * {})", "({} - {})", "min({}, {})", "({} or {})", "({} % ({} | 1))"])
        return form.format(number(depth - 1), number(depth - 1))

    for _ in range(20):
        require_agreement(eval(f"lambda BM, BN, M, FLAG: {number(2)} < {number(1)} if {number(1)} else {number(2)}"))


def halves_to_one(M):
    while M > 1:
        M //= 2
    return True


@pytest.mark.parametrize(
    "function",
    [lambda BM, M: math.log2(M) > BM, lambda M: isinstance(M, int) and M > 9, lambda M: "0" in str(M), halves_to_one],
)
def test_what_no_expression_can_say(function):
    assert traced(function)[1] is None
