"""Ordered, scattering, quantized and fused operators, compiled with symbolic sizes."""

import numpy as np
import pytest

import farm
from tests.support.networks import Net, compiled, normal, require_agreement

RUNTIME = {"domain": "com.microsoft"}


def test_a_decoder_as_onnx_runtimes_builder_writes_it(tmp_path):
    net = Net(opset=21)
    x, mask = net.input("x", ["batch", "length", 32]), net.input("mask", ["batch", "total"], "int64")
    past = [net.input(name, ["batch", 1, "past", 16]) for name in "kv"]
    lasts = net.op("Cast", net.op("Sub", net.op("ReduceSum", mask, [1]), [1]), to=6)
    total = net.op("Cast", net.op("Gather", net.op("Shape", mask), 1), to=6)
    packed = net.few_bits(net.op("SimplifiedLayerNormalization", x, net.weights(32)), 32, 64, 16, 4, False, 0)
    given = (packed, "", "", *past, lasts, total, net.weights(12, 8), net.weights(12, 8))
    y, *present = net.results(3, "GroupQueryAttention", *given, num_heads=2, kv_num_heads=1, do_rotary=1, **RUNTIME)
    path = net.save(
        tmp_path / "m.onnx", net.op("SkipSimplifiedLayerNormalization", y, x, net.weights(32), **RUNTIME), *present
    )
    model, k, v = compiled(path, "c")[0], *np.zeros((2, 1, 1, 0, 16), np.float32)
    for count in (7, 1, 3, 1):
        feed = {"x": normal(1, count, 32), "mask": np.ones((1, k.shape[2] + count), np.int64), "k": k, "v": v}
        require_agreement(path, feed, found := model(**feed))
        _, k, v = found
    with pytest.raises(farm.FarmError, match="out of range"):
        model(normal(1, 1, 32), np.ones((1, 13), np.int64), k, v)


def rotary(net, x):
    positions = net.op(
        "CumSum", net.op("Cast", net.op("Greater", net.op("ReduceSum", x, [2], keepdims=0), 0.0), to=7), 1
    )
    y = net.op("RotaryEmbedding", x, positions, net.weights(99, 2), net.weights(99, 2), **RUNTIME)
    return [net.op("MultiHeadAttention", y, x, x, num_heads=2, unidirectional=1, **RUNTIME)]


def routed(net, x):
    values, indices = net.results(2, "TopK", x, [3], axis=1)
    return [net.op("ScatterElements", x, indices, values, axis=1, reduction="add"), indices]


def assigned(net, x):
    rows = net.op("Transpose", x, perm=[1, 0, 2])
    places = net.op("Div", net.op("Range", 0, net.op("Gather", net.op("Shape", x), 1), 1), 2)
    return [net.op("ScatterND", rows, net.op("Unsqueeze", places, [1]), net.op("Sin", rows))]


def quantized(net, x):
    levels, _, zero = net.results(3, "DynamicQuantizeLinear", x)
    return [net.op("MatMulInteger", levels, net.random.integers(0, 256, (8, 19), np.uint8), zero, np.uint8(3))]


@pytest.mark.parametrize("nodes", [rotary, routed, assigned, quantized])
def test_it_agrees_at_several_sizes(nodes, tmp_path):
    net = Net(opset=21)
    path = net.save(tmp_path / "m.onnx", *nodes(net, net.input("x", ["batch", "length", 8])))
    model, _ = compiled(path, "c")
    for shape in ((1, 3, 8), (3, 37, 8)):
        require_agreement(path, {"x": (x := normal(*shape))}, model(x))
