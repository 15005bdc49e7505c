"""Scans, top-k and reductions of varying extent, compiled and evaluated, against NumPy."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen.compiler import source_of
from kernelgen.compute.evaluator import evaluate
from kernelgen.compute.near_ties import with_near_ties_changed
from kernelgen.compute.tracing import trace
from kernelgen.derive.space import derive_schedule
from kernelgen.errors import DefinitionError, ScheduleError
from tests.fuzz import running
from tests.support.compiled import CPU, GPU, Compiled, stores_run


def results(tensors, machine, **given):
    """The inputs and the outputs, on which the kernel and the evaluator agree."""
    operator = trace(tensors)
    inputs = running.random_inputs(operator) | given
    source = source_of(derive_schedule(operator, machine, {}).state, "kernel")
    is_on_cpu = machine is CPU
    found = running.run_c(source, operator, inputs) if is_on_cpu else running.run_cuda(source, operator, inputs, 86)[0]
    running.require_agreement(operator, inputs, found)
    return list(found.values())


@pytest.mark.parametrize("machine", [CPU, GPU], ids=["c", "cuda"])
def test_scans(machine):
    x, start = kg.placeholder((7, 45), name="x"), kg.placeholder(7, name="start")
    scans = [
        kg.cumsum(x),
        kg.cumsum(x, 0, reverse=True),
        kg.scan(x.shape, lambda top, r, c: kg.maximum(top, x[r, c]), -np.inf),
        kg.scan(x.shape, lambda product, r, c: product * (1 + x[r, c] / 4), lambda r: start[r]),
    ]
    x, start, *found = results([x, start, *scans], machine)
    expected = [
        x.cumsum(1),
        x[::-1].cumsum(0)[::-1],
        np.maximum.accumulate(x, 1),
        (1 + x / 4).cumprod(1) * start[:, None],
    ]
    np.testing.assert_allclose(found, expected, 1e-5, 1e-5)


def test_the_previous_element_may_be_an_index():
    table, word = kg.placeholder((5, 3), "int32", range=(0, 4)), kg.placeholder(40, "int32", range=(0, 2))
    states = kg.scan(40, lambda state, t: table[state % 5, word[t] % 3], dtype="int32")
    table, word, found = results([table, word, states], CPU)
    assert found.tolist() == table[[0, *found[:-1]], word].tolist()


def up_to(x, extent, reducer=kg.sum):
    def element(i):
        k = kg.reduce_axis(extent(i))
        return reducer(x[k], k)

    return kg.compute(x.shape, element)


def test_extents_that_depend_on_an_index_or_on_data():
    x, counts, k = kg.placeholder(37), kg.placeholder(37, "int32", range=(-3, 50)), kg.reduce_axis(37)
    tensors = [
        up_to(x, lambda i: i),
        up_to(x, lambda i: i // 2 + 1, kg.min),
        up_to(x, lambda i: kg.minimum(counts[i], 37)),
        kg.compute(37, lambda i: kg.sum(kg.where(k > i, x[k], 0), k)),
    ]
    x, counts, *found = results([x, counts, *tensors], CPU)
    expected = [[x[:i].sum(), x[: i // 2 + 1].min(), x[: max(0, counts[i])].sum(), x[i + 1 :].sum()] for i in range(37)]
    np.testing.assert_allclose(np.transpose(found), expected, atol=1e-5)


def test_rows_of_a_sparse_matrix_take_the_time_of_their_entries():
    """If every row ran to its limit, this would take longer than the kernel's deadline."""
    rows, most = 400_000, 2_000_000
    starts, values = kg.placeholder(rows + 1, "int32", name="starts"), kg.placeholder(most, name="values")

    def element(i):
        k = kg.reduce_axis(kg.minimum(starts[i + 1] - starts[i], most))
        return kg.sum(values[(starts[i] + k) % most], k)

    operator = trace([starts, values, kg.compute(rows, element, "y")])
    given = running.random_inputs(operator)
    given["starts"] = np.sort(np.random.default_rng(0).integers(0, most, rows + 1, np.int32))
    found = running.run_c(source_of(derive_schedule(operator, CPU, {}).state, "kernel"), operator, given)["y"]
    np.testing.assert_allclose(
        found, np.diff(np.cumsum([0, *given["values"]], dtype=float)[given["starts"]]), atol=1e-4
    )


def test_a_sum_up_to_an_index_takes_linear_time():
    x = kg.placeholder(300)
    assert stores_run(Compiled([x, up_to(x, lambda i: i + 1)], "").after["tidy"].body).total() <= 2 * 300 + 1


