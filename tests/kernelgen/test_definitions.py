"""What users write: its errors, and the evaluator against NumPy and torch's formulas."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import library
from kernelgen.compute import evaluator
from kernelgen.compute.tracing import trace
from kernelgen.errors import DefinitionError
from tests.fuzz.running import random_inputs

x, whole = kg.placeholder((4, 6), name="x"), kg.placeholder(6, "int32", name="whole")
k = kg.reduce_axis(6)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda i: x[0, i + 1], "index 1 of the tensor 'x' can go out of its bounds, 0 to 5: it is 6 at i = 5"),
        (lambda i: x[-1, i], "it is -1"),
        (lambda i: kg.where(i > 0, 0, x[0, i - 1]), "it is -1 at i = 0"),
        (lambda i: kg.sum(x[0, i + k], k), "it is 6 at i = 1, k = 5"),
        (lambda i: x[0, whole[i]], "it comes from data"),
        (lambda i: x[i], "wrong rank"),
        (lambda i, j: x[0, i], "wrong rank"),
        (lambda i: x[0, :], "cannot be sliced"),
        (lambda i: x[0, i / 2], "an index of the tensor 'x' is float32"),
        (lambda i: x[0, i] + whole[i], r"mismatched dtypes: \+ of float32 and int32"),
        (lambda i: whole[i] * 0.5, "mismatched dtypes"),
        (lambda i: kg.where(i < 2, x[0, i], whole[i]), "mismatched dtypes"),
        (lambda i: kg.where(x[0, i], 1, 0), "not a condition"),
        (lambda i: kg.exp(whole[i]), "exp of int32"),
        (lambda i: x[0, i] if i < 3 else 0, "kg.where"),
        (lambda i: max(x[0, i], 0), "kg.maximum"),
        (lambda i: kg.where(0 < i < 3, 1, 0), "a < b < c"),
        (lambda i: x[0, k], "uses the axis 'k' outside"),
        (lambda i: kg.sum(x[0, i], axis=i), "must be a kg.reduce_axis"),
        (lambda i: x + 1, "give it indices"),
        (lambda i: x[0, 5 // i], "always positive"),
        (lambda i: None, "returns nothing"),
        (lambda i: kg.placeholder((3, 0)), "empty shape"),
        (lambda i: kg.placeholder(()), "empty shape"),
        (lambda i: kg.reduce_axis(0), "empty shape"),
        (lambda i: kg.placeholder((2.0,)), "whole numbers"),
        (lambda i: kg.placeholder((1 << 16, 1 << 16)), "the limits are"),
        (lambda i: kg.placeholder(2, "complex64"), "not a dtype"),
        (lambda i: sum(x[0, i] for _ in range(600)), "may nest 500"),
    ],
)
def test_a_bad_formula(function, cause):
    with pytest.raises(DefinitionError, match=cause):
        kg.compute((6,), function)


@pytest.mark.parametrize(
    ("returned", "cause"),
    [
        (x, "must return a list"),
        ([x], "only placeholders"),
        ([x, x], "twice"),
        ([kg.compute(6, lambda i: x[0, i])], "does not return it"),
    ],
)
def test_a_bad_result(returned, cause):
    with pytest.raises(DefinitionError, match=cause):
        trace(returned)


def evaluated(tensors):
    inputs = random_inputs(operator := trace(tensors))
    return [*inputs.values(), *evaluator.evaluate(operator, inputs).values()]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda i: kg.where(i > 0, x[0, i - 1], 9), lambda x, _: [9, *x[0, :-1]]),
        (
            lambda i: kg.where(kg.any(i < 1, i > 4), 0, x[0, i + 1] - x[0, i - 1]),
            lambda x, _: [0, *(x[0, 2:] - x[0, :-2]), 0],
        ),
        (lambda i: x[1, abs(i - 2)], lambda x, _: x[1, [2, 1, 0, 1, 2, 3]]),
        (lambda i: x[1, i * (5 - i) * (i % 2) * (i - 3) // 4 + 2], lambda x, _: x[1, [2, 0, 2, 2, 2, 2]]),
        (
            lambda i: kg.where(kg.all(whole[i] >= 0, whole[i] < 4), x[whole[i], 0], 1),
            lambda x, w: [x[at, 0] if 0 <= at < 4 else 1 for at in w],
        ),
        (lambda i: x[kg.minimum(kg.maximum(whole[i], 0), 3), i], lambda x, w: x[w.clip(0, 3), range(6)]),
        (lambda i: kg.sum(kg.where(k <= i, x[2, i - k], 0), k), lambda x, _: x[2].cumsum()),
        (lambda i: kg.where(i < 4, kg.max(x[i, k], k), 0), lambda x, _: [*x.max(1), 0, 0]),
        (lambda i: kg.sum((x[0, k] - kg.sum(x[0, k], k) / 6) ** 2, k) * i, lambda x, _: 6 * x[0].var() * np.arange(6)),
        (lambda i: whole[i] // -7 + whole[i] % 5, lambda _, w: w // -7 + w % 5),
        (lambda i: (x[0, i] > 0) & ~(whole[i] < 0), lambda x, w: (x[0] > 0) & (w >= 0)),
    ],
)
def test_what_is_allowed(function, expected):
    *inputs, found = evaluated([x, whole, kg.compute((6,), function)])
    np.testing.assert_allclose(found, expected(*inputs), 1e-5, 1e-6)


def test_the_built_in_operators(monkeypatch):
    monkeypatch.setattr(evaluator, "_POINTS", 16)  # so that each is evaluated in many boxes
    monkeypatch.setattr(evaluator, "_FACTOR_POINTS", 40)
    a, b, c = evaluated(library.matmul(7, 9, 13, "int8"))
    assert (c.dtype, c.tolist()) == (np.int32, (a.astype(int) @ b).tolist())
    image, kernel, y = evaluated(library.conv2d(2, 3, 7, 6, 4, 3, 2, 2, 1))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 2), (2, 3))
    np.testing.assert_allclose(y, np.einsum("nchwrs,fcrs->nfhw", windows[:, :, ::2, ::2], kernel), atol=1e-5)
    rows, y = evaluated(library.softmax(5, 23))
    np.testing.assert_allclose(y, np.exp(rows) / np.exp(rows).sum(1, keepdims=True), 1e-5)
    rows, gamma, beta, y = evaluated(library.layer_norm(5, 23))
    centred = rows - rows.mean(1, keepdims=True)
    np.testing.assert_allclose(y, centred / np.sqrt(rows.var(1, keepdims=True) + 1e-5) * gamma + beta, atol=1e-5)
