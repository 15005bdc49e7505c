"""Every data set stays within what the spec allows."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.records.data_sets import DATA_SETS, JITTERS
from farm.records.kernel import DTYPE_BYTES, Arg, is_inexact
from farm.workers import variation
from farm.workers.arrays import dtype_of


@st.composite
def args(draw):
    dtype = draw(st.sampled_from(sorted(DTYPE_BYTES)))
    if "float8" in dtype:
        numbers = st.sampled_from([-448.0, -6.0, 0.0, 2.0**-9, 1.0, 14.0])
    elif is_inexact(dtype):
        numbers = st.integers(-255, 255).map(float) | st.sampled_from([0.0, 2.0**-12, 2.0**14])
    else:
        limits = (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
        numbers = st.integers(*limits)
    ends = draw(st.none() | st.tuples(numbers, numbers).map(sorted).map(tuple))
    return Arg("x", dtype, shape=draw(st.sampled_from([(1,), (2,), (7, 9)])), range=ends)


@settings(max_examples=300)
@given(args())
def test_values_are_finite_and_within_the_range(arg):
    usual = np.zeros(arg.shape, dtype_of(arg.dtype))
    for name in filter(lambda name: variation.is_varied(arg, name), DATA_SETS):
        values = variation.draw(arg, name, usual).values
        moved = [variation.jittered(arg, values, 1 + at) for at in range(JITTERS) if is_inexact(arg.dtype)]
        for each in (values, *moved):
            assert (each.dtype, each.size) == (usual.dtype, usual.size)
            numbers = np.concatenate([each.real, each.imag]) if "complex" in arg.dtype else each
            numbers = numbers.astype(float).tolist() if is_inexact(arg.dtype) else numbers.tolist()
            low, high = arg.range or (-1e30, 1e30)
            assert all(low <= number <= high for number in numbers), name


def test_integers_reach_both_ends_of_their_type():
    for dtype in ("int8", "uint16", "int64", "uint64"):
        values = variation.draw(Arg("x", dtype, shape=(999,)), "int_whole", np.zeros(999, dtype)).values
        assert (values.min(), values.max()) == (np.iinfo(dtype).min, np.iinfo(dtype).max)


def test_supplied_integers_are_kept_and_supplied_floats_keep_their_structure():
    assert not any(variation.is_varied(Arg("x", "int32", shape=(4,), is_supplied=True), name) for name in DATA_SETS)
    supplied = np.array([[2, 0, -np.inf], [0, 3, 1], [-np.inf, 1, 0.5]], np.float32)
    values = variation.draw(Arg("x", "float32", shape=(3, 3), is_supplied=True), "large", supplied).values.reshape(3, 3)
    assert (values == values.T).all() and (values[0, 1], values[0, 2]) == (0, -np.inf) and abs(values[0, 0]) > 3
