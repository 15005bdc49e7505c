import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from farm.records.kernel import DTYPE_BYTES, Arg, Method
from farm.workers.arrays import as_bytes, dtype_of
from farm.workers.check import poison
from farm.workers.compare import Expectation


def accepts(got, expected, dtype="float32", **tolerances):
    got, expected = (as_bytes(np.array(values, dtype_of(dtype))) for values in (got, expected))
    arg = Arg("y", dtype, "out", (expected.size // DTYPE_BYTES[dtype],))
    return Expectation(arg, expected, Method(**tolerances)).mismatch(got) is None


@given(arrays.arrays(np.float64, (2, 3), elements=st.sampled_from([0, 1, 1.05, 1.3, -1, np.nan, np.inf, -np.inf])))
def test_agrees_with_numpy(pair):
    assert accepts(*pair, "float64", rtol=0.1, atol=0.01) == np.allclose(*pair, rtol=0.1, atol=0.01, equal_nan=True)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_the_tolerance_follows_the_magnitude(scale):
    expected = np.linspace(-1, 1, 101) * scale
    assert accepts(expected + 1e-5 * scale, expected)
    assert not accepts(expected + 1e-3 * scale, expected)


def test_one_huge_element_excuses_no_other():
    assert not accepts([1e30, 1, 2, 0], [1e30, 1, 2, 3])


@pytest.mark.parametrize("real", [5, 3000])
def test_a_mask_that_fills_most_of_the_output_excuses_nothing(real):
    expected = np.concatenate([np.full(100_000, -1e9), np.linspace(0.1, 2, real)])
    assert not accepts(np.where(expected < 0, expected, 0), expected)


def test_integers_are_exact_even_beyond_what_a_double_holds():
    assert not accepts([2**62 + 1], [2**62], "int64")
    assert not accepts([0], [255], "uint8", atol=1)
    assert accepts([254], [255], "uint8", atol=1)


@pytest.mark.parametrize("dtype", DTYPE_BYTES)
def test_no_value_passes_for_both_poisons(dtype):
    first, second = (poison(Arg("y", dtype), which).view(dtype_of(dtype)) for which in (False, True))
    arg = Arg("y", dtype, "out", (1,))
    assert Expectation(arg, as_bytes(first), Method()).mismatch(as_bytes(second))
    assert Expectation(arg, as_bytes(second), Method()).mismatch(as_bytes(first))
