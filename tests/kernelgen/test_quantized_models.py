"""Quantized and float16 files: which kernels they get, and that those give the same results."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from farm.models.network import Network
from farm.models.options import CompileOptions
from kernelgen.expr.nodes import Op, walk
from kernelgen.graph.steps import steps_of
from kernelgen.machine import Cpu, Gpu
from tests.fuzz import graphs
from tests.support import networks
from tests.support.networks import Net, normal

AVX2, VNNI = Cpu(32, 16, has_dot4=False), Cpu(64, 32)
DOTS = {"dot4", "dot2", "pairs"}


def flow_of(path):
    return Network(CompileOptions(path, path.parent)).flow(1, 2)


def planned(path, machine):
    """The names of all operations, and the bytes of all weights."""
    steps = steps_of(flow := flow_of(path), 2, machine, {})
    nodes = walk(*(formula.body for step in steps for formula in step.operator.formulas))
    return {node.name for node in nodes if isinstance(node, Op)}, sum(its.nbytes for its in flow.constants.values())


def integer_product(net, x):
    """Of seeded sizes, dtypes and zero points."""
    pick, is_conv = net.random.choice, x.ndim == 4
    dtype, filters = pick(["int8", "uint8"]), int(pick([2, 9, 40]))
    shape = (filters, x.shape[1], *pick([1, 3], 2)) if is_conv else (x.shape[-1], filters)
    weights, zero = net.levels(shape, dtype, pick([128, 256])), net.levels((), x.dtype.name)
    zeros = net.levels(pick([1, filters]), dtype, pick([1, 256]))
    window = {"pads": pick(2, 4).tolist(), "strides": pick([1, 2], 2).tolist()} if is_conv else {}
    op = "ConvInteger" if is_conv else "MatMulInteger"
    return net.op(op, net.input("x", x.shape, x.dtype.name), weights, zero, zeros, **window)


def seeded_product(seed, folder):
    net = Net(seed)
    depth = int(net.random.choice([2, 3, 8, 13, 32]))
    x = net.levels([(1, depth), (2, 5, depth), (1, depth, 5, 4)][seed % 3], ["int8", "uint8"][seed % 2])
    path = net.save(folder / "m.onnx", integer_product(net, x))
    return path, x, ReferenceEvaluator(str(path)).run(None, {"x": x})[0]


@pytest.mark.parametrize("seed", range(24))
def test_integer_products_are_exact_on_every_machine(seed, tmp_path):
    path, x, expected = seeded_product(seed, tmp_path)
    for machine in (AVX2, VNNI, Gpu()):
        np.testing.assert_array_equal(graphs.interpreted(flow_of(path), 2, machine, {}, x)[0], expected)
    assert "dot4" in planned(path, VNNI)[0]


@pytest.mark.parametrize(("largest", "dot"), [(64, "pairs"), (65, "dot2"), (127, "dot2")])
def test_compiled_sums_do_not_saturate(largest, dot, tmp_path):
    net, x = Net(), np.full((7, 20), 255, np.uint8)
    weights = np.hstack([np.full((20, 2), [largest, -largest], np.int8), net.levels((20, 17), "int8", 128)])
    path = net.save(tmp_path / "m.onnx", net.op("MatMulInteger", net.input("x", x.shape, "uint8"), weights))
    assert planned(path, AVX2)[0] & DOTS == {dot}
    np.testing.assert_array_equal(networks.compiled(path, "c")[0](x), x.astype(int) @ weights)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_network_from_onnx_runtimes_quantizer(form, tmp_path):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"image": normal(4, 3, 6, 6)}])

        def get_next(self):
            return next(self.feeds, None)

    source, path = networks.residual_network(tmp_path / "float.onnx", [8], 1, 6), tmp_path / "m.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
    else:
        kinds = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(source, path, Reader(), quantization.QuantFormat[form], **kinds)
    x, flow = (
        normal(1, 3, 6, 6),
        Network(CompileOptions(path, tmp_path, dims={"N": 1} if form == "dynamic" else {})).flow(1, 2),
    )
    networks.require_agreement(path, {"image": x}, graphs.interpreted(flow, 2, VNNI, {}, x), 0.02)
    assert sum(isinstance(each.body, Op) and each.body.name == "dot4" for each in flow.formulas) == 4


@pytest.mark.parametrize("seed", range(16))
def test_weights_of_few_bits(seed, tmp_path):
    net = Net(seed)
    rows, depth, width, block, bits = (
        int(net.random.choice(its)) for its in ([1, 5], [32, 72, 256], [3, 48], [16, 32, 128], [4, 4, 8])
    )
    y = net.few_bits(net.input("x", [rows, depth]), depth, width, block, bits, seed % 2, seed & 2 and 4)
    path, x = net.save(tmp_path / "m.onnx", y), normal(rows, depth)
    for machine in (AVX2, VNNI, Gpu()):
        found = graphs.interpreted(flow_of(path), 2, machine, {}, x)
        networks.require_agreement(path, {"x": x}, found, 0.02 if seed & 2 else 1e-5)
    assert bool(planned(path, AVX2)[0] & DOTS) == bool(seed & 2)


@pytest.mark.parametrize(("rows", "level", "threads"), [(1, 0, 1), (7, 4, 1), (39, 0, 2), (1, 4, 2)])
def test_compiled_4_bit_weights_stay_narrow(rows, level, threads, tmp_path):
    net, x = Net(), normal(rows, 256)
    y = net.op("Relu", net.few_bits(net.input("x", x.shape), 256, 61, 64, 4, threads - 1, level))
    path = net.save(tmp_path / "m.onnx", y)
    networks.require_agreement(path, {"x": x}, networks.compiled(path, "c", threads=threads)[0](x), 1e-5 + level / 1000)
    assert planned(path, AVX2)[1] < 0.65 * 256 * 64


def test_4_bit_weights_that_are_dequantized_by_block(tmp_path):
    net, x = Net(opset=21), normal(3, 64)
    levels = net.levels((64, 16), "int8", 16).astype(ml_dtypes.int4)
    weights = net.op("DequantizeLinear", levels, net.weights(2, 16), axis=0, block_size=32)
    path = net.save(tmp_path / "m.onnx", net.op("MatMul", net.input("x", x.shape), weights))
    networks.require_agreement(path, {"x": x}, graphs.interpreted(flow_of(path), 2, AVX2, {}, x))
    assert planned(path, AVX2)[1] == 64 * 16 // 2 + 2 * 16 * 4


def test_float16_gets_the_kernels_of_float32(tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    net, x = Net(), normal(1, 64, 16, 16)
    y = net.op("Relu", net.conv(net.input("x", x.shape), 64, 64, 3))
    single = net.save(tmp_path / "single.onnx", net.conv(net.op("Sigmoid", net.conv(y, 64, 64, 1)), 64, 64, 3))
    onnx.save(model := onnx.shape_inference.infer_shapes(onnx.load(single)), single)
    onnx.save(convert_float_to_float16(model), half := tmp_path / "half.onnx")
    wide, narrow = (steps_of(flow_of(path), 2, AVX2, {}) for path in (single, half))
    assert len(wide) > 6  # by Winograd's method
    assert [step.flops for step in wide[1:-1]] == [step.flops for step in narrow[1:-1]] != []
    assert {buffer.dtype for step in narrow[1:] for buffer in step.inputs} == {"float32"}
    networks.require_agreement(
        half, {"x": (x := x.astype("float16"))}, graphs.interpreted(flow_of(half), 2, AVX2, {}, x), 2e-3
    )


def test_a_cast_to_float16_rounds(tmp_path):
    net, x = Net(), np.array([1.0001, 1e5, 1e-9], np.float32)
    path = net.save(tmp_path / "m.onnx", net.op("Cast", net.op("Cast", net.input("x", [3]), to=10), to=1))
    assert graphs.interpreted(flow_of(path), 2, AVX2, {}, x)[0].tolist() == [1, np.inf, 0]