@pytest.mark.parametrize(
    ("machine", "dtype", "axis", "count", "largest"),
    [
        (CPU, "float32", 1, 9, True),
        (CPU, "float64", 1, 150, False),
        (CPU, "uint64", 0, 2, True),
        (GPU, "float16", 1, 20, True),
        (CPU, "int8", 1, 1, False),
        (CPU, "float32", 1, 70, True),
    ],
)
def test_top_k_is_a_stable_sort(machine, dtype, axis, count, largest):
    values = np.random.default_rng(0).integers(-20, 20, (5, 150)).astype(dtype)
    values[1], values[2] = np.sort(values[1]), np.sort(values[2])[::-1]
    if "float" in dtype:
        values[3, ::7], values[3, 1::9], values[3, 2::11], values[4] = np.nan, np.inf, -np.inf, values[4] * 0
    x = kg.placeholder(values.shape, dtype, name="x")
    _, best, indices = results([x, *kg.top_k(x, count, axis, largest)], machine, x=values)
    ranks = np.unique(values, return_inverse=True)[1].reshape(values.shape)
    expected = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(count), axis)
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(best, np.take_along_axis(values, expected, axis))


def test_a_gpu_takes_a_long_row_in_parts():
    x = kg.placeholder(17_000, "int32", name="x")
    tensors = [x, kg.cumsum(x), kg.top_k(x, 5)[1]]
    assert [step.action for step in derive_schedule(trace(tensors), GPU, {}).steps].count("in_parts") == 4
    x, sums, indices = results(tensors, GPU)
    assert (sums.tolist(), indices.tolist()) == (x.cumsum().tolist(), np.argsort(-x, kind="stable")[:5].tolist())


X, WHOLE, K = kg.placeholder((4, 6), name="x"), kg.placeholder(6, "int32"), kg.reduce_axis(6)


@pytest.mark.parametrize(
    ("define", "cause"),
    [
        (lambda: kg.cumsum(X, 2), "`axis` must be from -2 to 1"),
        (lambda: kg.cumsum(X[0, 0]), "takes a whole tensor"),
        (lambda: kg.top_k(X, 7), "cannot take 7 elements from an axis of 6"),
        (lambda: kg.scan(6, lambda i: i), "wrong rank"),
        (lambda: kg.scan(6, lambda total, i: WHOLE[i]), "has the dtype float32, but its function gives int32"),
        (lambda: kg.scan(6, lambda total, i: kg.sum(total * X[0, K], K)), "cannot be used within kg.sum"),
        (lambda: kg.scan(6, lambda at, i: WHOLE[at], dtype="int32"), "it comes from data"),
        (lambda: kg.compute(6, lambda i: kg.reduce_axis(WHOLE[i])), "needs a limit"),
        (lambda: up_to(WHOLE, lambda i: i + 2), "can go out of its bounds"),
    ],
)
def test_a_bad_definition(define, cause):
    with pytest.raises(DefinitionError, match=cause):
        define()


@pytest.mark.parametrize(
    ("extent", "term", "expected"),
    [
        (lambda i: 6 - i, lambda i, k: X[0, i + k], lambda x: x[::-1].cumsum()[::-1]),
        (lambda i: 5 - i, lambda i, k: X[0, i + k], lambda x: x[::-1].cumsum()[::-1] - x[-1]),
        (lambda i: 6, lambda i, k: kg.where(k > i, 0, X[0, k]), np.cumsum),
    ],
)
def test_other_ways_to_write_a_running_sum_become_scans(extent, term, expected):
    operator = trace([X, kg.compute(6, lambda i: kg.sum(term(i, k := kg.reduce_axis(extent(i))), k))])
    assert not any(each.is_reduction for each in operator.formulas)
    inputs = running.random_inputs(operator)
    np.testing.assert_allclose(evaluate(operator, inputs)["output"], expected(inputs[X.name][0]), atol=1e-6)


def test_an_integer_to_a_negative_power_is_truncated():
    operator = trace([WHOLE, kg.compute(6, lambda i: WHOLE[i] ** -1)])
    assert evaluate(operator, {WHOLE.name: np.int32([-2, -1, 1, 2, 3, 9])})["output"].tolist() == [0, -1, 1, 0, 0, 0]


def test_rounding_may_order_only_computed_floats_that_are_nearly_equal():
    x = kg.placeholder(6, name="x")
    inputs = {"x": np.float32([1, 5, 1.0000001, 3, -2, 5])}
    assert with_near_ties_changed(trace([x, *kg.top_k(x, 4)]), inputs) is None
    operator = trace([x, *kg.top_k(kg.compute(6, lambda i: x[i] * 3), 4)])
    assert evaluate(operator, inputs)["indices"].tolist() == [1, 5, 3, 2]
    assert with_near_ties_changed(operator, inputs)["indices"].tolist() == [5, 1, 3, 0]


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        ('parallel("y", "i1")', "depend on each other"),
        ('fuse("y", "i0", "i1")', "cannot be fused"),
        ('split("y", "i1", 2)\nreorder("y", "i1.i", "i1.o")', "must stay in their order"),
        ('split("indices", "k", 2)', "must stay its last loops"),
        ('rfactor("indices", "k")', "must stay as it is"),
    ],
)
def test_a_schedule_that_would_break_the_order_is_refused(schedule, cause):
    with pytest.raises(ScheduleError, match=cause):
        Compiled([X, kg.cumsum(X, name="y"), kg.top_k(X, 2)[1]], schedule)
