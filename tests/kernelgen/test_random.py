"""A quick share of `tests.fuzz`."""

import dataclasses

import pytest

from tests.fuzz.cases import case_of, sized_case_of
from tests.support import tools


def check(case):
    tools.require(*getattr(case, "compiler", ())[:1])  # a sparse product has none
    case.check()


@pytest.mark.parametrize(
    ("target", "seed"),
    [(target, seed) for target, count in (("c", 24), ("cuda", 8), ("tensor", 6), ("sm_90", 5)) for seed in range(count)]
    + [(target, seed) for target in ("scans-c", "scans-cuda", "attention-c", "attention-cuda") for seed in range(4)]
    + [("cuda", 612)],  # an asynchronous statement that reads its own copy
)
def test_agrees_with_the_evaluator(target, seed):
    check(case_of(target, seed))


@pytest.mark.parametrize(("target", "seed"), [("c", 4), ("c", 7), ("cuda", 1), ("scans-c", 1), ("attention-c", 7)])
def test_agrees_with_the_evaluator_at_run_time_sizes(target, seed):
    check(sized_case_of(target, seed))


def test_a_rolling_buffer_whose_test_holds_a_choice():
    check(dataclasses.replace(case_of("wasm", 112), loaded_as=None))  # as native C
