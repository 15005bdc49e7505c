"""Arithmetic on symbolic sizes, and operators on tensors that have them."""

import collections
import operator
import random

import numpy as np
import pytest

from farm.models.network import Network
from farm.models.options import CompileOptions
from kernelgen.compute.evaluator import values_of
from kernelgen.expr.nodes import Size
from kernelgen.graph.dims import are_equal, choice, dim, divisor, larger, node_of, smaller
from kernelgen.graph.nodes import ModelError
from tests.fuzz import symbolic
from tests.support import node_cases
from tests.support.networks import Net, normal, require_agreement

A, B = Size("a", 41, 1), Size("b", 24, 0)
EVERY = dict(zip((A, B), np.ix_(np.arange(1, 41), np.arange(24)), strict=True))
OPERATIONS = [
    *((each, each) for each in (operator.add, operator.sub, operator.mul)),
    (lambda x, y: x // divisor(y), lambda x, y: x // np.maximum(y, 1)),
    (lambda x, y: x % divisor(y), lambda x, y: x % np.maximum(y, 1)),
    (smaller, np.minimum),
    (larger, np.maximum),
    (lambda x, y: choice(x < y, x, 3), lambda x, y: np.where(x < y, x, 3)),
    (lambda x, y: choice(are_equal(x, y), 1, y), lambda x, y: np.where(x == y, 1, y)),
]


@pytest.mark.parametrize("seed", range(10))
def test_arithmetic_is_that_of_integers_at_every_size(seed):
    draw = random.Random(seed)
    for _ in range(10):
        values = [(dim(A), EVERY[A]), (dim(B), EVERY[B]), *((n, n) for n in draw.sample(range(-2, 9), 3))]
        for _ in range(6):
            (ours, theirs), (x, y) = draw.choice(OPERATIONS), draw.sample([values[-1], draw.choice(values)], 2)
            values.append((size := ours(x[0], y[0]), expected := theirs(x[1], y[1])))
            assert (values_of(node_of(size), EVERY, {}) == expected).all(), size


def test_equal_sizes_are_one_expression():
    a, b = dim(A), dim(B)
    assert 6 * a * (a + b) // (2 * (b + a)) == 3 * a and b * a == a * b
    assert (a + -a % 4) // 4 == (a - 1) // 4 + 1


@pytest.mark.parametrize("fused", ["GroupQueryAttention", "MultiHeadAttention"])
def test_a_decoder_of_fused_operators_takes_any_length(fused, tmp_path):
    net, runtime = Net(), {"domain": "com.microsoft"}
    x, mask = net.input("x", ["batch", "length", 32]), net.input("mask", ["batch", "total"], "int32")
    positions = net.input("positions", ["batch", "length"], "int64")
    past = [net.input(name, ["batch", 2, "kept", 16]) for name in "kv"]
    x = net.op("SkipSimplifiedLayerNormalization", x, net.dense(x, 32, 32), net.weights(32), **runtime)
    turned = net.op("RotaryEmbedding", x, positions, net.weights(64, 8), net.weights(64, 8), **runtime)
    heads = {"num_heads": 2, "more": ["keys", "values"], **runtime}
    if fused == "MultiHeadAttention":
        y = net.op(fused, turned, turned, x, "", mask, "", *past, unidirectional=1, **heads)
    else:
        lasts = net.op("Sub", net.op("ReduceSum", mask, [1], keepdims=0), np.int32(1))
        total = net.op("Cast", net.op("Gather", net.op("Shape", mask), 1), to=6)
        y = net.op(fused, turned, turned, x, *past, lasts, total, kv_num_heads=2, **heads)
    network = Network(CompileOptions(path := net.save(tmp_path / "m.onnx", y, "keys", "values"), tmp_path))
    assert (len(network.dimensions.caches), network.inputs[0].batch_axis) == (2, 0)
    inputs = {"x": normal(1, 3, 32), "mask": np.ones((1, 8), np.int32), "positions": np.arange(5, 8)[None]}
    inputs |= {"k": normal(1, 2, 5, 16), "v": -normal(1, 2, 5, 16)}
    require_agreement(path, inputs, symbolic.interpreted(network, list(inputs.values())))


def test_a_slice_of_a_causal_table_limits_the_sum_of_two_lengths(tmp_path):
    net = Net()
    x, past = net.input("x", [1, "length"]), net.input("past", [1, "kept"])
    present = net.op("Concat", past, x, axis=1)
    count, total = (net.op("Shape", each, start=1) for each in (x, present))
    rows = net.op("Slice", np.tri(32, dtype=bool), net.op("Sub", total, count), total, [0])
    scores = net.op("MatMul", net.op("Transpose", x), present)
    y = net.op("Where", net.op("Slice", rows, [0], total, [1]), scores, -1.0)
    network = Network(CompileOptions(path := net.save(tmp_path / "m.onnx", y, present), tmp_path))
    assert [str(each) for each in network.dimensions.conditions] in (["kept + length <= 32"], ["length + kept <= 32"])
    inputs = {"x": normal(1, 5), "past": normal(1, 27)}
    require_agreement(path, inputs, symbolic.interpreted(network, list(inputs.values())))


def test_onnx_node_tests_pass_with_symbolic_sizes_or_are_refused(tmp_path):
    """Their sizes of filters and of features become symbolic too, which some operators cannot take."""
    seen, refused = collections.Counter(), []
    for case in node_cases.cases():
        seen[case.op] += 1
        if seen[case.op] <= 4 and all(0 < x.size < 5000 for x in case.inputs.values()):
            try:
                network = Network(symbolic.with_symbolic_sizes(case, tmp_path))
            except ModelError:
                refused.append(case.op)
                continue
            case.check(symbolic.interpreted(network, list(case.inputs.values())))
    assert len(set(refused)) <= len(seen) // 10, refused
